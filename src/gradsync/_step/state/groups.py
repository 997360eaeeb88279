"""Reducing the state by sums alone.

Leaves with the same reduction, dtype and device form a *group*, which is handled as one flat vector. So the
number of operators does not grow with the number of leaves. Each reduction says what a rank sends, and how
the sums of that become the new state.
"""

import abc
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradsync._collectives.averaging import average
from gradsync._torch.clones import clone_each
from gradsync._tree.leaves import Spec
from gradsync._tree.scalars import Scalar


class Contribution(NamedTuple):
    """One rank's side of a group."""

    new: Tensor
    """The new leaves, as a flat vector."""
    old: Sequence[Any]
    """The leaves that the call was given at the same paths; `None` where it had none."""
    rank: int
    has_data: bool
    """Whether the rank had a piece of the batch."""


class StateReducer(abc.ABC):
    """Leaves that are reduced alike. They are all scalars, or none is."""

    def __init__(self, specs: Sequence[Spec], ranks: int) -> None:
        self.specs, self.ranks = specs, ranks
        self.dtype, self.device = specs[0].dtype, specs[0].device
        self.sizes = [math.prod(spec.shape) for spec in specs]
        self.size = sum(self.sizes)

    @abc.abstractmethod
    def wire(self) -> list[tuple[tuple[int, ...], torch.dtype]]:
        """The shape and dtype of each tensor that a rank sends."""

    @abc.abstractmethod
    def send(self, mine: Contribution) -> list[Tensor | None]:
        """What this rank adds to each sum. `None` stands for zeros."""

    @abc.abstractmethod
    def receive(self, sums: Sequence[Tensor], own: Tensor, senders: Scalar) -> Tensor:
        """The new vector. `own` is this rank's, and `senders` the number of ranks that had data."""

    def wire_specs(self) -> list[Spec]:
        return [Spec.of(torch.empty(shape, dtype=dtype, device="meta")) for shape, dtype in self.wire()]

    def join(self, leaves: Sequence[Tensor]) -> Tensor:
        if not self.specs[0].shape:
            return torch.stack(list(leaves))
        return torch.cat([x if x.ndim == 1 else x.reshape(-1) for x in leaves])

    def split(self, vector: Tensor) -> list[Tensor]:
        """The leaves in `vector`. Each owns its memory, so keeping one keeps no buffer alive."""
        vector = vector.to(self.device, self.dtype)
        if not self.specs[0].shape:
            return clone_each(vector.unbind())
        parts = vector.split_with_sizes(self.sizes)
        flat = iter(
            clone_each([x for x, spec in zip(parts, self.specs, strict=True) if len(spec.shape) == 1])
        )
        return [
            next(flat) if len(spec.shape) == 1 else spec.empty().copy_(x.view(spec.shape))
            for x, spec in zip(parts, self.specs, strict=True)
        ]

    @property
    def wide_dtype(self) -> torch.dtype:
        """The dtype in which sums of this group are exact, or round no more than single precision does."""
        is_inexact = self.dtype.is_floating_point or self.dtype.is_complex
        return torch.promote_types(self.dtype, torch.float32) if is_inexact else torch.int64


