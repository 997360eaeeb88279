"""Telling the modules behind a graph's trees what the graph does with those. See `_binding/handout.py`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from gradsync._binding.handout import check_replaceable, leave_behind, take_back
from gradsync._step.state.applied import Applied, note_gradients


class Stepped(NamedTuple):
    """The fake memory of the parameters that a graph's `opt.step`s get."""

    in_place: frozenset[torch.UntypedStorage] = frozenset()
    replaced: frozenset[torch.UntypedStorage] = frozenset()


class HandoutUpdates:
    """Does the bookkeeping of eager transforms and `opt.step`s, before and after a run of the graph.

    `differentiated` has the inputs of each transform. One that the graph makes and then steps never exists on
    the host, so a small tensor stands in for it.
    """

    def __init__(
        self,
        module: fx.GraphModule,
        inputs: list[Any],
        stepped: Stepped,
        differentiated: Sequence[Sequence[fx.Node]] = (),
    ) -> None:
        places = {node: place for place, node in enumerate(module.graph.find_nodes(op="placeholder"))}
        self._written = [place for node, place in places.items() if _storage(node) in stepped.in_place]
        self._replaced = [place for node, place in places.items() if _storage(node) in stepped.replaced]
        self._loose = [place for place in self._replaced if isinstance(inputs[place], torch.nn.Parameter)]
        self._stand_ins: list[Tensor] = []
        for node in dict.fromkeys(node for nodes in differentiated for node in nodes if node not in places):
            if _storage(node) in stepped.in_place | stepped.replaced:
                places[node] = len(places)
                self._replaced.append(places[node])
                self._stand_ins.append(torch.empty(1, device="cpu"))
        self._differentiated = [list(map(places.get, nodes)) for nodes in differentiated]
        self._elsewhere = [torch.empty(0, device="cpu")] * len(self._replaced)

    def before(self, args: Sequence[Any], applied: Sequence[Sequence[Applied]] = ()) -> None:
        """`applied` has the modules that each transform runs through `apply`."""
        tensors = [*args, *self._stand_ins]
        for modules, places in zip(applied, self._differentiated, strict=True):
            if modules:
                note_gradients(modules, [None if place is None else tensors[place] for place in places])
        take_back(map(args.__getitem__, self._written))
        check_replaceable(map(args.__getitem__, self._loose))

    def after(self, args: Sequence[Any]) -> None:
        tensors = [*args, *self._stand_ins]
        kept = list(
            map(args.__getitem__, self._written)
        )  # They too leave a module behind, if they are copies.
        if kept or self._replaced:
            leave_behind([*kept, *map(tensors.__getitem__, self._replaced)], kept + self._elsewhere)


def _storage(node: fx.Node) -> torch.UntypedStorage | None:
    value = node.meta.get("example_value")
    return value.untyped_storage() if isinstance(value, Tensor) and not value.is_sparse else None
