"""A step of Adam or AdamW on leaves that have their state, through the functions that those classes call.

For a small model, going through an instance, its `.grad`s and its `state` takes longer than the arithmetic.
"""

import functools
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.optim.adam import adam

from gradsync._optim.recipe import Leaf, Recipe
from gradsync._optim.torch_state import foreign_state, laid_out_as_param, place_counters
from gradsync._torch.optim import fused_adam

_Tensors: TypeAlias = list[Tensor]
_Columns: TypeAlias = tuple[_Tensors, _Tensors, _Tensors, _Tensors, _Tensors, _Tensors]

_SMALL_LEAF = 2**14
"""Up to this many elements, a CPU spends more time on Python's calls for a leaf than on its arithmetic."""


def step_in_place(recipe: Recipe, leaves: Sequence[Leaf], found_inf: Tensor | None) -> None:
    """Update each leaf's parameter and state. A fused kernel does nothing where `found_inf` is 1."""
    batches: dict[tuple[int, torch.dtype, torch.device], list[Leaf]] = {}
    for leaf in leaves:
        batches.setdefault((leaf.group, leaf.param.dtype, leaf.param.device), []).append(leaf)
    cls: type = recipe.cls
    for (index, _, _), batch in batches.items():
        group = {**_defaults(cls), **recipe.hyper, **recipe.step_hyper, **recipe.overrides[index]}
        recipe.scale_rate(group)
        first, (beta1, beta2) = batch[0].param, group["betas"]
        if not first.is_cpu:
            for leaf in batch:
                place_counters(leaf, on_device=bool(group["fused"] or group["capturable"]))
        settings = {"beta1": beta1, "beta2": beta2, "found_inf": found_inf}
        for name in ("lr", "eps", "weight_decay", "decoupled_weight_decay", "amsgrad", "maximize"):
            settings[name] = group[name]
        has_tensors = any(isinstance(x, Tensor) for x in (beta1, beta2, group["lr"]))
        if group["fused"] and not has_tensors:
            fused_adam(*_columns(recipe, group, batch), **settings)
            continue
        settings |= {
            "fused": group["fused"],
            "capturable": group["capturable"],
            "has_complex": first.is_complex(),
        }
        for foreach, part in [(group["foreach"], batch)] if has_tensors else _by_foreach(group, batch):
            with torch.no_grad():
                adam(*_columns(recipe, group, part), foreach=foreach, **settings)


@functools.cache
def _defaults(cls: type) -> dict[str, Any]:
    return dict(cls([torch.empty(0)]).defaults)


def _by_foreach(group: dict[str, Any], batch: list[Leaf]) -> list[tuple[bool | None, list[Leaf]]]:
    """The value of `foreach` for each part of the batch.

    On a CPU, foreach runs the kernels of the default from a loop in C++, and so gives the same bits.
    """
    first = batch[0].param
    is_open = group["foreach"] is None and group["fused"] is None and not group["capturable"]
    if not (is_open and first.is_cpu and first.dtype in (torch.float32, torch.float64)):
        return [(group["foreach"], batch)]
    small = [leaf for leaf in batch if leaf.param.numel() <= _SMALL_LEAF]
    return [(True, small), (None, [leaf for leaf in batch if leaf.param.numel() > _SMALL_LEAF])]


def _columns(recipe: Recipe, group: dict[str, Any], batch: list[Leaf]) -> _Columns:
    """The six lists of tensors that torch's functions take."""
    states = [leaf.state for leaf in batch]
    try:
        return (
            [leaf.param for leaf in batch],
            list(map(laid_out_as_param, batch)) if group["fused"] else [leaf.grad for leaf in batch],
            [state["exp_avg"] for state in states],
            [state["exp_avg_sq"] for state in states],
            [state["max_exp_avg_sq"] for state in states] if group["amsgrad"] else [],
            [state["step"] for state in states],
        )
    except KeyError as error:
        raise foreign_state(recipe.cls, next(x for x in batch if error.args[0] not in x.state)) from error
