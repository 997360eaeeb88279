"""Sums and means of pytrees over the ranks."""

import torch
from torch import Tensor

from gradsync._collectives import in_graph
from gradsync._collectives.averaging import average, split_count
from gradsync._collectives.differentiable import CONSTANTS
from gradsync._collectives.named_leaves import NamedLeaves
from gradsync._transport.world import Group
from gradsync._tree.leaves import is_inexact, widened
from gradsync._tree.scalars import Scalar, vector
from gradsync._tree.structure import Tree, flatten, join
from gradsync._values.mean import Mean, as_given, checked_count


def all_sum(tree: Tree, *, group: Group = None) -> Tree:
    """Sum a pytree over the ranks, in one all-reduce. It is differentiable inside a loss.

    Args:
        tree: Tensors and Python numbers; other leaves pass through. Half precision is summed in float32.
            Integers and bools are summed exactly, as int64.
        group: The process group; by default the whole job.

    Returns:
        A tree of the same structure, with the same bits on every rank. Numbers come back as 0-d tensors.

    Example:
        ```python
        seen = gs.all_sum({"rows": 32, "hits": torch.tensor([3, 4])})
        assert seen["rows"] == 32 * gs.init().size
        ```
    """
    if in_graph.is_in_graph() and group is None:
        return in_graph.of_tree("gs.all_sum", tree)
    leaves = NamedLeaves(tree, "gs.all_sum", group)
    return leaves.rebuild(leaves.reduce(leaves.summands()))


def all_mean(tree: Tree, *, group: Group = None) -> Tree:
    """Average a pytree over the ranks, in one all-reduce. It is differentiable inside a loss.

    Args:
        tree: Tensors, Python numbers and `gs.Mean`s, whose totals may be whole trees; other leaves pass
            through. Integers and bools give float64.
        group: The process group; by default the whole job.

    Returns:
        A tree of the same structure, each `gs.Mean` replaced by its quotient, the same on every rank.
        Numbers come back as 0-d tensors.

    Example:
        ```python
        summed_grads, tokens = {"w": torch.full((2,), 12.0)}, 4
        assert gs.all_mean(gs.Mean(summed_grads, tokens))["w"].tolist() == [3, 3]
        ```
    """
    if in_graph.is_in_graph() and group is None:
        return in_graph.of_tree("gs.all_mean", tree)
    tree, means = _open_means(tree)
    leaves = NamedLeaves(tree, "gs.all_mean", group)
    given, scalar_dtype, widest = leaves.summands(), leaves.scalar_dtype, leaves.widest_float
    owners = {path: mean for mean in means.values() for path in mean.paths if path in given}
    totals = {path: widened(x) if is_inexact(x) else x for path, x in given.items()}
    for path, mean in owners.items():
        totals[path] = mean.total_of(totals[path], scalar_dtype)
    if means:
        parts = [part for mean in means.values() for part in split_count(mean.count)]
        totals[CONSTANTS] = vector(parts, scalar_dtype, leaves.device)

    sums = leaves.reduce(
        totals, handshake_fields=tuple((f"the kind of {path!r}", "a gs.Mean") for path in means)
    )
    counts = sums.pop(CONSTANTS).to(widest).view(-1, 2).sum(1).unbind() if means else ()
    count_of = dict(zip(means.values(), counts, strict=True))
    results = {}
    for path, total in sums.items():
        count = count_of[owners[path]] if path in owners else leaves.channel.size
        quotient = average(total if is_inexact(total) else total.to(widest), count, in_place=True)
        results[path] = quotient.to(given[path].dtype if is_inexact(given[path]) else widest)
    return leaves.rebuild(results)


in_graph.FUNCTIONS |= {"gs.all_sum": all_sum, "gs.all_mean": all_mean}


class _OpenMean:
    """A `gs.Mean` whose losses have taken its place in the tree."""

    def __init__(self, mean: Mean, path: str) -> None:
        self.given, self._is_total = as_given(mean)
        self.paths = [join(path, inner) for inner in flatten(self.given)[1].paths]
        self.count: Scalar = checked_count(mean, path or "the gs.Mean")
        if isinstance(self.count, Tensor) and self.count.is_cpu:
            self.count = float(self.count)  # As a tensor it would need a blocking copy to the device.
        elif isinstance(self.count, Tensor):
            self.count = widened(self.count) if is_inexact(self.count) else self.count.long()

    def total_of(self, x: Tensor, scalar_dtype: torch.dtype) -> Tensor:
        """What this rank adds to the sum for its leaf `x`."""
        # Scalars take one dtype, so that gs.Mean(0, 0) on an idle rank matches a tensor on the others.
        if (not x.ndim and not x.is_complex()) or not (self._is_total or is_inexact(x)):
            x = x.to(scalar_dtype)
        total = x if self._is_total else (x * self.count).to(x.dtype)
        if isinstance(self.count, Tensor):
            return torch.where(self.count != 0, total, torch.zeros_like(total))
        return total if self.count else torch.zeros_like(total)


def _open_means(tree: Tree) -> tuple[Tree, dict[str, _OpenMean]]:
    """`tree` with each `gs.Mean` replaced by what it holds, and those means by path."""
    leaves, structure = flatten(tree)
    found = {path: x for path, x in zip(structure.paths, leaves, strict=True) if isinstance(x, Mean)}
    means = {path: _OpenMean(found[path], path) for path in sorted(found)}
    if not means:
        return tree, means
    opened = [
        means[path].given if path in means else x for path, x in zip(structure.paths, leaves, strict=True)
    ]
    return structure.unflatten(opened), means
