"""Cheap copies of many small tensors, and of large ones that may never change."""

import collections
from collections.abc import Sequence

import torch
from torch import Tensor

from gradsync._torch.func import is_batching

_MULTIPLIABLE = {torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int32, torch.int64}


def clone_each(tensors: Sequence[Tensor]) -> list[Tensor]:
    """`tensor.clone()` for each, with one operation for each common dtype."""
    dtypes = () if is_batching() else _MULTIPLIABLE  # vmap has no rule for foreach operations.
    groups = collections.defaultdict(list)
    for index, x in enumerate(tensors):
        if x.dtype in dtypes and x.layout is torch.strided:
            groups[x.dtype].append(index)
    clones: dict[int, Tensor] = {}
    for indices in groups.values():
        clones.update(zip(indices, torch._foreach_mul([tensors[i] for i in indices], 1), strict=True))
    return [clones[index] if index in clones else x.clone() for index, x in enumerate(tensors)]


def clone_on_write(tensor: Tensor) -> Tensor:
    """A clone that shares memory with `tensor` until either is written, even through `.data`."""
    if is_batching() or type(tensor) is not Tensor or tensor.layout is not torch.strided:
        return tensor.clone()
    try:
        return torch._lazy_clone(tensor)
    except RuntimeError:  # The memory belongs to another library, such as NumPy.
        return tensor.clone()
