"""One run of a loss function under one engine, with the checks of the graph that it recorded."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge
from torch.nn.attention import SDPBackend, sdpa_kernel

from gradsync._autodiff.backward.accumulation import Accumulation, keeping_grads
from gradsync._autodiff.backward.injection import refusing_injections
from gradsync._autodiff.backward.reentry import refusing_reentry
from gradsync._autodiff.chain import CollectiveChain
from gradsync._autodiff.engines import Engine, is_autocasting, record
from gradsync._autodiff.forward.audit import (
    check_differentiable,
    check_direct_use,
    check_unwritten,
    strict_checkpoints,
)
from gradsync._autodiff.forward.history import EngineHistory
from gradsync._autodiff.forward.probe import Probe, function_reason
from gradsync._autodiff.graph import Graph
from gradsync._autodiff.module_calls import ModuleCalls
from gradsync._autodiff.refusals import Refusal, advising
from gradsync._autodiff.scope import Scope, is_differentiated
from gradsync._autodiff.tags import Tags
from gradsync._errors import UsageError
from gradsync._torch.autograd import any_has_hooks, next_node_number
from gradsync._torch.func import func_level, without_dead_wrappers
from gradsync._tree.distributed import addresses
from gradsync._tree.signature import Signature

_MOST_TRIALS = 8
"""A function whose graph is always new, such as an adaptive solver, must not always be tried."""


class Task(NamedTuple):
    """One call of a loss function, to be recorded."""

    run: Callable[[list[Tensor]], Any]
    """Calls fn on the tracked tensors for `inputs`."""
    losses_of: Callable[[Any], Mapping[str, Tensor]]
    """Picks from the result of `run` the losses that will be differentiated."""
    inputs: Sequence[Tensor]
    writes: list[int]
    """The write count of each input."""
    params: Signature
    own: frozenset[int]
    """The inputs that are modules' own parameters, and are differentiated with no stand-in."""
    module_parameters: Sequence[Tensor] | None
    """All the parameters of the modules that fn runs as they are; `None` if it is given no such module."""
    handed_out: Callable[[], Iterable[tuple[str, Tensor]]]
    """Gives the parameters of all the modules that have gone through `gs.functional`, with their names."""
    stopped: frozenset[str]
    """The tags that some loss stops."""
    piece: int | None
    fn: Callable[..., Any]
    batch: Callable[[], list[Any]]
    """Gives the arguments other than the parameters and the state, which fn may change."""
    is_scaled: bool
    """Whether a loss scale multiplies the seeds of the backward passes."""
    is_first: bool
    """Whether the function has had no call yet."""


