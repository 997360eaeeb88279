"""One piece of a call: the forward pass, and the backward passes over it."""

import contextlib
import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from gradsync._autodiff import passes
from gradsync._autodiff.audit import audit, check_unwritten, strict_checkpoints
from gradsync._autodiff.chain import CollectiveChain
from gradsync._autodiff.engines import Grads, advising, is_autocasting, record
from gradsync._autodiff.passes import Objective
from gradsync._autodiff.reentry import has_passed, refusing_reentry
from gradsync._autodiff.release import release
from gradsync._autodiff.scope import Scope, is_differentiated
from gradsync._autodiff.tags import Tags
from gradsync._guard.channel import Channel
from gradsync._recent import keep_recent
from gradsync._step.call import Call, Piece, split_result
from gradsync._step.losses import UNKNOWN, Count, Losses, parse, resolve
from gradsync._step.options import LossOptions, Options
from gradsync._step.packing import Packed, pays_to_pack, run_packed
from gradsync._torch.autograd import next_node_number, write_counts
from gradsync._torch.func import func_level, without_dead_wrappers
from gradsync._tree.scalars import Scalar
from gradsync._tree.signature import Signature
from gradsync._tree.structure import Tree, map_tensors

Blocks: TypeAlias = dict[str, Grads] | dict[str, Packed]


class Outcome(NamedTuple):
    """What one piece gave on this rank. A block is a kind of loss, or for a Jacobian a single loss."""

    losses: Losses
    blocks: Blocks
    state: Tree
    aux: Tree
    tags: set[str]
    walks: tuple[int, int] = (0, 0)
    """How many backward passes ran to the parameters, and how many only as far as a tag."""
    is_weighted: bool = False
    """Whether the gradients already include the factors of their counts."""


