"""The first meeting of a group's ranks, which gives them a board that no earlier run has written on.

A store can outlive a restart, so nothing found in it is trusted. Each rank posts a fresh secret, and the
first rank repeats them all. A rank that sees its own secret there signs in under the first rank's.
"""

import uuid
from collections.abc import Sequence

from torch.distributed import Store  # type: ignore[attr-defined]

from gradsync._errors import RankLostError, name_ranks
from gradsync._guard.lost_ranks import exited
from gradsync._guard.rank_store import RankStore, polling, this_process


def meet(store: Store, rank: int, ranks: Sequence[int], timeout: float, job: RankStore | None) -> RankStore:
    """Wait for all of `ranks`. The whole `job`'s board, if there is one, shows those that will never come."""
    lobby, leader = RankStore(store, "gradsync", rank, ranks, timeout), ranks[0]
    secret = uuid.uuid4().hex
    lobby.post("secret", secret)
    board, waiting, ended = None, [leader], list[int]()
    for waited in polling(timeout):
        ended = job.gone(waiting) if job is not None and waited > 0.5 else []
        if rank == leader:
            lobby.post("welcome", lobby.read("secret", ranks))
        if board is None:
            welcome = lobby.read("welcome", [leader]).get(leader, {})
            if welcome.get(str(rank)) == secret:
                board, waiting = (
                    RankStore(lobby.store, welcome[str(leader)], rank, ranks, timeout),
                    list(ranks),
                )
                board.post("process", this_process())
        if board is not None:
            board.processes = {**board.processes, **board.read("process", waiting)}
            waiting = [other for other in waiting if other not in board.processes]
            if board.has_given_up():
                break
            if not waiting:
                return board
        if ended := [other for other in ended if other in waiting]:
            break
    reason = exited(ended) if ended else _absent(waiting, timeout)
    raise RankLostError(reason) if board is None else board.give_up(reason, list(board.processes))


def _absent(ranks: Sequence[int], timeout: float) -> str:
    return (
        f"{name_ranks(ranks).capitalize()} did not arrive within {timeout:g} seconds. Check that every rank "
        "starts and makes the same calls, or raise `gs.init(timeout=...)`."
    )
