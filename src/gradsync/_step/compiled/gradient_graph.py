"""From dynamo's graph of `fn` to a graph of its gradient."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, fx
from torch.autograd.graph import get_gradient_edge

from gradsync._autodiff.chain import CollectiveChain
from gradsync._autodiff.forward.audit import check_unwritten
from gradsync._autodiff.graph import reachable
from gradsync._autodiff.recompute.regions import recompute_regions
from gradsync._autodiff.tags import tag_of
from gradsync._collectives import in_graph
from gradsync._context import Setting
from gradsync._errors import UsageError
from gradsync._step.arguments.call import Call, Piece
from gradsync._step.arguments.loss_options import BoundOptions, Mask
from gradsync._step.compiled import backend
from gradsync._step.compiled.entry import mark_losses
from gradsync._step.compiled.passes import check_derivatives, loss_scope, trace_passes
from gradsync._step.forward import Forward
from gradsync._step.losses.parse import PLAIN, UNKNOWN, Losses
from gradsync._step.planning.plan import EVERY_KIND
from gradsync._step.planning.weighting import needs_global_counts, passes_of
from gradsync._step.state.applied import Applied
from gradsync._torch.autograd import write_counts
from gradsync._torch.compiler import calls_transform, number_as_tensor
from gradsync._torch.host_calls import HostFunction, Recording, call_on_host, recording
from gradsync._tree.scalars import Scalar, vector

OTHER_LOSSES = (
    "Its graph does not have the losses that its eager run had. Return them in dicts, tuples, lists and "
    "gs.Means, and choose them by an argument such as the step's number, not by a counter that fn advances."
)


class Trial(NamedTuple):
    """What the eager run before a compilation showed."""

    forward: Forward
    has_functions: bool
    """Whether it ran the backward of a user's own `autograd.Function`."""


class Run(Protocol):
    """What a graph that pauses asks of the call that is running it."""

    def shares(self, counts: dict[str, Scalar]) -> Mapping[str, Scalar]:
        """Each kind's share, from the counts of the `gs.Mean`s. See [Note: counts] in `weighting.py`."""


def as_compiled(call: Call, forward: Forward) -> Forward:
    """An eager `forward`, described as its compiled graph would be.

    A graph cannot pause if a `None` leaves the plan to the peers. Nor may it beside a collective of torch's,
    whose backward pass `cut_where_uncounted` would cut.
    """
    is_unsure = UNKNOWN in forward.losses.kinds.values() or forward.has_user_collectives
    return forward._replace(run=None, can_pause=call.options.sync and not is_unsure)


def distinct_masks(bound: BoundOptions) -> list[Tensor]:
    """The tensors in the masks, each once. After the seeds, they are the constants that a graph takes."""
    return list({id(x): x for x in bound.mask_tensors.values()}.values())


