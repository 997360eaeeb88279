"""Trading memory for a second forward pass, in both engines."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import torch
import torch.utils.checkpoint
from torch import Tensor

from gradsync._autodiff.capture import Capture
from gradsync._autodiff.cuts import pull_through_gates
from gradsync._autodiff.engines import Grads, is_autocasting, record
from gradsync._autodiff.generators import generator_states, keeping_generators
from gradsync._autodiff.replay import Replay
from gradsync._autodiff.scope import Scope, active_scopes, within
from gradsync._autodiff.tags import Tags
from gradsync._autodiff.tracing import tracing
from gradsync._errors import UsageError
from gradsync._torch.autograd import torch_checkpoints, write_counts
from gradsync._torch.func import func_level, is_tracked, without_dead_wrappers
from gradsync._tree.structure import flatten

_T = TypeVar("_T")
Restore: TypeAlias = Callable[[], contextlib.AbstractContextManager[Any]]

surroundings: ContextVar[tuple[Callable[[], Restore], ...]] = ContextVar("surroundings", default=())
"""For each module call in progress, a function that takes a snapshot of its parameters and state."""
in_checkpoint = ContextVar("in_checkpoint", default=False)


def checkpoint(fn: Callable[..., _T], *args: Any) -> _T:
    """Call `fn(*args)`, keep none of its activations, and compute them again in the backward pass.

    The second run sees the parameters, state, autocast mode and random numbers of the first. `fn` may be a
    submodule or a closure, and the call may stand in a module's `forward`. It works in both engines.
    Under `compile=True` it is a plain call.

    Args:
        fn: Returns a tensor or a pytree. It may not call a collective.
        *args: Its arguments.

    Returns:
        What `fn` returns.

    Example:
        ```python
        def loss(w, x):
            return gs.checkpoint(lambda h: torch.tanh(w * h), x).sum()

        assert gs.grad(loss)(torch.tensor(0.0), torch.ones(3)) == 3
        ```
    """
    if tracing.is_active or tracing.is_trial or not torch.is_grad_enabled():
        return fn(*args)
    restores: list[Restore] = [
        functools.partial(within, active_scopes()),
        *(take() for take in surroundings.get()),
    ]
    tensors: list[Tensor] = []
    replay = Replay(fn, args, tensors)
    token = in_checkpoint.set(True)
    try:
        result: _T = (_under_func if func_level() else _under_autograd)(replay, tensors, restores)
        return result
    finally:
        in_checkpoint.reset(token)


class _Reusable:
    """Enters all of `restores`, as often as there are backward passes."""

    def __init__(self, restores: Sequence[Restore]) -> None:
        self._restores = restores
        self._entered: list[contextlib.ExitStack] = []

    def __enter__(self) -> None:
        self._entered.append(contextlib.ExitStack())
        for restore in self._restores:
            self._entered[-1].enter_context(restore())

    def __exit__(self, *error: Any) -> None:
        self._entered.pop().__exit__(*error)


def _under_autograd(replay: Replay, tensors: list[Tensor], restores: list[Restore]) -> Any:
    def run(*saved: Tensor) -> Any:
        fn, args = replay.next(saved)
        with torch_checkpoints(refusal):
            return fn(*args)

    contexts = contextlib.nullcontext(), _Reusable(restores)
    with torch_checkpoints(None) as refusal:
        return torch.utils.checkpoint.checkpoint(
            run, *tensors, use_reentrant=False, context_fn=lambda: contexts
        )


def _under_func(replay: Replay, tensors: list[Tensor], restores: list[Restore]) -> Any:
    """torch.func refuses torch's own checkpoint, so run `fn`, drop its graph, and attach a node for it."""
    ambient, writes = _Ambient(), write_counts(tensors)
    marks = [(gates := scope.state(Tags).gates, len(gates)) for scope in active_scopes()]
    capture = Capture()
    leaves, structure = flatten(capture.run(*replay.next(tensors)))
    places = [index for index, leaf in enumerate(leaves) if isinstance(leaf, Tensor) and is_tracked(leaf)]
    capture.check([leaves[index] for index in places])
    for gates, mark in marks:
        gates[mark:] = [(name, None) for name, _ in gates[mark:]]
    if not places:
        return structure.unflatten(leaves)

    # The closure keeps the originals alive, which keeps their ids their own.
    originals = capture.originals

    def again(stand_ins: list[Tensor]) -> list[Tensor]:
        if write_counts(tensors) != writes:
            raise UsageError(
                "A tensor that gs.checkpoint was given, or that its function closes over, has been modified "
                "by an inplace operation. Write `x = x + y` for `x += y`, or work on a clone."
            )
        repeat = Capture(originals, stand_ins)
        with _Reusable(restores):
            outputs = flatten(repeat.run(*replay.next(tensors)))[0]
        repeat.check_all_used()
        return [outputs[index] for index in places]

    outputs = [leaves[index].detach() for index in places]
    attached = _Recompute.apply(_Recipe(again, ambient, active_scopes(), len(places)), *outputs, *originals)
    for index, output in zip(places, attached, strict=True):
        leaves[index] = output
    return structure.unflatten(leaves)


class _Ambient:
    """The random generators and autocast modes, as they are now."""

    def __init__(self) -> None:
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        self._device = accelerator or torch.device("cpu")
        kinds = {"cpu", self._device.type}
        self._autocast = [(kind, torch.get_autocast_dtype(kind), is_autocasting(kind)) for kind in kinds]
        self._generators = generator_states(self._device)

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        with keeping_generators(self._device, self._generators), contextlib.ExitStack() as stack:
            for kind, dtype, enabled in self._autocast:
                stack.enter_context(torch.autocast(kind, dtype, enabled))
            yield


@dataclass(frozen=True)
class _Recipe:
    again: Callable[[list[Tensor]], list[Tensor]]
    ambient: _Ambient
    scopes: tuple[Scope, ...]
    outputs: int


class _Recompute(torch.autograd.Function):
    """Takes the finished outputs and then the inputs, and passes on the first as if made from the second."""

    generate_vmap_rule = True

    @staticmethod
    def forward(recipe: _Recipe, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(output.clone() for output in tensors[: recipe.outputs])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.recipe = inputs[0]
        ctx.save_for_backward(*inputs[1 + ctx.recipe.outputs :])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        recipe, keep = ctx.recipe, torch.is_grad_enabled()
        saved = [without_dead_wrappers(x) for x in ctx.saved_tensors]
        found: Grads = [None] * len(saved)
        if any(grad is not None for grad in grads):
            with recipe.ambient.restored():
                inputs, outputs = record(lambda xs: (xs, recipe.again(xs)), saved, "func", keep)
            pairs = [(y, g) for y, g in zip(outputs, grads, strict=True) if g is not None and y.requires_grad]
            roots, seeds = [y for y, _ in pairs], [grad for _, grad in pairs]
            with within(recipe.scopes):
                found = pull_through_gates(roots, seeds, inputs, retain=False, create_graph=keep)
        return *[None] * (1 + recipe.outputs), *found
