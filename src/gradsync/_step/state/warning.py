"""Noticing that a leaf of the state differs between the ranks, though nobody said how to reduce it.

In a transform's first call each rank sends the digits of a hash of each such leaf, and their squares. The
ranks' digits are equal just when their variance is zero, so the sums give every rank the same answer. Later
calls send zeros in that place, and read nothing on the host.
"""

import weakref
from collections.abc import Hashable, Sequence

from torch import Tensor

from gradsync._errors import listing, warn
from gradsync._guard.channel import Channel
from gradsync._guard.checksum import fingerprint
from gradsync._recent import keep_recent
from gradsync._tree.scalars import vector

_DIGITS = 6  # They are hexadecimal, which keeps a sum of 65,536 squares exact in float32.
_RUNNING_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")

_checked: weakref.WeakKeyDictionary[Channel, dict[Hashable, None]] = weakref.WeakKeyDictionary()
"""For each group, the transforms and leaves that its ranks have compared."""


def is_running_statistic(path: str) -> bool:
    """Whether `path` names a buffer of a norm layer, for which the default reduction is meant."""
    return path.rpartition(".")[2] in _RUNNING_STATISTICS


class DifferenceCheck:
    """The comparison of the leaves with these `names`. Its slot has a count of ranks, digits and squares."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = tuple(names)
        self.size = 1 + 2 * _DIGITS * len(names) if names else 0

    def write(
        self, slot: Tensor, leaves: Sequence[Tensor] | None, channel: Channel, caller: Hashable
    ) -> None:
        """Fill `slot`. A rank that had no data has no `leaves` to compare."""
        if leaves is not None and self._is_due(slot, channel, caller):
            digits = [int(digit, 16) for leaf in leaves for digit in fingerprint(leaf)[:_DIGITS]]
            slot.copy_(vector([1, *digits, *(digit**2 for digit in digits)], slot.dtype, slot.device))
        elif self.size:
            slot.zero_()

    def read(self, slot: Tensor, channel: Channel, caller: Hashable) -> None:
        """Warn if the summed `slot` shows a difference."""
        if not self._is_due(slot, channel, caller):
            return
        ranks, *sums = slot.tolist()
        if ranks < 2:  # There was nothing to compare, so the next call tries again.
            return
        keep_recent(_checked.setdefault(channel, {}), (caller, self._names), None)
        totals, squares = sums[: len(sums) // 2], sums[len(sums) // 2 :]
        unequal = [place for place, total in enumerate(totals) if total**2 != ranks * squares[place]]
        if names := dict.fromkeys(self._names[place // _DIGITS] for place in unequal):
            warn(
                f"The ranks have different values for {listing(names)} in the state. By default a floating "
                "leaf becomes their mean and any other leaf rank 0's, which spoils a queue, a counter, an "
                "observer or a hidden state. Say what is meant with `reduce_state={path: how}`, where `how` "
                'is "mean", "sum", "min", "max", "first" or "local". For a queue, use `gs.all_gather` on '
                "what goes into it."
            )

    def _is_due(self, slot: Tensor, channel: Channel, caller: Hashable) -> bool:
        if not self._names or channel.size == 1 or slot.is_meta:
            return False
        return (caller, self._names) not in _checked.get(channel, ())
