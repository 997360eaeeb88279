"""Whole tensors from the shards of distributed ones."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from gradsync._guard.channel import Channel
from gradsync._guard.checksum import CHECKSUM_SIZE
from gradsync._guard.manifest import Manifest
from gradsync._tree.leaves import Spec
from gradsync._wire.exchange import Exchange
from gradsync._wire.layout import padded

_LARGE_BYTES = 2**20  # A leaf of this size travels alone, so that it arrives where it will stay.


def gather_shards(
    channel: Channel, call: str, names: Sequence[str], specs: Sequence[Spec], shards: Sequence[Tensor]
) -> list[Tensor]:
    """Each leaf in full. `specs` are global, and `shards` has this rank's rows. It is one exchange."""
    device = channel.wire_device(specs[0].device)
    groups, manifest = _describe(call, tuple(names), tuple(specs), channel.size, device)
    exchange, pending = Exchange(channel, manifest), []
    try:
        for group in groups:
            parts = [padded(shards[index], _rows(specs[index], channel.size)).reshape(-1) for index in group]
            pending.append(exchange.start((torch.cat(parts) if parts[1:] else parts[0]).to(manifest.device)))
    except BaseException:
        channel.abandon()
        raise
    whole = {}
    for group in groups:
        sizes = [_part_size(specs[index], channel.size) for index in group]
        for index, columns in zip(group, pending.pop(0).wait().split(sizes, 1), strict=True):
            shape, rows = specs[index].shape, channel.size * _rows(specs[index], channel.size)
            whole[index] = columns.contiguous().view(rows, *shape[1:])[: shape[0]].to(specs[index].device)
    exchange.finish()
    return [whole[index] for index in range(len(specs))]


def _rows(spec: Spec, ranks: int) -> int:
    return math.ceil(spec.shape[0] / ranks)


def _part_size(spec: Spec, ranks: int) -> int:
    return _rows(spec, ranks) * math.prod(spec.shape[1:])


@functools.lru_cache(maxsize=32)
def _describe(
    call: str, names: tuple[str, ...], specs: tuple[Spec, ...], ranks: int, device: torch.device
) -> tuple[list[list[int]], Manifest]:
    """Which leaves travel together, in an order that does not depend on that of a dict's keys."""
    groups: dict[object, list[int]] = {}
    for index in sorted(range(len(names)), key=names.__getitem__):
        is_large = math.prod(specs[index].shape) * specs[index].dtype.itemsize >= _LARGE_BYTES
        groups.setdefault(index if is_large else specs[index].dtype, []).append(index)
    gathers = [
        ("all_gather", sum(_part_size(specs[index], ranks) for index in group), specs[group[0]].dtype)
        for group in groups.values()
    ]
    collectives = (*gathers, ("all_reduce", CHECKSUM_SIZE, torch.float32))
    leaves = dict(zip(names, map(str, specs), strict=True))
    return list(groups.values()), Manifest(call, leaves, device=device, collectives=collectives)
