"""What earlier calls have shown about one loss function."""

from collections.abc import Hashable

from gradsync._autodiff.engines import Engine
from gradsync._autodiff.ownership import Ownership, WarnOnce
from gradsync._recent import keep_recent

_WATCH_PERIOD = 101  # A prime, so that it comes to every phase of what fn does on every n-th step.


class EngineHistory:
    """The engine and the finished checks of one function. It is cached with that function's plans."""

    def __init__(self, engine: str) -> None:
        self.is_automatic = engine == "auto"
        self.engine: Engine = "autograd" if engine == "autograd" else "func"
        """The engine that the next call starts with."""
        self.reason = ""
        """Why `engine="auto"` left torch.func, as `step.explain` shows it."""
        self.passed: dict[Hashable, None] = {}
        """The graphs that have passed the checks, known by their size and their losses."""
        self.uses_other_generators = False
        """Whether fn has drawn from Python's or NumPy's generator, whose states are slow to save."""
        self._runs_until_watch, self._events = 0, Ownership.events
        self.warnings = WarnOnce()

    def begin_run(self) -> bool:
        """Count a run that is about to start, and return whether to follow each of its operators.

        That is so for the first run, after a change to the graph or the modules, and then at intervals.
        """
        if self._events != Ownership.events:
            self._runs_until_watch, self._events, self.passed = 0, Ownership.events, {}
        self._runs_until_watch -= 1
        return self._runs_until_watch < 0

    def note_watched(self) -> None:
        """A watched run has got to its end."""
        self._runs_until_watch = _WATCH_PERIOD - 1

    def note_passed(self, graph: Hashable) -> None:
        """A new graph has passed the checks."""
        keep_recent(self.passed, graph, None, 64)
        # A function whose graph is always new, such as an adaptive solver, must not always be watched.
        if len(self.passed) <= 8:
            self._runs_until_watch = 0
