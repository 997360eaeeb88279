"""The scalars that travel in the tail of a step's buffer.

    | each loss's total | two parts of each kind's count | senders | senders by rows | used flags |

A *sender* is a rank that had a piece. It weighs *by rows* if `gs.Microbatches.split` made its pieces.
"""

from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gradsync._collectives.averaging import split_count
from gradsync._errors import MismatchError
from gradsync._step.losses.parse import PLAIN, UNKNOWN, Kinds
from gradsync._tree.scalars import Scalar, entries


class Sums(NamedTuple):
    """The totals by loss and the counts by kind, over all ranks."""

    totals: dict[str, Scalar]
    counts: dict[str, Scalar]
    senders: Scalar


class TailScalars:
    """The scalars for these losses. `flagged` has the inputs of each row whose use the ranks must learn."""

    def __init__(self, kinds: Kinds, flagged: Mapping[str, Sequence[int]]) -> None:
        self._names, self._kinds = list(kinds), sorted({*kinds.values()} - {UNKNOWN})
        self._flags = [(row, index) for row, inputs in flagged.items() for index in inputs]
        self.counts_size = 2 * len(self._kinds)
        self._first_flag = len(self._names) + self.counts_size + 2
        self.size = self._first_flag + len(self._flags)

    def pack(self, own: Sums, is_by_rows: bool, used: Mapping[str, Container[int]]) -> list[Scalar]:
        """This rank's scalars."""
        totals = [own.totals.get(name, 0) for name in self._names]
        flags = [index in used[row] for row, index in self._flags]
        return [*totals, *self.pack_counts(own.counts), own.senders, own.senders * is_by_rows, *flags]

    def unpack(self, summed: Tensor) -> Sums:
        *numbers, senders, by_rows = entries(summed[: self._first_flag])
        counts = self.unpack_counts(numbers[len(self._names) :])
        if PLAIN in counts:
            counts[PLAIN] = _checked_plain_count(counts[PLAIN], senders, by_rows)
        return Sums(dict(zip(self._names, numbers, strict=False)), counts, senders)

    def unused(self, summed: Tensor, used: Mapping[str, Container[int]]) -> list[tuple[str, int]]:
        """The flagged inputs that no rank used. A rank that used them all need not wait for its device."""
        if all(index in used[row] for row, index in self._flags):
            return []
        users = summed[self._first_flag :].tolist()
        return [flag for flag, count in zip(self._flags, users, strict=True) if not count]

    def pack_counts(self, counts: Mapping[str, Scalar]) -> list[Scalar]:
        return [part for kind in self._kinds for part in split_count(counts.get(kind, 0))]

    def unpack_counts(self, parts: Sequence[Scalar]) -> dict[str, Scalar]:
        return {kind: parts[2 * n] + parts[2 * n + 1] for n, kind in enumerate(self._kinds)}


def _checked_plain_count(count: Scalar, senders: Scalar, by_rows: Scalar) -> Scalar:
    is_mixed = (by_rows > 0) & (by_rows < senders)
    if isinstance(is_mixed, Tensor):  # Raising would mean waiting for the device, so the results are NaN.
        return torch.where(is_mixed, torch.nan, count)
    if is_mixed:
        raise MismatchError(
            "Some ranks passed `gs.Microbatches.split`, which weighs a plain loss by rows, and others did "
            "not. Use it on every rank (n may differ, and may be 1), or return a gs.Mean."
        )
    return count
