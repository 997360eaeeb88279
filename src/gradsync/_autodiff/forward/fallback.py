"""Choosing the engine for a run of a loss function.

[Note: engine="auto"]

fn first runs under torch.func. If that refuses it, or might get it wrong, the run is undone and fn runs again
under plain autograd, which its later calls then start with. The second run draws the same random numbers, and
its collectives return their logged results, so one rank may fall back alone. All of this is decided before
the first backward pass. Only the outermost transform decides: a nested one uses the engine around it.
"""

import traceback
from typing import Any

from torch import nn

from gradsync._autodiff import findings
from gradsync._autodiff.collective_log import CollectiveLog
from gradsync._autodiff.forward.audit import check_unwritten
from gradsync._autodiff.forward.history import EngineHistory
from gradsync._autodiff.forward.rollback import Rollback
from gradsync._autodiff.forward.run import ForwardRun, Task
from gradsync._autodiff.refusals import reason_to_leave_func, refusing_torch_collectives
from gradsync._autodiff.scope import active_scopes, is_nested
from gradsync._torch.autograd import next_node_number, node_number
from gradsync._torch.func import is_wrapper


def run_forward(task: Task, history: EngineHistory) -> ForwardRun:
    """Run `task` under the engine that suits it."""
    is_outermost = not is_nested()
    is_watched = is_outermost and history.begin_run()
    if history.is_automatic and history.engine == "func" and is_outermost:
        return _run_with_fallback(task, history, is_watched)
    # A nested "auto" asks for plain autograd, since `record` then joins an enclosing torch.func by itself.
    engine = "autograd" if history.is_automatic and active_scopes() else history.engine
    return ForwardRun(task, history, engine, is_watched, CollectiveLog())


def _run_with_fallback(task: Task, history: EngineHistory, is_watched: bool) -> ForwardRun:
    """Run `task` under torch.func, or failing that under plain autograd."""
    log, rollback = CollectiveLog(), Rollback()
    rollback.save_torch_generators(task.inputs[0].device)
    others = rollback.save_other_generators() if is_watched or history.uses_other_generators else None
    first_node = next_node_number()
    rollback.save_batch(task.batch, is_thorough=is_watched)
    if is_watched:  # Most refusals come at the first run, and only that one pays for a full search.
        rollback.save_code(task.fn)
    modules: list[nn.Module] = []

    def save_module(module: nn.Module, attributes: list[dict[str, Any]]) -> None:
        modules.append(module)
        rollback.save_attributes(attributes)
        if is_watched:
            rollback.save_code(module)

    try:
        with refusing_torch_collectives():
            run = ForwardRun(task, history, "func", is_watched, log, save_module)
    except RuntimeError as error:
        if (reason := reason_to_leave_func(error)) is None:
            raise
        for cause in filter(None, (error, error.__cause__)):
            traceback.clear_frames(cause.__traceback__)  # They hold the refused run's activations.
    else:
        if is_watched:
            history.uses_other_generators |= others != Rollback().save_other_generators()
        return run
    check_unwritten(task.inputs, task.writes, task.params)
    rollback.restore()
    effect = _lasting_effect(task, modules, first_node)
    run = ForwardRun(task, history, "autograd", True, log)
    history.engine, history.reason = "autograd", reason
    if effect:
        run.warnings.append(findings.repeated_effect(effect, reason))
    return run


def _lasting_effect(task: Task, modules: list[nn.Module], first_node: int) -> str | None:
    """What the rollback could not undo, as the middle of the sentence "on this call ... twice"."""
    search = Rollback()
    search.save_batch(task.batch, is_thorough=True)
    search.save_code(task.fn)
    if search.has_iterator():
        return "any iterator that it reads has moved on"
    for module in modules:
        search.save_code(module)
    has_results = any(is_wrapper(x) and node_number(x) >= first_node for x in search.tensors)
    return "what it stores was stored" if has_results else None
