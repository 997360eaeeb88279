"""A transformed function, as users hold it."""

from typing import Any

import torch

from gradsync._autodiff.interrupts import run_with_repairs
from gradsync._autodiff.scope import is_nested
from gradsync._autodiff.tracing import tracing
from gradsync._errors import UsageError
from gradsync._jacobian.jacobian import Jacobian
from gradsync._step.arguments.call import Call
from gradsync._step.arguments.options import StepConfig
from gradsync._step.compiled.nested import traced_call
from gradsync._step.inlined.program import CannotInline, Invocation, program_of
from gradsync._step.inlined.traced import inlined_call, obstacle_in
from gradsync._step.inlined.trial import obstacle_among, try_transform
from gradsync._step.losses.accumulator import Result
from gradsync._step.losses.parse import LONE, ResultShape, rebuild
from gradsync._step.pipeline import Finished, run_call
from gradsync._step.planning.cache import code_of
from gradsync._step.planning.plan import TOTAL
from gradsync._step.reports.explain import Explanation, explain
from gradsync._step.state.applied import leave_state_behind, note_gradients
from gradsync._torch.compiler import is_turned_off, outside_dynamo
from gradsync._tree.structure import Tree


class Step:
    """What `gs.value_and_grad` and the other transforms return. Call it with `fn`'s arguments."""

    def __init__(self, config: StepConfig, *, with_values: bool = True) -> None:
        if isinstance(config.fn, torch.nn.Module) or not callable(config.fn):
            raise UsageError(
                f"{config.options.call} takes a function of the parameters, but got a "
                f"{type(config.fn).__name__}. Write `def loss(model, batch): ...`, and pass the model in."
            )
        self._config, self._with_values = config, with_values
        self.__wrapped__ = config.fn
        self._last_shape: ResultShape | None = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if tracing.is_active:
            return traced_call(self._config, self._with_values, args, kwargs)
        if tracing.is_inlining:
            return self._returned(*inlined_call(self._config, args, kwargs))
        if tracing.is_jitting:
            return outside_dynamo()(run_with_repairs, lambda: self._call(args, kwargs))
        return run_with_repairs(lambda: self._call(args, kwargs))

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        fn, options, _ = self._config
        if tracing.is_trial and not is_nested():
            return self._result(try_transform(self._config, args, kwargs))
        if not (options.compile or tracing.is_jitting) or is_nested() or is_turned_off():
            return self._run(args, kwargs)
        program, obstacle = None, obstacle_in(options) or obstacle_among(args, kwargs)
        if obstacle is None:
            program = program_of((code_of(fn), options.cache_key))
            try:
                return program.run(Invocation(self, args, kwargs))
            except CannotInline as error:
                obstacle = str(error)
        result = self._run(args, kwargs)
        if program is not None:
            program.obstacle = obstacle
        if tracing.is_jitting and repr(self) not in tracing.report.eager:
            tracing.report.eager[f"{self!r}, but for its passes"] = obstacle
        return result

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The call as the host directs it."""
        finished = call, accumulator, _, self._last_shape = run_call(
            self._config, args, kwargs, self._last_shape
        )
        note_gradients(accumulator.applied, call.originals)
        if call.options.has_state:
            leave_state_behind(accumulator.applied)
        return self._result(finished)

    def _result(self, finished: Finished) -> Any:
        call, accumulator, result, shape = finished
        values = rebuild(shape.structure, result.values) if self._with_values else None
        aux = accumulator.aux if call.batches else accumulator.aux[0]
        grads = _gradients(result, call) if call.options.differentiates else None
        return self._returned(values, result.state, aux, grads)

    def _returned(self, values: Tree, state: Tree, aux: Tree, grads: Tree) -> Any:
        options, extras = self._config.options, []
        if options.has_state:
            extras.append(state)
        if options.has_aux:
            extras.append(aux)
        if not self._with_values:
            return (grads, *extras) if extras else grads
        value = (values, *extras) if extras else values
        return (value, grads) if options.differentiates else value

    def explain(self, *args: Any, **kwargs: Any) -> Explanation:
        """Tell what a call with these arguments would do. It runs `fn` on this rank, and no collective.

        Returns:
            Each loss's weight, stops and mask and the parameters that it reaches, the parameters that no
            loss reaches, the number of backward passes, and the bytes on the wire. It prints as a table.

        Example:
            ```python
            params = {"trunk": torch.ones(3), "head": torch.ones(3), "idle": torch.ones(3)}
            step = gs.value_and_grad(lambda p: (p["trunk"] * p["head"]).sum())
            assert step.explain(params).unreached == ("idle",)
            ```
        """
        return run_with_repairs(lambda: explain(self._config, args, kwargs))

    def __repr__(self) -> str:
        return f"{self._config.options.call}({getattr(self._config.fn, '__name__', 'fn')})"


def config_of(step: Step) -> StepConfig:
    return step._config


def _gradients(result: Result, call: Call) -> Tree:
    """The result's rows, shaped like the parameters."""
    specs, inexact = call.params.grad_specs, call.params.inexact

    def leaves_of(row: str) -> list[Any]:
        return list(map(result.rows.get(row, {}).get, call.params.input_positions))

    if call.options.per_loss:
        names = [name for name in result.kinds if not call.loss_options.is_metric(name or LONE)]
        optional = frozenset(inexact[index] for index in call.optional)
        return Jacobian({name or LONE: leaves_of(name) for name in names}, call.structure, specs, optional)
    leaves = leaves_of(TOTAL)
    if len(found := result.rows.get(TOTAL, {})) < len(inexact):
        for index, position in enumerate(inexact):
            if index not in found and index not in call.optional:
                leaves[position] = call.params.specs[position].zeros()
    return call.structure.unflatten(leaves)
