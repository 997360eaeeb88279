"""`compile=True`: the forward pass, the backward passes and the packing as one graph.

Dynamo traces `fn` alone, and guards every Python value and captured tensor that it reads. Its graph is then
run inside the same scope and passes as an eager call, while Inductor traces that. Each compilation follows an
eager trial of the same call, which names the losses and raises the usual errors.
"""

import functools
import itertools
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from gradsync._autodiff import tags
from gradsync._autodiff.audit import check_unwritten
from gradsync._autodiff.generators import keeping_generators
from gradsync._autodiff.graph import is_foreign_function, reachable
from gradsync._autodiff.release import release
from gradsync._autodiff.scope import is_nested
from gradsync._autodiff.tracing import tracing
from gradsync._errors import UsageError
from gradsync._guard.channel import Channel
from gradsync._guard.channels import alone
from gradsync._step.call import Call, Piece, split_result
from gradsync._step.differentiate import Differentiator, Outcome, code_of
from gradsync._step.gradient_graph import (
    OTHER_LOSSES,
    Compilation,
    GradientGraph,
    distinct_masks,
    mark,
    traced,
)
from gradsync._step.losses import Losses, parse
from gradsync._step.packing import room_after
from gradsync._torch.autograd import write_counts
from gradsync._torch.compiler import compile_graph, compiler_settings
from gradsync._tree.scalars import vector
from gradsync._tree.structure import Tree

_VERSIONS = 32  # Graphs for one function, before a value that keeps changing is reported.


class Compiled(Differentiator):
    """Runs `fn` compiled on one piece at a time."""

    def __call__(self, call: Call, piece: Piece, state: Tree, channel: Channel | None) -> Outcome:
        if is_nested():  # The outer transform must see this one's graph.
            return super().__call__(call, piece, state, channel)
        writes = write_counts(call.inputs)
        outcome = self._run(call, piece, state)
        check_unwritten(call.inputs, writes, call.params)
        self.mix.check(outcome.losses.kinds)
        return outcome

    def _run(self, call: Call, piece: Piece, state: Tree) -> Outcome:
        program = _program(self._key(call))
        if program.names:
            try:
                return program.run(self, call, piece, state, None)
            except Exception:
                pass  # No graph fits. If fn is at fault, the trial says so in the usual words.
        with alone(), keeping_generators(call.inputs[0].device), tracing.trial(), _Trial() as watch:
            trial = Differentiator(self.fn, self.options, self.mix)(*call.rehearsal(piece), state, None)
        program.names += [name for name in trial.losses.kinds if name not in program.names]
        for static_ints in (False, True):  # Some derivatives cannot take an integer that varies.
            try:
                with compiler_settings(_VERSIONS, static_ints):
                    return program.run(self, call, piece, state, (trial, watch.has_functions))
            except Exception as error:
                failure = error
        raise UsageError(
            "fn cannot be compiled as one graph. Change what is named below, or use `compile=False`. If it "
            f"was compiled {_VERSIONS} times, a Python value keeps changing: pass it as a tensor.\n{failure}"
        ) from failure

    def _key(self, call: Call) -> Hashable:
        """All that a graph depends on and dynamo cannot see."""
        mix, options, params = self.mix, self.options, call.params
        slots = {id(x): slot for slot, x in enumerate(distinct_masks(mix, params))}
        masks = tuple(
            (name, tuple(("tensor", slots[id(x)]) if id(x) in slots else x for x in mask.leaves))
            for name, mask in mix.spread_masks(params).items()
        )
        # A non-zero weight matters only where it overrides a zero above it.
        zeros = tuple(name for name in mix.weights if mix.is_metric(name))
        overrides = tuple(name for name in mix.weights if name.startswith(tuple(f"{z}." for z in zeros)))
        flags = options.has_state, options.has_aux, options.per_loss, options.sync, options.unused
        plan = flags, masks, zeros, overrides, tuple(mix.stop.items())
        return code_of(self.fn), tuple(call.positions), params, plan


class _Trial(TorchFunctionMode):
    """Watches the eager run for what the compiler would get wrong with no error."""

    has_functions = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.autograd.grad:
            self.has_functions |= any(map(is_foreign_function, reachable(root.grad_fn for root in args[0])))
        if func is Tensor.register_hook and args[0].is_leaf:
            raise UsageError("A hook on a parameter cannot be compiled. Use `masks`, or `compile=False`.")
        return func(*args, **(kwargs or {}))


class _Program:
    """The graphs of one function under one plan. Transforms that are rebuilt find it again."""

    _serial = itertools.count()

    def __init__(self) -> None:
        self.names: list[str] = []
        self._compilation: Compilation | None = None
        self._results: list[tuple[dict[str, Any], set[str], list[tuple[str, str]]]] = []
        torch.compiler.allow_in_graph([mark, tags.tag_in_graph])
        # Dynamo keeps its graphs, and which sizes it has seen change, by code object and name.
        code = traced.__code__.replace(co_name=f"gradsync_step_{next(self._serial)}")
        self._entry = torch.compile(
            types.FunctionType(code, traced.__globals__), backend=self._backend, fullgraph=True
        )

    def run(
        self, owner: Compiled, call: Call, piece: Piece, state: Tree, trial: tuple[Outcome, bool] | None
    ) -> Outcome:
        options, device = owner.options, call.inputs[0].device
        leaves = [x.detach().requires_grad_() for x in call.inputs]
        weights = [owner.seed(name) for name in self.names]
        constants = [vector(weights, torch.float64, device), *distinct_masks(owner.mix, call.params)]
        args, kwargs = call.arguments(leaves, state, piece)
        self._compilation = trial and Compilation(
            owner, call.params, leaves, list(self.names), *trial, room_after(call)
        )
        try:
            with torch.enable_grad(), tracing.active():
                result, _ = self._entry(
                    owner.fn, args, kwargs, constants, options.has_state or options.has_aux
                )
        finally:
            self._compilation = None
        blocks, produced, expected = self._results.pop()
        losses, state, aux = split_result(result, options.has_state, options.has_aux)
        parsed = parse(losses, piece.weight)
        if _tensors_among(parsed) != expected:
            raise UsageError(OTHER_LOSSES)
        return Outcome(parsed.map(Tensor.detach), blocks, release(state), release(aux), produced)

    def _backend(self, graph: fx.GraphModule, inputs: list[Any]) -> Callable[..., Sequence[Any]]:
        if self._compilation is None:
            raise UsageError("This call needs a new graph, and so a trial.")
        gradient = GradientGraph(graph, inputs, self._compilation)
        compiled = compile_graph(graph, inputs)
        count, unpack, produced = gradient.outputs, gradient.unpacker(), self._compilation.trial.tags
        expected = _tensors_among(self._compilation.trial.losses)

        def run(*args: Any) -> Sequence[Any]:
            outputs = compiled(*args)
            self._results.append((unpack(outputs[count:]), produced, expected))
            return outputs[:count]

        return run


def _tensors_among(losses: Losses) -> list[tuple[str, str]]:
    """Their names and kinds, in the order by which a graph knows them."""
    return [(name, losses.kinds[name]) for name, x in losses.values.items() if isinstance(x, Tensor)]


@functools.lru_cache(maxsize=64)
def _program(key: Hashable) -> _Program:
    return _Program()
