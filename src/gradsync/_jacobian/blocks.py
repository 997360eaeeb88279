"""A Jacobian as a few dense blocks, so that the work on it grows with its size and not with its leaves."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gradsync._torch.func import func_level
from gradsync._tree.distributed import Placement, sharding_of
from gradsync._tree.leaves import Spec, memory_order
from gradsync._tree.scalars import is_known_zero

_FLOAT32_RANGE = 1e30


class Block(NamedTuple):
    """Leaves of one dtype that the same losses reach, and that lie end to end in each of those rows."""

    rows: tuple[int, ...]
    vectors: list[Tensor]
    """For each of `rows`, a 1-D view across all the leaves."""
    leaves: list[tuple[int, Spec, int]]
    """Each leaf's index in the tree, the spec of this rank's part, and where that starts in a vector."""
    sharding: Placement | None
    """The placement of the leaves, if other ranks hold the rest of them."""

    def combine(self, weights: Sequence[float | Tensor]) -> Iterator[tuple[int, Tensor]]:
        """Each leaf's index and weighted sum. The number 0 leaves a row out."""
        first = self.vectors[0]
        terms = [
            (weights[row], vector)
            for row, vector in zip(self.rows, self.vectors, strict=True)
            if not is_known_zero(weights[row])
        ]
        total = _weighted_sum(terms).to(first.dtype) if terms else torch.zeros_like(first)
        for index, spec, start in self.leaves:
            yield index, total.as_strided(spec.shape, spec.strides, start)


def _weighted_sum(terms: Sequence[tuple[float | Tensor, Tensor]]) -> Tensor:
    """A new vector, summed in single precision at least, and in double if a weight needs the range."""
    sizes = [abs(weight) for weight, _ in terms if not isinstance(weight, Tensor)]
    extreme = any(size > _FLOAT32_RANGE or size < 1 / _FLOAT32_RANGE for size in sizes)
    weight, vector = terms[0]
    total = vector.to(torch.promote_types(vector.dtype, torch.float64 if extreme else torch.float32)) * weight
    for weight, vector in terms[1:]:
        if isinstance(weight, Tensor):
            total.addcmul_(vector, weight)
        else:
            total.add_(vector, alpha=weight)
    return total


@dataclasses.dataclass
class _Run:
    """A block that is still growing."""

    rows: tuple[int, ...]
    first: list[Tensor]
    sharding: Placement | None
    addresses: list[int]
    capacity: int
    """The number of elements up to the nearest end of a storage; 0 if the run cannot grow."""
    size: int = 0
    leaves: list[tuple[int, Spec, int]] = dataclasses.field(default_factory=list)

    def continues_with(self, addresses: list[int], size: int) -> bool:
        used = self.size * self.first[0].itemsize
        return self.size + size <= self.capacity and addresses == [start + used for start in self.addresses]

    def block(self) -> Block:
        if len(self.leaves) > 1:
            vectors = [entry.as_strided((self.size,), (1,)) for entry in self.first]
        else:
            spec = self.leaves[0][1]
            order = memory_order(spec.strides)
            vectors = [entry.permute(order).reshape(-1).to(spec.dtype) for entry in self.first]
        return Block(self.rows, vectors, self.leaves, self.sharding)


def find_blocks(
    rows: Sequence[Sequence[Tensor | None]], specs: Sequence[Spec | None], order: Sequence[int]
) -> list[Block]:
    """Blocks that cover this rank's `rows`. Only an entry that departs from its spec is copied.

    Leaves join a block in this `order`, which should be the one in which a step's buffer holds them.
    """
    wrapped = func_level() > 0
    runs: list[_Run] = []
    latest: dict[object, _Run] = {}
    for index in order:
        spec, column = specs[index], [row[index] for row in rows]
        present = tuple(row for row, entry in enumerate(column) if entry is not None)
        if spec is None or not present:
            continue
        sharding = sharding_of(spec.placement)
        if spec.placement:
            spec = spec.local
        entries = [entry for entry in column if entry is not None]
        plain = not wrapped and all(_is_plain_memory(entry, spec) for entry in entries)
        addresses = [entry.data_ptr() for entry in entries] if plain else []
        size, kind = math.prod(spec.shape), (present, spec.dtype, spec.device, sharding)
        run = latest.get(kind)
        if run is None or not plain or not run.continues_with(addresses, size):
            capacity = min(map(_elements_left, entries)) if plain else 0
            run = latest[kind] = _Run(present, entries, sharding, addresses, capacity)
            runs.append(run)
        run.leaves.append((index, spec, run.size))
        run.size += size
    return [run.block() for run in runs]


def _is_plain_memory(entry: Tensor, spec: Spec) -> bool:
    """Whether a view of the storage under `entry` is as good as `entry`."""
    return (
        type(entry) is Tensor
        and entry.dtype is spec.dtype
        and entry.stride() == spec.strides
        and not (entry.requires_grad or entry.is_conj() or 0 in spec.shape)
    )


def _elements_left(entry: Tensor) -> int:
    """The number of elements from the start of `entry` to the end of its storage."""
    return entry.untyped_storage().nbytes() // entry.itemsize - int(entry.storage_offset())
