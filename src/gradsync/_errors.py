"""The errors that gradsync raises, and the phrases that their messages share."""

import difflib
import itertools
from collections.abc import Iterable


class GradSyncError(RuntimeError):
    """Base of gradsync's own errors. The message names the thing at fault and the fix."""


class UsageError(GradSyncError):
    """An argument, or what `fn` did or returned, is not something that gradsync can work with."""


class MismatchError(GradSyncError):
    """Ranks disagree on a structure, on an option, or on which call they are making."""


class ReplicaError(GradSyncError):
    """Values that must be the same on every rank, such as the parameters, are not."""


class RankLostError(GradSyncError):
    """A rank exited, was killed, or did not arrive within the timeout."""


class GradSyncWarning(UserWarning):
    """Something makes the program slower than it need be. The results are right all the same."""


class Quoted(str):
    """A name that is already quoted, so `listing` adds no quotes."""

    __repr__ = str.__str__


def listing(names: Iterable[object], limit: int = 8) -> str:
    """`'a', 'b' and 'c'`, cut short after `limit` names."""
    words = [repr(name) for name in names]
    if len(words) > limit:
        words[limit:] = [f"{len(words) - limit} more"]
    if len(words) < 2:
        return words[0] if words else "nothing"
    return f"{', '.join(words[:-1])} and {words[-1]}"


def did_you_mean(name: str, candidates: Iterable[str]) -> str:
    """A sentence, with its leading space, that suggests the nearest candidate; empty if none is near."""
    nearest = difflib.get_close_matches(name, list(candidates), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def name_ranks(ranks: Iterable[int]) -> str:
    """`rank 2`, or `ranks 0, 2-5`."""
    ordered = sorted(ranks)
    spans = []
    for _, pairs in itertools.groupby(enumerate(ordered), lambda pair: pair[1] - pair[0]):
        run = [rank for _, rank in pairs]
        spans.append(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}")
    return f"{'rank' if len(ordered) == 1 else 'ranks'} {', '.join(spans)}"
