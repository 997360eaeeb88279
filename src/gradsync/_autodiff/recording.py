"""Running a loss function under an engine, and checking the graph that it recorded.

[Note: engine="auto"]

fn first runs under torch.func. If that refuses it, or might get it wrong, the run is undone and fn runs again
under plain autograd, which its later calls then start with. The second run draws the same random numbers, and
its collectives return their logged results, so one rank may fall back alone. All of this is decided before
the first backward pass. Only the outermost transform decides: a nested one uses the engine around it.
"""

import contextlib
import traceback
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, Node
from torch.nn.attention import SDPBackend, sdpa_kernel

from gradsync._autodiff import findings
from gradsync._autodiff.audit import audit, check_unwritten, strict_checkpoints
from gradsync._autodiff.chain import CollectiveChain
from gradsync._autodiff.collective_log import CollectiveLog
from gradsync._autodiff.engines import Engine, is_autocasting, record
from gradsync._autodiff.graph import nodes_since, user_function_name
from gradsync._autodiff.history import EngineHistory
from gradsync._autodiff.injection import finding_injections
from gradsync._autodiff.module_calls import ModuleCalls
from gradsync._autodiff.ownership import addresses, check_direct_use, ownership_of, requires_grad
from gradsync._autodiff.reentry import refusing_reentry
from gradsync._autodiff.refusals import Refusal, advising, reason_to_leave_func, refusing_torch_collectives
from gradsync._autodiff.rollback import Rollback
from gradsync._autodiff.scope import Scope, active_scopes, is_differentiated, is_nested
from gradsync._autodiff.tags import Tags
from gradsync._autodiff.watch import Watch, function_reason
from gradsync._torch.autograd import any_has_hooks, next_node_number, node_number, write_counts
from gradsync._torch.func import func_level, is_wrapper, without_dead_wrappers
from gradsync._tree.signature import Signature


class Task(NamedTuple):
    """One call of a loss function, to be recorded."""

    run: Callable[[list[Tensor]], Any]
    """Calls fn on tracked stand-ins for `inputs`."""
    losses_of: Callable[[Any], Mapping[str, Tensor]]
    """Picks from the result of `run` the losses that will be differentiated."""
    inputs: Sequence[Tensor]
    params: Signature
    stopped: frozenset[str]
    """The tags that some loss stops."""
    piece: int | None
    fn: Callable[..., Any]
    batch: Any
    """The arguments other than the parameters and the state, which fn may change."""
    state: Any
    is_scaled: bool
    """Whether a loss scale multiplies the seeds of the backward passes."""
    must_audit: bool
    """Whether to audit a graph that has passed before, since fn may close over other things now."""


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
        run = _run_with_fallback(task, history, is_watched)
    else:
        is_following = history.is_automatic and bool(active_scopes())  # `record` joins torch.func by itself.
        run = _Run(task, history, "autograd" if is_following else history.engine, is_watched, CollectiveLog())
    with advising(), run.exits, run.checked() as extra_targets:
        yield Recording(run.result, run.scope, run.tracked, extra_targets, run.keeps_graph, run.create_graph)


@contextlib.contextmanager
def evaluating(piece: int | None) -> Iterator[Scope]:
    """Enclose a call of a function of which no gradient is taken."""
    with advising(is_evaluating=True), Scope(piece) as scope, torch.no_grad():
        scope.level = func_level()
        yield scope


def _run_with_fallback(task: Task, history: EngineHistory, is_watched: bool) -> "_Run":
    """See [Note: engine="auto"]."""
    log, rollback = CollectiveLog(), Rollback()
    rollback.keep_torch_generators(task.inputs[0].device)
    others = rollback.keep_other_generators() if is_watched or history.uses_other_generators else None
    first_node, writes = next_node_number(), write_counts(task.inputs)
    rollback.keep_batch(task.batch, is_thorough=is_watched)
    if is_watched:  # Most refusals come at the first run, and only that one pays for a full search.
        rollback.keep_code(task.fn)
    modules: list[nn.Module] = []

    def keep_module(module: nn.Module, attributes: list[dict[str, Any]]) -> None:
        modules.append(module)
        rollback.keep_attributes(attributes)
        if is_watched:
            rollback.keep_code(module)

    try:
        with refusing_torch_collectives():
            run = _Run(task, history, "func", is_watched, log, keep_module)
    except RuntimeError as error:
        if (reason := reason_to_leave_func(error)) is None:
            raise
        for cause in filter(None, (error, error.__cause__)):
            traceback.clear_frames(cause.__traceback__)  # They hold the refused run's activations.
    else:
        if is_watched:
            history.uses_other_generators |= others != Rollback().keep_other_generators()
        return run
    check_unwritten(task.inputs, writes, task.params)
    rollback.restore()
    effect = _lasting_effect(task, modules, first_node)
    run = _Run(task, history, "autograd", True, log)
    history.engine, history.reason = "autograd", reason
    if effect:
        run.warnings.append(findings.repeated_effect(effect, reason))
    return run


def _lasting_effect(task: Task, modules: list[nn.Module], first_node: int) -> str | None:
    """What the refused run may have done that the rollback could not undo."""
    search = Rollback()
    search.keep_batch(task.batch, is_thorough=True)
    search.keep_code(task.fn)
    if search.has_iterator():
        return "any iterator that it reads has moved on"
    for module in modules:
        search.keep_code(module)
    has_results = any(is_wrapper(x) and node_number(x) >= first_node for x in search.tensors)
    return "what it stores was stored" if has_results else None


