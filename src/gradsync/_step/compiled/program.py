"""A compiled transform that is not inlined: the forward and backward passes of each piece as one graph.

Dynamo traces `fn` alone, and guards every Python value and captured tensor that it reads. Its graph is then
run under the same passes as an eager call, while Inductor traces that. Each compilation follows a *trial*: an
eager run of the same call, which names the losses and raises the usual errors.
"""

import contextlib
import itertools
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from gradsync._autodiff.forward.audit import check_unwritten
from gradsync._autodiff.forward.snapshot import Snapshot
from gradsync._autodiff.release import release
from gradsync._autodiff.tracing import tracing
from gradsync._context import Setting
from gradsync._errors import UsageError
from gradsync._recent import keep_recent
from gradsync._step.arguments.call import Call, Piece, split_result
from gradsync._step.compiled import backend
from gradsync._step.compiled.entry import NODES, traced
from gradsync._step.compiled.gradient_graph import OTHER_LOSSES, GradientGraph, Trial, distinct_masks
from gradsync._step.compiled.inputs import InputChecks
from gradsync._step.compiled.trial import running_trial
from gradsync._step.forward import Forward, dry_run, run_eagerly
from gradsync._step.gradients.backward import run_backward
from gradsync._step.gradients.local import LeafSums
from gradsync._step.gradients.synced import total_counts
from gradsync._step.losses.parse import PLAIN, parse
from gradsync._step.planning.plan import EVERY_KIND, TOTAL
from gradsync._step.planning.weighting import Weighting, by_global_counts, read_on_host
from gradsync._torch import host_calls
from gradsync._torch.autograd import write_counts
from gradsync._torch.compiler import as_parameter, is_turned_off, vary_local_floats
from gradsync._torch.profiler import named_range
from gradsync._transport.world import default_group, job_size
from gradsync._tree.scalars import Scalar, is_known_zero, on_host, vector
from gradsync._tree.structure import Tree
from gradsync._wire.tensors import Operation


@contextlib.contextmanager
def run_compiled(call: Call, piece: Piece, state: Tree) -> Iterator[Forward]:
    """Run `fn` and its backward passes on one piece, as a graph that is compiled if none fits.

    Under `gs.jit`, a function that cannot be compiled runs eagerly. Nothing has been sent by then, and both
    ways make the same exchanges, so one rank may do that alone.
    """
    writes, obstacle = write_counts(call.inputs), _known_obstacle(call)
    try:
        forward = None if obstacle else _run_graph(call, piece, state)
    except _CannotCompile as error:
        if not tracing.is_jitting:
            raise UsageError(
                "fn cannot be compiled as one graph. Change what is named below, or use `compile=False`. If "
                f"it was compiled {backend.VERSIONS} times, a Python value keeps changing: pass it as a "
                f"tensor.\n{error}"
            ) from error.__cause__
        forward, obstacle = None, str(error)
    if forward is None:
        with run_eagerly(call, piece, state) as forward:
            yield forward
        if tracing.is_jitting:  # The eager run has succeeded, so the obstacle was no fault of fn's.
            name = f"{call.options.call}({getattr(call.fn, '__name__', 'fn')})"
            call.cache.obstacle = tracing.report.eager[name] = str(obstacle)
        return
    if not call.owned:
        check_unwritten(call.inputs, writes, call.params.names)
    call.modules.read_buffers()
    yield forward


def _known_obstacle(call: Call) -> str | None:
    if not tracing.is_jitting:
        return "The compiler is turned off." if is_turned_off() else None
    if not call.options.differentiates:
        return "It takes no gradient."
    if not call.options.compile and (call.modules.is_distributed or call.unbuffered):
        return "A graph would need all of the distributed parameters at once."
    return call.cache.obstacle


def _key(piece: Piece) -> Hashable:
    """What a graph depends on that neither dynamo nor the `StepCache` checks."""
    group = default_group()
    return tracing.mode, piece.number is None, group and (group.rank(), group.size())


