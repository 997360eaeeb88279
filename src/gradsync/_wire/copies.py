"""Copying one rank's tensors and bytes to the others, bit for bit."""

import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from gradsync._guard.channel import Channel
from gradsync._wire.layout import runs

_BUCKET_BYTES = 2**27  # Bounds the extra memory that copying a large model takes.


def copy_tensors(channel: Channel, tensors: Sequence[Tensor], src: int) -> Iterator[Tensor]:
    """Rank `src`'s value of each of `tensors`, as a temporary in logical order. All ranks must exhaust it."""
    for bucket in _buckets(tensors):
        sizes = [tensor.numel() for tensor in bucket]
        flat = torch.empty(sum(sizes), dtype=bucket[0].dtype, device=channel.wire_device(bucket[0].device))
        slots = [part.view(tensor.shape) for part, tensor in zip(flat.split(sizes), bucket, strict=True)]
        if channel.rank == src:
            for slot, tensor in zip(slots, bucket, strict=True):
                slot.copy_(tensor.detach().to_dense())
        if flat.numel():
            channel.broadcast(flat.view(torch.uint8), src)
        yield from slots


def copy_bytes(channel: Channel, data: bytes, src: int) -> bytearray:
    """Rank `src`'s `data`, which may not be empty."""
    [length] = copy_tensors(channel, [torch.tensor(len(data), device="cpu")], src)
    result = bytearray(data if channel.rank == src else int(length))
    host = torch.frombuffer(result, dtype=torch.uint8)
    [received] = copy_tensors(channel, [host], src)
    host.copy_(received)
    return result


def _buckets(tensors: Sequence[Tensor]) -> Iterator[Sequence[Tensor]]:
    for _, alike in itertools.groupby(tensors, lambda x: (x.dtype, x.device.type)):
        yield from runs(list(alike), lambda x: x.numel() * x.element_size(), _BUCKET_BYTES)