class MeanGroup(StateReducer):
    """The mean over the ranks that had data.

    Averaging equal numbers may round them. So a flag travels with each leaf, and a leaf that no rank changed
    is kept as it is.
    """

    def wire(self) -> list[tuple[tuple[int, ...], torch.dtype]]:
        return [((self.size,), self.wide_dtype), ((len(self.specs),), torch.float32)]

    def send(self, mine: Contribution) -> list[Tensor | None]:
        if not mine.has_data:
            return [None, None]
        # NaN stands for an old leaf that cannot be compared, which then counts as changed.
        old = self.join(
            [
                x if _fits(x, spec) else spec.empty().fill_(torch.nan)
                for x, spec in zip(mine.old, self.specs, strict=True)
            ]
        )
        changed = (mine.new != old) & ~(mine.new.isnan() & old.isnan())
        if len(self.specs) == 1:
            return [mine.new, changed.any()[None]]
        flags = torch.zeros(len(self.specs), dtype=torch.float32, device=self.device)
        return [mine.new, flags.index_add_(0, self._leaf_numbers, changed.float())]

    def receive(self, sums: Sequence[Tensor], own: Tensor, senders: Scalar) -> Tensor:
        total, flags = sums
        changed = flags != 0 if len(self.specs) == 1 else (flags != 0).index_select(0, self._leaf_numbers)
        return torch.where(changed, average(total, senders), own)

    @functools.cached_property
    def _leaf_numbers(self) -> Tensor:
        """For each element of the vector, the number of its leaf."""
        sizes = torch.tensor(self.sizes, dtype=torch.int32, device="cpu")
        return torch.repeat_interleave(sizes).to(self.device)


class SumGroup(StateReducer):
    """The old value plus every rank's change. Rank 0 sends its new value, and the others their changes."""

    def wire(self) -> list[tuple[tuple[int, ...], torch.dtype]]:
        return [((self.size,), self.wide_dtype)]

    def send(self, mine: Contribution) -> list[Tensor | None]:
        new = mine.new.to(self.wide_dtype)
        if mine.rank == 0:
            return [new]
        old = self.join(
            [
                x if _fits(x, spec) else spec.empty().copy_(x)
                for x, spec in zip(mine.old, self.specs, strict=True)
            ]
        )
        # An infinity that stayed as it was has not changed by NaN.
        return [torch.where(mine.new == old, 0, new - old.to(self.wide_dtype))]

    def receive(self, sums: Sequence[Tensor], own: Tensor, senders: Scalar) -> Tensor:
        return sums[0]


class FirstGroup(StateReducer):
    """Rank 0's value. The others send zeros."""

    def wire(self) -> list[tuple[tuple[int, ...], torch.dtype]]:
        return [((self.size,), self.dtype)]

    def send(self, mine: Contribution) -> list[Tensor | None]:
        return [mine.new if mine.rank == 0 else None]

    def receive(self, sums: Sequence[Tensor], own: Tensor, senders: Scalar) -> Tensor:
        return sums[0]


class ExtremeGroup(StateReducer):
    """The least or greatest value among the ranks that had data. Each fills its own row of a table."""

    def __init__(self, specs: Sequence[Spec], ranks: int, *, greatest: bool) -> None:
        super().__init__(specs, ranks)
        self._extreme = torch.amax if greatest else torch.amin
        self._opposite = torch.amin if greatest else torch.amax

    def wire(self) -> list[tuple[tuple[int, ...], torch.dtype]]:
        return [((self.ranks, self.size), self.dtype), ((self.ranks, 1), torch.bool)]

    def send(self, mine: Contribution) -> list[Tensor | None]:
        if not mine.has_data:
            return [None, None]
        is_mine = torch.arange(self.ranks, device=self.device)[:, None] == mine.rank
        return [torch.where(is_mine, mine.new, mine.new.new_zeros(())), is_mine]

    def receive(self, sums: Sequence[Tensor], own: Tensor, senders: Scalar) -> Tensor:
        table, is_filled = sums[0], sums[1] != 0
        # An empty row takes the opposite extreme, which cannot win.
        extreme = self._extreme(torch.where(is_filled, table, self._opposite(table, 0)), 0)
        return torch.where(is_filled.any(), extreme, own)


GROUPS: dict[str, Callable[[Sequence[Spec], int], StateReducer]] = {
    "mean": MeanGroup,
    "sum": SumGroup,
    "first": FirstGroup,
    "min": functools.partial(ExtremeGroup, greatest=False),
    "max": functools.partial(ExtremeGroup, greatest=True),
}


def _fits(leaf: Any, spec: Spec) -> bool:
    if not isinstance(leaf, Tensor):
        return False
    return leaf.shape == spec.shape and leaf.dtype == spec.dtype and leaf.device == spec.device
