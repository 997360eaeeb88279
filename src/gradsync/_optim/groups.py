"""An optimizer's parameter groups: which leaf takes which hyperparameters."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from gradsync._errors import UsageError, listing
from gradsync._tree.leaves import Spec, is_inexact
from gradsync._tree.masks import spread
from gradsync._tree.structure import Tree, flatten


class Groups:
    """Masks and their overrides. Group 0 overrides nothing, and holds the leaves that no mask picks."""

    def __init__(self, groups: Iterable[tuple[Tree, Mapping[str, Any]]] | None) -> None:
        self.overrides: list[dict[str, Any]] = [{}]
        self._masks: list[Tree] = []
        for index, group in enumerate(groups or ()):
            if not (isinstance(group, Sequence) and len(group) == 2 and isinstance(group[1], Mapping)):
                raise UsageError(
                    f"groups[{index}] is a {type(group).__name__}, not a pair of a mask and a dict. "
                    'Write `groups=[(gs.mask(params, only="*.bias"), {"weight_decay": 0.0})]`.'
                )
            picks, structure = flatten(group[0])
            if others := [pick for pick in picks if not isinstance(pick, bool)]:
                raise UsageError(
                    f"The mask of groups[{index}] holds a {type(others[0]).__name__}, but a group takes "
                    "whole leaves. Use bools; `gs.mask(params, only=...)` builds such a mask."
                )
            self._masks.append(structure.unflatten(picks))
            self.overrides.append(dict(group[1]))

    def pairs(self) -> list[tuple[Tree, dict[str, Any]]]:
        """The groups as they were given."""
        return [(mask, self.overrides[index + 1]) for index, mask in enumerate(self._masks)]

    def assign(self, paths: tuple[str, ...], leaves: Sequence[Any], known: Collection[str]) -> list[int]:
        """Each leaf's group. Masks may also name the `known` paths, whose parameters are frozen for now."""
        if not self._masks:
            return [0] * len(paths)
        frozen = sorted(set(known).difference(paths))
        specs = [Spec.of(leaf) if is_inexact(leaf) else None for leaf in leaves]
        return self._assign([*paths, *frozen], [*specs, *(None for _ in frozen)])[: len(paths)]

    def _assign(self, paths: Sequence[str], specs: Sequence[Spec | None]) -> list[int]:
        assigned = [0] * len(paths)
        for index, mask in enumerate(self._masks):
            picks = spread(mask, paths, specs, f"The mask of groups[{index}]")
            members = [leaf for leaf, pick in enumerate(picks) if pick]
            if other := max([0, *(assigned[leaf] for leaf in members)]):
                both = [paths[leaf] for leaf in members if assigned[leaf] == other]
                raise UsageError(
                    f"groups[{other - 1}] and groups[{index}] both hold {listing(both)}, but a leaf can be "
                    "in one group only. Take it out of one mask with `gs.mask(params, without=...)`."
                )
            for leaf in members:
                assigned[leaf] = index + 1
        return assigned
