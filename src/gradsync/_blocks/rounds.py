"""The traffic of a call's blocks, one round at a time.

A *round* is one exchange, with the gather of one unit, the reduce-scatter of another's gradient, or both. It
stays in flight while the rank computes, and ends before the next exchange of any kind begins. So exchanges
never nest, and the guard predicts and checks a round as it does any other.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from gradsync._blocks.units import Unit, Units
from gradsync._collectives.shards import shard_channel
from gradsync._guard.channel import Channel
from gradsync._guard.checksum import CHECKSUM_SIZE
from gradsync._guard.manifest import Manifest
from gradsync._transport.memory import allocate
from gradsync._tree.scalars import Scalar
from gradsync._wire.exchange import Exchange, barrier_and_compare, scalars_manifest

Key: TypeAlias = tuple[str, str]
"""The row and the kind of a gradient."""
ADVICE = (
    "all ranks must run the same blocks in the same order; if the data choose among them, make the part "
    "around them a block, with `blocks=` in gs.distribute"
)
"""A mismatch quotes each rank's call, so advice that is part of one reaches all ranks."""


class Gradient(NamedTuple):
    """This rank's whole gradients for some inputs of one unit, which are to be multiplied by `factor`."""

    unit: int
    key: Key
    leaves: dict[int, Tensor]
    factor: Scalar = 1


