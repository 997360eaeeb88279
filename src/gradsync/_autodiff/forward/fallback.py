"""Choosing the engine for a run of a loss function.

[Note: engine="auto"]
A function of trees runs under torch.func. If that refuses it, it runs again under plain autograd, which its
later calls then start with. The second run draws the same random numbers, and its collectives return their
logged results, so one rank may fall back alone. Only the outermost transform decides.

Running twice is right only if the first run leaves no other trace. So a function's first run, and the one
after each new graph, is a *trial*: a `Snapshot` holds all that the function can reach, and a `Probe` refuses
the calls that torch.func allows but might get wrong. A function stays with torch.func only if its trial
changed nothing. One that can reach something which cannot be restored, such as an iterator, gets no trial,
and runs once, under plain autograd.
"""

import traceback
from collections.abc import Callable

from torch import nn

from gradsync._autodiff.collective_log import CollectiveLog
from gradsync._autodiff.forward.audit import check_unwritten
from gradsync._autodiff.forward.history import EngineHistory
from gradsync._autodiff.forward.run import ForwardRun, Task
from gradsync._autodiff.forward.snapshot import Snapshot
from gradsync._autodiff.generators import generator_states, set_generators
from gradsync._autodiff.refusals import Refusal, reason_to_leave_func, refusing_torch_collectives
from gradsync._autodiff.scope import is_nested
from gradsync._errors import UsageError


def run_forward(task: Task, history: EngineHistory) -> ForwardRun:
    """Run `task` under the engine that suits it."""
    if not history.may_fall_back:
        return ForwardRun(task, history, history.engine)
    if is_nested():  # Plain autograd joins an enclosing torch.func by itself.
        return ForwardRun(task, history, "autograd")
    attempts = _Attempts(task, history)
    outcome = attempts.trial() if history.needs_trial else attempts.steady()
    if isinstance(outcome, ForwardRun):
        return outcome
    with attempts.log.running():
        run = ForwardRun(task, history, "autograd")
    history.leave_func(outcome)
    return run


class _Attempts:
    """The runs of one task under torch.func. Each gives a finished run, or the reason why it was undone."""

    def __init__(self, task: Task, history: EngineHistory) -> None:
        self._task, self._history, self.log = task, history, CollectiveLog()
        self._generators = generator_states(task.inputs[0].device)

    def trial(self) -> ForwardRun | str:
        snapshot = Snapshot(self._task.fn, self._task.batch())

        def save(module: nn.Module) -> None:
            snapshot.add(module)
            if snapshot.obstacle:
                raise Refusal(snapshot.obstacle)

        outcome = snapshot.obstacle or self._run(save, is_probed=True)
        if isinstance(outcome, str):
            snapshot.restore()
        else:
            outcome.afterwards = lambda: self._conclude(snapshot.change())
        return outcome

    def _conclude(self, change: str) -> None:
        self._history.needs_trial = False
        if change:
            self._history.leave_func(f"fn changes {change}, and so could not be run twice")

    def steady(self) -> ForwardRun | str:
        outcome = self._run()
        if isinstance(outcome, ForwardRun):
            return outcome
        # Nothing was saved. Repeating the refused run shows whether it has left a trace.
        snapshot = Snapshot(self._task.fn, self._task.batch())
        if not snapshot.obstacle and isinstance(again := self._run(snapshot.add), ForwardRun):
            with again.differentiating():  # This ends its scope.
                pass
        if trace := snapshot.obstacle or ((change := snapshot.change()) and f"fn changes {change}"):
            snapshot.restore()
            self._history.leave_func(outcome)
            raise UsageError(
                f"{outcome}, and fn cannot be run again under plain autograd, since {trace}. Pass "
                '`engine="autograd"`, or pass a module in place of its tree. Either runs fn once.'
            )
        return outcome

    def _run(
        self, save: Callable[[nn.Module], None] | None = None, is_probed: bool = False
    ) -> ForwardRun | str:
        task = self._task
        try:
            with refusing_torch_collectives(), self.log.running():
                return ForwardRun(task, self._history, "func", is_probed, save)
        except RuntimeError as error:
            if (reason := reason_to_leave_func(error)) is None:
                raise
            for cause in filter(None, (error, error.__cause__)):
                traceback.clear_frames(cause.__traceback__)  # They hold the refused run's activations.
        check_unwritten(task.inputs, task.writes, task.params.names)
        set_generators(task.inputs[0].device, self._generators)
        return reason
