"""Operations on lists of tensors, in as few kernels as the device allows."""

from collections.abc import Sequence

import torch
from torch import Tensor


def copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """`target.copy_(source)` for each pair, in as few kernels as the device allows."""
    if targets:
        torch._foreach_copy_(list(targets), list(sources))


def add_each(targets: Sequence[Tensor], sources: Sequence[Tensor], alpha: float = 1) -> None:
    """`target.add_(source, alpha=alpha)` for each pair."""
    if targets:
        torch._foreach_add_(list(targets), list(sources), alpha=alpha)


def zero_each(targets: Sequence[Tensor]) -> None:
    """`target.zero_()` for each."""
    if targets:
        torch._foreach_zero_(list(targets))
