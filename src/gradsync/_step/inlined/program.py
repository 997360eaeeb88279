"""Calling a function as one graph, with its transforms inlined.

[Note: one graph]
Dynamo traces the function, and each loss in its place between two nodes (`traced.py`). As the compiler traces
those nodes, they run the stages of an eager call on fake tensors (`staging.py`). So the graph is

    forward and backward passes  ->  a call back to the host  ->  clipping, update, all other arithmetic

and a steady call is dynamo's guards and that graph. The host's part is the exchange alone, behind the usual
guards (`exchange.py`), so the ranks need not compile together. A world of one needs no host at all.

A new graph takes three steps. A first trace shows that dynamo can follow the whole function, which therefore
has no effect that could not be undone. A *trial* runs it eagerly (`trial.py`). A second trace builds on that.

A transform whose work only the host can direct is not inlined, as with micro-batches, or where the other
ranks decide which gradients are `None`. Its passes alone are then a graph (`_step/compiled/`).
"""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import fx

from gradsync._autodiff.tracing import tracing
from gradsync._binding.handout import differentiated
from gradsync._context import Setting
from gradsync._errors import UsageError
from gradsync._guard.channel import Channel
from gradsync._guard.channels import channel_of
from gradsync._recent import keep_recent
from gradsync._step.compiled import backend
from gradsync._step.compiled.entry import NODES
from gradsync._step.compiled.handouts import HandoutUpdates, Stepped
from gradsync._step.compiled.inputs import InputChecks
from gradsync._step.inlined.graph import InlinedGraph
from gradsync._step.inlined.outline import DynamoTrace
from gradsync._step.inlined.traced import Stage, Trace, begin, end, stages, trace
from gradsync._step.inlined.trial import FunctionTrial, try_function
from gradsync._step.state.applied import Applied, leave_state_behind
from gradsync._torch import host_calls
from gradsync._torch.compiler import (
    keep_float_outputs_varying,
    outside_dynamo,
    run_while_tracing,
    vary_local_floats,
    without_compiling,
)
from gradsync._torch.profiler import named_range
from gradsync._transport.world import default_group
from gradsync._wire.tensors import Operation

FindSteps: TypeAlias = Callable[[fx.GraphModule], Stepped]
Finish: TypeAlias = Callable[[Any, Sequence[Any]], Any]
"""Takes a function's result and its positional arguments. It is traced too, but a trial leaves it out."""


class Invocation(NamedTuple):
    fn: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any]
    finish: Finish | None = None


class CannotInline(Exception):
    """The function cannot be one graph, and has had no effect yet."""


class _NoGraph(Exception):
    """No graph has run. The cause says why."""


@dataclass
class _Attempt:
    """What one call shares with the backend, the graph and the host's functions, which dynamo calls."""

    trial: FunctionTrial | None = None
    needs_trial: bool = False
    has_started: bool = False
    channel: Channel = field(init=False)
    applied: Sequence[Sequence[Applied]] = ()
    piece_number: int | None = None
    """This and `derivatives` are for the collectives. An inlined transform has no pieces."""
    derivatives: dict[object, tuple[Operation, Operation]] = field(default_factory=dict)


_attempt: ContextVar[_Attempt] = ContextVar("attempt")


def program_of(key: Hashable, find_steps: FindSteps | None = None) -> "Program":
    """The graphs of the functions that share `key`, on the job as it is now."""
    channel = _channel_with_peers()
    world = channel and (channel.rank, channel.size, channel.has_peers)
    return _program(key, world, tracing.mode, find_steps)


@functools.lru_cache(maxsize=256)
def _program(key: Hashable, world: Hashable, mode: str | None, find_steps: FindSteps | None) -> "Program":
    return Program(mode, find_steps or (lambda module: Stepped()))


class Program:
    """The graphs of one function."""

    def __init__(self, mode: str | None, find_steps: FindSteps) -> None:
        self.obstacle: str | None = None
        """Why it gets no new graph. The caller sets this, once another way has run the function."""
        self._mode, self._find_steps, self._makes_leaves = mode, find_steps, False
        torch.compiler.allow_in_graph([*NODES, begin, end])
        self._compiling = backend.with_own_graphs(_traced, self._backend)
        self._running = without_compiling(self._compiling)

    def run(self, invocation: Invocation) -> Any:
        """The result of the call, or `CannotInline`."""
        with contextlib.suppress(_NoGraph):
            return _enter(self._running, _Attempt(), invocation)
        if self.obstacle is not None:
            raise CannotInline(self.obstacle)
        with backend.compiling:
            return self._compile(invocation)

    def _compile(self, invocation: Invocation) -> Any:
        attempt, static_ints = _Attempt(), False
        while True:
            try:
                dynamo = DynamoTrace(attempt.trial, self._makes_leaves)
                with (
                    backend.settings(static_ints),
                    tracing.inlining(),
                    Setting[Trace](trace, dynamo),
                    Setting[Sequence[Stage]](stages, dynamo.stages),
                ):
                    return _enter(self._compiling, attempt, invocation)
            except _NoGraph as error:
                failure = error.__cause__
            if attempt.needs_trial and attempt.trial is None:
                try:
                    attempt = _Attempt(
                        outside_dynamo()(try_function, invocation.fn, invocation.args, invocation.kwargs)
                    )
                except Exception as error:  # If it is fn's own, the other way raises it again.
                    raise backend.lack_of_memory(error) or CannotInline(str(error)) from error
            elif "requires_grad_()" in str(failure) and not self._makes_leaves:
                self._makes_leaves = True
            elif "SymInt" in str(failure) and not static_ints:
                static_ints = True  # Some derivatives need their integers to be constants.
            else:
                raise CannotInline(_reason(failure))

    def _backend(self, module: fx.GraphModule, inputs: list[Any]) -> Callable[..., Sequence[Any]]:
        attempt = _attempt.get()
        vary_local_floats(restarts=attempt.trial is not None)
        if attempt.trial is None:
            attempt.needs_trial = True
            raise UsageError("This call needs a new graph, and so a trial.")
        keep_float_outputs_varying(module)
        graph = InlinedGraph(module, attempt.trial, _channel_with_peers())
        return _Runner(module, inputs, graph, self._find_steps(module), self._mode).run