def _run_graph(call: Call, piece: Piece, state: Tree) -> Forward:
    program: _Program | None = call.cache.programs.get(_key(piece))
    if program is not None and program.names:
        with contextlib.suppress(_NoGraph):  # If fn is at fault, the trial says so in the usual words.
            return program.run(call, piece, state, None)
    with backend.compiling:
        return _compile_and_run(call, piece, state)


def _compile_and_run(call: Call, piece: Piece, state: Tree) -> Forward:
    try:
        trial = _run_trial(call, piece, state)
    except Exception as error:  # If it is fn's own, the eager run raises it again.
        if not tracing.is_jitting or backend.lack_of_memory(error):
            raise
        raise _CannotCompile(str(error)) from error
    program = call.cache.programs[_key(piece)] = call.cache.programs.get(_key(piece)) or _Program()
    program.names = [
        *program.names,
        *(name for name in trial.forward.losses.kinds if name not in program.names),
    ]
    attempts = [False, True]  # Whether integers are constants, which some derivatives need.
    while attempts:
        try:
            with backend.settings(static_ints=attempts[0]):
                return program.run(call, piece, state, trial)
        except _NoGraph as error:
            failure = error.__cause__
        if "requires_grad_()" in str(failure) and not program.makes_leaves:
            program.makes_leaves = True
        else:
            del attempts[0]
    raise _CannotCompile(str(failure)) from failure


def _run_trial(call: Call, piece: Piece, state: Tree) -> Trial:
    before, snapshot = call.user_collectives(), Snapshot(call.fn, call.batch(piece), precedes_compiling=True)
    for passed in call.modules.passed:
        snapshot.add(passed.module)
    with (
        running_trial(snapshot, is_optional=tracing.is_jitting) as checks,
        dry_run(call, piece, state, keep_collectives=job_size() > 1) as forward,
    ):
        assert forward.run is not None
        losses = forward.run.result[0]
        weighting = Weighting(call.plan(losses.kinds).passes_by_count, dict.fromkeys(losses.counts, 1))
        run_backward(call, forward, weighting, LeafSums(len(call.inputs), in_place=True))
    # `losses` still shows which of them are tensors.
    found = forward._replace(losses=losses, run=None, has_user_collectives=call.user_collectives() != before)
    return Trial(found, checks.has_functions)


class _CannotCompile(Exception):
    """`fn` cannot be compiled, and has had no effect yet."""


class _NoGraph(Exception):
    """No graph fits the call, and none could be made. The cause says why."""


@dataclass
class _Attempt:
    """What one run of a program shares with the backend and the graph, which dynamo calls in between."""

    call: Call
    piece: Piece
    leaves: list[Tensor]
    names: list[str]
    trial: Trial | None
    graph: GradientGraph | None = None
    """The graph that dynamo chose, from the moment that it starts to run."""
    gradients: Sequence[Tensor | None] = ()
    totals: Mapping[str, Scalar] | None = None
    derivatives: dict[object, tuple[Operation, Operation]] = field(default_factory=dict)

    @property
    def piece_number(self) -> int | None:
        return self.piece.number

    def shares(self, counts: dict[str, Scalar]) -> Mapping[str, Scalar]:
        call, channel = self.call, self.call.channel
        counts = {PLAIN: self.piece.weight} | {kind: on_host(count) for kind, count in counts.items()}
        if channel is None:
            return call.as_scalars(counts)
        assert self.graph is not None
        plan = call.plan(self.graph.kinds, None, call.wire_options(channel))
        self.totals = total_counts(plan, channel, counts)
        return by_global_counts((), call.as_scalars(counts), self.totals, channel.size).shares


_attempt: ContextVar[_Attempt] = ContextVar("attempt")


