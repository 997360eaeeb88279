"""The state that each of torch's own optimizers keeps for a parameter: checking it, and allocating it."""

from collections.abc import Sequence

import torch
from torch import Tensor, optim

from gradsync._errors import UsageError, listing
from gradsync._optim.recipe import Leaf, Recipe
from gradsync._tree.distributed import is_distributed
from gradsync._tree.leaves import Spec

_ADAM = {"step": None, "exp_avg": None, "exp_avg_sq": None}
_ENTRIES: dict[type, dict[str, str | None]] = {
    optim.ASGD: dict.fromkeys(["step", "eta", "mu", "ax"]),
    optim.Adadelta: dict.fromkeys(["step", "square_avg", "acc_delta"]),
    optim.Adafactor: dict.fromkeys(["step", "row_var", "col_var", "variance"]),
    optim.Adagrad: dict.fromkeys(["step", "sum"]),
    optim.Adam: _ADAM | {"max_exp_avg_sq": "amsgrad"},
    optim.AdamW: _ADAM | {"max_exp_avg_sq": "amsgrad"},
    optim.Adamax: dict.fromkeys(["step", "exp_avg", "exp_inf"]),
    optim.Muon: {"momentum_buffer": None},
    optim.NAdam: _ADAM | {"mu_product": None},
    optim.RAdam: {**_ADAM},
    optim.RMSprop: {"step": None, "square_avg": None, "momentum_buffer": "momentum", "grad_avg": "centered"},
    optim.Rprop: dict.fromkeys(["step", "prev", "step_size"]),
    # The step is gradsync's addition to an allocated state: SGD leaves out the dampening on its first step.
    optim.SGD: {"momentum_buffer": "momentum", "step": "dampening"},
}
"""For each class, the names in its state, each with the hyperparameter that turns it on, if one does."""

_SCALARS = {"step", "eta", "mu", "mu_product"}
_FACTORS = {"row_var": -1, "col_var": -2}
"""Adafactor's factors of a matrix, and the dimension that each is reduced over."""

_NOT_FROM_ZEROS = {optim.ASGD, optim.Adagrad, optim.NAdam, optim.Rprop, optim.SGD}
"""The classes for which a state of zeros is not the same as no state."""


def is_builtin(cls: type) -> bool:
    """Whether `cls` is one of torch's own classes, whose state is known. A subclass is not."""
    return cls in _ENTRIES


