"""The `shared=` option: a rule governs some leaves, and the others get the plain sum."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from gradsync._collectives.shards import gather_tree
from gradsync._errors import UsageError
from gradsync._jacobian.jacobian import Jacobian, Row
from gradsync._tree.distributed import is_distributed, local_of, own_rows
from gradsync._tree.leaves import Spec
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
        """This rank's parts of each loss's governed leaves, in the order of `paths`."""
        return self.jac._rows

    @property
    def size(self) -> int:
        """The number of leaves that the rule governs, in whole or in part."""
        return len(self.paths) if self._mask is None else sum(keep is not False for keep in self._mask)

    def combine(self, weights: Sequence[float]) -> Tree:
        """The gradient tree in which the governed rows have these weights."""
        return self.complete(self.jac._combined(weights))

    def not_finite(self) -> Tree:
        """The result for rows that are not finite: one that makes the caller skip the step."""
        return self.combine([math.nan] * len(self.jac))

    def complete(self, governed: Row) -> Tree:
        """The gradient tree with these leaves where the rule governs, laid out as the parameters are."""
        leaves = [
            leaf if leaf is None or spec is None else _laid_out(local_of(leaf), spec)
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


def _laid_out(local: Tensor, spec: Spec) -> Tensor:
    if (local.dtype, local.stride()) == (spec.dtype, spec.strides):
        return local
    return local.new_empty_strided(local.shape, spec.strides, dtype=spec.dtype).copy_(local)


def _selection(mask: Tree, jac: Jacobian) -> list[MaskLeaf]:
    paths = jac._structure.paths
    leaves = spread(mask, paths, jac._specs, "shared")
    for path, leaf in zip(paths, leaves, strict=True):
        if not (leaf.dtype == torch.bool if isinstance(leaf, Tensor) else isinstance(leaf, bool)):
            raise UsageError(
                f"shared has {leaf!r} for {path!r}, but a parameter is either shared or not. "
                "Use a bool, or a tensor of bools."
            )
    return [_local_mask(leaf, spec) for leaf, spec in zip(leaves, jac._specs, strict=True)]


def _local_mask(keep: MaskLeaf, spec: Spec | None) -> MaskLeaf:
    """The mask of this rank's part of a leaf."""
    if spec is None or not isinstance(keep, Tensor):
        return keep
    if is_distributed(keep):
        if (keep.shape, Spec.of(keep).placement) == (spec.shape, spec.placement):
            return local_of(keep)
        keep = gather_tree(keep, "a rule's `shared`")
    return own_rows(keep.expand(spec.shape), spec.placement) if keep.ndim else keep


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
