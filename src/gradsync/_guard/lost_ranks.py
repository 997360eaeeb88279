"""Finding out which rank is lost, once a wait has failed.

The rank whose wait failed answers first. Every waiting rank looks for answers now and then, and adds its own.
The ranks that stay silent are the suspects, and their last positions show what became of them.
"""

from collections.abc import Callable, Iterable

from gradsync._errors import RankLostError, name_ranks
from gradsync._guard.rank_store import RankStore

PATIENCE = 0.5
"""How many seconds a rank waits before it looks for a reason to stop waiting."""
_SECONDS_TO_ANSWER = 3


def lost_rank_search_has_begun(store: RankStore) -> bool:
    return store.has_entries("answers")


def find_lost_ranks(store: RankStore, call: int, waited: float) -> RankLostError:
    """Begin or join the search. Its outcome holds for all ranks, even those that come later."""
    timed_out = waited > 0.9 * store.timeout  # The back end's clock starts a little before ours.
    store.append("answers", [store.rank, timed_out, store.dead_neighbours()])
    return _conclude(store, lambda: _take_roll(store, call))


def give_up_after_interrupt(store: RankStore) -> RankLostError:
    """End the group, because this rank cannot know how far its peers think that it has got."""

    def decide() -> tuple[str, int]:
        store.append("answers", [store.rank, False, []])  # This ends the peers' waits.
        reason = (
            f"Rank {store.rank} was interrupted in the middle of a synced call and then made another, so the "
            "ranks are out of step for good. Let an interrupt end the job, or have its handler set a flag "
            "that the ranks combine between steps with `gs.all_sum`."
        )
        return reason, len(store.ranks)

    return _conclude(store, decide)


def exited(ranks: Iterable[int]) -> str:
    return (
        f"{name_ranks(ranks).capitalize()} exited or was killed while the others were syncing. Look at its "
        "output for the cause. If it ran out of data first, loop over `gs.lockstep(loader)`."
    )


def _conclude(store: RankStore, decide: Callable[[], tuple[str, int]]) -> RankLostError:
    outcome = store.conclude("lost ranks", 0, decide, store.polling(5 * _SECONDS_TO_ANSWER))
    reason, present = outcome or decide()  # The coordinator may be lost as well.
    store.linger("lost ranks", present)
    return RankLostError(reason)


def _take_roll(store: RankStore, call: int) -> tuple[str, int]:
    """The reason for the failure, and how many ranks answered."""
    for _ in store.polling(_SECONDS_TO_ANSWER):
        gone = store.gone()  # Read first, since a rank may answer and then leave.
        answers = store.entries("answers")
        gone.update(rank for _, _, dead in answers for rank in dead)
        silent = set(store.ranks).difference(rank for rank, _, _ in answers)
        if silent <= gone:
            break

    late = {rank for rank, (reached, _, _) in store.read("position", list(silent)).items() if reached < call}
    if silent & gone:
        reason = exited(silent & gone)
    elif late and any(timed_out for _, timed_out, _ in answers):
        reason = (
            f"{name_ranks(late).capitalize()} did not arrive at synced call {call} within {store.timeout:g} "
            "seconds: it is stuck, has died, or skipped the call. Every rank must make the same calls; if it "
            "is only slow, raise `gs.init(timeout=...)`."
        )
    elif silent:
        # A rank that reached the call would have answered. One that did not may only be busy.
        reason = exited(silent - late or silent)
    else:
        reason = (
            f"Synced call {call} failed or timed out, though every rank is still running. Check the network, "
            "and that the ranks call `torch.distributed`'s own collectives in the same order."
        )
    return reason, len(answers)
