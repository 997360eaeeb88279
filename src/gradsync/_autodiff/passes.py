"""Which backward passes to run, and running them."""

from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gradsync._autodiff.chain import CollectiveChain
from gradsync._autodiff.cuts import pull_through_gates
from gradsync._autodiff.engines import Grads, pull_into
from gradsync._autodiff.scope import Phase, Scope
from gradsync._autodiff.tags import Tags
from gradsync._tree.leaves import widened, widest_real
from gradsync._tree.masks import MaskLeaf, masked
from gradsync._tree.scalars import Scalar


class Mask(NamedTuple):
    """A mask with an entry for each input. Masks with equal keys are equal."""

    leaves: Sequence[MaskLeaf]
    key: Hashable
    text: str


class Objective(NamedTuple):
    """A loss to differentiate. The gradients of all objectives with one `block` are summed."""

    name: str
    value: Tensor | None
    seed: Scalar
    block: str
    mask: Mask | None
    stops: frozenset[str]


class Pass(NamedTuple):
    """One walk to the parameters, for losses with one block and mask, grouped by the tags that they stop.

    With several groups, each first takes a short walk that ends at the tags that it passes and another group
    stops. The full walk of the total then sends on, from each of those tags, only what they found there.
    """

    block: str
    mask: Mask | None
    groups: dict[frozenset[str], list[Objective]]

    @property
    def objectives(self) -> list[Objective]:
        return [objective for group in self.groups.values() for objective in group]

    @property
    def short_walks(self) -> dict[frozenset[str], frozenset[str]]:
        """For each group that takes one, the tags at which it ends."""
        contested = frozenset[str]().union(*self.groups)
        return {stops: contested - stops for stops in self.groups if contested - stops}


def plan(objectives: Iterable[Objective], scope: Scope) -> list[Pass]:
    """As few passes as the objectives allow."""
    gated = {name for name, _ in scope.state(Tags).gates}
    can_share = (
        all(edge is not None for _, edge in scope.state(Tags).gates)
        and not scope.state(CollectiveChain).has_collectives
    )
    passes: dict[Hashable, Pass] = {}
    for objective in objectives:
        stops = objective.stops
        if not scope.state(
            CollectiveChain
        ).has_collectives:  # With them, every rank must run the same passes, whatever it computed.
            stops &= gated
            if not _has_graph(objective):
                continue
        key = (objective.block, objective.mask and objective.mask.key, None if can_share else stops)
        entry = passes.setdefault(key, Pass(objective.block, objective.mask, {}))
        entry.groups.setdefault(stops, []).append(objective)
    return list(passes.values())


def run(
    passes: Sequence[Pass],
    scope: Scope,
    inputs: Sequence[Tensor],
    create_graph: bool,
    probes: Sequence[object] = (),
) -> dict[str, Grads]:
    """Each block's gradient. The last pass frees the graph."""
    scope.phase = Phase.BACKWARD
    blocks: dict[str, Grads] = {}
    for step in passes:
        scope.state(CollectiveChain).pass_label = ", ".join(
            repr(objective.name) for objective in step.objectives
        )
        leaves = [True] * len(inputs) if step.mask is None else step.mask.leaves
        wanted = [index for index, leaf in enumerate(leaves) if leaf is not False]
        substitutes = _walk_to_tags(step, scope, create_graph)
        scope.state(Tags).closed, scope.state(Tags).substitutes = (
            frozenset.intersection(*step.groups),
            substitutes,
        )
        targets = [inputs[index] for index in wanted]
        grads = _walk(step.objectives, scope, [*targets, *probes], step is not passes[-1], create_graph)[
            : len(targets)
        ]
        if step.mask is None and step.block not in blocks:
            blocks[step.block] = grads
            continue
        total = blocks.setdefault(step.block, [None] * len(inputs))
        for index, grad in zip(wanted, grads, strict=True):
            if grad is not None:
                part, earlier = masked(grad, leaves[index]), total[index]
                total[index] = part if earlier is None else widened(earlier) + part
    return blocks


def run_into(step: Pass, scope: Scope, inputs: Sequence[Tensor], slots: Sequence[Tensor]) -> list[bool]:
    """`run` for a lone pass with no mask, gate or collective. It fills `slots`, as `pull_into` does."""
    scope.phase = Phase.BACKWARD
    return pull_into(*_starts(step.objectives), inputs, slots)


def _walk_to_tags(step: Pass, scope: Scope, create_graph: bool) -> dict[int, Tensor | None]:
    """For each contested gate, the gradient of the losses that may pass it."""
    found: dict[int, Tensor | None] = {}
    for stops, tags in step.short_walks.items():
        edges = {index: edge for index, (name, edge) in enumerate(scope.state(Tags).gates) if name in tags}
        scope.state(Tags).closed, scope.state(Tags).substitutes = stops, {}
        grads = _walk(step.groups[stops], scope, list(edges.values()), True, create_graph)
        for index, grad in zip(edges, grads, strict=True):
            earlier = found.get(index)
            found[index] = earlier if grad is None else grad if earlier is None else earlier + grad
    return found


def _walk(
    objectives: Sequence[Objective], scope: Scope, targets: Sequence[object], retain: bool, create_graph: bool
) -> Grads:
    roots, seeds = _starts(objectives)
    extra: list[object] = []
    chain = scope.state(CollectiveChain)
    if chain.token is not None and chain.has_collectives:
        roots, seeds = (
            [*roots, chain.token],
            [*seeds, torch.ones_like(chain.token)],
        )
        extra.append(scope.state(CollectiveChain).anchor)
    grads = pull_through_gates(roots, seeds, [*targets, *extra], retain=retain, create_graph=create_graph)
    return grads[: len(targets)]


def _starts(objectives: Sequence[Objective]) -> tuple[list[Tensor], list[Tensor]]:
    """The losses that have a graph, and their seeds."""
    roots, seeds = [], []
    for objective in objectives:
        if objective.value is not None and objective.value.requires_grad:
            roots.append(objective.value)
            seeds.append(_seed(objective.seed, objective.value))
    return roots, seeds


def _has_graph(objective: Objective) -> bool:
    return objective.value is not None and objective.value.requires_grad


def _seed(seed: Scalar, loss: Tensor) -> Tensor:
    if isinstance(seed, Tensor) and seed.device == loss.device:
        return seed
    dtype = widest_real([loss.dtype])  # Autograd casts it to the loss's.
    return torch.empty((), dtype=dtype, device=loss.device).fill_(seed)
