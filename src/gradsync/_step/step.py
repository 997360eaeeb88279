"""A transformed function, as users hold it."""

from collections.abc import Callable
from typing import Any

from gradsync._jacobian.jacobian import Jacobian
from gradsync._step.call import Call
from gradsync._step.explain import Explanation, explain
from gradsync._step.local import TOTAL, Result
from gradsync._step.losses import LONE, rebuild
from gradsync._step.options import LossOptions, Options
from gradsync._step.runner import Runner
from gradsync._step.tally import Tally
from gradsync._tree.structure import Tree


class Step:
    """What `gs.value_and_grad` and its kin return. Call it with `fn`'s arguments."""

    def __init__(
        self, fn: Callable[..., Any], options: Options, mix: LossOptions, *, with_values: bool = True
    ) -> None:
        self._runner, self._with_values = Runner(fn, options, mix), with_values

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._shape(*self._runner.run(args, kwargs))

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
        return explain(self._runner.fn, self._runner.options, self._runner.mix, args, kwargs)

    def __repr__(self) -> str:
        return f"{self._runner.options.call}({getattr(self._runner.fn, '__name__', 'fn')})"

    def _shape(self, result: Result, tally: Tally, call: Call) -> Any:
        options = self._runner.options
        extras = [result.state] * options.has_state
        extras += [tally.aux if call.in_pieces else tally.aux[0]] if options.has_aux else []
        if not self._with_values:
            return (self._gradients(result, call), *extras) if extras else self._gradients(result, call)
        losses = rebuild(tally.structure, result.values)
        value = (losses, *extras) if extras else losses
        return (value, self._gradients(result, call)) if options.differentiates else value

    def _gradients(self, result: Result, call: Call) -> Tree:
        specs, keep_none = call.params.grad_specs, self._runner.options.unused == "none"
        nothing = [None] * len(call.inputs)
        if self._runner.options.per_loss:
            names = [name for name in result.kinds if not self._runner.mix.is_metric(name or LONE)]
            rows = {name or LONE: call.scatter(result.rows.get(name, nothing)) for name in names}
            return Jacobian(rows, call.structure, specs, keep_none)
        leaves = call.scatter(result.rows.get(TOTAL, nothing))
        if not keep_none:
            leaves = [
                spec.zeros() if leaf is None and spec else leaf
                for leaf, spec in zip(leaves, specs, strict=True)
            ]
        return call.structure.unflatten(leaves)


def runner_of(step: Step) -> Runner:
    return step._runner
