"""One step of one of torch's own optimizer classes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import ASGD, SGD, Adam, AdamW

from gradsync._optim import adam, precise
from gradsync._optim.recipe import Leaf, Recipe, build
from gradsync._optim.torch_state import laid_out_as_param, place_counters
from gradsync._torch.foreach import copy_each
from gradsync._tree.state_keys import MASTER


def step_leaves(
    recipe: Recipe, leaves: Sequence[Leaf], donate: bool, found_inf: Tensor | None = None
) -> None:
    """Point each leaf at its next parameter and state. With `donate`, they take the old ones' memory.

    Fused optimizers do nothing where `found_inf` is 1.
    """
    if not donate:
        _copy(leaves)
    step_in_place = adam.step_in_place if recipe.cls in (Adam, AdamW) else _step_instance
    if full := [leaf for leaf in leaves if MASTER not in leaf.state]:
        step_in_place(recipe, full, found_inf)
    for batch in precise.batches([leaf for leaf in leaves if MASTER in leaf.state]):
        with precise.as_float32(batch) as wide:
            step_in_place(_fused_by_default(recipe, wide), wide, found_inf)


def _fused_by_default(recipe: Recipe, leaves: Sequence[Leaf]) -> Recipe:
    """Adam's fused kernel for master weights, unless the user chose one. It more than pays for the casts."""
    if recipe.cls not in (Adam, AdamW) or not all(x.param.is_cpu or x.param.is_cuda for x in leaves):
        return recipe
    overrides = [
        own | {"fused": True}
        if recipe.setting(group, "fused") is recipe.setting(group, "foreach") is None
        else own
        for group, own in enumerate(recipe.overrides)
    ]
    return recipe._replace(overrides=overrides)


def _step_instance(recipe: Recipe, leaves: Sequence[Leaf], found_inf: Tensor | None) -> None:
    """Step in place, on an instance that lives for this step alone."""
    given = [leaf.param for leaf in leaves]
    for leaf in leaves:
        leaf.param = leaf.param.detach()  # The caller's tensor keeps its own `.grad`.
    cls, groups = recipe.cls, _param_groups(recipe, leaves)
    instance = build(cls, [group for group, _ in groups], {**recipe.hyper, **recipe.step_hyper})
    if found_inf is not None:
        vars(instance)["found_inf"] = found_inf
    states = []
    for group, members in groups:
        recipe.scale_rate(group)
        is_fused = group.get("fused")
        counts_on_device = bool(is_fused or group.get("capturable") or cls is ASGD)
        writes_grads = cls is SGD and group["nesterov"] and not is_fused
        for leaf in members:
            param, grad = leaf.param, laid_out_as_param(leaf) if is_fused else leaf.grad
            param.grad = grad.detach().clone() if writes_grads else grad
            if leaf.state:
                if not param.is_cpu:
                    place_counters(leaf, counts_on_device)
                state = instance.state[param] = dict(leaf.state)
            else:
                state = instance.state[param]
            states.append((leaf, state))
    instance.step()
    for leaf, state in states:
        leaf.state = state
    for leaf, param in zip(leaves, given, strict=True):
        leaf.param = param


def _param_groups(recipe: Recipe, leaves: Sequence[Leaf]) -> list[tuple[dict[str, Any], list[Leaf]]]:
    """torch's parameter groups, each with its leaves. One of the user's groups may become two."""
    by_group: dict[int, list[Leaf]] = {}
    for leaf in leaves:
        by_group.setdefault(leaf.group, []).append(leaf)
    parts = []
    for group, members in by_group.items():
        overrides = recipe.overrides[group]
        if recipe.cls is SGD and recipe.setting(group, "fused"):
            # Fused SGD wants momentum for all of a group's leaves or for none.
            parts.append((overrides, [leaf for leaf in members if leaf.state]))
            parts.append((overrides, [leaf for leaf in members if not leaf.state]))
        else:
            parts.append((overrides, members))
    return [
        ({**overrides, "params": [leaf.param for leaf in part]}, part) for overrides, part in parts if part
    ]


def _copy(leaves: Sequence[Leaf]) -> None:
    """Point each leaf at copies of its parameter and state. On an accelerator, one kernel makes many."""
    pending: dict[object, tuple[list[Tensor], list[Tensor]]] = {}

    def copy_later(tensor: Tensor) -> Tensor:
        targets, sources = pending.setdefault((tensor.device, tensor.dtype), ([], []))
        targets.append(torch.empty_like(tensor))
        sources.append(tensor)
        return targets[-1]

    for leaf in leaves:
        copy = Tensor.clone if leaf.param.is_cpu else copy_later
        if not leaf.is_owned:
            leaf.param = copy(leaf.param)
        leaf.state = {name: copy(x) for name, x in leaf.state.items()}
    for targets, sources in pending.values():
        copy_each(targets, sources)
