"""Running a loss function under an engine, ready for its backward passes."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from gradsync._autodiff.collective_log import CollectiveLog
from gradsync._autodiff.fallback import run_with_fallback
from gradsync._autodiff.forward_run import ForwardRun, Task
from gradsync._autodiff.history import EngineHistory
from gradsync._autodiff.refusals import advising
from gradsync._autodiff.scope import Scope, active_scopes, is_nested
from gradsync._torch.func import func_level


class Recording(NamedTuple):
    """A recorded forward pass, ready for its backward passes."""

    result: Any
    scope: Scope
    inputs: list[Tensor]
    """The tracked stand-ins that the function was given."""
    extra_targets: Sequence[GradientEdge]
    """Extra targets for every pass, which force custom Functions to run so that they can be checked."""
    is_differentiated: bool
    """Whether an enclosing transform may differentiate the results."""
    create_graph: bool


@contextlib.contextmanager
def recording(task: Task, history: EngineHistory) -> Iterator[Recording]:
    """Record `task`. The backward passes belong inside the `with` block."""
    is_watched = not is_nested() and history.should_watch()
    if history.is_automatic and history.engine == "func" and not is_nested():
        run = run_with_fallback(task, history, is_watched)
    else:
        is_following = history.is_automatic and bool(active_scopes())  # `record` joins torch.func by itself.
        run = ForwardRun(
            task, history, "autograd" if is_following else history.engine, is_watched, CollectiveLog()
        )
    with advising(), run.exits, run.checked() as extra_targets:
        yield Recording(run.result, run.scope, run.tracked, extra_targets, run.keeps_graph, run.create_graph)


@contextlib.contextmanager
def evaluating(piece: int | None) -> Iterator[Scope]:
    """Enclose a call of a function of which no gradient is taken."""
    with advising(is_evaluating=True), Scope(piece) as scope, torch.no_grad():
        scope.level = func_level()
        yield scope