class GradientGraph:
    """Rewrites a graph of `fn` so that it also returns the gradients, and nothing that requires grad.

    `leaves` are the parameters that `fn` was given, and `names` the losses in the order of their seeds.
    """

    def __init__(
        self,
        module: fx.GraphModule,
        inputs: list[Any],
        call: Call,
        piece: Piece,
        leaves: list[Tensor],
        names: list[str],
        trial: Trial,
    ) -> None:
        check_derivatives(module.graph, trial.has_functions)
        self._call, self._piece, self._names = call, piece, names
        self._trial = outline = as_compiled(call, trial.forward)
        self.kinds, self.losses = outline.losses.kinds, self.losses_of(outline.losses)
        self.tags, self.can_pause = outline.tags, outline.can_pause
        self.applied: dict[Hashable, Sequence[Applied]] = {}
        """What a run means for its modules, by those. One graph serves all modules that are built alike."""
        self.has_own_collectives, self.has_user_collectives = False, outline.has_user_collectives
        self.host_functions: list[HostFunction] = []
        self.users: dict[int, set[str]] = {}
        """If all kinds share the passes: for each input, the kinds whose losses reach it."""
        places = {id(x): place for place, x in enumerate(inputs)}
        self._input_positions = [places.get(id(leaf)) for leaf in leaves]
        plan = call.plan(self.kinds)
        self._passes = passes_of(plan, outline, piece)
        self._sums = list(dict.fromkeys((planned.row, planned.kind) for planned in self._passes))
        self.calls_python = plan.combines_counts or any(
            x.target in in_graph.NODES for x in module.graph.nodes
        )

        graph, forward = module.graph, fx.Graph()
        copies: dict[fx.Node, fx.Node] = {}
        results: Any = forward.graph_copy(graph, copies)
        [marked] = forward.find_nodes(op="call_function", target=mark_losses)
        forward.output((results, *marked.args))
        self._forward = fx.GraphModule(module, forward)
        if not calls_transform(graph):  # torch.func refuses the checkpoint's hooks.
            recompute_regions(self._forward)
        self.outputs = len(results)
        """How many outputs come before the gradients. The last output is the token of the host calls."""

        def forward_and_backward(*args: Any) -> tuple[Any, ...]:
            calls = Recording()
            with Setting(recording, calls):
                outputs = self._run(args)
            self.host_functions = calls.functions
            return *outputs, calls.token if calls.functions else None

        backend.wrap_graph(module, forward_and_backward, self.outputs + len(self._sums) * len(leaves) + 1)

    @staticmethod
    def losses_of(losses: Losses) -> list[tuple[str, str]]:
        """The names and kinds of the losses that are tensors, in the order by which a graph knows them."""
        return [(name, losses.kinds[name]) for name, x in losses.values.items() if isinstance(x, Tensor)]

    def forget_call(self) -> None:
        """Once the graph is compiled, let go of the tensors of the call that it was made for."""
        del self._call, self._piece, self._trial

    def by_row_and_kind(self, outputs: Sequence[Tensor | None]) -> dict[tuple[str, str], dict[int, Tensor]]:
        """The gradients among the graph's extra `outputs`."""
        width = len(self._input_positions)
        return {
            key: {i: grad for i, grad in enumerate(outputs[n * width : (n + 1) * width]) if grad is not None}
            for n, key in enumerate(self._sums)
        }

    def _run(self, args: Sequence[Any]) -> tuple[Any, ...]:
        call, expected = self._call, self._trial.losses.values
        with torch.enable_grad(), loss_scope(call) as scope:
            chain = scope.state(CollectiveChain)
            tree = {
                i: args[at]
                for i, at in enumerate(self._input_positions)
                if at is not None and i not in call.owned
            }
            writes = write_counts(list(tree.values()))
            results, (seeds, *mask_tensors), means, counts = self._forward(*args)
            # The trial ran on a copy of the batch, and so missed a write to a leaf that is in the batch too.
            check_unwritten(list(tree.values()), writes, [call.params.names[i] for i in tree])
            if [x is not None for x in means] != [isinstance(x, Tensor) for x in expected.values()]:
                raise UsageError(OTHER_LOSSES)
            self.has_own_collectives = chain.has_collectives
            roots = {
                name: mean.reshape(())
                for name, mean in zip(expected, means, strict=True)
                if mean is not None and mean.requires_grad and not call.loss_options.is_metric(name)
            }
            unused = seeds.new_zeros(()).requires_grad_()
            leaves = [unused if place is None else args[place] for place in self._input_positions]
            starts = {name: (root, seeds[self._names.index(name)]) for name, root in roots.items()}
            if shares := self._shares(dict(zip(expected, counts, strict=True)), seeds):
                self._find_users(roots, leaves)
            mask_of = _masks_of(call.bound, mask_tensors)
            sums = trace_passes(call, scope, self._passes, starts, self.kinds, shares, leaves, mask_of)
        outputs = [x.detach() if isinstance(x, Tensor) else x for x in results]
        return *outputs, *(sums.get(key, {}).get(i) for key in self._sums for i in range(len(leaves)))

    def _shares(self, counts: Mapping[str, Any], seeds: Tensor) -> dict[str, Tensor]:
        """Pause for each kind's share, if the seeds need one. `counts` has those of the losses, by name."""
        call, outline = self._call, self._trial._replace(has_own_collectives=self.has_own_collectives)
        if self.has_own_collectives and (outline.has_user_collectives or UNKNOWN in self.kinds.values()):
            raise UsageError(
                "fn has a collective of gradsync's, and also a loss that is None or a collective of torch's. "
                "Return `gs.Mean(loss, 0)` in place of None."
            )
        is_synced = self.can_pause and needs_global_counts(call.plan(self.kinds), outline, self._piece)
        if not (is_synced if call.options.sync else self.has_own_collectives):
            return {}
        given = {kind: counts[name] for name, kind in self.kinds.items() if kind != PLAIN}
        counted, kinds, dtype, device = list(given), sorted({*self.kinds.values()}), seeds.dtype, seeds.device

        def pause(run: Run, values: list[Tensor]) -> list[Tensor]:
            shares = run.shares(dict(zip(counted, values, strict=True)))
            return [vector([shares[kind] for kind in kinds], dtype, device)]

        [found] = call_on_host(pause, list(map(_as_tensor, given.values())), [seeds.new_empty(len(kinds))])
        return dict(zip(kinds, found.unbind(), strict=True))

    def _find_users(self, roots: Mapping[str, Tensor], leaves: Sequence[Tensor]) -> None:
        for planned in self._passes:
            for name in roots.keys() & planned.stops.keys() if planned.kind == EVERY_KIND else ():
                start = get_gradient_edge(roots[name]).node
                gates = {node for node in reachable([start]) if tag_of(node) in planned.stops[name]}
                nodes = reachable([start], gates)
                for index in planned.inputs:
                    if get_gradient_edge(leaves[index]).node in nodes:
                        self.users.setdefault(index, set()).add(self.kinds[name])


def _as_tensor(count: Scalar) -> Tensor:
    return count.reshape(()) if isinstance(count, Tensor) else number_as_tensor(count)


def _masks_of(bound: BoundOptions, tensors: Sequence[Tensor]) -> Callable[[str], Mask | None]:
    """`bound.mask`, with the graph's `tensors` in place of the call's."""
    stand_ins = dict(zip(map(id, distinct_masks(bound)), tensors, strict=True))

    def mask_of(name: str) -> Mask | None:
        mask = bound.mask(name)
        return mask and mask._replace(leaves=[stand_ins.get(id(x), x) for x in mask.leaves])

    return mask_of
