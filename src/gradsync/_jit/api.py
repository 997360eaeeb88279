"""`gs.jit`.

A function is compiled as one graph if it can be. See [Note: one graph] in `_step/inlined/program.py`.
Clipping and `opt.step` are one node each in it (`_optim/in_graph.py`).

Otherwise dynamo ends a graph wherever it must, and at each call of gradsync's that needs the host
(`boundary.py`). That call then runs as it always does, and a transform compiles as under `compile=True`.
"""

import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from gradsync._autodiff.interrupts import run_with_repairs
from gradsync._autodiff.scope import is_nested
from gradsync._autodiff.tracing import tracing
from gradsync._errors import UsageError
from gradsync._jit.boundary import eager_parts, mark_boundaries
from gradsync._jit.donation import keep_addresses, write_back, write_back_in_graph
from gradsync._jit.report import JitExplanation, report_of
from gradsync._optim.in_graph import find_steps
from gradsync._step.compiled import backend
from gradsync._step.compiled.handouts import HandoutUpdates
from gradsync._step.inlined.program import CannotInline, Invocation, program_of
from gradsync._step.planning.cache import code_of
from gradsync._torch.compiler import (
    graph_breaks,
    is_turned_off,
    keep_float_outputs_varying,
    mode_options,
    never_compile,
    uses_cuda_graphs,
    vary_local_floats,
)


def jit(
    fn: Callable[..., Any], *, donate_argnums: int | Sequence[int] = (), mode: str | None = None
) -> "Jitted":
    """Compile a function that takes gradients and steps an optimizer.

    It returns what `fn` would, to rounding. Its transforms, collectives, clipping, `opt.step` and arithmetic
    become one graph. What cannot be compiled splits that graph, and runs eagerly between the parts. Floats
    among the arguments, such as a rate, may change without a new graph.

    Args:
        fn: A function of trees, modules and plain values.
        donate_argnums: The positions of trees that `fn` returns new versions of. The new values are left in
            their memory, so use only the results afterwards.
        mode: A mode of `torch.compile`, such as `"reduce-overhead"` for CUDA graphs.

    Returns:
        A function with `fn`'s arguments. Its `explain()` lists what has run eagerly.

    Example:
        ```python
        opt = gs.optimizer(torch.optim.SGD, lr=0.5)

        @gs.jit
        def train(w, opt_state, x):
            return opt.step(w, gs.grad(lambda w: (w * x).sum())(w), opt_state)

        w = torch.ones(2)
        w, opt_state = train(w, opt.init(w), torch.ones(2))
        assert w.tolist() == [0.5, 0.5]
        ```
    """
    return Jitted(fn, donate_argnums, mode)


class Jitted:
    """What `gs.jit` returns. Call it with `fn`'s arguments."""

    def __init__(self, fn: Callable[..., Any], donate_argnums: int | Sequence[int], mode: str | None) -> None:
        if isinstance(fn, torch.nn.Module) or not callable(fn):
            raise UsageError(
                f"gs.jit takes a function, but got a {type(fn).__name__}. Write "
                "`def train(model, opt_state, batch): ...`, and pass the model in."
            )
        positions = donate_argnums if isinstance(donate_argnums, Sequence) else [donate_argnums]
        if not all(type(n) is int and n >= 0 for n in positions) or len(set(positions)) < len(positions):
            raise UsageError(
                f"donate_argnums is {donate_argnums!r}. Give positions of arguments, from 0 and each once."
            )
        try:
            mode_options(mode)
        except RuntimeError as error:
            raise UsageError(f"mode is {mode!r}. {error}") from None
        self.__wrapped__, self._donated, self._mode = fn, sorted(positions), mode
        self._finish = functools.partial(write_back_in_graph, tuple(self._donated))
        self._has_cuda_graphs = uses_cuda_graphs(mode)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        fn = self.__wrapped__
        # An enclosing transform or gs.jit decides how this call runs.
        if tracing.is_jitting or tracing.is_active or is_nested() or is_turned_off():
            return fn(*args, **kwargs)
        if self._donated and self._donated[-1] >= len(args):
            raise UsageError(
                f"donate_argnums names argument {self._donated[-1]}, but the call has {len(args)} positional "
                "arguments. Pass what is donated by position."
            )
        if self._has_cuda_graphs:
            keep_addresses([args[position] for position in self._donated])
        with tracing.jitting(self._mode, report_of(fn)):
            result, left = run_with_repairs(lambda: self._call(args, kwargs))
        return write_back(result, [args[position] for position in left]) if left else result

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Sequence[int]]:
        """The result, and the positions of the donated arguments that have yet to take their part of it."""
        mark_boundaries()
        program, report = program_of(code_of(self.__wrapped__), find_steps), tracing.report
        try:
            finished: tuple[Any, Sequence[int]] = program.run(
                Invocation(self.__wrapped__, args, kwargs, self._finish)
            )
            return finished
        except CannotInline as error:
            obstacle = str(error)
        breaks = graph_breaks()
        with backend.settings():
            result = _entry(self._mode)(self.__wrapped__, args, kwargs)
        program.obstacle = obstacle
        if (now := graph_breaks()) != breaks:
            report.eager |= eager_parts(text for text in now if now[text] != breaks.get(text))
        if not report.eager:
            report.eager["the calls between its graphs"] = obstacle
        return result, self._donated

    def explain(self) -> JitExplanation:
        """Tell what the calls so far have compiled, and what they ran eagerly between the graphs.

        Returns:
            The number of `graphs`, and the `eager` parts, each with its reason. It prints as a table.
        """
        return JitExplanation.of(repr(self), report_of(self.__wrapped__))

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __repr__(self) -> str:
        return f"gs.jit({getattr(self.__wrapped__, '__name__', 'fn')})"


def _call(fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return fn(*args, **kwargs)


@functools.cache
def _entry(mode: str | None) -> Callable[..., Any]:
    """Calls a function under dynamo, which keeps the graphs with that function's code."""
    never_compile(_call, callees=False)
    return torch.compile(_call, backend=functools.partial(_backend, mode=mode))


def _backend(module: fx.GraphModule, inputs: list[Any], mode: str | None) -> Callable[..., Sequence[Any]]:
    results = [node.meta.get("example_value") for node in module.graph.nodes if node.op != "placeholder"]
    if all(isinstance(x, torch.SymFloat | torch.SymInt | torch.SymBool | None) for x in results):
        return module.forward  # It only hands on numbers.
    vary_local_floats()
    keep_float_outputs_varying(module)
    updates = HandoutUpdates(module, inputs, find_steps(module))
    compiled = backend.build(module, inputs, mode, is_replicated=True, calls_python=True)

    def run(*args: Any) -> Sequence[Any]:
        updates.before(args)
        outputs = compiled(*args)
        updates.after(args)
        return outputs

    return run
