"""An optimizer step that may be skipped by a flag, without waiting for the device that holds the flag."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adafactor, Adagrad, Adam, AdamW

from gradsync._errors import UsageError
from gradsync._optim.torch_optim import (
    Leaf,
    Recipe,
    argument_names,
    is_torchs,
    place_counters,
    step_in_place,
)
from gradsync._torch.foreach import copy_each
from gradsync._tree.structure import flatten

_FUSED_ON_GPUS = {Adam, AdamW, *([Adagrad] if torch.__version__ >= "2.13" else [])}
"""The classes that count steps on the host by default, and have a fused kernel that does not."""


def step_unless(skip: bool | Tensor | None, recipe: Recipe, leaves: Sequence[Leaf], donate: bool) -> None:
    """Point each leaf at its next parameter and state; with `donate`, they take the old ones' memory."""
    if not (skip is None or isinstance(skip, bool) or (isinstance(skip, Tensor) and skip.numel() == 1)):
        raise UsageError(
            f"skip is {skip!r}. Use a bool or a tensor of one element: `skip=~gs.all_finite(grads)` for a "
            "tensor, `skip=not finite` for a Python bool."
        )
    if not leaves:
        return
    if isinstance(skip, Tensor) and _costs_a_wait(skip) and (variant := _on_device(recipe, leaves, skip)):
        recipe = variant
        # A skipped first step must leave no state behind, and only the host can decide that.
        if all(leaf.state or _is_stateless(recipe, leaf.group) for leaf in leaves):
            _step_on_device(skip.reshape(()).bool(), recipe, leaves, donate)
            return
    if not skip:
        _step(recipe, leaves, donate)


def _costs_a_wait(flag: Tensor) -> bool:
    return not flag.is_cpu


def _is_stateless(recipe: Recipe, group: int) -> bool:
    return recipe.cls is SGD and not recipe.setting(group, "momentum")


def _on_device(recipe: Recipe, leaves: Sequence[Leaf], skip: Tensor) -> Recipe | None:
    """torch's variant of `recipe` that keeps its whole state on the flag's device, if it has one."""
    cls: type = recipe.cls
    if not is_torchs(cls) or cls is Adafactor or any(leaf.param.device != skip.device for leaf in leaves):
        return None
    can_fuse = cls in _FUSED_ON_GPUS and not any(x.param.is_complex() or x.grad.is_sparse for x in leaves)
    variants: list[dict[str, Any]] = []
    for group, overrides in enumerate(recipe.overrides):
        fused, foreach, capturable = (recipe.setting(group, x) for x in ("fused", "foreach", "capturable"))
        if fused or capturable:
            variants.append(overrides)
        elif can_fuse and fused is None and foreach is None:
            variants.append(overrides | {"fused": True})
        elif "capturable" in (argument_names(cls) or ()) and skip.device.type != "mps":
            variants.append(overrides | {"capturable": True})
        elif cls.__name__ in ("SGD", "Muon"):  # They count no steps.
            variants.append(overrides)
        else:
            return None
    return recipe._replace(overrides=variants)


def _step_on_device(skip: Tensor, recipe: Recipe, leaves: Sequence[Leaf], donate: bool) -> None:
    if all(recipe.setting(group, "fused") for group in {leaf.group for leaf in leaves}):
        _step(recipe, leaves, donate, found_inf=skip.float())
        return
    for leaf in leaves:
        place_counters(leaf, on_device=True)
    before = [(leaf.param, leaf.state) for leaf in leaves]
    _step(recipe, leaves, donate=False)
    for leaf, (param, state) in zip(leaves, before, strict=True):
        for old, new in [(param, leaf.param), *((state[name], leaf.state[name]) for name in state)]:
            torch.where(skip, old, new, out=old if donate else new)
        if donate:
            leaf.param, leaf.state = param, state


def _step(recipe: Recipe, leaves: Sequence[Leaf], donate: bool, found_inf: Tensor | None = None) -> None:
    if not donate:
        values, structure = flatten([(leaf.param, leaf.state) for leaf in leaves])
        tensors = [value for value in values if isinstance(value, Tensor)]
        copies = iter(_copies(tensors))
        pairs = structure.unflatten([next(copies) if isinstance(x, Tensor) else x for x in values])
        for leaf, pair in zip(leaves, pairs, strict=True):
            leaf.param, leaf.state = pair
    step_in_place(recipe, leaves, found_inf)


def _copies(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Clones, made with one kernel for each device and dtype."""
    copies = [torch.empty_like(tensor) for tensor in tensors]
    kinds: dict[object, list[int]] = {}
    for index, tensor in enumerate(tensors):
        kinds.setdefault((tensor.device, tensor.dtype), []).append(index)
    for indices in kinds.values():
        copy_each([copies[index] for index in indices], [tensors[index] for index in indices])
    return copies
