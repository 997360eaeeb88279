"""`compile=True`: the forward pass and the backward passes as one graph.

Dynamo traces `fn` alone, and guards every Python value and captured tensor that it reads. Its graph is then
run under the same passes as an eager call, while Inductor traces that. Each compilation follows a *trial*: an
eager run of the same call, which names the losses and raises the usual errors.
"""

import contextlib
import itertools
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from gradsync._autodiff import tags
from gradsync._autodiff.forward.audit import check_unwritten
from gradsync._autodiff.graph import is_foreign_function, reachable
from gradsync._autodiff.release import release
from gradsync._autodiff.tracing import tracing
from gradsync._context import Setting
from gradsync._errors import UsageError
from gradsync._step.arguments.call import Call, Piece, split_result
from gradsync._step.compiled import backend
from gradsync._step.compiled.gradient_graph import (
    OTHER_LOSSES,
    GradientGraph,
    Trial,
    distinct_masks,
    mark_losses,
    traced,
)
from gradsync._step.forward import Forward, dry_run, run_eagerly
from gradsync._step.gradients.backward import run_backward
from gradsync._step.gradients.local import LeafSums
from gradsync._step.losses.parse import parse
from gradsync._step.planning.weighting import Weighting
from gradsync._torch.autograd import write_counts
from gradsync._torch.compiler import as_parameter
from gradsync._torch.profiler import named_range
from gradsync._tree.scalars import on_host, vector
from gradsync._tree.structure import Tree

_compiling = threading.RLock()


@contextlib.contextmanager
def run_compiled(call: Call, piece: Piece, state: Tree) -> Iterator[Forward]:
    """Run `fn` and its backward passes on one piece, as a graph that is compiled if none fits.

    Under `gs.jit`, a function that cannot be compiled runs eagerly. Nothing has been sent by then, and both
    ways make the same exchanges, so one rank may do that alone.
    """
    writes, obstacle = write_counts(call.inputs), call.cache.obstacle if tracing.is_jitting else None
    try:
        forward = None if obstacle else _run_graph(call, piece, state)
    except _CannotCompile as error:
        if not tracing.is_jitting:
            raise UsageError(*error.args) from error.__cause__
        forward, obstacle = None, str(error)
    if forward is None:
        with run_eagerly(call, piece, state) as forward:
            yield forward
        name = f"{call.options.call}({getattr(call.fn, '__name__', 'fn')})"
        call.cache.obstacle = tracing.report.eager[name] = str(obstacle)  # So it was no fault of fn's.
        return
    if not call.owned:
        check_unwritten(call.inputs, writes, call.params.names)
    call.modules.read_buffers()
    yield forward


def _run_graph(call: Call, piece: Piece, state: Tree) -> Forward:
    program: _Program | None = call.cache.programs.get(tracing.mode)
    if program is not None and program.names:
        with contextlib.suppress(_NoGraph):  # If fn is at fault, the trial says so in the usual words.
            return program.run(call, piece, state, None)
    with _compiling:
        return _compile_and_run(call, piece, state)


def _compile_and_run(call: Call, piece: Piece, state: Tree) -> Forward:
    try:
        trial = _run_trial(call, piece, state)
    except UsageError as error:
        if not tracing.is_jitting:
            raise
        raise _CannotCompile(str(error)) from error
    program = call.cache.programs[tracing.mode] = call.cache.programs.get(tracing.mode) or _Program()
    program.names = [*program.names, *(name for name in trial.losses.kinds if name not in program.names)]
    for static_ints in (False, True):  # Some derivatives cannot take an integer that varies.
        try:
            with backend.settings(static_ints):
                return program.run(call, piece, state, trial)
        except _NoGraph as error:
            failure = error.__cause__
    raise _CannotCompile(
        "fn cannot be compiled as one graph. Change what is named below, or use `compile=False`. If it "
        f"was compiled {backend.VERSIONS} times, a Python value keeps changing: pass it as a tensor.\n"
        f"{failure}"
    ) from failure


def _run_trial(call: Call, piece: Piece, state: Tree) -> Trial:
    before = call.user_collectives()
    with tracing.trial(), _TrialChecks() as checks, dry_run(call, piece, state) as forward:
        assert forward.run is not None
        losses = forward.run.result[0]
        weighting = Weighting(call.plan(losses.kinds).passes_by_count, dict.fromkeys(losses.counts, 1))
        run_backward(call, forward, weighting, LeafSums(len(call.inputs), in_place=True))
    return Trial(
        losses, forward.tags, checks.has_functions, call.user_collectives() != before, forward.applied
    )


