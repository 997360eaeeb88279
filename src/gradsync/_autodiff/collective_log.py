"""Letting code run a second time without repeating its collectives.

A checkpoint's recomputation, or a second attempt under another engine, may happen on one rank alone. So the
first run logs what each collective returned, and a later run reads the log and sends nothing.
"""

import contextlib
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

from gradsync._context import Setting
from gradsync._errors import UsageError

_T = TypeVar("_T")


class CollectiveLog:
    """The results of the collectives in one stretch of code."""

    def __init__(self) -> None:
        self._entries: list[tuple[str, Any]] = []

    def running(self) -> contextlib.AbstractContextManager[None]:
        """Enclose one run of the code. Its collectives replay the log, and extend it once it is used up."""
        return Setting(_run, _Run(self._entries, _run.get(), may_send=True))

    def replaying(self) -> contextlib.AbstractContextManager[None]:
        """Enclose a run that the other ranks need not make, so it may not go beyond the log."""
        return Setting(_run, _Run(self._entries, None, may_send=False))

    def results(self) -> list[Any]:
        """What the collectives have returned so far."""
        return [result for _, result in self._entries]


@dataclass
class _Run:
    """One run's place in a log. A checkpoint may be recomputed before its first run has ended."""

    entries: list[tuple[str, Any]]
    outer: "_Run | None"
    may_send: bool
    position: int = 0

    def next(self, call: str, send: Callable[[], Any]) -> Any:
        if self.position == len(self.entries) and self.may_send:
            self.entries.append((call, send() if self.outer is None else self.outer.next(call, send)))
        is_logged = self.position < len(self.entries)
        first_call, result = self.entries[self.position] if is_logged else ("no collective", None)
        if first_call != call:
            raise UsageError(
                f"Code that ran twice called {first_call} the first time and {call} the second. Make the "
                "same collectives on every run."
            )
        self.position += 1
        return result


_run: ContextVar[_Run | None] = ContextVar("collective_log_run", default=None)


def is_logging() -> bool:
    """Whether `send_once` keeps its results."""
    return _run.get() is not None


def send_once(call: str, send: Callable[[], _T]) -> _T:
    """`send()`, or what it returned when the enclosing code first ran. The caller must not write to it."""
    run = _run.get()
    result: _T = send() if run is None else run.next(call, send)
    return result