class _Run:
    """One run of fn under one engine. Its scope stays open until `exits` is closed."""

    def __init__(
        self,
        task: Task,
        history: EngineHistory,
        engine: Engine,
        is_watched: bool,
        log: CollectiveLog,
        keep_module: Callable[[nn.Module, list[dict[str, Any]]], None] | None = None,
    ) -> None:
        """Run fn. With `keep_module` the caller can fall back, so doubtful code is refused too."""
        self._task, self._history, self._log = task, history, log
        self._may_refuse = keep_module is not None
        self.keeps_graph = is_differentiated()
        self.create_graph = self.keeps_graph and torch.is_grad_enabled()
        self.warnings: list[str] = []
        self.scope = Scope(task.piece)
        self.scope.state(Tags).stopped = task.stopped
        calls = self.scope.state(ModuleCalls)
        calls.before_first_call = keep_module
        self._watch = Watch(self._may_refuse, calls.toggled) if is_watched else None
        with advising(), contextlib.ExitStack() as exits:
            exits.enter_context(self.scope)
            self._record(engine)
            self._inspect()
            self.exits = exits.pop_all()

    def _record(self, engine: Engine) -> None:
        task, device = self._task, self._task.inputs[0].device
        if is_autocasting(device.type):  # Its cache would keep every step's stand-ins, and their casts.
            self.scope.exits.callback(torch.clear_autocast_cache)
        writes, inputs = write_counts(task.inputs), [*task.inputs, torch.zeros((), device=device)]
        with contextlib.ExitStack() as around:
            # A derivative that fn takes must stay on this thread, as those of `pull` do.
            around.enter_context(torch.autograd.set_multithreading_enabled(False))
            if self._may_refuse or self._watch is not None:
                around.enter_context(self._log.running())
            if self.create_graph:
                around.enter_context(sdpa_kernel(SDPBackend.MATH))
            if self._watch is not None:
                around.enter_context(strict_checkpoints())
            self.tracked, self.result = record(self._forward, inputs, engine, self.keeps_graph)
        self._size = next_node_number() - self.scope.first_node
        check_unwritten(task.inputs, writes, task.params)

    def _forward(self, tracked: list[Tensor]) -> tuple[list[Tensor], Any]:
        chain, self.scope.level = self.scope.state(CollectiveChain), func_level()
        chain.anchor = chain.token = tracked.pop()
        if any_has_hooks(self._task.inputs) and not self.keeps_graph:
            for original, stand_in in zip(self._task.inputs, tracked, strict=True):
                self.scope.state(ModuleCalls).copy_hooks(original, stand_in)
        before = [] if self.scope.level else addresses(tracked)
        with self._watch.running() if self._watch else contextlib.nullcontext():
            result = self._task.run(tracked)
        chain.token = without_dead_wrappers(chain.token)
        if before:
            self._check_stand_ins(tracked, before)
        return tracked, result

    def _check_stand_ins(self, tracked: list[Tensor], before: list[int]) -> None:
        """Plain autograd lets fn rebind or freeze the leaves that it is given."""
        if (after := addresses(tracked)) != before:
            moved = zip(self._task.params.names, before, after, strict=True)
            self.warnings.append(findings.lost_write(next(name for name, a, b in moved if a != b)))
        if not all(map(requires_grad, tracked)):
            for x in tracked:
                x.requires_grad_()

    def _inspect(self) -> None:
        """The checks that the forward pass allows. The expensive ones run only for a new graph."""
        task, losses = self._task, self._task.losses_of(self.result)
        self._graph: Hashable = self.scope.level, self._size, task.is_scaled, *losses
        self._losses = list(losses.values())
        self._is_new = not self.keeps_graph and self._graph not in self._history.passed
        self._nodes: list[Node] = nodes_since(self.scope.first_node, self._losses) if self._is_new else []
        if self._may_refuse and self._is_new:
            beneath = nodes_since(self.scope.first_node, map(without_dead_wrappers, self._losses))
            if name := next(filter(None, map(user_function_name, self._nodes + beneath)), None):
                raise Refusal(function_reason(name))
        # Under torch.func an audit is free, so it always runs, and a fallback must not weaken that.
        is_due = self._is_new or task.must_audit or self.scope.level or self._history.is_automatic
        if is_due and not self.keeps_graph:
            audit(self.scope, self._losses, self.tracked, task.params)
        if (watch := self._watch) is not None:
            check_direct_use(watch.parameters_used)
            self.warnings += findings.parameter_writes(watch, task.inputs, task.params.names)
            self.warnings += findings.hidden_parameters(watch, self.tracked, task.params.names, self._losses)
            self.warnings += findings.threaded_tags(watch, self.scope)

    @contextlib.contextmanager
    def checked(self) -> Iterator[Sequence[GradientEdge]]:
        """Enclose the backward passes with the checks of a new graph, and give the warnings after them."""
        task, history = self._task, self._history
        if self._is_new:
            with (
                refusing_reentry(self.scope, self._nodes, self.tracked, task.params) as extra_targets,
                finding_injections(self._nodes, task.is_scaled, self.warnings),
            ):
                yield extra_targets
            history.note_passed(self._graph)
        else:
            yield ()
        if self._watch is not None:
            history.note_watched()
            batch = Rollback()
            batch.keep_batch(task.batch, is_thorough=True)
            replicated = task.inputs, task.state, self._log.results()
            self.warnings += findings.drifting_writes(
                self._watch, self.scope, replicated, batch.tensors, history.is_automatic
            )
        for message in self.warnings:
            # Functions with the same code share a history, and each of their modules deserves its warning.
            trees = self.scope.state(ModuleCalls).trees
            (ownership_of(trees[0][0]) if trees else history).warnings.give(message)
