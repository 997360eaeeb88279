"""Checking the arguments of a step once, for as long as they stay alike.

For small leaves the checks take longer than the arithmetic. All that they look at is compared with the last
checked call, in bulk, and only a call that differs is checked again.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from gradsync._optim.groups import Groups
from gradsync._optim.inputs import check_mapping, check_sharing, checked_leaves
from gradsync._optim.recipe import Leaf, Recipe, is_on
from gradsync._optim.sharded import check_placement
from gradsync._optim.torch_state import complete_state, fit_state, is_builtin
from gradsync._recent import keep_recent
from gradsync._torch.dtensor import shards_of, specs_of
from gradsync._torch.optim import Layouts
from gradsync._tree.distributed import has_distributed
from gradsync._tree.modules import Parameters


class _Plan(NamedTuple):
    """A call that passed the checks as it was. It holds no tensor."""

    key: object
    layouts: Layouts
    rows: list[tuple[int, str, int, bool, bool]]
    """Each leaf's position, path and group, and whether it is owned and aliased."""


class Planner:
    """Turns the arguments of one optimizer's steps into leaves that are ready for its class."""

    def __init__(self, groups: Groups) -> None:
        self._groups = groups
        self._plans: dict[tuple[str, ...], _Plan] = {}
        """By the paths of the parameters, since one optimizer may serve several trees, as in a GAN."""

    def __reduce__(self) -> tuple[type, tuple[Groups]]:
        return Planner, (self._groups,)  # A plan cannot be pickled.

    def leaves(
        self,
        recipe: Recipe,
        tree: Parameters,
        paths: tuple[str, ...],
        grads: Sequence[Any],
        opt_state: Mapping[str, Any],
        donate: bool,
    ) -> tuple[dict[int, Leaf], bool]:
        """The floating and complex parameters by their position, and whether some tensor is distributed."""
        check_mapping(opt_state)
        values, states = tree.leaves, [opt_state.get(path) for path in paths]
        is_distributed = has_distributed([*values, *grads])
        if not is_builtin(recipe.cls):
            leaves = checked_leaves(self._groups, paths, values, grads, opt_state, tree.owned)
            check_sharing(recipe, list(leaves.values()), donate)
            return _detached(leaves), is_distributed

        key, tensors = _describe(recipe, tree, grads, states, donate, is_distributed)
        plan = self._plans.get(paths)
        if plan is not None and plan.key == key and plan.layouts.match(tensors):
            leaves = {
                index: Leaf(
                    path, values[index], grads[index], states[index] or {}, group, is_owned, is_aliased
                )
                for index, path, group, is_owned, is_aliased in plan.rows
            }
            return _detached(leaves), is_distributed

        leaves = checked_leaves(self._groups, paths, values, grads, opt_state, tree.owned)
        check_sharing(recipe, list(leaves.values()), donate)
        moving = {index: leaf for index, leaf in leaves.items() if leaf.grad is not None}
        for leaf in moving.values():
            complete_state(recipe, leaf)
            if is_distributed:
                check_placement(leaf, list(leaf.state))
            fit_state(recipe, leaf)
        if all(leaf.state is states[index] for index, leaf in moving.items()):
            rows = [(index, x.path, x.group, x.is_owned, x.is_aliased) for index, x in leaves.items()]
            keep_recent(self._plans, paths, _Plan(key, Layouts(tensors), rows), capacity=8)
        return _detached(leaves), is_distributed


def _describe(
    recipe: Recipe,
    tree: Parameters,
    grads: Sequence[Any],
    states: Sequence[Any],
    donate: bool,
    is_distributed: bool,
) -> tuple[object, list[Tensor]]:
    """All that the checks depend on: a key, and the tensors whose layouts matter."""
    entries = [state.values() for state in states if isinstance(state, dict)]
    given = [*tree.leaves, *grads, *itertools.chain.from_iterable(entries)]
    kinds = list(map(type, given))
    if not all(issubclass(kind, Tensor) for kind in set(kinds)):
        given = [x for x in given if isinstance(x, Tensor)]
    written = [
        x for index, x in enumerate(tree.leaves) if index in tree.owned or (donate and isinstance(x, Tensor))
    ]
    specs = specs_of(given) if is_distributed else None
    if is_distributed:
        given, written = shards_of(given), shards_of(written)
    names = [tuple(state) if isinstance(state, dict) else None for state in states]
    switches = {name: is_on(value) for name, value in recipe.step_hyper.items()}
    return (kinds, names, switches, specs, tree.owned, donate, list(map(Tensor.data_ptr, written))), given


def _detached(leaves: dict[int, Leaf]) -> dict[int, Leaf]:
    for leaf in leaves.values():
        if not leaf.is_owned and leaf.param.requires_grad:
            leaf.param = leaf.param.detach()
    return leaves
