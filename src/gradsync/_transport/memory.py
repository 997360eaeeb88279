"""Memory for the flat buffers.

A GPU's allocator recycles memory. A CPU's hands large blocks back to the system, and then pays a page fault
for every 4 kB of the next one, or keeps them and fragments its heap. So large CPU blocks are mapped here,
with huge pages, and are kept for reuse once the last tensor that views them is gone.
"""

import collections
import contextlib
import mmap
import weakref

import torch
from torch import Tensor

_LARGE_BYTES = 2**21
_CACHE_BYTES = 2**28  # The latest block is kept whatever its size.
_cached: collections.deque[mmap.mmap] = collections.deque()


def allocate(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """An uninitialised buffer that no earlier result holds."""
    length = size * dtype.itemsize
    if device.type != "cpu" or length < _LARGE_BYTES:
        return torch.empty(size, dtype=dtype, device=device)
    block = _cached_block(length) or _new_block(length)
    lease = memoryview(block)  # The tensor's storage keeps it alive, and nothing else does.
    weakref.finalize(lease, _release, block)
    return torch.frombuffer(lease, dtype=dtype)


def _release(block: mmap.mmap) -> None:
    _cached.append(block)
    with contextlib.suppress(IndexError):  # Another thread may take blocks meanwhile.
        while len(_cached) > 1 and sum(map(len, _cached.copy())) > _CACHE_BYTES:
            _cached.popleft()


def _cached_block(length: int) -> mmap.mmap | None:
    """The latest block of this length. A miss empties the cache, so that it adds nothing to a peak."""
    for block in reversed(_cached.copy()):
        if len(block) == length:
            with contextlib.suppress(ValueError):
                _cached.remove(block)
                return block
    _cached.clear()
    return None


def _new_block(length: int) -> mmap.mmap:
    block = mmap.mmap(-1, length, access=mmap.ACCESS_COPY)  # Private, so a forked data loader shares nothing.
    with contextlib.suppress(AttributeError, OSError):
        block.madvise(mmap.MADV_HUGEPAGE)
    return block
