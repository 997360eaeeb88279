"""Whole tensors from the shards of distributed ones."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from gradsync._guard.channel import Channel
from gradsync._guard.checksum import CHECKSUM_SIZE
from gradsync._guard.manifest import Manifest
from gradsync._tree.leaves import Spec
from gradsync._wire.exchange import Exchange
from gradsync._wire.layout import padded

_LARGE_BYTES = 2**20  # A leaf of this size travels alone, so that it arrives where it will stay.
_split_copy: Any = torch.split_with_sizes_copy  # Its annotation lacks the result.


class GatherLayout:
    """Which leaves share an all-gather, in an order that does not depend on that of a dict's keys."""

    def __init__(self, names: Sequence[str], specs: Sequence[Spec], ranks: int) -> None:
        self._specs, self._ranks = specs, ranks
        self._rows = [math.ceil(spec.shape[0] / ranks) for spec in specs]
        groups: dict[object, list[int]] = {}
        for index in sorted(range(len(names)), key=names.__getitem__):
            is_large = math.prod(specs[index].shape) * specs[index].dtype.itemsize >= _LARGE_BYTES
            groups.setdefault(index if is_large else specs[index].dtype, []).append(index)
        self._groups = [
            (group, [self._rows[index] * math.prod(specs[index].shape[1:]) for index in group])
            for group in groups.values()
        ]
        self.collectives = [
            ("all_gather", sum(sizes), specs[group[0]].dtype) for group, sizes in self._groups
        ]

    def pack(self, shards: Sequence[Tensor], device: torch.device) -> Iterator[Tensor]:
        """What this rank sends in each all-gather."""
        for group, _ in self._groups:
            parts = [padded(shards[index], self._rows[index]).reshape(-1) for index in group]
            yield (torch.cat(parts) if parts[1:] else parts[0]).to(device)

    def unpack(self, results: list[Tensor]) -> list[Tensor]:
        """The whole leaves. It empties `results`, so that each is freed once it has been read."""
        whole = {}
        for group, sizes in self._groups:
            parts = _split_copy(results.pop(0), sizes, 1) if sizes[1:] else [results.pop(0)]
            for index, part in zip(group, parts, strict=True):
                (rows, *rest), device = self._specs[index].shape, self._specs[index].device
                leaf = part.view(self._ranks * self._rows[index], *rest)
                whole[index] = (leaf if leaf.shape[0] == rows else leaf[:rows]).to(device)
        return [whole[index] for index in range(len(whole))]


def gather_shards(
    channel: Channel, call: str, names: Sequence[str], specs: Sequence[Spec], shards: Sequence[Tensor]
) -> list[Tensor]:
    """Each leaf in full. `specs` are global, and `shards` has this rank's rows. It is one exchange."""
    device = channel.wire_device(specs[0].device)
    layout, manifest = _describe(call, tuple(names), tuple(specs), channel.size, device)
    exchange = Exchange(channel, manifest)
    try:
        pending = list(map(exchange.start, layout.pack(shards, device)))
    except BaseException:
        channel.abandon()
        raise
    whole = layout.unpack([pending.pop(0).wait() for _ in layout.collectives])
    exchange.finish()
    return whole


@functools.lru_cache(maxsize=32)
def _describe(
    call: str, names: tuple[str, ...], specs: tuple[Spec, ...], ranks: int, device: torch.device
) -> tuple[GatherLayout, Manifest]:
    layout = GatherLayout(names, specs, ranks)
    collectives = (*layout.collectives, ("all_reduce", CHECKSUM_SIZE, torch.float32))
    leaves = dict(zip(names, map(str, specs), strict=True))
    return layout, Manifest(call, leaves, device=device, collectives=collectives)