class _Program:
    """The graphs of one function under one `StepCache`."""

    def __init__(self) -> None:
        self.names: list[str] = []
        """Every loss seen so far, in the order in which the graphs take their seeds."""
        self.makes_leaves = False
        """Whether `fn` has been found to call `requires_grad_()`."""
        torch.compiler.allow_in_graph(NODES)
        self._entry = backend.with_own_graphs(traced, _backend)

    def run(self, call: Call, piece: Piece, state: Tree, trial: Trial | None) -> Forward:
        """Without a `trial`, only a graph that exists may run."""
        options, device = call.options, call.inputs[0].device
        own = () if call.modules.is_substituted else call.owned
        leaves = [x if index in own else as_parameter(x) for index, x in enumerate(call.inputs)]
        attempt = _Attempt(call, piece, leaves, self.names, trial)
        seeds = vector([call.seed(name) for name in attempt.names], call.dtype, device)
        constants = [seeds, *distinct_masks(call.bound)]
        args, kwargs = call.arguments(attempt.leaves, state, piece)
        try:
            with (
                Setting(_attempt, attempt),
                call.modules.substituted(call.originals, leaves),
                torch.enable_grad(),
                tracing.active(),
                named_range("compiled graph", options.call),
            ):
                is_tuple = options.has_state or options.has_aux
                result, _ = self._entry(call.fn, args, kwargs, constants, is_tuple, self.makes_leaves)
        except Exception as error:
            if attempt.graph is not None:  # It is the error of a graph that ran, such as a lack of memory.
                raise
            raise backend.lack_of_memory(error) or _NoGraph() from error
        finally:
            modules, tracing.applied = tuple(map(weakref.ref, tracing.applied)), []
        graph = attempt.graph
        assert graph is not None
        if (applied := graph.applied.get(modules)) is None:
            applied = (trial or _run_trial(call, piece, state)).forward.applied if modules else ()
            keep_recent(graph.applied, modules, applied, backend.VERSIONS)
        losses, new_state, aux = split_result(result, options)
        parsed = parse(losses, piece.weight)
        if graph.losses != GradientGraph.losses_of(parsed) or (
            attempt.totals and graph.kinds != parsed.kinds
        ):
            raise UsageError(f"fn cannot be compiled. {OTHER_LOSSES}")
        gradients = graph.by_row_and_kind(attempt.gradients)
        values = parsed.map(lambda x: on_host(x.detach()))
        if graph.users and call.optional:  # An input that only losses of count 0 reach is unused.
            counts = read_on_host((graph.has_own_collectives and attempt.totals) or values.counts)
            for index, kinds in graph.users.items():
                if all(is_known_zero(counts[kind]) for kind in kinds):
                    gradients[TOTAL, EVERY_KIND].pop(index, None)
        return Forward(
            values,
            release(new_state),
            release(aux),
            graph.tags,
            graph.has_own_collectives,
            graph.has_user_collectives,
            gradients=gradients,
            applied=applied,
            can_pause=graph.can_pause,
            totals=attempt.totals,
        )


def _backend(module: fx.GraphModule, inputs: list[Any]) -> Callable[..., Sequence[Any]]:
    attempt = _attempt.get()
    if attempt.trial is None:
        raise UsageError("This call needs a new graph, and so a trial.")
    if tracing.is_jitting:
        vary_local_floats()
    leaves = set(map(id, attempt.leaves))
    checks = InputChecks(module, inputs, [place for place, x in enumerate(inputs) if id(x) in leaves])
    graph = GradientGraph(
        module, inputs, attempt.call, attempt.piece, attempt.leaves, attempt.names, attempt.trial
    )
    compiled = backend.build(
        module, inputs, tracing.mode, is_replicated=False, calls_python=graph.calls_python
    )
    graph.forget_call()

    def run(*args: Any) -> Sequence[Any]:
        running = _attempt.get()
        tried = running.trial.forward.applied if running.trial else ()
        checks.check(args, itertools.chain(tried, *graph.applied.values()))
        running.graph = graph
        with Setting(host_calls.running, (graph.host_functions, running)):
            outputs = compiled(*args)
        running.gradients = outputs[graph.outputs :]
        return outputs[: graph.outputs]

    return run
