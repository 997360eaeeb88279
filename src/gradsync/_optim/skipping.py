"""An optimizer step that may be skipped by a flag, without waiting for the device that holds the flag."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Adafactor, Adagrad, Adam, AdamW

from gradsync._errors import UsageError
from gradsync._optim.arguments import argument_names
from gradsync._optim.recipe import Leaf, Recipe
from gradsync._optim.torch_optim import step_leaves
from gradsync._optim.torch_state import place_counters, unstarted_leaves
from gradsync._tree.state_keys import MASTER

_FUSED_ON_GPUS = {Adam, AdamW, *([Adagrad] if torch.__version__ >= "2.13" else [])}
"""The classes that count steps on the host by default, and have a fused kernel that does not."""


def check_skip(skip: object) -> None:
    if not (skip is None or isinstance(skip, bool) or (isinstance(skip, Tensor) and skip.numel() == 1)):
        raise UsageError(
            f"skip is {skip!r}. Use a bool or a tensor of one element: `skip=~gs.all_finite(grads)` for a "
            "tensor, `skip=not finite` for a Python bool."
        )


def step_unless(skip: bool | Tensor | None, recipe: Recipe, leaves: Sequence[Leaf], donate: bool) -> None:
    """Step plain leaves, whose state fits, with one of torch's own classes, unless `skip` is true."""
    if not leaves:
        return
    unstarted = unstarted_leaves(recipe, leaves)
    if (
        isinstance(skip, Tensor)
        and _costs_a_wait(skip)
        and (variant := _device_variant(recipe, leaves, skip))
    ):
        recipe = variant
        if not unstarted:  # Only the host can decide whether a state is to be started.
            _step_on_device(skip.reshape(()).bool(), recipe, leaves, donate)
            return
    if skip:
        return
    for leaf in unstarted:
        leaf.state = {name: x for name, x in leaf.state.items() if name == MASTER}
    step_leaves(recipe, leaves, donate)
    # SGD counts no steps, and a checkpoint must have the names of the allocated state.
    for leaf in unstarted:
        leaf.state.setdefault("step", torch.ones((), device="cpu"))


def _costs_a_wait(flag: Tensor) -> bool:
    return not flag.is_cpu


def _device_variant(recipe: Recipe, leaves: Sequence[Leaf], skip: Tensor) -> Recipe | None:
    """torch's variant of `recipe` that keeps its whole state on the flag's device, if it has one."""
    cls: type = recipe.cls
    if cls is Adafactor or any(leaf.param.device != skip.device for leaf in leaves):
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
        step_leaves(recipe, leaves, donate, found_inf=skip.float())
        return
    # Only fused kernels take the flag. The others step a copy, and the flag picks the old or the new values.
    for leaf in leaves:
        place_counters(leaf, on_device=True)
    copies = [dataclasses.replace(leaf, is_owned=False) for leaf in leaves]
    step_leaves(recipe, copies, donate=False)

    def pick(old: Tensor, new: Tensor, in_place: bool) -> Tensor:
        return torch.where(skip, old, new, out=old if in_place else new)

    for leaf, stepped in zip(leaves, copies, strict=True):
        leaf.param = pick(leaf.param, stepped.param, donate or leaf.is_owned)
        leaf.state = {name: pick(old, stepped.state[name], donate) for name, old in leaf.state.items()}
