"""The state that each of torch's own optimizers keeps for a parameter: checking it, and allocating it."""

import dataclasses
import inspect
from collections.abc import Sequence

import torch
from torch import Tensor, optim

from gradsync._errors import UsageError, listing
from gradsync._optim.recipe import Leaf, Recipe, is_on
from gradsync._tree.distributed import is_distributed, like, local_of
from gradsync._tree.leaves import Spec
from gradsync._tree.state_keys import MASTER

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

DEFAULTS = {
    cls: {name: x.default for name, x in inspect.signature(cls).parameters.items() if name != "params"}
    for cls in _ENTRIES
}
"""For each class, the default of every hyperparameter."""
DEFAULTS[optim.AdamW]["decoupled_weight_decay"] = True

_SCALARS = {"step", "eta", "mu", "mu_product"}
_FACTORS = {"row_var": -1, "col_var": -2}
"""Adafactor's factors of a matrix, and the dimension that each is reduced over."""

_NOT_FROM_ZEROS = {optim.ASGD, optim.Adagrad, optim.NAdam, optim.Rprop, optim.SGD}
"""The classes for which a state of zeros is not the same as no state."""


def is_builtin(cls: type) -> bool:
    """Whether `cls` is one of torch's own classes, whose state is known. A subclass is not."""
    return cls in _ENTRIES


def is_elementwise(cls: type) -> bool:
    """Whether one of torch's own classes treats each element alone."""
    return cls not in (optim.Adafactor, optim.Muon)


def state_names(recipe: Recipe, group: int, param: Tensor) -> list[str]:
    """The entries that the state of this parameter needs."""
    unused = ("variance",) if param.ndim > 1 else _FACTORS
    names = [
        name
        for name, switch in _ENTRIES[recipe.cls].items()
        if name not in unused and (switch is None or is_on(recipe.setting(group, switch)))
    ]
    return [*names, MASTER] if recipe.needs_master(param) else names


def allocated_state(recipe: Recipe, group: int, param: Tensor) -> dict[str, Tensor]:
    """Zeros in the place of each tensor that the first step would make."""
    return {name: _zeros(name, recipe, group, param) for name in state_names(recipe, group, param)}


def _zeros(name: str, recipe: Recipe, group: int, param: Tensor) -> Tensor:
    dtype = recipe.state_dtype(param)
    if name in _SCALARS:
        is_double = torch.get_default_dtype() == torch.float64 and not recipe.setting(group, "fused")
        return torch.zeros((), dtype=torch.float64 if is_double else torch.float32, device="cpu")
    if name in _FACTORS:
        return torch.zeros(_shape_of(name, tuple(param.shape)), dtype=dtype, device=param.device)
    return like(torch.zeros_like(local_of(param), dtype=dtype), param)


def checked_state(recipe: Recipe, leaf: Leaf) -> dict[str, Tensor]:
    """The state with all that it needs, in its dtype, for the pure update. No tensor is read."""
    param, dtype = leaf.param, recipe.state_dtype(leaf.param)
    state = {name: x for name, x in leaf.state.items() if x is not None and name != MASTER}
    if any(name not in _ENTRIES[recipe.cls] for name in state):
        raise foreign_state(recipe.cls, leaf)
    is_started = bool(state)
    if recipe.needs_master(param) and MASTER in leaf.state:
        state[MASTER] = leaf.state[MASTER]
    for name in state_names(recipe, leaf.group, param):
        if name in state:
            check_shape(name, state[name], leaf)
            state[name] = state[name] if name in _SCALARS else state[name].to(param.device, dtype)
        elif is_started and name != MASTER and recipe.cls is not optim.SGD:
            raise foreign_state(recipe.cls, leaf)
        else:
            state[name] = _zeros(name, recipe, leaf.group, param)
            if is_started and name == "step":  # SGD has momentum from a step that was not counted.
                state[name] = state[name] + 1
    return state


def complete_state(recipe: Recipe, leaf: Leaf) -> None:
    """Give the state the entries that it needs, or raise if it is another optimizer's.

    It lacks some if it is from an earlier release, or if `hyper=` turns on what `opt.init` did not know of.
    """
    state = {name: x for name, x in leaf.state.items() if x is not None}
    if not recipe.needs_master(leaf.param):
        state.pop(MASTER, None)
    if not state.keys() - {MASTER} <= _ENTRIES[recipe.cls].keys():
        raise foreign_state(recipe.cls, leaf)
    missing = [name for name in state_names(recipe, leaf.group, leaf.param) if name not in state]
    added = {name: _zeros(name, recipe, leaf.group, leaf.param) for name in missing}
    if added.keys() - {MASTER} and _is_started(state):
        if recipe.cls is not optim.SGD:
            raise foreign_state(recipe.cls, leaf)
        if "step" in added:
            added["step"] += 1
    if added or len(state) < len(leaf.state):
        leaf.state = state | added


def _is_started(state: dict[str, Tensor]) -> bool:
    counted = [state["step"]] if "step" in state else [x for name, x in state.items() if name != MASTER]
    return any(local_of(x).any() for x in counted)


def unstarted_leaves(recipe: Recipe, leaves: Sequence[Leaf]) -> list[Leaf]:
    """The leaves whose state is from `allocated_state`, and has to give way to what the first step makes."""
    if recipe.cls not in _NOT_FROM_ZEROS:
        return []
    steps = [(leaf, leaf.state.get("step")) for leaf in leaves]
    return [leaf for leaf, step in steps if isinstance(step, Tensor) and step.is_cpu and not step]


def is_like_param(name: str) -> bool:
    """Whether the state of this name has one element for each of the parameter's."""
    return name not in _SCALARS and name not in _FACTORS


def fit_state(recipe: Recipe, leaf: Leaf) -> None:
    """Give the state its dtype and its parameter's device and strides, or raise if it has another shape.

    Fused kernels check neither shapes nor strides: they walk the memory of all their tensors in step.
    """
    param, dtype = local_of(leaf.param), recipe.state_dtype(leaf.param)
    for name, given in leaf.state.items():
        if name in _SCALARS:
            # `gs.distribute` moves a counter to its mesh.
            fit = local_of(given).cpu() if is_distributed(given) else given
        elif is_distributed(leaf.param) and is_like_param(name):
            local = local_of(given)
            fit = fitted(name, local, dataclasses.replace(leaf, param=param), dtype)
            fit = given if fit is local else like(fit, leaf.param)
        elif is_distributed(leaf.param) and is_distributed(given):  # Adafactor's factors are gathered.
            fit = given.to(dtype)
        else:
            fit = fitted(name, given, leaf, dtype)
        if fit is not given:
            leaf.state = leaf.state | {name: fit}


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


def fitted(name: str, tensor: Tensor, leaf: Leaf, dtype: torch.dtype) -> Tensor:
    """The state of this name in `dtype`, laid out as its parameter is."""
    if is_distributed(tensor):
        raise UsageError(
            f"The optimizer state of {leaf.path!r} is distributed, but the parameter is not. Pass both "
            "through `gs.distribute`, or both through `gs.replicate`."
        )
    check_shape(name, tensor, leaf)
    param = leaf.param
    if name in _FACTORS or tensor.is_sparse or tensor.stride() == Spec.of(param).strides:
        return tensor.to(param.device, dtype)
    return torch.empty_like(param, dtype=dtype).copy_(tensor)
