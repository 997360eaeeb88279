"""Leaving no trace of a call that was interrupted.

Ctrl-C can land on any line, even inside a `finally` block or an `__exit__`, so no clean-up is sure to run.
After any exception, the outermost transform therefore repairs from outside what its call may have changed.
"""

import contextlib
import contextvars
import traceback
from collections.abc import Callable
from typing import TypeAlias, TypeVar

from gradsync._torch.thread_state import thread_state_restorer

_T = TypeVar("_T")
Repairs: TypeAlias = list[Callable[[], object]]
_repairs: contextvars.ContextVar[Repairs | None] = contextvars.ContextVar("repairs", default=None)


def repair_if_interrupted(repair: Callable[[], object]) -> None:
    """Call this before changing something. `repair` undoes the change, and must be safe to run twice."""
    if (repairs := _repairs.get()) is not None:
        repairs.append(repair)


def run_with_repairs(call: Callable[[], _T]) -> _T:
    """`call()`. If it raises, the next call finds torch and the modules as this one found them."""
    if _repairs.get() is not None:
        return call()
    variables = contextvars.copy_context()
    repairs: Repairs = [thread_state_restorer()]
    try:
        _repairs.set(repairs)
        result = call()
        _repairs.set(None)
    except BaseException as error:
        _finish_generators(error)
        for repair in reversed(repairs):
            repair()
        _restore_variables(variables)
        raise
    return result


def _finish_generators(error: BaseException) -> None:
    """The traceback keeps alive the generators of unfinished `with` blocks, and so delays their clean-up.

    A notebook may let go of it in the middle of a later call, so it is made to let go of them now.
    """
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_globals is vars(contextlib):
            frame.clear()


def _restore_variables(before: contextvars.Context) -> None:
    for variable in contextvars.copy_context():
        with contextlib.suppress(LookupError):  # It had no value, and has no default.
            variable.set(before.run(variable.get))
