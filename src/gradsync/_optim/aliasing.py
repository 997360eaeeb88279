"""Which parameters share memory."""

from collections.abc import Sequence

from torch import Tensor


def overlapping(tensors: Sequence[Tensor]) -> set[int]:
    """The positions of the tensors whose span of memory meets that of another."""
    spans = sorted((x.data_ptr(), _extent(x), index) for index, x in enumerate(tensors) if x.data_ptr())
    found: set[int] = set()
    reach, farthest = 0, -1
    for start, extent, index in spans:
        if extent and start < reach:
            found |= {index, farthest}
        if start + extent > reach:
            reach, farthest = start + extent, index
    return found


def _extent(tensor: Tensor) -> int:
    """The bytes from the first element to the end of the last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize
