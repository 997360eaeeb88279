"""From dynamo's graph of `fn` to a graph of its gradient."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from gradsync._autodiff import passes
from gradsync._autodiff.cuts import cut_flat_slopes
from gradsync._autodiff.scope import Scope
from gradsync._autodiff.tags import Tags
from gradsync._errors import UsageError
from gradsync._step.differentiate import Differentiator, Outcome
from gradsync._step.options import LossOptions
from gradsync._step.packing import Packed
from gradsync._step.route import layout_of, subsets_of
from gradsync._torch.compiler import calls_function, calls_transform
from gradsync._tree.leaves import widest_real
from gradsync._tree.signature import Signature
from gradsync._tree.structure import Tree
from gradsync._values.mean import Mean, as_given

OTHER_LOSSES = (
    "Its graph does not have the losses that its eager run had. Return them in dicts, tuples, lists and "
    "gs.Means, and choose them by an argument such as the step's number, not by a counter that fn advances."
)


class Compilation(NamedTuple):
    """The call for which a graph is being made."""

    owner: Differentiator
    params: Signature
    leaves: list[Tensor]
    names: list[str]
    """The losses, in the order of the weights among the constants."""
    trial: Outcome
    has_functions: bool
    """Whether the trial ran the backward of a user's own `autograd.Function`."""
    room: int
    """How many floats to leave after a lone block, so that it can be sent where it lies."""


def distinct_masks(mix: LossOptions, params: Signature) -> list[Tensor]:
    """The tensors in the masks, each once. After the weights, they are the constants that a graph takes."""
    return list({id(x): x for x in mix.mask_tensors(params).values()}.values())


def traced(fn: Any, args: list[Any], kwargs: dict[str, Any], constants: list[Tensor], is_tuple: bool) -> Any:
    result = fn(*args, **kwargs)
    return result, mark(constants, _listed(result[0] if is_tuple else result))


def _listed(losses: Tree) -> list[Tensor | None]:
    """The losses in the order of `flatten`, which dynamo cannot trace."""
    if isinstance(losses, Mean):
        return _listed(as_given(losses)[0])
    if isinstance(losses, Mapping):
        return _listed(list(losses.values()))
    if isinstance(losses, (list, tuple)):
        return [loss for part in losses for loss in _listed(part)]
    return [losses if isinstance(losses, Tensor) else None]


def mark(constants: list[Tensor], losses: list[Tensor | None]) -> Tensor:
    """Shows the backend which nodes of the graph these are."""
    return constants[0].sum()


class GradientGraph:
    """Rewrites a graph of `fn` so that it also returns the gradients, and nothing that requires grad."""

    def __init__(self, module: fx.GraphModule, inputs: list[Any], compilation: Compilation) -> None:
        if calls_transform(module.graph) and (compilation.has_functions or calls_function(module.graph)):
            raise UsageError(
                "fn uses an autograd.Function and takes a derivative. Together, the compiler would ignore "
                "or misread that function's backward."
            )
        self._compilation = compilation
        places = {id(x): place for place, x in enumerate(inputs)}
        self._places = [places.get(id(leaf)) for leaf in compilation.leaves]
        self._used: dict[str, list[bool]] = {}
        options, mix = compilation.owner.options, compilation.owner.mix
        self._subsets = subsets_of(compilation.trial.losses.kinds, compilation.params, options, mix)
        # With masks, which leaves a sum carries can depend on losses that only other ranks have.
        self._packs = options.sync and (options.per_loss or not mix.masks)

        graph, forward = module.graph, fx.Graph()
        copies: dict[fx.Node, fx.Node] = {}
        results: Any = forward.graph_copy(graph, copies)
        [marked] = forward.find_nodes(op="call_function", target=mark)
        forward.output((results, *marked.args))
        self._forward, self.outputs = fx.GraphModule(module, forward), len(results)

        arguments = tuple(graph.find_nodes(op="placeholder"))
        for node in reversed(graph.nodes):
            if node.op != "placeholder":
                graph.erase_node(node)

        def forward_and_backward(*args: Any) -> tuple[Any, ...]:
            return self._run(args)

        call = graph.call_function(forward_and_backward, arguments)
        count = self.outputs + len(self._subsets) * (1 if self._packs else len(self._places))
        graph.output(tuple(graph.call_function(operator.getitem, (call, index)) for index in range(count)))
        module.recompile()

    def _run(self, args: Sequence[Any]) -> tuple[Any, ...]:
        owner, params, _, names, trial, _, room = self._compilation
        with torch.enable_grad(), Scope() as scope:
            scope.state(Tags).stopped = owner.mix.stopped
            results, (weights, *tensors), values = self._forward(*args)
            if [x is not None for x in values] != [
                isinstance(x, Tensor) for x in trial.losses.values.values()
            ]:
                raise UsageError(OTHER_LOSSES)
            losses = trial.losses._replace(values=dict(zip(trial.losses.values, values, strict=True)))
            stand_ins = dict(zip(map(id, distinct_masks(owner.mix, params)), tensors, strict=True))
            objectives = []
            for objective in owner.objectives(losses, params, lambda name: weights[names.index(name)]):
                value, mask = objective.value, objective.mask
                mask = mask and mask._replace(leaves=[stand_ins.get(id(x), x) for x in mask.leaves])
                objectives.append(
                    objective._replace(value=None if value is None else value.reshape(()), mask=mask)
                )
            if owner.options.unused == "zeros":
                cut_flat_slopes([value for value in values if value is not None])
            idle = weights.new_zeros(()).requires_grad_()
            leaves = [idle if place is None else args[place] for place in self._places]
            blocks = passes.run(passes.plan(objectives, scope), scope, leaves, create_graph=False)

        self._used = {block: [grad is not None for grad in grads] for block, grads in blocks.items()}
        outputs = [x.detach() if isinstance(x, Tensor) else x for x in results]
        for block, subset in self._subsets.items():
            grads, layout = blocks.get(block, [None] * len(leaves)), layout_of(params, subset)
            if not self._packs:
                outputs += grads
            elif any(grad is not None for grad in grads):
                kept = grads if subset is None else [grads[index] for index in subset]
                outputs.append(
                    layout.pack(kept, widest_real(layout.dtypes), room * (len(self._subsets) == 1))
                )
            else:
                outputs.append(None)
        return tuple(outputs)

    def unpacker(self) -> Callable[[Sequence[Any]], dict[str, Any]]:
        """Once compiled: from the graph's extra outputs to blocks. It keeps nothing of the trial alive."""
        params, used, packs, width = self._compilation.params, self._used, self._packs, len(self._places)
        blocks = {block: layout_of(params, subset).size for block, subset in self._subsets.items()}
        del self._compilation

        def unpack(outputs: Sequence[Any]) -> dict[str, Any]:
            if packs:
                pairs = zip(blocks.items(), outputs, strict=True)
                return {block: Packed(x[:size], used[block]) for (block, size), x in pairs if x is not None}
            return {block: list(outputs[n * width : (n + 1) * width]) for n, block in enumerate(blocks)}

        return unpack
