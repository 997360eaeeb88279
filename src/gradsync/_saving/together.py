"""Work that may fail on some ranks only, such as writing a file, and must then raise on all."""

from collections.abc import Callable
from typing import TypeVar

from gradsync._collectives.all_gather import gather_values
from gradsync._errors import GradSyncError, UsageError, name_ranks
from gradsync._transport.world import Group

_T = TypeVar("_T")


def together(work: Callable[[], _T], group: Group, call: str, failure: str) -> _T:
    """`work()`, once every rank has done its own. `failure` says what an outside error means."""
    report, cause = None, None
    try:
        result = work()
    except Exception as error:
        cause = error
        report = (True, str(error)) if isinstance(error, UsageError) else (False, _explain(error))
    reports = gather_values(report, group, call)
    first = next(filter(None, reports), None)
    if first is None:
        return result
    is_usage_error, message = first
    ranks = [rank for rank, theirs in enumerate(reports) if theirs == first]
    where = "" if len(ranks) == len(reports) else f"On {name_ranks(ranks)}: "
    raise (
        UsageError(where + message) if is_usage_error else GradSyncError(f"{call} {failure} {where}{message}")
    ) from cause


def _explain(error: BaseException) -> str:
    """torch reports a full disk as a failed assertion, with the system's error as its context."""
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, OSError):
        cause = cause.__context__
    return f"{type(cause or error).__name__}: {cause or error}"
