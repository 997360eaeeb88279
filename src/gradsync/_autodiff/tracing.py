"""What the compiler is doing with the caller, which must then leave out what only eager runs need."""

import contextlib
import dataclasses
import threading
from collections.abc import Iterator
from typing import Any

from gradsync._autodiff.interrupts import repair_if_interrupted
from gradsync._torch.compiler import run_while_tracing


@dataclasses.dataclass(eq=False)
class Report:
    """What the calls of one function under `gs.jit` have compiled, and why they ran parts eagerly."""

    graphs: int = 0
    eager: dict[str, str] = dataclasses.field(default_factory=dict)


class _Tracing(threading.local):
    """Not a ContextVar, which the compiler cannot read."""

    def __init__(self) -> None:
        self.in_loss = False
        self.in_whole_function = False
        """Read these two through `is_active` and `is_inlining`, which dynamo does not guard."""
        self.is_trial = False
        """An eager run is standing in for the compiled one."""
        self.applied: list[Any] = []
        """The `identity` of each `apply` that the latest graph called. Dynamo repeats that side effect."""
        self.differentiated: list[Any] = []
        """Likewise, the modules that the graph's transforms were given as their parameters."""
        self.is_jitting = False
        """A function under `gs.jit` is being called. `mode` and `report` are that call's."""
        self.mode: str | None = None
        self.report = Report()

    @property
    def is_active(self) -> bool:
        """Whether any Python that runs is being traced as part of a loss."""
        return _flag("in_loss")

    @property
    def is_inlining(self) -> bool:
        """Whether a transform that is called now becomes part of its caller's graph."""
        return _flag("in_whole_function")

    def is_between_transforms(self) -> bool:
        """Whether what dynamo traces now is the code of a function under `gs.jit`, and not a loss."""
        return self.is_jitting and not self.is_active

    def active(self) -> contextlib.AbstractContextManager[None]:
        return self._set("in_loss")

    def inlining(self) -> contextlib.AbstractContextManager[None]:
        return self._set("in_whole_function")

    def trial(self) -> contextlib.AbstractContextManager[None]:
        return self._set("is_trial")

    @contextlib.contextmanager
    def jitting(self, mode: str | None, report: Report) -> Iterator[None]:
        try:
            self.is_jitting, self.mode, self.report = True, mode, report
            yield
        finally:
            self.is_jitting, self.mode, self.report = False, None, Report()

    @contextlib.contextmanager
    def _set(self, flag: str) -> Iterator[None]:
        repair_if_interrupted(lambda: setattr(self, flag, False))
        setattr(self, flag, True)
        try:
            yield
        finally:
            setattr(self, flag, False)


tracing = _Tracing()


@run_while_tracing
def _flag(name: str) -> bool:
    """These flags change in the middle of a trace, so no guard could hold them."""
    flag: bool = getattr(tracing, name)
    return flag