class Differentiator:
    """Runs `fn` eagerly on one piece at a time."""

    def __init__(self, fn: Callable[..., Any], options: Options, mix: LossOptions) -> None:
        self.fn, self.options, self.mix = fn, options, mix
        self._audited: dict[Hashable, None] = {}
        """The graphs that have passed, by their size. Under torch.func an audit is free, and always runs."""

    def __call__(self, call: Call, piece: Piece, state: Tree, channel: Channel | None) -> Outcome:
        keep = is_differentiated()
        create_graph = keep and torch.is_grad_enabled()
        is_first = self.options.engine == "autograd" and not self._audited
        scope = Scope(0 if call.in_pieces else None)
        scope.state(Tags).stopped = self.mix.stopped

        def forward(tracked: list[Tensor]) -> tuple[list[Tensor], Losses, Tree, Tree]:
            if tracked:
                scope.state(CollectiveChain).anchor = scope.state(CollectiveChain).token = tracked.pop()
            scope.level = func_level()
            args, kwargs = call.arguments(tracked, state, piece)
            with sdpa_kernel(SDPBackend.MATH) if create_graph else contextlib.nullcontext():
                result = self.fn(*args, **kwargs)
            losses, new_state, aux = split_result(result, self.options.has_state, self.options.has_aux)
            if (token := scope.state(CollectiveChain).token) is not None:
                scope.state(CollectiveChain).token = without_dead_wrappers(token)
            return tracked, parse(losses, piece.weight), new_state, aux

        with advising(), scope:
            if not self.options.differentiates:
                with torch.no_grad():
                    _, losses, state, aux = forward([])
                return Outcome(losses, {}, None, release(aux), scope.state(Tags).produced)
            device = call.inputs[0].device
            if is_autocasting(device.type):  # Its cache would keep every step's stand-ins, and their casts.
                scope.exits.callback(torch.clear_autocast_cache)
            inputs = [*call.inputs, torch.zeros((), device=device)]
            writes = write_counts(call.inputs)
            with strict_checkpoints() if is_first else contextlib.nullcontext():
                tracked, losses, state, aux = record(forward, inputs, self.options.engine, keep)
            nodes = next_node_number() - scope.first_node
            check_unwritten(call.inputs, writes, call.params)
            if scope.state(CollectiveChain).has_collectives:
                losses = _align(losses, scope, channel)
            self.mix.check(losses.kinds)
            objectives = [_counted(o, losses, scope) for o in self.objectives(losses, call.params, self.seed)]
            plan = passes.plan(objectives, scope)
            if keep:
                blocks: Blocks = passes.run(plan, scope, tracked, create_graph)
            else:
                blocks = self._run_checked(objectives, plan, call, scope, tracked, nodes)
            tags, is_weighted = scope.state(Tags).produced, scope.state(CollectiveChain).has_collectives

        losses = losses.map(without_dead_wrappers if keep else Tensor.detach)
        state = map_tensors(without_dead_wrappers, state) if keep else release(state)
        walks = len(plan), sum(len(step.short_walks) for step in plan)
        return Outcome(losses, blocks, state, release(aux), tags, walks, is_weighted)

    def _run_checked(
        self,
        objectives: list[Objective],
        plan: list[passes.Pass],
        call: Call,
        scope: Scope,
        tracked: list[Tensor],
        nodes: int,
    ) -> Blocks:
        """Run the passes of an outermost transform, with the checks that this graph has yet to pass."""
        live = {o.name: o.value for o in objectives if o.value is not None}
        graph, values = (call.params, nodes, *live), list(live.values())
        if scope.level or graph not in self._audited:
            audit(scope, values, tracked, call.params)
            keep_recent(self._audited, graph, None, 64)
        walk = graph, code_of(self.fn), scope.level, *self.mix.stop.items()
        if not has_passed(walk):
            with refusing_reentry(walk, scope, values, tracked, call.params) as probes:
                return passes.run(plan, scope, tracked, False, probes)
        if pays_to_pack(call, self.options, self.mix, plan, scope):
            return {plan[0].block: run_packed(call, plan[0], scope, tracked)}
        return passes.run(plan, scope, tracked, create_graph=False)

    def seed(self, name: str) -> Scalar:
        """What the backward pass of a loss starts from."""
        return self.mix.weight(name) * self.options.scale

    def objectives(self, losses: Losses, params: Signature, seed: Callable[[str], Scalar]) -> list[Objective]:
        """The losses that are not metrics."""
        mix, options = self.mix, self.options
        return [
            Objective(
                name,
                value if isinstance(value := losses.values.get(name), Tensor) else None,
                seed(name),
                name if options.per_loss else kind,
                mix.mask(name, params),
                mix.stops(name),
            )
            for name, kind in losses.kinds.items()
            if kind != UNKNOWN and not mix.is_metric(name)
        ]


def code_of(fn: Any) -> Any:
    """What stays the same when a function is made again, with another closure or other arguments."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    return getattr(fn, "__code__", type(fn))


def _align(losses: Losses, scope: Scope, channel: Channel | None) -> Losses:
    """Prepare for passes that cross collectives, in which each rank's gradient feeds the others'.

    All ranks must then run the same passes, and a count must weigh a gradient before it leaves the rank.
    """
    kinds = losses.kinds
    if channel is not None and UNKNOWN in kinds.values():
        kinds = resolve(kinds, channel.ask(dict(kinds)))
    scope.state(CollectiveChain).notes = kinds
    counts = {kind: Count(*map(float, count)) for kind, count in losses.counts.items()}
    return losses._replace(kinds=kinds, counts=counts)


def _counted(objective: Objective, losses: Losses, scope: Scope) -> Objective:
    """No pass is needed for a piece that is known to count nothing."""
    amount, factor = losses.counts.get(losses.kinds[objective.name], Count(0, 0))
    if not isinstance(amount, Tensor) and amount == 0:
        return objective._replace(value=None)
    return (
        objective._replace(seed=objective.seed * factor)
        if scope.state(CollectiveChain).has_collectives
        else objective
    )
