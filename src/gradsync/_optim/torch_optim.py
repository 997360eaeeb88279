"""One in-place step of a `torch.optim` class, on an instance that lives for that step alone."""

import dataclasses
import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import ASGD, SGD, Optimizer, SparseAdam

from gradsync._errors import UsageError, did_you_mean, listing
from gradsync._torch.autograd import write_count
from gradsync._tree.leaves import Spec
from gradsync._tree.structure import flatten


@dataclasses.dataclass(slots=True)
class Leaf:
    """A parameter that has a gradient. `param` is detached, and the dict `state` is not the caller's."""

    path: str
    param: Tensor
    grad: Tensor
    state: dict[str, Any]
    group: int


class Recipe(NamedTuple):
    """The optimizer for one step."""

    cls: type[Optimizer]
    hyper: dict[str, Any]
    overrides: list[dict[str, Any]]
    lr_scale: float | Tensor

    def setting(self, group: int, name: str) -> Any:
        """What the user chose for the hyperparameter `name` in `group`; `None` if nothing."""
        return self.overrides[group].get(name, self.hyper.get(name))


def is_torchs(cls: type) -> bool:
    """Whether `cls` is one of torch's own, whose habits are known."""
    return cls.__module__.split(".")[:2] == ["torch", "optim"]


def check_class(cls: object) -> None:
    """Raise unless `cls` is an optimizer class that can step on given, dense gradients."""
    if isinstance(cls, Optimizer):
        name = type(cls).__name__
        raise UsageError(
            f"gs.optimizer takes a class, not an instance of {name}. Write `gs.optimizer({name}, lr=...)`, "
            "or keep the instance and give it the gradients with `gs.assign_grads`."
        )
    if not (isinstance(cls, type) and issubclass(cls, Optimizer)):
        raise UsageError(f"gs.optimizer takes a class such as `torch.optim.AdamW`, not {cls!r}.")
    if issubclass(cls, SparseAdam):
        raise UsageError("SparseAdam needs sparse gradients, and gradsync's are dense. Use torch.optim.Adam.")
    closure = inspect.signature(cls.step).parameters.get("closure")
    if closure and closure.default is closure.empty:
        raise UsageError(
            f"{cls.__name__} needs a closure, since it evaluates the loss itself. Use it as torch does, "
            "with a closure that calls your transform and then `gs.assign_grads`."
        )


def check_names(cls: type, hyper: Mapping[str, Any]) -> None:
    """Raise on a hyperparameter that `cls` lacks, which torch ignores in a group."""
    names = argument_names(cls)
    if names is not None and (unknown := [name for name in hyper if name not in names]):
        raise UsageError(
            f"{cls.__name__} has no hyperparameter {unknown[0]!r}. It has {listing(names, 16)}."
            + did_you_mean(unknown[0], names)
        )
    if hyper.get("differentiable"):
        raise UsageError("The results of opt.step hold no graph, so leave out differentiable=True.")


def check_hyper(cls: type[Optimizer], hyper: Mapping[str, Any]) -> None:
    """`check_names`, and torch's own check of the values, which it too leaves out in a group."""
    check_names(cls, hyper)
    if is_torchs(cls):
        _build(cls, [{"params": [torch.empty(1, 1)]}], hyper)


