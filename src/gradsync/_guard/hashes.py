"""Hashes of tensors, taken on their device."""

import functools
import zlib
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from gradsync._torch.autograd import write_count

MULTIPLIER = 0x2545F4914F6CDD1D
_CHUNK = 2**18  # Words that are hashed at once, which bounds the temporary memory.
_WORDS = {1: torch.uint8, 2: torch.int16}
_known: Any = WeakIdKeyDictionary()
"""For each tensor that `hash_of_steady` has seen: how often it had been written, and its hash."""


def fingerprint(tensor: Tensor) -> str:
    """A hash of a tensor's bits, in their logical order. This waits for the device."""
    data = bytearray(tensor.numel() * tensor.element_size())
    if data:
        torch.frombuffer(data, dtype=tensor.dtype).view(tensor.shape).copy_(tensor.detach().to_dense())
    return f"{zlib.crc32(data):08x}"


def hash_on_device(tensors: Iterable[Tensor], device: torch.device) -> Tensor:
    """A 0-d int64 hash of all the bits of `tensors`, and of their order: a sum of words times odd weights."""
    total = torch.zeros((), dtype=torch.int64, device=device)
    batch: list[Tensor] = []
    size = 0

    def add(words: Tensor) -> None:
        part = (words * _weights(words.device)[: len(words)]).sum()
        total.mul_(MULTIPLIER).add_(part.to(device, non_blocking=part.is_cpu))

    for tensor in tensors:
        for words in _words(tensor).split(_CHUNK):
            is_alike = batch and (words.dtype, words.device) == (batch[0].dtype, batch[0].device)
            if batch and (not is_alike or size + len(words) > _CHUNK):
                add(torch.cat(batch))
                batch, size = [], 0
            batch.append(words)
            size += len(words)
    if batch:
        add(torch.cat(batch))
    return total


def hash_of_steady(tensors: Sequence[Tensor], visit: int, device: torch.device) -> Tensor:
    """A hash of all of `tensors`, which reads only those that are new or have been written since the last.

    Each `visit` reads one more in turn, since a write through `.data` or NumPy is not counted.
    """
    for index, tensor in enumerate(tensors):
        writes = write_count(tensor)
        if index == visit % len(tensors) or _known.get(tensor, [None])[0] != writes:
            _known[tensor] = writes, hash_on_device([tensor], tensor.device)
    hashes = [_known[tensor][1] for tensor in tensors]
    return hash_on_device([torch.stack([x.to(device, non_blocking=x.is_cpu) for x in hashes])], device)


def _words(tensor: Tensor) -> Tensor:
    flat = tensor.detach().to_dense().resolve_conj().resolve_neg().contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(_WORDS.get(flat.dtype.itemsize, torch.int32))


@functools.cache
def _weights(device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.full((_CHUNK,), MULTIPLIER, device=device).cumprod(0)
