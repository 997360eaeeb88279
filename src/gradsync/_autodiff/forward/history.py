"""What earlier calls have shown about one loss function."""

from collections.abc import Hashable

from gradsync._autodiff.engines import Engine


class EngineHistory:
    """The engine of one function, which is cached with that function's plans. See `fallback.py`."""

    def __init__(self, engine: str, has_modules: bool) -> None:
        self.engine: Engine = (
            "func" if engine == "func" or (engine == "auto" and not has_modules) else "autograd"
        )
        """The engine that the next call starts with."""
        self.may_fall_back = engine == "auto" and self.engine == "func"
        self.reason = "a module is among the arguments" if engine == "auto" and has_modules else ""
        """Why `engine="auto"` does not use torch.func, as `step.explain` shows it."""
        self.needs_trial = True
        """Whether the next run under torch.func is a trial."""
        self.graphs: set[Hashable] = set()
        """The graphs that torch.func has recorded, known by their size."""
        self.reentering: dict[str, bool] = {}
        """What `Accumulation` has learnt of the `autograd.Function`s."""
        self.linear_functions: set[str] = set()
        """The `autograd.Function`s that are known to add no gradient of their own."""

    def leave_func(self, reason: str) -> None:
        self.engine, self.may_fall_back, self.reason = "autograd", False, reason
