"""Which parameters share memory."""

from collections.abc import Sequence

import torch
from torch import Tensor


def overlapping(tensors: Sequence[Tensor]) -> list[tuple[int, int]]:
    """Pairs of positions of tensors that share memory. Each tensor that does is in some pair."""
    spans = sorted((x.data_ptr(), _extent(x), index) for index, x in enumerate(tensors) if x.data_ptr())
    found = []
    reach, farthest = 0, -1
    for start, extent, index in spans:
        if extent and start < reach and _share_elements(tensors[farthest], tensors[index]):
            found.append((farthest, index))
        if start + extent > reach:
            reach, farthest = start + extent, index
    return found


def _share_elements(one: Tensor, other: Tensor) -> bool:
    """Whether two tensors whose spans meet have an element in common, as two columns of a matrix have not."""
    if one.is_contiguous() and other.is_contiguous():
        return True
    return bool(torch.isin(_addresses(one), _addresses(other)).any())


def _addresses(tensor: Tensor) -> Tensor:
    start = tensor.data_ptr()
    span = torch.arange(start, start + _extent(tensor), tensor.itemsize, device="cpu")
    return span.as_strided(tensor.shape, tensor.stride())


def _extent(tensor: Tensor) -> int:
    """The bytes from the first element to the end of the last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize
