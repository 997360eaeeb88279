"""A group's keys in the job's store, through which its ranks talk outside the order of collectives.

Traffic stays linear in the number of ranks, because only one rank ever reads what all have posted. For each
question the first rank to ask becomes the *coordinator*: it reads, decides and publishes a short outcome,
while the others poll for that. Keys are overwritten, so the store does not grow with the steps.
"""

import contextlib
import functools
import json
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from gradsync._errors import RankLostError
from gradsync._guard.processes import has_ended
from gradsync._transport.timed_store import TimedStore

_SECONDS_TO_LINGER = 3
_POLLS_A_SECOND = 20_000
"""The most that all ranks together ask of the store."""


class RankStore:
    """The keys under `prefix`, which hold JSON. `ranks` are the members' global ranks, `rank` among them."""

    def __init__(
        self, store: TimedStore, prefix: str, rank: int, ranks: Sequence[int], host: str = ""
    ) -> None:
        self._store, self.prefix, self.host = store, prefix, host
        self.rank, self.ranks, self.timeout = rank, tuple(ranks), store.timeout

    def polling(self, seconds: float) -> Iterator[float]:
        """Yield the time waited so far, ever more slowly, until `seconds` have passed."""
        start = time.monotonic()
        while True:
            waited = time.monotonic() - start
            yield waited
            if waited > seconds:
                return
            time.sleep(len(self.ranks) / _POLLS_A_SECOND + min(0.1, waited / 10))

    def post(self, topic: str, value: Any, owner: int | str | None = None) -> None:
        """Overwrite the value of `owner`, by default this rank, without waiting for a reply."""
        key, text = f"{self.prefix}/{topic}/{self.rank if owner is None else owner}", json.dumps(value)
        self._store.send(lambda store: store.set(key, text))

    def read(self, topic: str, ranks: Sequence[int]) -> dict[int, Any]:
        """What each of `ranks` last posted. All of them must have posted on `topic`."""
        keys = [f"{self.prefix}/{topic}/{rank}" for rank in ranks]
        texts = self._store.request(lambda store: store.multi_get(keys)) if keys else []
        return dict(zip(ranks, map(json.loads, texts), strict=True))

    def claim(self, key: str, value: Any = None, replacing: Any = ...) -> Any:
        """Set `key` if it has no value, or has the value `replacing`. Returns the value that it then has."""
        old, new = "" if replacing is ... else json.dumps(replacing), json.dumps(value)
        return json.loads(
            self._store.request(lambda store: store.compare_set(f"{self.prefix}/{key}", old, new))
        )

    def append(self, topic: str, entry: Any) -> None:
        """Add `entry` to a list that all ranks share."""
        key, line = f"{self.prefix}/{topic}", json.dumps(entry) + "\n"
        self._store.request(lambda store: store.append(key, line))  # type: ignore[attr-defined]

    def has_entries(self, topic: str) -> bool:
        return bool(self._store.request(lambda store: store.check([f"{self.prefix}/{topic}"])))

    def entries(self, topic: str) -> list[Any]:
        if not self.has_entries(topic):
            return []
        lines = self._store.request(lambda store: store.get(f"{self.prefix}/{topic}")).splitlines()
        return list(map(json.loads, lines))

    def conclude(self, topic: str, call: int, decide: Callable[[], Any], polls: Iterable[object]) -> Any:
        """The outcome that all ranks share: what `decide` returned on the coordinator.

        The other ranks look for it once for each item of `polls`, and get `None` if those run out.
        """
        key, mine = f"{topic}/coordinator", [call, self.rank]
        held = self.claim(key, mine)
        while held[0] < call:
            held = self.claim(key, mine, replacing=held)
        if held == mine:
            outcome = decide()
            self.post(topic, [call, outcome], owner="outcome")
            return outcome
        return next((found for _ in polls if (found := self.outcome(topic, call)) is not None), None)

    def outcome(self, topic: str, call: int) -> Any:
        """What the coordinator has published, or `None`."""
        published = self.claim(f"{topic}/outcome")
        return published[1] if published and published[0] == call else None

    def wait_for_count(self, topic: str, count: int, seconds: float) -> bool:
        """Whether `count` ranks, this one included, get here within `seconds`. A topic serves once."""
        key = f"{self.prefix}/{topic}/count"
        self._store.send(lambda store: store.add(key, 1))
        return any(
            self._store.request(lambda store: store.add(key, 0)) >= count for _ in self.polling(seconds)
        )

    def linger(self, topic: str, count: int) -> None:
        """Give `count` ranks time to read an outcome, since the store may end when this rank exits."""
        with contextlib.suppress(RankLostError):
            self.wait_for_count(topic, count, _SECONDS_TO_LINGER)

    def all_get_here(self, topic: str, seconds: float) -> bool:
        """Whether all ranks get here within `seconds` of the first. All that ask get the same answer."""

        def decide() -> int:
            for _ in self.polling(seconds):
                if (present := len(self.entries(topic))) == len(self.ranks):
                    break
            return present

        self.append(topic, self.rank)
        present = self.conclude(topic, 0, decide, self.polling(2 * seconds)) or 0
        self.linger(topic, present)
        return bool(present == len(self.ranks))

    def leave(self) -> None:
        """Say that this rank is exiting. From here on it waits only briefly for the store."""
        self._store.timeout = _SECONDS_TO_LINGER
        self.append("left", self.rank)

    def dead_neighbours(self) -> list[int]:
        """The members on this host whose processes have ended."""
        return [rank for rank, pid in self._neighbours if has_ended(pid)]

    def gone(self) -> set[int]:
        """The members that are known to have ended: they said so, or they ran on this host."""
        return {*self.entries("left"), *self.dead_neighbours()}

    @functools.cached_property
    def _neighbours(self) -> list[tuple[int, int]]:
        return self.entries(f"host/{self.host}") if self.host else []
