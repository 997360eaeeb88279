"""A step of Adam or AdamW on leaves that have their state, through the kernels that those classes call.

For a small model, going through an instance, its `.grad`s and its `state` takes longer than the arithmetic.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.optim.adam import adam

from gradsync._optim.recipe import Leaf, Recipe
from gradsync._optim.torch_state import laid_out_as_param, place_counters
from gradsync._torch.optim import cpu_adam, fused_adam

_Tensors: TypeAlias = list[Tensor]
_Columns: TypeAlias = tuple[_Tensors, _Tensors, _Tensors, _Tensors, _Tensors, _Tensors]

_NUMBERS = ("lr", "beta1", "beta2", "eps", "weight_decay")
_FULL_PRECISION = (torch.float32, torch.float64)
_SMALL_LEAF = 2**14
"""Up to this many elements, a CPU spends more time on Python's calls for a leaf than on its arithmetic."""


def step_in_place(recipe: Recipe, leaves: Sequence[Leaf], found_inf: Tensor | None) -> None:
    """Update each leaf's parameter and state. A fused kernel does nothing where `found_inf` is 1."""
    batches: dict[tuple[int, torch.dtype, torch.device], list[Leaf]] = {}
    for leaf in leaves:
        batches.setdefault((leaf.group, leaf.param.dtype, leaf.param.device), []).append(leaf)
    for (index, _, _), batch in batches.items():
        group = recipe.settings(index)
        first, (beta1, beta2) = batch[0].param, group["betas"]
        if not first.is_cpu:
            for leaf in batch:
                place_counters(leaf, on_device=bool(group["fused"] or group["capturable"]))
        settings = {"beta1": beta1, "beta2": beta2, "found_inf": found_inf}
        for name in ("lr", "eps", "weight_decay", "decoupled_weight_decay", "amsgrad", "maximize"):
            settings[name] = group[name]
        # Only torch's own function takes tensors as hyperparameters.
        if not any(isinstance(settings[name], Tensor) for name in _NUMBERS):
            if group["fused"]:
                fused_adam(*_columns(group, batch), **settings)
                continue
            small, batch = _split_off_small(group, batch)
            if small:
                cpu_adam(*_columns(group, small), **settings)
        if batch:
            settings |= {name: group[name] for name in ("foreach", "fused", "capturable")}
            adam(*_columns(group, batch), has_complex=first.is_complex(), **settings)


def _split_off_small(group: dict[str, Any], batch: list[Leaf]) -> tuple[list[Leaf], list[Leaf]]:
    """The leaves that `cpu_adam` takes, and the others."""
    first = batch[0].param
    if group["foreach"] or group["capturable"] or not first.is_cpu or first.dtype not in _FULL_PRECISION:
        return [], batch
    if any(leaf.is_aliased for leaf in batch):
        return [], batch
    small = [leaf for leaf in batch if leaf.param.numel() <= _SMALL_LEAF]
    return small, [leaf for leaf in batch if leaf.param.numel() > _SMALL_LEAF]


def _columns(group: dict[str, Any], batch: list[Leaf]) -> _Columns:
    """The six lists of tensors that torch's functions take."""
    states = [leaf.state for leaf in batch]
    return (
        [leaf.param for leaf in batch],
        list(map(laid_out_as_param, batch)) if group["fused"] else [leaf.grad for leaf in batch],
        [state["exp_avg"] for state in states],
        [state["exp_avg_sq"] for state in states],
        [state["max_exp_avg_sq"] for state in states] if group["amsgrad"] else [],
        [state["step"] for state in states],
    )
