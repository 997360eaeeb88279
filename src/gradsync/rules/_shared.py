"""The `shared=` option: a rule governs some leaves, and the others get the plain sum."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from gradsync._errors import UsageError
from gradsync._jacobian.jacobian import Jacobian, Row
from gradsync._tree.masks import MaskLeaf, masked, spread
from gradsync._tree.structure import Tree


class Shared:
    """A Jacobian, cut into the part that a rule governs and the rest."""

    def __init__(self, jac: Jacobian, mask: Tree | None) -> None:
        if not isinstance(jac, Jacobian):
            raise UsageError(
                f"A rule takes a Jacobian, but got a {type(jac).__name__}. Take one from "
                "`gs.value_and_jacobian`, or build it with `gs.Jacobian.from_grads({name: grads})`."
            )
        self.paths, self.specs = jac._structure.paths, jac._specs
        self._whole = jac
        self._mask = None if mask is None else _selection(mask, jac)
        self.jac = jac if self._mask is None else _under(jac, self._mask)

    @property
    def rows(self) -> dict[str, Row]:
        """Each loss's governed leaves, in the order of `paths`."""
        return self.jac._rows

    def combine(self, weights: Sequence[float]) -> Tree:
        """The gradient tree in which the governed rows have these weights."""
        return self.complete(self.jac._combined(weights))

    def not_finite(self) -> Tree:
        """The result for rows that are not finite: one that makes the caller skip the step."""
        return self.combine([math.nan] * len(self.jac))

    def complete(self, governed: Row) -> Tree:
        """The gradient tree with these leaves where the rule governs, laid out as the parameters are."""
        leaves = [
            leaf
            if leaf is None or spec is None or (leaf.dtype, leaf.stride()) == (spec.dtype, spec.strides)
            else spec.empty().copy_(leaf)
            for leaf, spec in zip(governed, self.specs, strict=True)
        ]
        if self._mask is not None:
            others = [~keep if isinstance(keep, Tensor) else not keep for keep in self._mask]
            sums = _under(self._whole, others)._combined([1.0] * len(self._whole))
            leaves = [
                rest if leaf is None else leaf if rest is None else leaf.add_(rest)
                for leaf, rest in zip(leaves, sums, strict=True)
            ]
        return self._whole._tree(leaves)


def _selection(mask: Tree, jac: Jacobian) -> list[MaskLeaf]:
    paths = jac._structure.paths
    leaves = spread(mask, paths, jac._specs, "shared")
    for path, leaf in zip(paths, leaves, strict=True):
        if not (leaf.dtype == torch.bool if isinstance(leaf, Tensor) else isinstance(leaf, bool)):
            raise UsageError(
                f"shared has {leaf!r} for {path!r}, but a parameter is either shared or not. "
                "Use a bool, or a tensor of bools."
            )
    return leaves


def _under(jac: Jacobian, mask: Sequence[MaskLeaf]) -> Jacobian:
    return jac._with_rows(
        {
            name: [
                None if entry is None or keep is False else masked(entry, keep)
                for entry, keep in zip(row, mask, strict=True)
            ]
            for name, row in jac._rows.items()
        }
    )
