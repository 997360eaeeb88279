"""Memory for the flat buffers.

A GPU's allocator recycles memory. A CPU's hands large blocks back to the system, and then pays a page fault
for every 4 kB of the next one. So one large block is kept, once the last tensor that views it is gone.
"""

import collections
import contextlib
import functools
import mmap
import weakref
from pathlib import Path

import torch
from torch import Tensor

_LARGE = 2**23
_spare: collections.deque[mmap.mmap] = collections.deque(maxlen=1)


def allocate(size: int, dtype: torch.dtype, device: torch.device, *, zeroed: bool = False) -> Tensor:
    """A buffer that no earlier result holds. It is uninitialised, unless `zeroed`."""
    length = size * dtype.itemsize
    if device.type != "cpu" or length < _LARGE:
        return (torch.zeros if zeroed else torch.empty)(size, dtype=dtype, device=device)
    spare = _spare_block(length)
    if zeroed and _has_huge_pages():  # The system zeroes each as it is first used, which saves a pass.
        spare = None
    block = spare or _new_block(length)
    lease = memoryview(block)  # The tensor's storage keeps it alive, and nothing else does.
    weakref.finalize(lease, _spare.append, block)
    flat = torch.frombuffer(lease, dtype=dtype)
    return flat.zero_() if zeroed and spare else flat


def extended(flat: Tensor, size: int, dtype: torch.dtype, device: torch.device) -> Tensor | None:
    """Such a buffer that begins with `flat`, if its memory has the room."""
    if (flat.dtype, flat.device, flat.storage_offset()) != (dtype, device, 0):
        return None
    return (
        flat.as_strided((size,), (1,)) if flat.untyped_storage().nbytes() >= size * dtype.itemsize else None
    )


def _spare_block(length: int) -> mmap.mmap | None:
    with contextlib.suppress(IndexError):
        block = _spare.pop()
        if len(block) == length:
            return block
    return None


@functools.cache
def _has_huge_pages() -> bool:
    with contextlib.suppress(OSError):
        return "[never]" not in Path("/sys/kernel/mm/transparent_hugepage/enabled").read_text()
    return False


def _new_block(length: int) -> mmap.mmap:
    block = mmap.mmap(-1, length, access=mmap.ACCESS_COPY)  # Private, so a forked data loader shares nothing.
    with contextlib.suppress(AttributeError, OSError):
        block.madvise(mmap.MADV_HUGEPAGE)
    return block
