"""The public transforms."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypedDict

import torch

from gradsync._errors import UsageError, did_you_mean
from gradsync._step.arguments.loss_options import LossOptions, Masks, Stop, Weights
from gradsync._step.arguments.options import EngineChoice, Options, StepConfig, Unused
from gradsync._step.step import Step
from gradsync._transport.world import Group
from gradsync._tree.scalars import Scalar
from gradsync._values.loss_scale import LossScale

if TYPE_CHECKING:
    from typing_extensions import Unpack


def value_and_grad(
    fn: Callable[..., Any],
    argnums: int | tuple[int, ...] = 0,
    *,
    weights: Weights | None = None,
    masks: Masks | None = None,
    stop: Stop | None = None,
    has_aux: bool = False,
    has_state: bool = False,
    reduce_state: Mapping[str, str] | None = None,
    loss_scale: LossScale | Scalar | None = None,
    unused: Unused = None,
    sync: bool = True,
    group: Group = None,
    wire_dtype: torch.dtype | None = None,
    overlap: bool = False,
    engine: EngineChoice = "auto",
    compile: bool = False,
    local: str | Sequence[str] | None = None,
) -> Step:
    """Turn a function that returns losses into one that returns their global values and gradient.

        grads = sum over i of weights[i] * masks[i] * (gradient of global loss i, stop[i] held constant)

    One forward pass, as few backward passes as the options allow, and one all-reduce. Every rank gets the
    same bits. Building the transform is cheap, so a schedule may build it inside the loop.

    Args:
        fn: A function that returns a scalar (named `"loss"`), or a nest of dicts, tuples and lists of
            them (named by dotted path). A loss may be a `gs.Mean`, or `None` for zero.
        argnums: The position of the parameters, or a tuple of positions. They are a module or any
            pytree, which may hold modules, and may come from `gs.distribute`.
        weights: Loss name to a number or 0-d tensor, or a sequence for a tuple of losses; 1 where not given.
            The number 0 makes a metric, which is reported and never differentiated.
        masks: Loss name to a prefix of the parameter tree with bools, numbers or tensors. See `gs.mask`.
        stop: Loss name to the tag, or tags, that it holds constant. See `gs.tag`.
        has_aux: `fn` returns `(losses, aux)`. `aux` is detached and stays on its rank.
        has_state: `fn(params, state, ...)` returns `(losses, new_state)` or `(losses, new_state, aux)`.
        reduce_state: A glob on the state's dotted paths, or on the names of a module's buffers, to how the
            ranks' values combine. What it does not name must be the same on every rank, but for a norm
            layer's running statistics. The reductions are `"mean"`, `"sum"`
            (the old value plus every rank's change), `"min"`, `"max"`, `"first"` (rank 0's) or `"local"`.
        loss_scale: A `gs.LossScale` or a number, for float16. Values and gradients come back unscaled.
        unused: What a leaf gets if no rank used it: `"zeros"`, or `"none"` so that optimizers leave it alone.
            By default a module's parameter gets `None`, and any other leaf zeros.
        sync: With `False`, this rank's own results and no collective. Such a transform can be nested.
        group: The process group; by default the whole job.
        wire_dtype: The dtype in which gradients travel; by default the widest present, float32 at least.
        overlap: Send each bucket of the gradient as soon as it is complete, during the backward pass.
        engine: `"func"` runs `fn` under `torch.func.vjp`, and `"autograd"` under plain autograd. `"auto"`
            takes the second if a module is among the arguments, or if `torch.func` cannot run `fn`.
        compile: Compile the forward pass and the backward passes as one graph. A call that compiles
            first runs `fn` eagerly as well. `gs.jit` does this for every transform in a step.
        local: Globs for the distributed leaves that `fn` sees as this rank's rows only, such as experts. They
            are not gathered, and their gradient, which is that of the global loss, is not sent.

    Returns:
        A function with `fn`'s arguments that returns `(value, grads)`. `value` is shaped like `fn`'s result,
        with the global losses unweighted; `grads` is shaped like the parameters, with a dict by name in
        place of each module.

    Example:
        ```python
        def losses(params, x):
            return {"fit": (params["w"] * x - 1).square().mean(), "decay": params["w"].square()}

        step = gs.value_and_grad(losses, weights={"decay": 0.5})
        values, grads = step({"w": torch.tensor(2.0)}, torch.ones(4))
        assert values == {"fit": 1, "decay": 4} and grads == {"w": 2 + 2}
        ```
    """
    options: Keywords = dict(  # noqa: C408  (dynamo cannot call the class)
        weights=weights,
        masks=masks,
        stop=stop,
        has_aux=has_aux,
        has_state=has_state,
        reduce_state=reduce_state,
        loss_scale=loss_scale,
        unused=unused,
        sync=sync,
        group=group,
        wire_dtype=wire_dtype,
        overlap=overlap,
        engine=engine,
        compile=compile,
        local=local,
    )
    return Step(_config("gs.value_and_grad", fn, argnums, options, per_loss=False))


class Keywords(TypedDict, total=False):
    """The options of `gs.value_and_grad`."""

    weights: Weights | None
    masks: Masks | None
    stop: Stop | None
    has_aux: bool
    has_state: bool
    reduce_state: Mapping[str, str] | None
    loss_scale: LossScale | Scalar | None
    unused: Unused
    sync: bool
    group: Group
    wire_dtype: torch.dtype | None
    overlap: bool
    engine: EngineChoice
    compile: bool
    local: str | Sequence[str] | None


_KEYWORDS = tuple(Keywords.__annotations__)


def grad(fn: Callable[..., Any], argnums: int | tuple[int, ...] = 0, **options: "Unpack[Keywords]") -> Step:
    """`gs.value_and_grad` without the losses. It takes the same options.

    Returns:
        A function that returns `grads`, or `(grads, aux)`, `(grads, state)` or `(grads, state, aux)`.

    Example:
        ```python
        assert gs.grad(torch.sin)(torch.tensor(0.0)) == 1
        ```
    """
    return Step(_config("gs.grad", fn, argnums, options, per_loss=False), with_values=False)


def value_and_jacobian(
    fn: Callable[..., Any], argnums: int | tuple[int, ...] = 0, **options: "Unpack[Keywords]"
) -> Step:
    """Like `gs.value_and_grad`, with each loss's global gradient kept apart. It takes the same options.

    One forward pass, a backward pass for each loss, and one all-reduce. `weights` scale the rows, a metric
    has no row, and leaves that a loss's mask excludes stay off the wire.

    Returns:
        A function that returns `(value, jacobian)`, with a `gs.Jacobian` for `gs.rules` to combine.

    Example:
        ```python
        step = gs.value_and_jacobian(lambda w: {"a": w[0], "b": w[1] - w[0]})
        values, jac = step(torch.zeros(2))
        assert jac["b"].tolist() == [-1, 1]
        ```
    """
    return Step(_config("gs.value_and_jacobian", fn, argnums, options, per_loss=True))


def evaluate(
    fn: Callable[..., Any],
    *,
    has_aux: bool = False,
    reduce_state: Mapping[str, str] | None = None,
    group: Group = None,
    local: str | Sequence[str] | None = None,
) -> Step:
    """Reduce losses and metrics as `gs.value_and_grad` does, and take no gradient.

    Args:
        fn: Returns a nest of scalars, `gs.Mean`s and `None`s. It runs under `torch.no_grad()`. With
            `gs.Microbatches(loader)` as an argument, a whole data set takes one all-reduce.
        has_aux: `fn` returns `(losses, aux)`.
        reduce_state: How the buffers of a module among the arguments combine, as in `gs.value_and_grad`.
        group: The process group; by default the whole job.
        local: Globs for the distributed leaves that `fn` sees as this rank's rows only.

    Returns:
        A function with `fn`'s arguments that returns the global values, in float64, or `(values, aux)`.

    Example:
        ```python
        accuracy = gs.evaluate(lambda hits: gs.Mean(hits.sum(), len(hits)))
        assert accuracy(gs.Microbatches([torch.tensor([1, 1, 1]), torch.tensor([0])])) == 0.75
        ```
    """
    options = Options("gs.evaluate", (), has_aux=has_aux, reduce_state=reduce_state, group=group, local=local)
    return Step(StepConfig(fn, options, LossOptions()))


def _config(
    call: str, fn: Callable[..., Any], argnums: int | tuple[int, ...], given: Keywords, per_loss: bool
) -> StepConfig:
    for name in given:
        if name not in _KEYWORDS:
            raise TypeError(f"{call} has no option {name!r}.{did_you_mean(name, _KEYWORDS)}")
    rest: dict[str, Any] = dict(given)
    loss_options = LossOptions(rest.pop("weights", None), rest.pop("masks", None), rest.pop("stop", None))
    return StepConfig(fn, Options(call, _positions(argnums), per_loss=per_loss, **rest), loss_options)


def _positions(argnums: Any) -> int | tuple[int, ...]:
    if isinstance(argnums, int):
        return argnums
    if isinstance(argnums, tuple | list) and argnums and all(isinstance(n, int) for n in argnums):
        return tuple(argnums)
    raise UsageError(f"argnums is {argnums!r}. Give the position of the parameters, or a tuple of positions.")
