"""Predicting a group's next exchange from the ones before it. See the note in `handshake.py`.

The prediction is whatever came `period` exchanges ago. While that is right, a call only adds to the history.
When it is wrong, the period becomes the distance to the longest earlier match of the history's end. A cycle
is therefore learned whatever it repeats inside, since only a whole round matches for long.
"""

from dataclasses import dataclass

from gradsync._guard.manifest import DIGEST_SIZE, Manifest
from gradsync._recent import keep_recent

_WINDOW = 32768 * DIGEST_SIZE
"""The bytes of history that are searched. Two rounds of a cycle must fit."""
_NEW_MANIFESTS, _RECURRING_MANIFESTS = 256, 4096


@dataclass
class _Known:
    manifest: Manifest
    visits: int = 0


class ExchangeHistory:
    """The exchanges that a group has made. It is the same on every rank, and so is its prediction.

    That is what makes it safe to skip the handshake: all ranks that meet the prediction send the same
    layout, and a rank that does not meet it knows exactly what they are sending.
    """

    def __init__(self) -> None:
        self.predicted: Manifest | None = None
        self._digests = bytearray()
        self._period = DIGEST_SIZE  # In bytes of `_digests`.
        # Only manifests that came back get the large table, so that ever new shapes take little memory.
        self._new: dict[bytes, _Known] = {}
        self._recurring: dict[bytes, _Known] = {}

    def visits(self, manifest: Manifest) -> int:
        """How often this exchange has been made."""
        known = self._find(manifest.digest)
        return known.visits if known else 0

    def record(self, manifest: Manifest) -> None:
        digest, digests = manifest.digest, self._digests
        if (known := self._find(digest)) is None:
            known = _Known(manifest)
            if digest in digests:
                keep_recent(self._recurring, digest, known, _RECURRING_MANIFESTS)
            else:
                keep_recent(self._new, digest, known, _NEW_MANIFESTS)
        known.visits += 1
        was_due = digests.startswith(digest, -self._period)
        digests += digest
        if not was_due:
            self._period = _distance_to_longest_match(digests[-_WINDOW:])
        if len(digests) > 2 * _WINDOW:
            del digests[:-_WINDOW]
        start = len(digests) - self._period
        due = self._find(bytes(digests[start : start + DIGEST_SIZE]))
        self.predicted = due.manifest if due else None

    def _find(self, digest: bytes) -> _Known | None:
        return self._new.get(digest) or self._recurring.get(digest)


def _distance_to_longest_match(digests: bytearray) -> int:
    """How far back the longest repeat of the end of `digests` lies; one exchange if nothing repeats.

    Among equals it takes the earliest, which has the most history after it to follow.
    """
    matched, start, step = 0, 0, DIGEST_SIZE
    is_growing = True  # The step doubles until a search fails, and then halves.
    while step >= DIGEST_SIZE:
        found = digests.find(digests[-(matched + step) :], 0, -DIGEST_SIZE)
        if found >= 0:
            matched, start = matched + step, found
        is_growing = is_growing and found >= 0
        step = step * 2 if is_growing else step // 2
    return len(digests) - matched - start if matched else DIGEST_SIZE
