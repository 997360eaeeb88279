"""Adding up the losses of a call's pieces on one rank."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gradsync._collectives.averaging import average
from gradsync._errors import UsageError, listing
from gradsync._step.arguments.call import Piece
from gradsync._step.forward import Forward
from gradsync._step.losses.parse import ALL_ABSENT, PLAIN, UNKNOWN, Kinds, Losses, resolve, with_empty_means
from gradsync._step.planning.tail import mixed_pieces
from gradsync._step.state.applied import Applied
from gradsync._tree.scalars import Scalar
from gradsync._tree.structure import Structure, Tree


class Result(NamedTuple):
    """A finished call. A row lacks the inputs that got no gradient."""

    kinds: Kinds
    values: dict[str, Tensor]
    rows: dict[str, dict[int, Tensor]]
    state: Tree
    senders: Scalar
    """It is 0 if no rank had a piece."""
    missing_tags: Sequence[str]
    """The tags that a loss of this call stops, and that no rank has ever produced."""


class Accumulator:
    """This rank's totals and counts over its pieces so far, and the state after the latest."""

    def __init__(self, state: Tree, dtype: torch.dtype) -> None:
        self.state, self._dtype = state, dtype
        self.pieces = 0
        self.rowless = 0
        """How many pieces count once each in a plain loss, and not by their rows."""
        self.kinds: Kinds = {ALL_ABSENT: UNKNOWN}
        self.structure: Structure | None = None
        self.totals: dict[str, Scalar] = {}
        self.counts: dict[str, Scalar] = {}
        self.aux: list[Tree] = []
        self.tags: set[str] = set()
        self.applied: list[Applied] = []

    def add(self, forward: Forward, piece: Piece) -> None:
        losses = forward.losses
        self._merge_kinds(losses.kinds, losses.structure)
        self.pieces += 1
        self.rowless += piece.rows is None
        self.state = forward.state
        self.aux.append(forward.aux)
        self.tags |= forward.tags
        self.applied += [run for run in forward.applied if run not in self.applied]
        for kind, count in losses.counts.items():
            if isinstance(count, Tensor):  # Integers stay exact however large their sum grows.
                count = self._widen(count) if count.is_floating_point() else count.long()
            _increase(self.counts, kind, count)
        for name, value in losses.values.items():
            if value is not None and not losses.counts_nothing(losses.kinds[name]):
                _increase(self.totals, name, self._total(value, losses, losses.kinds[name]))

    def kinds_with(self, others: Iterable[Kinds]) -> Kinds:
        """This rank's kinds, with each `None` replaced by what `others` have in its place."""
        if UNKNOWN not in self.kinds.values():
            return self.kinds
        return with_empty_means(resolve(self.kinds, others), self.counts)

    def check_rows(self) -> None:
        """Raise if this rank's pieces are a mix. A call with peers checks the sums over the ranks instead."""
        if PLAIN in self.kinds.values() and (error := mixed_pieces(self.rowless, self.counts[PLAIN])):
            raise error

    def _total(self, value: Scalar, losses: Losses, kind: str) -> Scalar:
        count = losses.counts[kind]
        if isinstance(value, Tensor):
            value = self._widen(value)
        elif isinstance(count, Tensor):
            value = self._widen(count.new_zeros(())) + value
        total = value if kind in losses.summed else value * count
        # A piece that counts nothing may be NaN, which multiplying by 0 would not remove.
        return torch.where(count != 0, total, 0) if isinstance(count, Tensor) else total

    def _widen(self, x: Tensor) -> Tensor:
        dtype = torch.float32 if x.is_mps else self._dtype  # MPS has no float64.
        return x.to(torch.promote_types(x.dtype, dtype))

    def _merge_kinds(self, kinds: Kinds, structure: Structure) -> None:
        if not self.pieces:
            self.kinds, self.structure = kinds, structure
            return
        before, now = resolve(self.kinds, [kinds]), resolve(kinds, [self.kinds])
        if before != now:
            odd = [name for name in {**before, **now} if before.get(name) != now.get(name)]
            raise UsageError(
                f"Micro-batches disagree on {listing(odd)}: {before.get(odd[0], 'absent')} at first, "
                f"{now.get(odd[0], 'absent')} in piece {self.pieces}. Return the same losses, of the same "
                "kind, for every piece, with None for one that is absent."
            )
        self.kinds = now
        if now.keys() == kinds.keys():
            self.structure = structure


def mean_values(
    kinds: Kinds,
    totals: Mapping[str, Scalar],
    counts: Mapping[str, Scalar],
    dtype: torch.dtype,
    device: torch.device,
) -> dict[str, Tensor]:
    """Each loss's value as users get it: a 0-d tensor that owns its memory."""
    means = {name: average(totals.get(name, 0.0), counts.get(kind, 0)) for name, kind in kinds.items()}
    return {
        name: x.to(dtype) if isinstance(x, Tensor) else torch.scalar_tensor(x, dtype=dtype, device=device)
        for name, x in means.items()
    }


def _increase(sums: dict[str, Scalar], key: str, amount: Scalar) -> None:
    sums[key] = sums[key] + amount if key in sums else amount