def step_in_place(recipe: Recipe, leaves: Sequence[Leaf], found_inf: Tensor | None = None) -> None:
    """Update each leaf's `param` and `state`. Fused optimizers do nothing where `found_inf` is 1."""
    cls, known = recipe.cls, is_torchs(recipe.cls)
    fused = [recipe.setting(group, "fused") for group in range(len(recipe.overrides))]
    members: dict[tuple[int, bool], list[Leaf]] = {}
    for leaf in leaves:  # Fused SGD wants momentum for all of a group's leaves or for none.
        members.setdefault((leaf.group, bool(fused[leaf.group] and leaf.state)), []).append(leaf)
    groups = [
        {**recipe.overrides[group], "params": [leaf.param for leaf in part]}
        for (group, _), part in members.items()
    ]
    inner = _build(cls, groups, recipe.hyper)

    for group, part in zip(inner.param_groups, members.values(), strict=True):
        if isinstance(recipe.lr_scale, Tensor) or recipe.lr_scale != 1:
            group["lr"] = group["lr"] * recipe.lr_scale
        is_fused = group.get("fused")
        writes_grads = not known or (cls is SGD and group["nesterov"] and not is_fused)
        for leaf in part:
            grad = _laid_out_as_param(leaf) if is_fused else leaf.grad
            leaf.param.grad = grad.detach().clone() if writes_grads else grad
            if leaf.state:
                if known and not leaf.param.is_cpu:
                    place_counters(leaf, on_device=bool(is_fused or group.get("capturable") or cls is ASGD))
                inner.state[leaf.param] = leaf.state
    if found_inf is not None:
        vars(inner)["found_inf"] = found_inf

    if known:
        inner.step()
    else:
        _step_and_look_for_hidden_state(inner)
    for leaf in leaves:
        leaf.param.grad = None
        leaf.state = inner.state[leaf.param]


def place_counters(leaf: Leaf, on_device: bool) -> None:
    """Move the scalars that torch keeps on the host, or with the parameter if it is not to read them."""
    for name in ("step", "mu_product"):
        counter = leaf.state.get(name)
        if counter is None or counter.is_cpu != on_device:
            continue
        if on_device:  # Fused kernels read the step as float32, whatever the default dtype.
            dtype = torch.float32 if name == "step" else counter.dtype
            leaf.state[name] = counter.to(leaf.param.device, dtype, non_blocking=True)
        else:
            leaf.state[name] = counter.cpu()


@functools.lru_cache(maxsize=64)
def argument_names(cls: type) -> list[str] | None:
    """The hyperparameters of `cls`; `None` if it takes any."""
    _, *arguments = inspect.signature(cls).parameters.values()
    takes_any = any(argument.kind is argument.VAR_KEYWORD for argument in arguments)
    return None if takes_any else [argument.name for argument in arguments]


def _build(cls: type[Optimizer], groups: list[dict[str, Any]], hyper: Mapping[str, Any]) -> Optimizer:
    try:
        return cls(groups, **hyper)
    except (ValueError, RuntimeError) as error:
        raise UsageError(f"{cls.__name__} refused its arguments: {error}") from error


def _laid_out_as_param(leaf: Leaf) -> Tensor:
    """The gradient with its parameter's strides: fused kernels walk the memory of both in step."""
    param, grad = leaf.param, leaf.grad
    if not param.is_contiguous() and Spec.of(param).strides != param.stride():
        raise UsageError(
            f"The parameter {leaf.path!r} is a view with gaps, which a fused optimizer cannot update in "
            "place. Clone it once, or leave out donate=True."
        )
    return grad if grad.stride() == param.stride() else torch.empty_like(param).copy_(grad.detach())


def _step_and_look_for_hidden_state(inner: Optimizer) -> None:
    """Step, and raise if the optimizer remembered something that its next instance would not have."""
    before = _outside_state(inner)
    inner.step()
    after = _outside_state(inner)
    if changed := [path for path, value in after.items() if path not in before or before[path] != value]:
        raise UsageError(
            f"{type(inner).__name__} keeps {listing(changed)} outside the state of its parameters, so "
            "gs.optimizer cannot carry that to the next step. Build it as torch does, and give it the "
            "gradients with `gs.assign_grads`."
        )


def _outside_state(inner: Optimizer) -> dict[str, Any]:
    """What `inner` holds apart from its parameters and their state, in a form that shows any write."""
    groups = [{**group, "params": None} for group in inner.param_groups]
    shared = {key: value for key, value in inner.state.items() if not isinstance(key, Tensor)}
    leaves, structure = flatten({**vars(inner), "param_groups": groups, "state": shared})
    return {
        path: (id(leaf), write_count(leaf)) if isinstance(leaf, Tensor) else [leaf]
        for path, leaf in zip(structure.paths, leaves, strict=True)
    }
