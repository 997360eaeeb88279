"""The first meeting of a group's ranks, which gives them a key prefix that no earlier run has used.

A store can outlive a restart, so nothing found in it is trusted. Each rank posts a fresh random token. The
group's first rank, the leader, answers each token with its own, which is the prefix. All sign in under it.
"""

import uuid
from collections.abc import Sequence

from gradsync._errors import RankLostError, UsageError, name_ranks
from gradsync._guard.lost_ranks import PATIENCE, exited
from gradsync._guard.processes import this_process
from gradsync._guard.rank_store import RankStore
from gradsync._transport.timed_store import TimedStore


def meet(timed: TimedStore, rank: int, ranks: Sequence[int], job: RankStore | None = None) -> RankStore:
    """Wait for all of `ranks`. The whole `job`'s store, if there is one, shows those that will never come."""
    lobby, token = RankStore(timed, "gradsync", rank, ranks), uuid.uuid4().hex
    is_leader, (host, pid) = rank == ranks[0], this_process()
    prefix = token if is_leader else _ask_for_prefix(lobby, token, job)
    store = RankStore(timed, f"gradsync/{prefix}", rank, ranks, host)
    store.post("position", [0, None, {}])
    store.post("report", [0, {}])
    store.append(f"host/{host}", [rank, pid])
    store.append("signed in", rank)

    def absent() -> set[int]:
        return set(ranks).difference(store.entries("signed in"))

    def decide() -> tuple[str, int]:
        missing = absent()
        return _explain_absence(missing, store.timeout, job) if missing else "", len(ranks) - len(missing)

    answered: set[str] = set()
    for waited in store.polling(store.timeout):
        if store.outcome("meeting", 0) is not None:
            break
        if is_leader:
            for theirs in set(lobby.entries("tokens")) - answered:
                lobby.post("prefix", prefix, owner=theirs)
                answered.add(theirs)
            if not (missing := absent()) or _any_gone(missing, waited, job):
                break
    outcome = store.conclude("meeting", 0, decide, store.polling(store.timeout))
    reason, present = outcome or decide()
    if reason:
        store.linger("meeting", present)
        raise RankLostError(reason)
    return store


def refuse_shared_gpu(store: RankStore, gpu: str) -> None:
    """Raise on all ranks if two have chosen the same GPU, which `gpu` identifies across hosts."""
    owner = store.claim(f"gpu/{gpu}", store.rank)
    if owner != store.rank:
        store.claim("shared gpu", [owner, store.rank])
    store.wait_for_count("gpus", len(store.ranks), store.timeout)
    if sharing := store.claim("shared gpu"):
        store.linger("shared gpu", len(store.ranks))
        raise UsageError(
            f"{name_ranks(sharing).capitalize()} have the same GPU, which NCCL refuses. Start one rank for "
            'each GPU, use `gs.init(device="cpu")`, or share with `gs.init(backend="gloo", device="cuda")`.'
        )


def _ask_for_prefix(lobby: RankStore, token: str, job: RankStore | None) -> str:
    leader = {lobby.ranks[0]}
    lobby.append("tokens", token)
    for waited in lobby.polling(lobby.timeout):
        if prefix := lobby.claim(f"prefix/{token}"):
            return str(prefix)
        if _any_gone(leader, waited, job):
            break
    raise RankLostError(_explain_absence(leader, lobby.timeout, job))


def _any_gone(ranks: set[int], waited: float, job: RankStore | None) -> bool:
    return job is not None and waited > PATIENCE and bool(ranks & job.gone())


def _explain_absence(ranks: set[int], timeout: float, job: RankStore | None) -> str:
    if job is not None and (ended := ranks & job.gone()):
        return exited(ended)
    return (
        f"{name_ranks(ranks).capitalize()} did not arrive within {timeout:g} seconds. Check that every rank "
        "starts and makes the same calls, or raise `gs.init(timeout=...)`."
    )
