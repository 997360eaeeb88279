"""The scalars that travel in the tail of a step's buffer.

    | each loss's total | two parts of each kind's count | senders | rowless pieces | used flags | tags |

A *sender* is a rank that had a piece. A *rowless* piece counts once in a plain loss, and not by its rows.
Each stopped tag has two flags: whether the rank has ever produced it, and whether this call has a loss that
stops it.
"""

from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from gradsync._collectives.averaging import split_count
from gradsync._errors import MismatchError
from gradsync._guard.channel import Channel
from gradsync._step.losses.parse import PLAIN, UNKNOWN, Kinds
from gradsync._tree.scalars import Scalar, entries


class Sums(NamedTuple):
    """The totals by loss and the counts by kind, over all ranks."""

    totals: dict[str, Scalar]
    counts: dict[str, Scalar]
    senders: Scalar


class TailScalars:
    """The scalars for these losses. `flagged` has the inputs of each row whose use the ranks must learn."""

    def __init__(self, kinds: Kinds, flagged: Mapping[str, Sequence[int]], tags: Sequence[str]) -> None:
        self._tags = tags
        self._names, self._kinds = list(kinds), sorted({*kinds.values()} - {UNKNOWN})
        self._flags = [(row, index) for row, inputs in flagged.items() for index in inputs]
        self.counts_size = 2 * len(self._kinds)
        self._first_flag = len(self._names) + self.counts_size + 2
        self.size = self._first_flag + len(self._flags) + 2 * len(tags)

    def pack(self, own: Sums, rowless: int, used: Mapping[str, Container[int]]) -> list[Scalar]:
        """This rank's scalars."""
        totals = [own.totals.get(name, 0) for name in self._names]
        flags = [index in used[row] for row, index in self._flags]
        return [*totals, *self.pack_counts(own.counts), own.senders, rowless, *flags]

    def unpack(self, summed: Tensor) -> Sums:
        *numbers, senders, _ = entries(summed[: self._first_flag])
        counts = self.unpack_counts(numbers[len(self._names) :])
        return Sums(dict(zip(self._names, numbers, strict=False)), counts, senders)

    def check_rows(self, summed: Tensor, channel: Channel) -> None:
        """Raise, on a GPU in a later call, if a plain loss has met both rows and rowless pieces."""

        def find_error(numbers: list[float]) -> MismatchError | None:
            return mixed_pieces(numbers[-1], self.unpack_counts(numbers)[PLAIN])

        if PLAIN in self._kinds:
            channel.check(summed[len(self._names) : self._first_flag], find_error)

    def unused(self, summed: Tensor, used: Mapping[str, Container[int]]) -> list[tuple[str, int]]:
        """The flagged inputs that no rank used. A rank that used them all need not wait for its device."""
        if all(index in used[row] for row, index in self._flags):
            return []
        users = summed[self._first_flag : self._first_flag + len(self._flags)].tolist()
        return [flag for flag, count in zip(self._flags, users, strict=True) if not count]

    def pack_tags(self, produced: Container[str], needed: Container[str]) -> list[Scalar]:
        return [tag in tags for tag in self._tags for tags in (produced, needed)]

    def missing_tags(self, summed: Tensor, produced: set[str]) -> list[str]:
        """The needed tags that no rank has produced. The peers' join `produced`, which spares later reads."""
        if produced.issuperset(self._tags) or summed.is_meta:
            return []
        flags = summed[self.size - 2 * len(self._tags) :].tolist()
        produced.update(tag for tag, producers in zip(self._tags, flags[::2], strict=True) if producers)
        return [
            tag for tag, users in zip(self._tags, flags[1::2], strict=True) if users and tag not in produced
        ]

    def pack_counts(self, counts: Mapping[str, Scalar]) -> list[Scalar]:
        return [part for kind in self._kinds for part in split_count(counts.get(kind, 0))]

    def unpack_counts(self, parts: Sequence[Scalar]) -> dict[str, Scalar]:
        return {kind: parts[2 * n] + parts[2 * n + 1] for n, kind in enumerate(self._kinds)}


def mixed_pieces(rowless: Scalar, plain_count: Scalar) -> MismatchError | None:
    """The error for a plain loss whose count has both rows and `rowless` pieces in it."""
    if not 0 < rowless < plain_count:
        return None
    return MismatchError(
        "A plain loss weighs a piece of gs.Microbatches by its rows, but this call also has a whole batch, "
        "or a piece whose tensors share no first dimension, which counts once. Return "
        "`gs.Mean.of(loss, rows)`, or pass pieces with rows on every rank."
    )
