"""From dynamo's graph of `fn` to a graph of its gradient."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from gradsync._autodiff.backward.cuts import drop_zero_second_derivatives
from gradsync._autodiff.scope import Scope
from gradsync._autodiff.tags import Tags
from gradsync._collectives.averaging import divisor
from gradsync._errors import UsageError
from gradsync._step.arguments.call import Call
from gradsync._step.arguments.loss_options import BoundOptions, Mask
from gradsync._step.gradients.backward import run_passes, split_passes
from gradsync._step.gradients.local import LeafSums
from gradsync._step.losses.parse import Losses
from gradsync._step.state.applied import Applied
from gradsync._torch.compiler import calls_function, calls_transform
from gradsync._tree.structure import Tree
from gradsync._values.mean import Mean, as_given

OTHER_LOSSES = (
    "Its graph does not have the losses that its eager run had. Return them in dicts, tuples, lists and "
    "gs.Means, and choose them by an argument such as the step's number, not by a counter that fn advances."
)


class Trial(NamedTuple):
    """What the eager run before a compilation showed."""

    losses: Losses
    tags: set[str]
    has_functions: bool
    """Whether it ran the backward of a user's own `autograd.Function`."""
    has_user_collectives: bool
    """Whether it called `torch.distributed` itself, in either pass."""
    applied: Sequence[Applied]


def distinct_masks(bound: BoundOptions) -> list[Tensor]:
    """The tensors in the masks, each once. After the seeds, they are the constants that a graph takes."""
    return list({id(x): x for x in bound.mask_tensors.values()}.values())


def traced(fn: Any, args: list[Any], kwargs: dict[str, Any], constants: list[Tensor], is_tuple: bool) -> Any:
    result = fn(*args, **kwargs)
    return result, mark_losses(constants, _means(result[0] if is_tuple else result))


def _means(losses: Tree) -> list[Tensor | None]:
    """Each loss as a mean over this piece, in the order of `flatten`, which dynamo cannot trace."""
    if isinstance(losses, Mean):
        given, is_total = as_given(losses)
        count = divisor(losses.count) if is_total else 1
        return [x if x is None or not is_total else x / count for x in _means(given)]
    if isinstance(losses, Mapping):
        return _means(list(losses.values()))
    if isinstance(losses, (list, tuple)):
        return [loss for part in losses for loss in _means(part)]
    return [losses if isinstance(losses, Tensor) else None]


def mark_losses(constants: list[Tensor], losses: list[Tensor | None]) -> Tensor:
    """A call that stays in the FX graph, so that the backend can find the seeds and the losses."""
    return constants[0].sum()


class GradientGraph:
    """Rewrites a graph of `fn` so that it also returns the gradients, and nothing that requires grad.

    `leaves` are the parameters that `fn` was given, and `names` the losses in the order of their seeds.
    """

    def __init__(
        self,
        module: fx.GraphModule,
        inputs: list[Any],
        call: Call,
        leaves: list[Tensor],
        names: list[str],
        trial: Trial,
    ) -> None:
        if calls_transform(module.graph) and (trial.has_functions or calls_function(module.graph)):
            raise UsageError(
                "fn uses an autograd.Function and takes a derivative. Together, the compiler would ignore "
                "or misread that function's backward."
            )
        self._call, self._trial, self._names = call, trial, names
        self.tags, self.losses = trial.tags, self.losses_of(trial.losses)
        self.has_user_collectives, self.applied = trial.has_user_collectives, trial.applied
        places = {id(x): place for place, x in enumerate(inputs)}
        self._input_positions = [places.get(id(leaf)) for leaf in leaves]
        self._passes = call.plan(trial.losses.kinds).passes_by_count
        self._sums = list(dict.fromkeys((plan.row, plan.kind) for plan in self._passes))

        graph, forward = module.graph, fx.Graph()
        copies: dict[fx.Node, fx.Node] = {}
        results: Any = forward.graph_copy(graph, copies)
        [marked] = forward.find_nodes(op="call_function", target=mark_losses)
        forward.output((results, *marked.args))
        self._forward = fx.GraphModule(module, forward)
        self.outputs = len(results)
        """How many outputs come before the gradients."""

        arguments = tuple(graph.find_nodes(op="placeholder"))
        for node in reversed(graph.nodes):
            if node.op != "placeholder":
                graph.erase_node(node)

        def forward_and_backward(*args: Any) -> tuple[Any, ...]:
            return self._run(args)

        both = graph.call_function(forward_and_backward, arguments)
        count = self.outputs + len(self._sums) * len(leaves)
        graph.output(tuple(graph.call_function(operator.getitem, (both, index)) for index in range(count)))
        module.recompile()

    @staticmethod
    def losses_of(losses: Losses) -> list[tuple[str, str]]:
        """The names and kinds of the losses that are tensors, in the order by which a graph knows them."""
        return [(name, losses.kinds[name]) for name, x in losses.values.items() if isinstance(x, Tensor)]

    def forget_call(self) -> None:
        """Once the graph is compiled, let go of the tensors of the call that it was made for."""
        del self._call, self._trial

    def by_row_and_kind(self, outputs: Sequence[Tensor | None]) -> dict[tuple[str, str], dict[int, Tensor]]:
        """The gradients among the graph's extra `outputs`."""
        width = len(self._input_positions)
        return {
            key: {i: grad for i, grad in enumerate(outputs[n * width : (n + 1) * width]) if grad is not None}
            for n, key in enumerate(self._sums)
        }

    def _run(self, args: Sequence[Any]) -> tuple[Any, ...]:
        call, expected = self._call, self._trial.losses.values
        sink = LeafSums(len(self._input_positions), in_place=False)
        with torch.enable_grad(), Scope() as scope:
            scope.state(Tags).stopped = call.loss_options.stopped
            results, (seeds, *mask_tensors), means = self._forward(*args)
            if [x is not None for x in means] != [isinstance(x, Tensor) for x in expected.values()]:
                raise UsageError(OTHER_LOSSES)
            starts = {
                name: (mean.reshape(()), seeds[self._names.index(name)])
                for name, mean in zip(expected, means, strict=True)
                if mean is not None and mean.requires_grad
            }
            stand_ins = dict(zip(map(id, distinct_masks(call.bound)), mask_tensors, strict=True))

            def mask_of(name: str) -> Mask | None:
                mask = call.bound.mask(name)
                return mask and mask._replace(leaves=[stand_ins.get(id(x), x) for x in mask.leaves])

            if not call.optional:
                drop_zero_second_derivatives([mean for mean, _ in starts.values()])
            unused = seeds.new_zeros(()).requires_grad_()
            leaves = [unused if place is None else args[place] for place in self._input_positions]
            run_passes(split_passes(self._passes, starts, scope), leaves, mask_of, sink)
        outputs = [x.detach() if isinstance(x, Tensor) else x for x in results]
        return *outputs, *(sink.sums.get(key, {}).get(i) for key in self._sums for i in range(len(leaves)))
