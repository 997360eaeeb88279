"""Stepping bfloat16 and float16 parameters in float32.

[Note: Master weights] The state of a 16-bit parameter holds its *master weight*: the float32 value that the
optimizer last computed, of which the parameter is the rounding. The class steps the master weight, so updates
that are too small for 16 bits add up there.

The parameter remains the truth. An element of the master weight is *current* only while it rounds to the
parameter's element, and otherwise the parameter's takes its place. So an edit between steps holds, and any
master weight, such as zeros, is a valid start.
"""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from gradsync._optim.recipe import Leaf
from gradsync._tree.scalars import is_free_to_read
from gradsync._tree.state_keys import MASTER

_CPU_BATCH, _DEVICE_BATCH = 2**16, 2**24
"""The elements that are widened at once: few enough for a CPU's cache, and enough to fill a GPU's kernel."""


def is_current(master: Tensor, param: Tensor) -> Tensor:
    """Where `master` rounds to `param`. Bits are compared, since a compiler may leave out a plain cast."""
    return master.to(param.dtype).view(torch.int16) == param.view(torch.int16)


def batches(leaves: Sequence[Leaf]) -> Iterator[list[Leaf]]:
    """The leaves in runs, so that only one run's gradients are held in float32 at a time."""
    batch: list[Leaf] = []
    size = 0
    for leaf in leaves:
        size += leaf.param.numel()
        if batch and size > (_CPU_BATCH if leaf.param.is_cpu else _DEVICE_BATCH):
            yield batch
            batch, size = [], leaf.param.numel()
        batch.append(leaf)
    if batch:
        yield batch


@contextlib.contextmanager
def as_float32(leaves: Sequence[Leaf]) -> Iterator[list[Leaf]]:
    """The leaves with their master weights as parameters, to be stepped in place and then rounded back.

    A leaf that has no master weight stands for itself.
    """
    wide = [_widened(leaf) if MASTER in leaf.state else leaf for leaf in leaves]
    yield wide
    for leaf, stepped in zip(leaves, wide, strict=True):
        if stepped is not leaf:
            leaf.param.copy_(stepped.param)
            leaf.state = {**stepped.state, MASTER: stepped.param}


def _widened(leaf: Leaf) -> Leaf:
    state = dict(leaf.state)
    param, master = leaf.param, state.pop(MASTER)
    # On a CPU, `where` costs more than a whole fused update, and an edit is rare.
    if not (is_free_to_read(param) and _same_bits(master.to(param.dtype), param)):
        torch.where(is_current(master, param), master, param, out=master)
    return Leaf(leaf.path, master, None if leaf.grad is None else leaf.grad.float(), state, leaf.group)


def _same_bits(one: Tensor, other: Tensor) -> bool:
    """Whether two 16-bit tensors are equal. `torch.equal` takes one element at a time, so wide ones help."""
    fits = one.ndim and one.shape[-1] % 4 == 0 and other.storage_offset() % 4 == 0
    if fits and one.is_contiguous() and other.is_contiguous():
        return torch.equal(one.view(-1).view(torch.int64), other.view(-1).view(torch.int64))
    return torch.equal(one.view(torch.int16), other.view(torch.int16))
