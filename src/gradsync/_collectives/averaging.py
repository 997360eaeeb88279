"""Averaging: how counts travel, and the one division of a total by its count."""

from typing import TypeVar, cast

import torch
from torch import Tensor

from gradsync._tree.scalars import Scalar

_Total = TypeVar("_Total", bound=Scalar)
_BASE = 4096


def split_count(count: Scalar) -> tuple[Scalar, Scalar]:
    """Two parts whose sums over the ranks stay exact in float32, far beyond its 2**24."""
    low = count % _BASE
    return count - low, low


def divisor(count: Scalar) -> Scalar:
    """`count`, or 1 for a count of 0, whose total is 0 as well."""
    return torch.where(count == 0, 1, count) if isinstance(count, Tensor) else count or 1.0


def average(total: _Total, count: Scalar, scale: Scalar = 1, *, in_place: bool = False) -> _Total:
    """`total / count`, with the loss scale undone. A count of 0 gives 0."""
    by = divisor(count) * scale
    if not (in_place and isinstance(total, Tensor)):
        return cast(_Total, total / by)
    if isinstance(by, Tensor) or by != 1:
        total.div_(by)
    return total
