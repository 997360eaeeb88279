"""An optimizer step on distributed leaves.

Most of torch's optimizers treat each element alone, so each rank steps its own shards as plain tensors and
nothing is sent. Muon and Adafactor need a whole matrix: for them, each leaf is gathered in its turn.
"""

from collections.abc import Callable, Sequence

from torch import Tensor
from torch.optim import Adafactor, Muon

from gradsync._collectives.shards import gather_tree
from gradsync._errors import UsageError, warn
from gradsync._optim.recipe import Leaf, Recipe
from gradsync._optim.skipping import step_unless
from gradsync._optim.torch_state import allocated_state, check_shape, is_builtin, is_like_param, state_shapes
from gradsync._tree.distributed import (
    Placement,
    is_distributed,
    like,
    local_of,
    own_rows,
    placement_of,
    sharding_of,
)


def check_class(cls: type) -> None:
    """Raise unless `cls` can step distributed parameters."""
    if not is_builtin(cls):
        raise UsageError(
            f"{cls.__name__} cannot step distributed parameters: it is not one of torch's own classes, so "
            "it may need more of a parameter than this rank's rows. Use a class from `torch.optim`, or "
            "leave its parameters out of `gs.distribute`."
        )


def step(skip: bool | Tensor | None, recipe: Recipe, leaves: Sequence[Leaf], donate: bool) -> None:
    """`step_unless`, for leaves of which some are distributed, and some may have no gradient."""
    check_class(recipe.cls)
    moving = [(leaf, _checked_placement(recipe, leaf)) for leaf in leaves if leaf.grad is not None]
    _warn_if_unallocated(recipe, leaves)
    for leaf in leaves:  # A checkpoint can be loaded only if it has all that `opt.init` allocates.
        leaf.state = leaf.state or allocated_state(recipe, leaf.group, leaf.param)
    local: list[tuple[Leaf, Leaf]] = []
    gathered: list[Leaf] = []
    for leaf, placement in moving:
        if recipe.cls in (Adafactor, Muon) and sharding_of(placement):
            gathered.append(leaf)
        else:
            local.append((leaf, _as_local(leaf)))

    step_unless(skip, recipe, [plain for _, plain in local], donate)
    for leaf, plain in local:
        _take_results(leaf, plain, like)

    for leaf in gathered:
        whole = _as_whole(leaf)
        step_unless(skip, recipe, [whole], donate=False)
        old_param, old_state = leaf.param, leaf.state
        _take_results(leaf, whole, _cut_like)
        if donate or leaf.is_owned:
            local_of(old_param).copy_(local_of(leaf.param))
            leaf.param = old_param
        if donate:
            for name in filter(is_like_param, old_state):
                local_of(old_state[name]).copy_(local_of(leaf.state[name]))
                leaf.state[name] = old_state[name]


def _warn_if_unallocated(recipe: Recipe, leaves: Sequence[Leaf]) -> None:
    if not any(leaf.state for leaf in leaves) and any(
        state_shapes(recipe, leaf.group, tuple(leaf.param.shape)) for leaf in leaves
    ):
        warn(
            "The parameters are distributed, but opt_state holds no tensor for them. "
            "`torch.distributed.checkpoint.load` loads nothing into such a state, and does not say so. "
            "Call `opt.init(params)` after `gs.distribute`, with the hyperparameters of the steps."
        )


def _checked_placement(recipe: Recipe, leaf: Leaf) -> Placement | None:
    """The parameter's placement, which its gradient and its state must share."""
    placement = placement_of(leaf.param, f"The parameter {leaf.path!r}")
    if placement_of(leaf.grad, f"The gradient of {leaf.path!r}") != placement:
        raise UsageError(
            f"The parameter {leaf.path!r} and its gradient are not distributed alike. Take the gradient "
            "with respect to these parameters, or pass both through `gs.distribute` with one mesh."
        )
    for name in state_shapes(recipe, leaf.group, tuple(leaf.param.shape)).keys() & leaf.state.keys():
        # A wrong number of rows may show in the shards of some ranks only, so the whole shapes are compared.
        check_shape(name, leaf.state[name], leaf)
        if is_like_param(name) and placement_of(leaf.state[name], f"The state of {leaf.path!r}") != placement:
            raise UsageError(
                f"The parameter {leaf.path!r} and its optimizer state are not distributed alike. Pass both "
                "through `gs.distribute`, with one mesh."
            )
    return placement


def _as_local(leaf: Leaf) -> Leaf:
    """This rank's part of `leaf`, in plain tensors."""
    state = {name: local_of(value) for name, value in leaf.state.items()}
    return _with_tensors(leaf, local_of(leaf.param), local_of(leaf.grad), state)


def _as_whole(leaf: Leaf) -> Leaf:
    """All of `leaf` in plain tensors, from one exchange."""
    tensors = {"param": leaf.param, "grad": leaf.grad, "state": leaf.state}
    return _with_tensors(leaf, **gather_tree({leaf.path: tensors}, "opt.step")[leaf.path])


def _with_tensors(leaf: Leaf, param: Tensor, grad: Tensor, state: dict[str, Tensor]) -> Leaf:
    if is_distributed(leaf.state.get("step")):  # `gs.distribute` has moved it to the mesh's device.
        state["step"] = state["step"].cpu()
    return Leaf(leaf.path, param, grad, state, leaf.group, leaf.is_owned)


def _take_results(leaf: Leaf, plain: Leaf, wrap: Callable[[Tensor, Tensor], Tensor]) -> None:
    leaf.state = {
        name: wrap(value, leaf.param) if is_like_param(name) and isinstance(value, Tensor) else value
        for name, value in plain.state.items()
    }
    leaf.param = wrap(plain.param, leaf.param)


def _cut_like(whole: Tensor, param: Tensor) -> Tensor:
    return like(own_rows(whole, placement_of(param)).clone(), param)
