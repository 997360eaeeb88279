"""Letting code run a second time without repeating its collectives.

A checkpoint's recomputation, or a second attempt under another engine, may happen on one rank alone. So the
first run logs what each collective returned, and a later run reads the log and sends nothing.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar

from torch import Tensor

from gradsync._errors import UsageError


class CollectiveLog:
    """The results of the collectives in one stretch of code."""

    def __init__(self) -> None:
        self._entries: list[tuple[str, list[Tensor]]] = []
        self._position = 0

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Enclose one run of the code. Its collectives replay the log, and extend it once it is used up."""
        self._position = 0
        token = _logs.set((*_logs.get(), self))
        try:
            yield
        finally:
            _logs.reset(token)

    def _next(self, call: str, send: Callable[[], list[Tensor]]) -> list[Tensor]:
        if self._position == len(self._entries):
            self._entries.append((call, send()))
        first_call, results = self._entries[self._position]
        if first_call != call:
            raise UsageError(
                f"Code that ran twice called {first_call} the first time and {call} the second. Make the "
                "same collectives on every run."
            )
        self._position += 1
        return results


_logs: ContextVar[tuple[CollectiveLog, ...]] = ContextVar("collective_logs", default=())


def send_once(call: str, send: Callable[[], list[Tensor]]) -> list[Tensor]:
    """`send()`, or what it returned when the enclosing code first ran. The caller must not write to it."""

    def through(logs: tuple[CollectiveLog, ...]) -> list[Tensor]:
        return logs[-1]._next(call, lambda: through(logs[:-1])) if logs else send()

    return through(_logs.get())