class Rounds:
    """Sends the rounds of one call. `shards` has this rank's rows of each parameter, by position."""

    def __init__(
        self,
        units: Units,
        shards: Sequence[Tensor],
        channel: Channel,
        call: str,
        dtype: torch.dtype,
        wire_dtype: torch.dtype | None,
    ) -> None:
        self._units, self._shards, self._call = units, shards, call
        self._dtype, self._wire_dtype = dtype, wire_dtype or dtype
        self.channel, self._shard_channel = channel, shard_channel(units.placement)
        self._end: Callable[[], None] | None = None
        self.is_beginning = False
        """Whether an exchange that is about to begin is one of this object's."""
        self.whole: dict[int, list[Tensor]] = {}
        """The units that have arrived, until the caller removes them."""
        self.samples: dict[str, Tensor] = {}
        """Where several ranks hold each shard: a few elements of each gathered unit, for them to compare."""
        self._sums: dict[Key, tuple[Tensor, set[int]]] = {}
        """This rank's parts of the summed gradients, and the units that have been written there."""

    def start(self, wanted: int | None, gradient: Gradient | None) -> None:
        """End the round in flight, and start to gather the unit `wanted` and to send `gradient`."""
        self.end()
        if wanted is None and gradient is None:
            return
        sent = None if gradient is None else (gradient.unit, gradient.key)
        manifest = self._manifest(wanted, sent)
        flats: list[Tensor] = []
        if wanted is not None:
            unit = self._units.all[wanted]
            flats += unit.gather.pack([self._shards[x.position] for x in unit.leaves], manifest.device)
        if gradient is not None:
            flats.append(self._pack(gradient))
        self.is_beginning = True
        try:
            if self._shard_channel is not self.channel:  # Or ranks could wait for each other in two groups.
                barrier_and_compare(self.channel, manifest.call, {})
            exchange = Exchange(self._shard_channel, manifest)
        finally:
            self.is_beginning = False
        pending = list(map(exchange.start, flats))
        finish = exchange.finish_later()

        def end() -> None:
            results = [each.wait() for each in pending]
            finish()
            if sent is not None:
                self._add(*sent, results.pop())
            if wanted is not None:
                self._receive(wanted, results)

        self._end = end

    def end(self) -> None:
        """Wait for the round in flight, if there is one."""
        end, self._end = self._end, None
        if end is not None:
            end()

    def abandon(self) -> None:
        """Give up a round that an error has left open."""
        self._end = None
        self._shard_channel.abandon()

    def compare(
        self, place: str, numbers: Sequence[int], notes: Mapping[str, str] = {}
    ) -> list[tuple[int, ...]]:
        """Each rank's `numbers`, on the host. It raises unless all ranks are at the same `place`."""
        self.end()
        channel, width = self.channel, len(numbers)
        if not channel.has_peers:
            return [tuple(numbers)]
        call = f"{place} in {self._call} ({ADVICE})"
        manifest = _comparison(call, tuple(notes.items()), width * channel.size, channel.wire_device())
        table = [0] * (width * channel.size)
        table[width * channel.rank : width * (channel.rank + 1)] = numbers
        self.is_beginning = True
        try:
            summed = Exchange(channel, manifest).finish(scalars=table)
        finally:
            self.is_beginning = False
        if manifest.device.type != "cpu":  # Under NCCL alone, its checksum would be read late.
            channel.check_pending()
        return list(map(tuple, summed.view(-1, width).long().tolist()))

    def take_sums(self) -> dict[Key, Tensor]:
        """This rank's parts of all units' gradients, summed over the ranks that share the rows."""
        sums, self._sums = self._sums, {}
        for parts, written in sums.values():
            for number, unit in enumerate(self._units.all):
                if number not in written:
                    parts[unit.part].zero_()
        return {key: parts for key, (parts, _) in sums.items()}

    def _pack(self, gradient: Gradient) -> Tensor:
        unit = self._units.all[gradient.unit]
        flat = allocate(unit.scatter.size, self._dtype, self._units.wire_device)
        leaves = [gradient.leaves.pop(index, None) for index in unit.inputs]
        unit.scatter.write_scaled(flat, unit.scatter.views(flat), leaves, gradient.factor)
        return flat.to(self._wire_dtype)

    def _add(self, number: int, key: Key, part: Tensor) -> None:
        if key not in self._sums:
            self._sums[key] = allocate(self._units.parts_size, self._dtype, part.device), set()
        parts, written = self._sums[key]
        own = parts[self._units.all[number].part]
        (own.add_ if number in written else own.copy_)(part)
        written.add(number)

    def _receive(self, number: int, rows: list[Tensor]) -> None:
        unit = self._units.all[number]
        self.whole[number] = leaves = unit.gather.unpack(rows)
        if self._units.placement.shards < self.channel.size and unit.label not in self.samples:
            self.samples[unit.label] = _sample(unit, leaves)

    def _manifest(self, wanted: int | None, sent: tuple[int, Key] | None) -> Manifest:
        units, key = self._units, (self._call, self._wire_dtype, wanted, sent)
        if key not in units.manifests:
            words, collectives = [], []
            if wanted is not None:
                words.append(f"the gathering of {units.all[wanted].label}")
                collectives += units.all[wanted].gather.collectives
            if sent is not None:
                unit, (row, kind) = units.all[sent[0]], sent[1]
                words.append(f"the gradient of {unit.label} for {row} ({kind})")
                collectives.append(("reduce_scatter", unit.scatter.size, self._wire_dtype))
            units.manifests[key] = Manifest(
                f"{' and '.join(words)} in {self._call} ({ADVICE})",
                {"the parameters of the blocks": f"hash {units.digest}"},
                device=units.wire_device,
                collectives=(*collectives, ("all_reduce", CHECKSUM_SIZE, torch.float32)),
            )
        return units.manifests[key]


@functools.lru_cache(maxsize=256)
def _comparison(call: str, notes: tuple[tuple[str, str], ...], size: int, device: torch.device) -> Manifest:
    return scalars_manifest(call, {}, dict(notes), size, torch.float64, device)


def _sample(unit: Unit, leaves: Sequence[Tensor]) -> Tensor:
    """Elements from all shards of the unit's largest leaf, which is a trained one if it has any."""
    largest = max(range(len(leaves)), key=lambda n: (unit.leaves[n].input is not None, leaves[n].numel()))
    flat = leaves[largest].reshape(-1)
    return flat[:: len(flat) // 1024 + 1].clone()
