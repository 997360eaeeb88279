"""Which parameters of a call's modules travel together.

A *unit* is what one gather brings and one reduce-scatter takes away: a block, or a run of small ones, for
each of which a collective would cost more than its memory is worth.
"""

import math
from collections.abc import Container, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradsync._collectives.shards import is_shared_by, shard_channel
from gradsync._guard.channel import Channel
from gradsync._guard.manifest import Manifest, digest
from gradsync._recent import keep_recent
from gradsync._torch.dtensor import specs_of
from gradsync._torch.modules import named_tensors
from gradsync._transport.world import Group
from gradsync._tree.blocks import blocks_of
from gradsync._tree.distributed import Placement, is_distributed, sharding_of
from gradsync._tree.leaves import Spec
from gradsync._tree.modules import PassedModule
from gradsync._tree.structure import join
from gradsync._wire.gather_shards import GatherLayout
from gradsync._wire.layout import ShardedLayout, runs

_MIN_UNIT_BYTES = 2**20
_known: dict[Hashable, "Units | None"] = {}


class Leaf(NamedTuple):
    """A parameter of a block."""

    position: int
    """Its place among the distributed parameters of the call's modules."""
    name: str
    spec: Spec
    like: Tensor
    """A meta tensor of its shape and dtype."""
    block: str
    input: int | None
    """Its place among the inputs, if it is differentiated."""


class Unit(NamedTuple):
    label: str
    leaves: Sequence[Leaf]
    gather: GatherLayout
    inputs: Sequence[int]
    scatter: ShardedLayout
    """The layout of the gradients of `inputs`."""
    part: slice
    """Where this rank's part of their sum lies among those of all units."""


class Units:
    """The units of some `blocks`, which all have one `placement` and device. It holds no parameter."""

    def __init__(self, blocks: Sequence[Sequence[Leaf]], placement: Placement) -> None:
        self.placement, self.blocks = placement, len(blocks)
        self.device = blocks[0][0].spec.device
        self.wire_device = shard_channel(placement).wire_device(self.device)
        self.all: list[Unit] = []
        self.parts_size = 0
        merged = [[leaf for block in run for leaf in block] for run in runs(blocks, _bytes, _MIN_UNIT_BYTES)]
        if _bytes(merged[-1]) < _MIN_UNIT_BYTES:
            merged[-2:] = [[leaf for run in merged[-2:] for leaf in run]]
        for leaves in merged:
            self._add(leaves)
        self.sizes = list(map(_bytes, merged))
        """The bytes of each unit, whole."""
        self.unit_of = {index: number for number, unit in enumerate(self.all) for index in unit.inputs}
        """The unit of each input that is in one."""
        described = [(x.name, str(x.spec), x.input is None) for unit in self.all for x in unit.leaves]
        self.digest = digest([described, [unit.label for unit in self.all]]).hex()
        self.manifests: dict[object, Manifest] = {}

    def _add(self, leaves: Sequence[Leaf]) -> None:
        label = " to ".join(dict.fromkeys([repr(leaves[0].block), repr(leaves[-1].block)]))
        shards = self.placement.shards
        gather = GatherLayout([x.name for x in leaves], [x.spec for x in leaves], shards)
        trained = {x.input: x.spec for x in leaves if x.input is not None}
        scatter = ShardedLayout(trained.values(), shards)
        part = slice(self.parts_size, self.parts_size + scatter.part_size)
        self.all.append(Unit(label, leaves, gather, list(trained), scatter, part))
        self.parts_size = part.stop


def find_units(
    modules: Sequence[PassedModule],
    parameters: Sequence[tuple[str, Tensor]],
    inputs: Mapping[int, int],
    local: Container[int],
    group: Group,
) -> Units | None:
    """The units of the distributed `parameters` of `modules`, if some are in blocks.

    `inputs` has the place of each differentiated parameter by its id, and `local` the ids of those that are
    not gathered. One is in none if it is complex, if blocks share it, or if its mesh lacks a rank of `group`.
    """
    owners: dict[int, str | None] = {}
    for number, passed in enumerate(modules):
        for name, block in blocks_of(passed.module):
            label = join(passed.path, name) + (f" of module {number + 1}" if number else "")
            for x in named_tensors(block)[0].values():
                if is_distributed(x) and id(x) not in local:
                    owners[id(x)] = None if id(x) in owners else label
    if not owners:
        return None
    tensors: list[Any] = [x for _, x in parameters]
    traits = tuple([(name, owners.get(id(x)), inputs.get(id(x))) for name, x in parameters])
    # Meshes over different process groups may compare equal, so their ids tell them apart.
    key = traits, tuple(specs_of(tensors)), tuple([id(x.device_mesh) for x in tensors]), group
    if key not in _known:
        keep_recent(_known, key, _units(list(map(Spec.of, tensors)), traits, group), 32)
    return _known[key]


def _units(
    specs: Sequence[Spec], traits: Sequence[tuple[str, str | None, int | None]], group: Group
) -> Units | None:
    blocks: dict[str, list[Leaf]] = {}
    first: tuple[Placement, Channel, torch.device] | None = None
    for position, (spec, (name, block, index)) in enumerate(zip(specs, traits, strict=True)):
        placement = sharding_of(spec.placement)
        if block is None or placement is None or spec.dtype.is_complex or not is_shared_by(placement, group):
            continue
        found = placement, shard_channel(placement), spec.device
        if found == (first := first or found):
            like = torch.empty(spec.shape, dtype=spec.dtype, device="meta")
            blocks.setdefault(block, []).append(Leaf(position, name, spec, like, block, index))
    return None if first is None else Units(list(blocks.values()), first[0])


def _bytes(block: Sequence[Leaf]) -> int:
    return sum(math.prod(x.spec.shape) * x.spec.dtype.itemsize for x in block)
