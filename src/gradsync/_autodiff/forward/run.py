"""One run of a loss function under one engine, with the checks of what it recorded.

[Note: checks]
The checks differ in what they cost. Cheap comparisons, such as that of the parameters' write counts, run on
every call. An *audit* (`audit.py`) walks the finished graph, and a *new* graph also has its backward passes
checked (`reentry.py`, `injection.py`). A *watched* run (`watch.py`) follows every operator, so only a few
are watched. `findings.py` turns what a watched run saw into warnings.
"""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, Node
from torch.nn.attention import SDPBackend, sdpa_kernel

from gradsync._autodiff import findings
from gradsync._autodiff.backward.injection import finding_injections
from gradsync._autodiff.backward.reentry import refusing_reentry
from gradsync._autodiff.chain import CollectiveChain
from gradsync._autodiff.collective_log import CollectiveLog
from gradsync._autodiff.engines import Engine, is_autocasting, record
from gradsync._autodiff.forward.audit import audit, check_unwritten, strict_checkpoints
from gradsync._autodiff.forward.history import EngineHistory
from gradsync._autodiff.forward.probe import Watch, function_reason
from gradsync._autodiff.forward.rollback import Rollback
from gradsync._autodiff.graph import nodes_since, user_function_name
from gradsync._autodiff.module_calls import ModuleCalls
from gradsync._autodiff.ownership import addresses, check_direct_use, ownership_of, requires_grad
from gradsync._autodiff.refusals import Refusal, advising
from gradsync._autodiff.scope import Scope, is_differentiated
from gradsync._autodiff.tags import Tags
from gradsync._torch.autograd import any_has_hooks, next_node_number
from gradsync._torch.func import func_level, without_dead_wrappers
from gradsync._tree.signature import Signature


class Task(NamedTuple):
    """One call of a loss function, to be recorded."""

    run: Callable[[list[Tensor]], Any]
    """Calls fn on tracked stand-ins for `inputs`."""
    losses_of: Callable[[Any], Mapping[str, Tensor]]
    """Picks from the result of `run` the losses that will be differentiated."""
    inputs: Sequence[Tensor]
    writes: list[int]
    """The write count of each input, which fn must not change."""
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


class ForwardRun:
    """One run of fn under one engine. The backward passes must follow, inside `differentiating`."""

    result: Any
    inputs: list[Tensor]
    """The tracked stand-ins that fn was given."""
    extra_targets: Sequence[GradientEdge] = ()
    """Extra targets for every pass, which force custom Functions to run so that they can be checked."""

    def __init__(
        self,
        task: Task,
        history: EngineHistory,
        engine: Engine,
        is_watched: bool,
        log: CollectiveLog,
        save_module: Callable[[nn.Module, list[dict[str, Any]]], None] | None = None,
    ) -> None:
        """Run fn. Only a caller that can fall back gives `save_module`, to be called before a module runs."""
        self._task, self._history, self._log = task, history, log
        self._can_fall_back = save_module is not None
        """Whether to refuse even the code that torch.func allows, but might get wrong."""
        self.is_differentiated = is_differentiated()
        """Whether an enclosing transform may differentiate the results."""
        self.create_graph = self.is_differentiated and torch.is_grad_enabled()
        self.warnings: list[str] = []
        self.scope = Scope(task.piece)
        self.scope.state(Tags).stopped = task.stopped
        calls = self.scope.state(ModuleCalls)
        calls.before_first_call = save_module
        self._watch = Watch(self._can_fall_back, calls.toggled) if is_watched else None
        with advising(), contextlib.ExitStack() as exits:
            exits.enter_context(self.scope)
            self._record(engine)
            self._inspect()
            self._exits = exits.pop_all()

    def _record(self, engine: Engine) -> None:
        task, device = self._task, self._task.inputs[0].device
        if is_autocasting(device.type):  # Its cache would keep every step's stand-ins, and their casts.
            self.scope.exits.callback(torch.clear_autocast_cache)
        # One extra input anchors the chain of collectives, so that every rank's passes cross all of them.
        inputs = [*task.inputs, torch.scalar_tensor(0, device=device)]
        with contextlib.ExitStack() as around:
            # A derivative that fn takes must stay on this thread, as those of `grad_of` do.
            around.enter_context(torch.autograd.set_multithreading_enabled(False))
            if self._can_fall_back or self._watch is not None:
                around.enter_context(self._log.running())
            if self.create_graph:
                around.enter_context(sdpa_kernel(SDPBackend.MATH))
            if self._watch is not None:
                around.enter_context(strict_checkpoints())
            self.inputs, self.result = record(self._forward, inputs, engine, self.is_differentiated)
        self._size = next_node_number() - self.scope.first_node
        check_unwritten(task.inputs, task.writes, task.params)

    def _forward(self, tracked: list[Tensor]) -> tuple[list[Tensor], Any]:
        chain, self.scope.level = self.scope.state(CollectiveChain), func_level()
        chain.anchor = chain.token = tracked.pop()
        if any_has_hooks(self._task.inputs) and not self.is_differentiated:
            for original, stand_in in zip(self._task.inputs, tracked, strict=True):
                self.scope.state(ModuleCalls).copy_hooks(original, stand_in)
        before = [] if self.scope.level > 0 else addresses(tracked)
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
        self._is_new = not self.is_differentiated and self._graph not in self._history.passed
        self._nodes: list[Node] = nodes_since(self.scope.first_node, self._losses) if self._is_new else []
        if self._can_fall_back and self._is_new:
            beneath = nodes_since(self.scope.first_node, map(without_dead_wrappers, self._losses))
            if name := next(filter(None, map(user_function_name, self._nodes + beneath)), None):
                raise Refusal(function_reason(name))
        # Under torch.func an audit walks only the graph beneath the transform, which is usually empty. So it
        # runs on every call there, and also after a fallback, which must not weaken the checks.
        is_under_func = self.scope.level > 0
        is_due = self._is_new or task.must_audit or is_under_func or self._history.is_automatic
        if is_due and not self.is_differentiated:
            audit(self.scope, self._losses, self.inputs, task.params)
        if (watch := self._watch) is not None:
            check_direct_use(watch.parameters_used)
            self.warnings += findings.parameter_writes(watch, task.inputs, task.params.names)
            self.warnings += findings.hidden_parameters(watch, self.inputs, task.params.names, self._losses)
            self.warnings += findings.threaded_tags(watch, self.scope)

    @contextlib.contextmanager
    def differentiating(self) -> Iterator[None]:
        """Enclose the backward passes, with the checks of a new graph. The scope ends with them."""
        task = self._task
        with advising(), self._exits:
            if self._is_new:
                with (
                    refusing_reentry(self.scope, self._nodes, self.inputs, task.params) as self.extra_targets,
                    finding_injections(self._nodes, task.is_scaled, self.warnings),
                ):
                    yield
                self._history.note_passed(self._graph)
            else:
                yield
            self._give_warnings()

    def _give_warnings(self) -> None:
        task, history = self._task, self._history
        if self._watch is not None:
            history.note_watched()
            batch = Rollback()
            batch.save_batch(task.batch, is_thorough=True)
            replicated = task.inputs, task.state, self._log.results()
            self.warnings += findings.drifting_writes(
                self._watch, self.scope, replicated, batch.tensors, history.is_automatic
            )
        for message in self.warnings:
            # Functions with the same code share a history, and each of their modules deserves its warning.
            trees = self.scope.state(ModuleCalls).trees
            (ownership_of(trees[0][0]) if trees else history).warnings.give(message)