class ForwardRun:
    """One run of fn under one engine. The backward passes must follow, inside `differentiating`."""

    result: Any
    inputs: list[Tensor]
    """The tracked tensors that fn was given."""
    extra_targets: Sequence[GradientEdge] = ()
    """Extra targets for every pass, which force custom Functions to run so that they can be checked."""
    accumulation: Accumulation | None = None
    """How the passes run if fn was given a module. Otherwise they go through `torch.autograd.grad`."""
    afterwards: Callable[[], None] | None = None
    """What to call once the scope has ended."""

    def __init__(
        self,
        task: Task,
        history: EngineHistory,
        engine: Engine,
        is_probed: bool = False,
        save_module: Callable[[nn.Module], None] | None = None,
    ) -> None:
        """Run fn. `save_module` gets each module that `apply` is about to run."""
        self._task, self._history = task, history
        self.is_differentiated = is_differentiated()
        """Whether an enclosing transform may differentiate the results."""
        self.create_graph = self.is_differentiated and torch.is_grad_enabled()
        self.scope = Scope(task.piece)
        self.scope.state(Tags).stop(task.stopped, self.scope)
        self.scope.state(ModuleCalls).before_first_call = save_module
        self._graph = Graph([], 0)
        with advising(), contextlib.ExitStack() as exits:
            exits.enter_context(self.scope)
            self._record(engine, is_probed)
            self._inspect(engine)
            self._exits = exits.pop_all()

    def _record(self, engine: Engine, is_probed: bool) -> None:
        task, device = self._task, self._task.inputs[0].device
        if is_autocasting(device.type):  # Its cache would keep every step's casts, with their graphs.
            self.scope.exits.callback(torch.clear_autocast_cache)
        if task.module_parameters is not None:
            self.scope.exits.enter_context(keeping_grads(task.module_parameters))
        # One extra input anchors the chain of collectives, so that every rank's passes cross all of them.
        inputs = [*task.inputs, torch.scalar_tensor(0, device=device)]
        self._primals = [x.detach().requires_grad_() for x in inputs] if is_probed else []
        self._probe = Probe() if is_probed else None
        with contextlib.ExitStack() as around:
            # A derivative that fn takes must stay on this thread, as those of `grad_of` do.
            around.enter_context(torch.autograd.set_multithreading_enabled(False))
            if self.create_graph:
                around.enter_context(sdpa_kernel(SDPBackend.MATH))
            if task.is_first and task.module_parameters is None:
                around.enter_context(strict_checkpoints())
            kept = range(len(inputs)) if is_probed else task.own
            self.inputs, self.result = record(
                self._forward, self._primals or inputs, engine, self.is_differentiated, kept
            )

    def _forward(self, tracked: list[Tensor]) -> tuple[list[Tensor], Any]:
        task, chain, self.scope.level = self._task, self.scope.state(CollectiveChain), func_level()
        chain.anchor = chain.token = tracked.pop()
        self._stood_for = [index for index in range(len(tracked)) if index not in task.own]
        stand_ins, originals = (
            [tracked[i] for i in self._stood_for],
            [task.inputs[i] for i in self._stood_for],
        )
        if any_has_hooks(originals) and not self.is_differentiated:
            for original, stand_in in zip(originals, stand_ins, strict=True):
                self.scope.state(ModuleCalls).copy_hooks(original, stand_in)
        before = [] if self.scope.level > 0 else addresses(stand_ins)
        with self._probe.running() if self._probe else contextlib.nullcontext():
            result = task.run(tracked)
        chain.token = without_dead_wrappers(chain.token)
        if stand_ins:
            names = [task.params.names[index] for index in self._stood_for]
            check_unwritten(originals, [task.writes[index] for index in self._stood_for], names)
            if before:
                _check_stand_ins(stand_ins, before, names)
        return tracked, result

    def _inspect(self, engine: Engine) -> None:
        task, history, scope = self._task, self._history, self.scope
        scope.state(Tags).check_threads()
        if self.is_differentiated:
            return
        losses = list(task.losses_of(self.result).values())
        if self._probe:
            with torch.enable_grad():
                self._probe.check_inside(losses)
        # Under torch.func this is the graph beneath the transform, which is empty unless fn used a tensor
        # from outside that requires grad. The transform's own graph is walked only when its size is new.
        graph = self._graph = Graph([without_dead_wrappers(loss) for loss in losses], scope.first_node)
        if engine == "func" and (size := next_node_number() - scope.first_node) not in history.graphs:
            self._graph = Graph(losses, scope.first_node)
            if history.may_fall_back and (functions := self._graph.functions | graph.functions):
                raise Refusal(function_reason(next(iter(functions.values()))))
            if not self._graph.functions and not self._probe:
                history.needs_trial = 0 < len(history.graphs) < _MOST_TRIALS
                history.graphs.add(size)

        calls = scope.state(ModuleCalls)
        accumulates = task.module_parameters is not None and not calls.replaced()
        check_differentiable(graph, allows_reentry=accumulates)
        if self._stood_for and graph.nodes:
            ours = {id(scope.state(CollectiveChain).anchor), *map(id, self.inputs), *map(id, self._primals)}
            if outsiders := [leaf for leaf in graph.leaves() if id(leaf) not in ours]:
                paths = task.params.input_paths
                stand_ins = {paths[index]: self.inputs[index] for index in self._stood_for}
                check_direct_use(outsiders, calls, stand_ins, losses, task.handed_out())
        if accumulates:
            self.accumulation = Accumulation(self.inputs, graph, history.reentering)
            if graph.has_reentrant_checkpoint:
                scope.state(Tags).hide_gates()

    def leaves(self) -> list[Tensor]:
        """The leaves that the differentiated losses depend on."""
        return self._graph.leaves()

    @contextlib.contextmanager
    def differentiating(self) -> Iterator[None]:
        """Enclose the backward passes, with the checks of custom Functions. The scope ends with them."""
        task, functions = self._task, self._graph.functions
        with advising(), self._exits:
            if functions:
                known = self._history.linear_functions
                self._exits.enter_context(refusing_injections(functions, task.is_scaled, known))
            if functions and self.accumulation is None:
                refusal = refusing_reentry(self.scope, functions, self.inputs, task.params)
                self.extra_targets = self._exits.enter_context(refusal)
            yield
        if self.afterwards is not None:
            self.afterwards()


def _check_stand_ins(stand_ins: list[Tensor], before: list[int], names: Sequence[str]) -> None:
    """Plain autograd lets fn rebind or freeze the leaves that it is given."""
    if (after := addresses(stand_ins)) != before:
        name = next(name for name, a, b in zip(names, before, after, strict=True) if a != b)
        raise UsageError(
            f"fn assigned to the `.data` of {name}, a leaf of a tree, so that write would be lost. Freeze a "
            "parameter that `forward` updates before gs.functional, or pass the module itself."
        )
    for x in stand_ins:
        if not x.requires_grad:
            x.requires_grad_()
