"""Predicting a group's next exchange from the ones before it."""

from gradsync._guard.manifest import Manifest
from gradsync._recent import keep_recent


class History:
    """The exchanges that a group has made. It is the same on every rank, and so is its prediction.

    That is what makes it safe to skip the handshake: all ranks that meet the prediction send the same
    layout, and a rank that does not meet it knows exactly what they are sending.
    """

    def __init__(self) -> None:
        self._last: Manifest | None = None
        self._repeats = 0
        self._turns: dict[tuple[str, int], Manifest] = {}
        self._visits: dict[str, int] = {}

    def predict(self) -> Manifest | None:
        """The last exchange again, unless another one followed it when it had last run this many times."""
        return self._last and self._turns.get((self._last.digest, self._repeats), self._last)

    def visits(self, manifest: Manifest) -> int:
        """How often this exchange has been made."""
        return self._visits.get(manifest.digest, 0)

    def record(self, manifest: Manifest) -> None:
        last = self._last
        if last is not None and last.digest == manifest.digest:
            self._turns.pop((last.digest, self._repeats), None)
            self._repeats += 1
        else:
            if last is not None:
                keep_recent(self._turns, (last.digest, self._repeats), manifest)
            self._last, self._repeats = manifest, 1
        keep_recent(self._visits, manifest.digest, self.visits(manifest) + 1)
