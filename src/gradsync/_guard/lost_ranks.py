"""Finding out which rank is lost, once a wait has failed."""

import contextlib
from collections.abc import Iterator, Sequence

import torch.distributed as dist

from gradsync._errors import RankLostError, name_ranks
from gradsync._guard.rank_store import RankStore, polling

_SECONDS_TO_ANSWER = 3
_ADVICE = "Look at its output for the cause. If it ran out of data first, loop over `gs.lockstep(loader)`."


def is_called(board: RankStore) -> bool:
    """Whether some rank has begun a roll call, which every waiting rank must answer."""
    return board.store.check(["roll call"])


def find_lost_ranks(board: RankStore, call: int, waited: float) -> RankLostError:
    """Have the ranks that are still there speak up, and name the others."""
    board.store.set("roll call", "")
    board.post("timed out", waited >= board.timeout)
    for _ in polling(_SECONDS_TO_ANSWER):
        gone = board.gone(board.peers)  # First: a rank may answer, and then leave.
        answers = board.read("timed out", board.ranks)
        silent = [rank for rank in board.peers if rank not in answers]
        if set(silent) <= set(gone) or board.has_given_up():
            break

    positions = board.read("at", silent)
    late = [rank for rank in silent if rank not in positions or positions[rank][0] < call]
    if ended := [rank for rank in silent if rank in gone]:
        reason = exited(ended)
    elif late and any(answers.values()):
        reason = (
            f"{name_ranks(late).capitalize()} did not arrive at synced call {call} within {board.timeout:g} "
            "seconds: it is stuck, has died, or skipped the call. Every rank must make the same calls; if it "
            "is only slow, raise `gs.init(timeout=...)`."
        )
    elif silent:
        # A rank that reached the call would have answered. One that did not may only be busy.
        reason = exited([rank for rank in silent if rank not in late] or silent)
    else:
        reason = (
            f"Synced call {call} failed or timed out, though every rank is still running. Check the network, "
            "and that the ranks call `torch.distributed`'s own collectives in the same order."
        )
    return board.give_up(reason, list(answers))


def exited(ranks: Sequence[int]) -> str:
    return f"{name_ranks(ranks).capitalize()} exited or was killed while the others were syncing. {_ADVICE}"


@contextlib.contextmanager
def needing_the_store() -> Iterator[None]:
    """Turn a failure of the store into the loss of the rank that hosts it."""
    try:
        yield
    except dist.DistError as error:
        raise RankLostError(
            f"Rank 0 or its launcher exited or was killed: the job's store is gone. {_ADVICE}"
        ) from error
