"""Agreeing on an exchange through the store, before any buffer is reduced.

A rank that does not meet the group's prediction posts the call's number with an offer, and waits until every
peer has posted that number. A peer that posts it without an offer has gone on with the predicted exchange.
Such a peer need not post unless its collective keeps it waiting: if that ends, no rank was left behind.
"""

from collections.abc import Callable, Mapping
from typing import TypeAlias

from gradsync._guard.lost_ranks import find_lost_ranks, is_called
from gradsync._guard.rank_store import RankStore, polling

Notes: TypeAlias = Mapping[str, str]
PATIENCE = 0.5
"""How many seconds a rank waits before it looks for a reason to stop waiting."""
_UNSURE = "?"


class Handshake:
    """One rank's side of the protocol. While it waits for slow peers it calls `watch`, which may raise."""

    def __init__(self, board: RankStore) -> None:
        self.board = board
        # Two are enough: a peer can be through one handshake and in the next, but no further without us.
        self._offers: list[tuple[int, str]] = []
        self._announced = 0

    def announce(self, call: int) -> None:
        """Let the peers know that this rank has reached `call`."""
        if call != self._announced:
            self._post(call)

    def _post(self, call: int) -> None:
        self._announced = call
        self.board.post("at", (call, self._offers))

    def has_asked(self, call: int) -> bool:
        return (call, _UNSURE) in self._offers

    def ask(self, call: int, notes: Notes, predicted: Notes, watch: Callable[[], None]) -> list[Notes]:
        """Every rank's notes for this call, by rank. The caller must then shake hands on it."""
        offers = self.shake_hands(call, _UNSURE, notes, watch)
        found = self.board.read("notes", [rank for rank, offer in offers.items() if offer is not None])
        found[self.board.rank] = notes
        return [found.get(rank, predicted) for rank in self.board.ranks]

    def shake_hands(
        self, call: int, offer: str, notes: Notes, watch: Callable[[], None]
    ) -> dict[int, str | None]:
        """Each peer's offer for this call; `None` for a peer that follows the prediction."""
        self._offers = [*[old for old in self._offers if old[0] != call][-1:], (call, offer)]
        self.board.post("notes", dict(notes))
        self._post(call)
        found: dict[int, str | None] = {}
        waiting = self.board.peers
        for waited in polling(self.board.timeout):
            gone = self.board.gone(waiting) if waited > PATIENCE else []  # First: it may post, then leave.
            for rank, (number, offers) in self.board.read("at", waiting).items():
                theirs = dict(offers).get(call)
                if number >= call and (theirs != _UNSURE or offer == _UNSURE):
                    found[rank] = theirs
            waiting = [rank for rank in waiting if rank not in found]
            if not waiting:
                return found
            if waited > PATIENCE:
                watch()
                if set(gone).intersection(waiting) or is_called(self.board):
                    break
        raise find_lost_ranks(self.board, call, waited)