class _TrialChecks(TorchFunctionMode):
    """Watches the trial for what the compiler would get wrong with no error."""

    has_functions = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.autograd.grad:
            self.has_functions |= any(map(is_foreign_function, reachable(root.grad_fn for root in args[0])))
        if func is Tensor.register_hook and args[0].is_leaf:
            raise UsageError("A hook on a parameter cannot be compiled. Use `masks`, or `compile=False`.")
        return func(*args, **(kwargs or {}))


class _CannotCompile(Exception):
    """`fn` cannot be compiled, and has had no effect yet."""


class _NoGraph(Exception):
    """No graph fits the call, and none could be made. The cause says why."""


@dataclass
class _Attempt:
    """What one run of a program shares with the backend and the graph, which dynamo calls in between."""

    call: Call
    leaves: list[Tensor]
    names: list[str]
    trial: Trial | None
    graph: GradientGraph | None = None
    """The graph that dynamo chose, from the moment that it starts to run."""
    gradients: Sequence[Tensor | None] = ()


_attempt: ContextVar[_Attempt] = ContextVar("attempt")


class _Program:
    """The graphs of one function under one `StepCache`."""

    _serial = itertools.count()

    def __init__(self) -> None:
        self.names: list[str] = []
        """Every loss seen so far, in the order in which the graphs take their seeds."""
        torch.compiler.allow_in_graph([mark_losses, tags.tag_in_graph])
        # Dynamo keeps its graphs, and which sizes it has seen change, by code object and name.
        code = traced.__code__.replace(co_name=f"gradsync_step_{next(self._serial)}")
        entry = types.FunctionType(code, traced.__globals__)
        self._entry = torch.compile(entry, backend=_backend, fullgraph=True)

    def run(self, call: Call, piece: Piece, state: Tree, trial: Trial | None) -> Forward:
        """Without a `trial`, only a graph that exists may run."""
        options, device = call.options, call.inputs[0].device
        own = () if call.modules.is_substituted else call.owned
        leaves = [x if index in own else as_parameter(x) for index, x in enumerate(call.inputs)]
        attempt = _Attempt(call, leaves, self.names, trial)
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
                result, _ = self._entry(
                    call.fn, args, kwargs, constants, options.has_state or options.has_aux
                )
        except Exception as error:
            if attempt.graph is not None:  # It is the error of a graph that ran, such as a lack of memory.
                raise
            raise _lack_of_memory(error) or _NoGraph() from error
        assert attempt.graph is not None
        losses, new_state, aux = split_result(result, options)
        parsed = parse(losses, piece.weight)
        if attempt.graph.losses != GradientGraph.losses_of(parsed):
            raise UsageError(f"fn cannot be compiled. {OTHER_LOSSES}")
        gradients = attempt.graph.by_row_and_kind(attempt.gradients)
        values = parsed.map(lambda x: on_host(x.detach()))
        return Forward(
            values,
            release(new_state),
            release(aux),
            attempt.graph.tags,
            has_user_collectives=attempt.graph.has_user_collectives,
            gradients=gradients,
            applied=attempt.graph.applied,
        )


def _backend(module: fx.GraphModule, inputs: list[Any]) -> Callable[..., Sequence[Any]]:
    attempt = _attempt.get()
    if attempt.trial is None:
        raise UsageError("This call needs a new graph, and so a trial.")
    graph = GradientGraph(module, inputs, attempt.call, attempt.leaves, attempt.names, attempt.trial)
    compiled = backend.build(module, inputs, tracing.mode, is_replicated=False, calls_python=False)
    graph.forget_call()

    def run(*args: Any) -> Sequence[Any]:
        running = _attempt.get()
        running.graph = graph
        outputs = compiled(*args)
        running.gradients = outputs[graph.outputs :]
        return outputs[: graph.outputs]

    return run


def _lack_of_memory(error: BaseException | None) -> BaseException | None:
    """The out-of-memory error that the compiler has wrapped in `error`, if there is one."""
    while error is not None and not isinstance(error, torch.OutOfMemoryError | MemoryError):
        error = error.__cause__ or error.__context__
    return error