def state_shapes(recipe: Recipe, group: int, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
    """The names and shapes of the state for a parameter of this shape."""
    unused = {"variance"} if len(shape) > 1 else _FACTORS
    return {
        name: _shape_of(name, shape)
        for name, switch in _ENTRIES[recipe.cls].items()
        if name not in unused and (switch is None or recipe.setting(group, switch))
    }


def allocated_state(recipe: Recipe, group: int, param: Tensor) -> dict[str, Tensor]:
    """Zeros in the place of each tensor that the first step would make."""
    if not is_builtin(recipe.cls):
        raise UsageError(
            f"{recipe.cls.__name__} is not one of torch's own classes, so its state is unknown until it has "
            "stepped. Leave out allocate=True, and save the state with `torch.save`."
        )
    spec = Spec.of(param)
    is_double = torch.get_default_dtype() == torch.float64 and not recipe.setting(group, "fused")
    state = {}
    for name, shape in state_shapes(recipe, group, spec.shape).items():
        if name in _SCALARS:
            state[name] = torch.zeros((), dtype=torch.float64 if is_double else torch.float32, device="cpu")
        elif name in _FACTORS:
            state[name] = torch.zeros(shape, dtype=spec.dtype, device=spec.device)
        else:
            state[name] = spec.zeros()
    return state


def unstarted_leaves(recipe: Recipe, leaves: Sequence[Leaf]) -> list[Leaf]:
    """The leaves whose state is from `allocated_state`, and has to give way to what the first step makes."""
    if recipe.cls not in _NOT_FROM_ZEROS:
        return []
    steps = [(leaf, leaf.state.get("step")) for leaf in leaves]
    return [leaf for leaf, step in steps if isinstance(step, Tensor) and step.is_cpu and not step]


def is_like_param(name: str) -> bool:
    """Whether the state of this name has one element for each of the parameter's."""
    return name not in _SCALARS and name not in _FACTORS


def fit_states(recipe: Recipe, leaves: Sequence[Leaf]) -> None:
    """Give each state its parameter's dtype, device and strides, or raise if it is not that parameter's.

    Fused kernels check neither shapes nor strides: they walk the memory of all their tensors in step.
    """
    known = _ENTRIES[recipe.cls].keys()
    names = [name for name in known if name not in _SCALARS]
    for leaf in leaves:
        param, state = leaf.param, leaf.state
        if not state.keys() <= known:
            raise foreign_state(recipe.cls, leaf)
        shape, strides, dtype, device = param.shape, param.stride(), param.dtype, param.device
        for name in names:
            x = state.get(name)
            if x is not None and not (
                type(x) is Tensor
                and x.shape == shape
                and x.dtype is dtype
                and x.device == device
                and x.stride() == strides
            ):
                leaf.state = leaf.state | {name: _fitted(name, x, leaf)}


def place_counters(leaf: Leaf, on_device: bool) -> None:
    """Move the scalars of the state to the host, or to the parameter's device, where torch expects them."""
    for name in ("step", "mu_product", "eta", "mu"):
        counter = leaf.state.get(name)
        if counter is None or counter.is_cpu != on_device:
            continue
        if on_device:  # Fused kernels read the step as float32, whatever the default dtype.
            dtype = torch.float32 if name == "step" else counter.dtype
            counter = counter.to(leaf.param.device, dtype, non_blocking=True)
        else:
            counter = counter.cpu()
        leaf.state = leaf.state | {name: counter}


def laid_out_as_param(leaf: Leaf) -> Tensor:
    """The gradient with its parameter's strides, which a fused kernel takes for granted."""
    param = leaf.param
    grad: Tensor = leaf.grad
    if param.is_contiguous():
        return grad.contiguous()
    if Spec.of(param).strides != param.stride():
        raise UsageError(
            f"The parameter {leaf.path!r} is a view with gaps, which a fused optimizer cannot update in "
            "place. Clone it once, or leave out donate=True."
        )
    return grad if grad.stride() == param.stride() else torch.empty_like(param).copy_(grad.detach())


def check_shape(name: str, tensor: Tensor, leaf: Leaf) -> None:
    """Raise unless the state of this name has the shape that its parameter calls for."""
    shape = tuple(leaf.param.shape)
    if tensor.shape != _shape_of(name, shape):
        raise UsageError(
            f"The parameter {leaf.path!r} has shape {list(shape)}, but {name!r} in its optimizer state has "
            f"shape {list(tensor.shape)}. Resize the state with the parameter, or start it again: "
            f"`opt_state[{leaf.path!r}] = opt.init(params)[{leaf.path!r}]`."
        )


def foreign_state(cls: type, leaf: Leaf) -> UsageError:
    return UsageError(
        f"opt_state holds {listing(leaf.state)} for {leaf.path!r}, which is not what {cls.__name__} keeps "
        "with these hyperparameters. Give each optimizer its own state, from `opt.init(params)`."
    )


def _shape_of(name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    if name in _SCALARS:
        return ()
    if name in _FACTORS:
        return tuple(1 if dim == len(shape) + _FACTORS[name] else size for dim, size in enumerate(shape))
    return shape


def _fitted(name: str, tensor: Tensor, leaf: Leaf) -> Tensor:
    if is_distributed(tensor):
        raise UsageError(
            f"The optimizer state of {leaf.path!r} is distributed, but the parameter is not. Pass both "
            "through `gs.distribute`, or both through `gs.replicate`."
        )
    check_shape(name, tensor, leaf)
    param = leaf.param
    if name in _FACTORS or tensor.is_sparse or tensor.stride() == Spec.of(param).strides:
        return tensor.to(param.device, param.dtype)
    return torch.empty_like(param).copy_(tensor)
