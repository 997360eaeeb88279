"""What `compile=True` is doing with the caller, which must then leave out what only eager runs need."""

import contextlib
import threading
from collections.abc import Iterator

from gradsync._autodiff.interrupts import repair_if_interrupted


class _Tracing(threading.local):
    """Not a ContextVar, which the compiler cannot read."""

    def __init__(self) -> None:
        self.is_active = False
        """A compiled function is being called, so any Python that runs is being traced."""
        self.is_trial = False
        """An eager run is standing in for the compiled one."""

    def active(self) -> contextlib.AbstractContextManager[None]:
        return self._set("is_active")

    def trial(self) -> contextlib.AbstractContextManager[None]:
        return self._set("is_trial")

    @contextlib.contextmanager
    def _set(self, flag: str) -> Iterator[None]:
        repair_if_interrupted(lambda: setattr(self, flag, False))
        setattr(self, flag, True)
        try:
            yield
        finally:
            setattr(self, flag, False)


tracing = _Tracing()