class _Runner:
    """Compiles one graph, and runs it with what must happen on the host before and after."""

    def __init__(
        self,
        module: fx.GraphModule,
        inputs: list[Any],
        graph: InlinedGraph,
        stepped: Stepped,
        mode: str | None,
    ) -> None:
        places = {node: place for place, node in enumerate(module.graph.find_nodes(op="placeholder"))}
        self._graph, self._updates = graph, HandoutUpdates(module, inputs, stepped, graph.inputs)
        self._checks = InputChecks(
            module, inputs, [places[x] for nodes in graph.inputs for x in nodes if x in places]
        )
        self._identities = [places[node] for node in dict.fromkeys(graph.identities)]
        self._applied: dict[Hashable, Sequence[Sequence[Applied]]] = {}
        """What a run means for its modules, by those. One graph serves all modules that are built alike."""
        graph.rewrite(module, self._checks.written)
        self._compiled = backend.build(
            module, inputs, mode, is_replicated=tracing.is_jitting, calls_python=graph.calls_python
        )
        graph.forget_trial()

    def run(self, *args: Any) -> Sequence[Any]:
        attempt, graph = _attempt.get(), self._graph
        attempt.applied = self._modules(
            attempt, tuple(weakref.ref(args[place]) for place in self._identities)
        )
        self._checks.check(args, itertools.chain(*attempt.applied))
        attempt.has_started, attempt.trial = True, None
        channel = attempt.channel = channel_of(None) if graph.is_synced else _NO_CHANNEL
        with channel.reserved() if channel.has_peers else contextlib.nullcontext():
            try:
                self._updates.before(args, attempt.applied)
                with (
                    Setting(host_calls.running, (graph.host_functions, attempt)),
                    named_range("compiled graph", "step"),
                ):
                    *outputs, _ = self._compiled(*args)
            except BaseException as error:
                channel.fail(error, is_sending=True)
                raise
        self._updates.after(args)
        for applied in itertools.compress(attempt.applied, graph.has_state):
            leave_state_behind(applied)
        return outputs

    def _modules(self, attempt: _Attempt, key: Hashable) -> Sequence[Sequence[Applied]]:
        if attempt.trial is not None:
            # Only an `apply` makes the key, so a module that was passed must not be among these.
            found = [x.applied if self._identities else () for x in attempt.trial.transforms]
            keep_recent(self._applied, key, found, backend.VERSIONS)
        if key not in self._applied:
            attempt.needs_trial = True
            raise UsageError("This call has other modules, and so needs a trial.")
        return self._applied[key]


_NO_CHANNEL = Channel(None)


def _channel_with_peers() -> Channel | None:
    channel = channel_of(None) if default_group() else _NO_CHANNEL
    return channel if channel.size > 1 or channel.has_peers else None


def _enter(entry: Callable[..., Any], attempt: _Attempt, invocation: Invocation) -> Any:
    try:
        with Setting(_attempt, attempt):
            return entry(*invocation)
    except Exception as error:
        if attempt.has_started:
            raise
        raise backend.lack_of_memory(error) or _NoGraph() from error
    finally:
        if tracing.differentiated:
            differentiated.update(tracing.differentiated)
        tracing.applied, tracing.differentiated, tracing.in_loss = [], [], False


def _traced(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], finish: Finish | None
) -> Any:
    backend.check_traced()
    _start_trace()
    result = fn(*args, **kwargs)
    return result if finish is None else finish(result, args)


@run_while_tracing
def _start_trace() -> None:
    """Dynamo may start again at any point."""
    trace.get().restart()


def _reason(failure: BaseException | None) -> str:
    """gradsync's own words, if the compiler has wrapped some in `failure`."""
    error = failure
    while error is not None and not isinstance(error, UsageError):
        error = error.__cause__ or error.__context__
    return str(error or failure).partition("\n\nWhile executing")[0]  # FX adds the node that raised.
