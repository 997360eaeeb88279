"""One backward pass for several losses, each of which may stop other tags.

[Note: stopped tags]
A *gate* is the graph node that `gs.tag` adds where some loss stops the tag. A *closed* gate lets no gradient
through. Losses that stop the same tags form a *group*, and one group needs one pass with its gates closed.
Several groups still share one full pass. Each first takes a *short pass*, which ends at the gates that it may
cross and another group may not. In the full pass of all the losses, each such gate then sends on what the
short passes brought to it, in place of the gradient of the total.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gradsync._autodiff.backward.cuts import grad_through_gates
from gradsync._autodiff.chain import CollectiveChain
from gradsync._autodiff.scope import Phase, Scope
from gradsync._autodiff.tags import Tags
from gradsync._tree.leaves import widest_real
from gradsync._tree.scalars import Scalar


class Objective(NamedTuple):
    """A loss to differentiate. `value` is `None` if it has no graph on this rank."""

    name: str
    value: Tensor | None
    seed: Scalar
    stops: frozenset[str]


class Pass:
    """One backward pass to the parameters. `groups` has its losses, by the tags that they stop."""

    def __init__(self, groups: dict[frozenset[str], list[Objective]], scope: Scope) -> None:
        self._groups, self._scope = groups, scope
        self.objectives = [objective for group in groups.values() for objective in group]
        self.label = ", ".join(repr(objective.name) for objective in self.objectives)
        contested = frozenset[str]().union(*groups)
        self.short_passes = {stops: contested - stops for stops in groups if contested - stops}
        """For each group that takes a short pass, the tags at which that ends."""

    def prepare(self, create_graph: bool) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        """Run the short passes and set the gates. Returns the full pass's roots, seeds and extra targets."""
        tags, chain = self._scope.state(Tags), self._scope.state(CollectiveChain)
        self._scope.phase, chain.pass_label = Phase.BACKWARD, self.label
        substitutes = self._run_short_passes(tags, create_graph)
        tags.closed, tags.substitutes = frozenset.intersection(*self._groups), substitutes
        roots, seeds = _roots_and_seeds(self.objectives)
        if chain.token is None or chain.anchor is None or not chain.has_collectives:
            return roots, seeds, []
        return [*roots, chain.token], [*seeds, torch.ones_like(chain.token)], [chain.anchor]

    def _run_short_passes(self, tags: Tags, create_graph: bool) -> dict[int, Tensor | None]:
        """For each contested gate, the gradient of the losses that may cross it."""
        found: dict[int, Tensor | None] = {}
        for stops, ends in self.short_passes.items():
            edges = {index: edge for index, (name, edge) in enumerate(tags.gates) if name in ends}
            tags.closed, tags.substitutes = stops, {}
            roots, seeds = _roots_and_seeds(self._groups[stops])
            grads = grad_through_gates(
                roots, seeds, list(edges.values()), retain=True, create_graph=create_graph
            )
            for index, grad in zip(edges, grads, strict=True):
                earlier = found.get(index)
                found[index] = earlier if grad is None else grad if earlier is None else earlier + grad
        return found


def passes_for(objectives: Iterable[Objective], scope: Scope) -> list[Pass]:
    """As few passes as the stops of these losses allow."""
    gates, has_collectives = scope.state(Tags).gates, scope.state(CollectiveChain).has_collectives
    gated = {name for name, _ in gates}
    groups: dict[frozenset[str], list[Objective]] = {}
    for objective in objectives:
        if has_collectives:  # Every rank must then run the same passes, whatever it computed.
            groups.setdefault(objective.stops, []).append(objective)
        elif objective.value is not None:
            groups.setdefault(objective.stops & gated, []).append(objective)
    if len(groups) > 1 and not has_collectives and all(edge is not None for _, edge in gates):
        return [Pass(groups, scope)]
    return [Pass({stops: group}, scope) for stops, group in groups.items()]


def _roots_and_seeds(objectives: Sequence[Objective]) -> tuple[list[Tensor], list[Tensor]]:
    pairs = [(objective.value, objective.seed) for objective in objectives if objective.value is not None]
    return [loss for loss, _ in pairs], [_as_tensor(seed, loss) for loss, seed in pairs]


def _as_tensor(seed: Scalar, loss: Tensor) -> Tensor:
    if isinstance(seed, Tensor):
        return seed if seed.device == loss.device else seed.to(loss.device)
    # Autograd casts the seed to the loss's dtype.
    return torch.scalar_tensor(seed, dtype=widest_real([loss.dtype]), device=loss.device)
