"""Summing a list of tensors over the ranks, in one exchange."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from gradsync._guard.channel import Channel
from gradsync._guard.checksum import CHECKSUM_SIZE, ReplicatedValues
from gradsync._guard.manifest import Manifest
from gradsync._transport.memory import allocate
from gradsync._tree.leaves import Spec, widest_real
from gradsync._wire.exchange import Exchange
from gradsync._wire.layout import Layout

Pairs: TypeAlias = tuple[tuple[str, str], ...]


class Collective(NamedTuple):
    """Who takes part in a collective over some named tensors, and how messages describe it."""

    channel: Channel
    call: str
    device: torch.device
    names: tuple[str, ...]
    handshake_fields: Pairs = ()
    """What else the ranks must agree on. A new value costs a handshake."""
    notes: Pairs = ()
    """The kind of each loss, for a rank that is unsure of its own."""
    checksum_fields: Pairs = ()
    """What the ranks must agree on, but may change with every call. The checksum compares it."""


Operation: TypeAlias = Callable[[Collective, Sequence[Tensor], Sequence[bool]], "Reply"]
"""A linear collective. Beside the tensors it takes a flag for each, and counts the ranks that set it."""


class Reply(NamedTuple):
    """What an `Operation` returns."""

    tensors: list[Tensor]
    flags: Tensor
    jvp: Operation
    """Takes the tangents of any of the inputs to those of their results."""
    vjp: Operation
    """Takes the gradients of any of the results to those of their inputs."""


def sum_with_flags(collective: Collective, tensors: Sequence[Tensor], flags: Sequence[bool]) -> Reply:
    """The sums over the ranks, as an `Operation` that is its own transpose.

    Integers and bools come back as int64. No tensor may require grad.
    """
    channel, call, device, names, handshake_fields, notes, checksum_fields = collective
    traits = tuple([(x.shape, x.dtype) for x in tensors])
    layout, manifest = _describe(call, device, names, handshake_fields, notes, traits, len(flags))
    dense = [x if x.layout is torch.strided else x.to_dense() for x in tensors]
    [(_, size, dtype)] = manifest.collectives
    flat = allocate(size, dtype, device)
    slots = layout.views(flat)
    layout.write(slots, dense)
    counts = Exchange(channel, manifest, ReplicatedValues(dict(checksum_fields))).finish(flat, flags)
    return Reply(list(map(_like, layout.read(slots), dense)), counts, sum_with_flags, sum_with_flags)


def _like(result: Tensor, x: Tensor) -> Tensor:
    """`result` with the device and strides of `x`. A scalar owns its memory, so a log keeps no buffer."""
    if x.ndim and x.is_contiguous() and x.device == result.device:
        return result
    return torch.empty_like(x, dtype=result.dtype).copy_(result)


@functools.lru_cache(maxsize=4096)  # A deep model has several entries for each of its norm layers.
def _describe(
    call: str,
    device: torch.device,
    names: tuple[str, ...],
    handshake_fields: Pairs,
    notes: Pairs,
    traits: tuple[tuple[torch.Size, torch.dtype], ...],
    flags: int,
) -> tuple[Layout, Manifest]:
    # The slots are row-major, since ranks that compute the same shapes need not get the same strides.
    specs = [Spec.of(torch.empty(shape, dtype=dtype, device="meta")) for shape, dtype in traits]
    leaves = dict(zip(names, map(str, specs), strict=True)) | dict(handshake_fields)
    layout = Layout(specs)
    collectives = (("all_reduce", layout.size + flags + CHECKSUM_SIZE, widest_real(layout.dtypes)),)
    return layout, Manifest(call, leaves, device=device, notes=dict(notes), collectives=collectives)
