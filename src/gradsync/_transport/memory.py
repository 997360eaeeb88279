"""Memory for the flat buffers.

A GPU's allocator recycles memory. A CPU's hands large blocks back to the system, and then pays a page fault
for every 4 kB of the next one. Blocks of a few megabytes it keeps, but they fragment its heap. So large
blocks are mapped here, with huge pages, and one is kept for reuse once the last tensor that views it is gone.
"""

import collections
import contextlib
import mmap
import weakref

import torch
from torch import Tensor

_LARGE = 2**23
_spare: collections.deque[mmap.mmap] = collections.deque(maxlen=1)


def allocate(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A buffer that no earlier result holds. It is uninitialised."""
    length = size * dtype.itemsize
    if device.type != "cpu" or length < _LARGE:
        return torch.empty(size, dtype=dtype, device=device)
    block = _spare_block(length) or _new_block(length)
    lease = memoryview(block)  # The tensor's storage keeps it alive, and nothing else does.
    weakref.finalize(lease, _spare.append, block)
    return torch.frombuffer(lease, dtype=dtype)


def _spare_block(length: int) -> mmap.mmap | None:
    with contextlib.suppress(IndexError):
        block = _spare.pop()
        if len(block) == length:
            return block
    return None


def _new_block(length: int) -> mmap.mmap:
    block = mmap.mmap(-1, length, access=mmap.ACCESS_COPY)  # Private, so a forked data loader shares nothing.
    with contextlib.suppress(AttributeError, OSError):
        block.madvise(mmap.MADV_HUGEPAGE)
    return block
