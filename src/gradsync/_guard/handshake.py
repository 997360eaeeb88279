"""Agreeing on an exchange through the store, before any buffer is sent.

[Note: keeping ranks in step]

Buffers of different sizes must never meet: gloo aborts the process, and NCCL hangs or returns wrong numbers.
A round trip to the store before every step would be too slow, so the ranks predict, and check afterwards.

- An *exchange* is the collectives of one synced call. `call` is its number, from 1.
- Its *manifest* describes it: the function, the leaves, and the size and dtype of each collective.
- The *prediction* is the manifest that the group's history suggests next. It is the same on every rank.
- A *follower* is a rank whose manifest is the predicted one. It starts its collectives at once.
- Any other rank makes an *offer*, a hash of its manifest, and waits for all its peers: the *handshake*. If
  all offer the same, they go on. If not, they raise, after sending zeros in the predicted layout to release
  the followers.
- The *checksum* travels in the last all-reduce of every exchange. Those zeros spoil it, so the followers
  raise too. It also covers options and a sample of the replicas.
- A rank's *position* in the store is its call, its offer and its notes. A follower *announces* its call, with
  no offer, only if it may be kept waiting: if its collective ends, no rank was left in a handshake.
- *Notes* are the names and kinds of the losses. A rank that cannot write its manifest alone, because a loss
  is `None` or it has no micro-batches, first *asks* for its peers' notes, and then makes an offer.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

from gradsync._guard.lost_ranks import PATIENCE, find_lost_ranks, lost_rank_search_has_begun
from gradsync._guard.rank_store import RankStore

Notes: TypeAlias = Mapping[str, str]
_ASKING = "?"


class Outcome(NamedTuple):
    is_agreed: bool
    has_followers: bool


class Handshake:
    """One rank's side of the protocol. While it waits for slow peers it calls `watch`, which may raise."""

    def __init__(self, store: RankStore) -> None:
        self.store = store
        self._announced = 0

    def announce(self, call: int) -> None:
        """Let the peers know that this rank has reached `call`."""
        if call > self._announced:
            self._post(call, None, {})

    def ask(self, call: int, notes: Notes, predicted: Notes, watch: Callable[[], None]) -> list[Notes]:
        """The distinct notes of all ranks, in the order of the ranks. The caller must then `offer`."""

        def decide() -> list[Notes]:
            positions = self._gather(call, watch, accept_asking=True)
            found = [predicted if offer is None else theirs for offer, theirs in positions]
            return list({json.dumps(each): each for each in found}.values())

        self._post(call, _ASKING, notes)
        return list(self.store.conclude("notes", call, decide, self._polling(call, watch)))

    def offer(
        self, call: int, offer: str, notes: Notes, predicted: str | None, watch: Callable[[], None]
    ) -> Outcome:
        """Wait for all ranks to reach `call`. A follower counts as having made the `predicted` offer."""

        def decide() -> Outcome:
            offers = {theirs for theirs, _ in self._gather(call, watch, accept_asking=False)}
            return Outcome({theirs or predicted for theirs in offers} == {offer}, None in offers)

        self._post(call, offer, notes)
        return Outcome(*self.store.conclude("handshake", call, decide, self._polling(call, watch)))

    def _post(self, call: int, offer: str | None, notes: Notes) -> None:
        self._announced = call
        self.store.post("position", [call, offer, dict(notes)])

    def _gather(self, call: int, watch: Callable[[], None], accept_asking: bool) -> list[Any]:
        """Each rank's offer and notes. A rank that is past `call` followed, since the others wait for us."""
        found = {}
        waiting = list(self.store.ranks)
        for _ in self._polling(call, watch):
            for rank, (reached, offer, notes) in self.store.read("position", waiting).items():
                if reached > call:
                    found[rank] = None, notes
                elif reached == call and (accept_asking or offer != _ASKING):
                    found[rank] = offer, notes
            if not (waiting := [rank for rank in waiting if rank not in found]):
                break
        return [found[rank] for rank in self.store.ranks]

    def _polling(self, call: int, watch: Callable[[], None]) -> Iterator[None]:
        """Yield for each look at the store, and raise once a rank is lost or the time is up."""
        store, checked = self.store, 0.0
        for waited in store.polling(store.timeout):
            is_lost = False
            if waited > checked + PATIENCE:
                checked = waited
                watch()
                is_lost = (
                    lost_rank_search_has_begun(store)
                    or store.has_entries("left")
                    or bool(store.dead_neighbours())
                )
            yield  # One more look, since a peer may have finished its part just before it left.
            if is_lost:
                break
        raise find_lost_ranks(store, call, waited)
