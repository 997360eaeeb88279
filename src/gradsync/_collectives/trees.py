"""Collectives over pytrees."""

import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradsync._collectives import averaging as counts
from gradsync._collectives.differentiable import CONSTANTS, check_place, cross
from gradsync._errors import UsageError
from gradsync._guard.channel import Channel
from gradsync._guard.channels import channel_of
from gradsync._transport.world import Group, default_device
from gradsync._tree.leaves import (
    common_device,
    is_inexact,
    name_leaf,
    reject_arrays,
    reject_hidden_tensors,
    widened,
    widest_real,
)
from gradsync._tree.scalars import Scalar, vector
from gradsync._tree.structure import Tree, distinct_paths, flatten, join, path_order
from gradsync._values.mean import Mean, as_given, checked_count
from gradsync._wire.tensors import Collective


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
    check_place("gs.all_sum")
    forest = _Forest(tree, "gs.all_sum", channel_of(group))
    forest.leaves.update(forest.reduce([], list(forest.leaves)))
    return forest.rebuild()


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
    check_place("gs.all_mean")
    tree, means = _open_means(tree)
    forest = _Forest(tree, "gs.all_mean", channel_of(group))
    leaves, size = forest.leaves, forest.channel.size
    dtypes = {path: x.dtype if is_inexact(x) else torch.float64 for path, x in leaves.items()}
    owners = {path: mean for mean in means.values() for path in mean.paths if path in leaves}
    for path, mean in owners.items():
        leaves[path] = mean.total_of(leaves[path], forest.scalar_dtype)
    if means:
        parts = [part for mean in means.values() for part in counts.split(mean.count)]
        leaves[CONSTANTS] = vector(parts, forest.scalar_dtype, forest.device)
        forest.remarks |= {f"the kind of {path!r}": "a gs.Mean" for path in means}

    plain = [path for path, x in leaves.items() if is_inexact(x) and path not in owners and path != CONSTANTS]
    reduced = forest.reduce(plain, list(leaves.keys() - set(plain)))
    totals = reduced.pop(CONSTANTS).detach().double().view(-1, 2).sum(1).unbind() if means else ()
    over = dict(zip(means.values(), map(counts.divisor, totals), strict=True))
    for path, x in reduced.items():
        if path in owners:
            x = (x / over[owners[path]]).to(dtypes[path])
        leaves[path] = x if is_inexact(x) else x.double() / size
    return forest.rebuild()


def all_gather(tree: Tree, *, group: Group = None) -> Tree:
    """Concatenate every rank's rows along dimension 0, in the order of the ranks.

    It is differentiable inside a loss, with the scale that gives the one-process gradient: no factor of the
    world size is needed. The numbers of rows may differ, and are read on the host.

    Args:
        tree: A tensor, or a pytree of them.
        group: The process group; by default the whole job.

    Example:
        ```python
        everyone = gs.all_gather(torch.ones(3, 8))
        assert everyone.shape == (3 * gs.init().size, 8)
        ```
    """
    check_place("gs.all_gather")
    forest = _Forest(tree, "gs.all_gather", channel_of(group))
    channel, leaves = forest.channel, forest.leaves
    for path in forest.others:
        raise UsageError(
            f"gs.all_gather takes tensors, but {name_leaf(path, 'its tree')} is not one. Leave it out."
        )
    for path, x in leaves.items():
        if not x.ndim:
            raise UsageError(f"gs.all_gather got a scalar for {name_leaf(path, 'its tree')}. Pass `x[None]`.")
    mine = [[len(x) if rank == channel.rank else 0 for rank in range(channel.size)] for x in leaves.values()]
    shapes = tuple((f"a row of {path!r}", f"{x.dtype}{list(x.shape[1:])}") for path, x in leaves.items())
    sizing = Collective(
        channel, "gs.all_gather", channel.wire_device(), ("the numbers of rows",), remarks=shapes
    )
    [table] = cross(sizing, [torch.tensor(mine, dtype=torch.int64, device="cpu")])

    dtypes = {path: x.dtype for path, x in leaves.items()}
    for (path, x), rows in zip(leaves.items(), table.tolist(), strict=True):
        before, after = sum(rows[: channel.rank]), sum(rows[channel.rank + 1 :])
        leaves[path] = torch.cat([x.new_zeros(before, *x.shape[1:]), x, x.new_zeros(after, *x.shape[1:])])
    leaves.update({path: x.to(dtypes[path]) for path, x in forest.reduce([], list(leaves)).items()})
    return forest.rebuild()


class _Forest:
    """The tensors and numbers of a tree, as tensors by path."""

    def __init__(self, tree: Tree, call: str, channel: Channel) -> None:
        self.channel, self._call = channel, call
        self._all, self._structure = flatten(tree)
        if any(isinstance(leaf, Mean) for leaf in self._all):
            raise UsageError(f"{call} got a gs.Mean, which only gs.all_mean understands. Pass its `.total`.")
        what = f"the tree given to {call}"
        reject_hidden_tensors(self._all, self._structure, what)
        reject_arrays(self._all, self._structure, what)
        given = dict(zip(distinct_paths(self._structure, what), self._all, strict=True))
        tensors = {path: x for path, x in given.items() if isinstance(x, Tensor)}
        placed = [(path, x.device) for path, x in tensors.items() if x.ndim or not x.is_cpu]
        self.device = channel.wire_device(common_device(placed, what) or default_device())
        sized = [x.dtype for x in tensors.values() if x.ndim and is_inexact(x)]
        self.scalar_dtype = widest_real(sized or [torch.float64])
        """The dtype for numbers and counts: as wide as costs no extra traffic."""
        self.leaves = {
            path: x if isinstance(x, Tensor) else self._as_tensor(x)
            for path in sorted(given, key=path_order)
            if isinstance(x := given[path], Tensor | numbers.Real)
        }
        self.others = [path for path, x in given.items() if x is not None and path not in self.leaves]
        self.remarks: dict[str, str] = {}

    def _as_tensor(self, number: Any) -> Tensor:
        dtype = torch.int64 if isinstance(number, numbers.Integral) else self.scalar_dtype
        return torch.full((), number, dtype=dtype, device=self.device)

    def reduce(self, averaged: Sequence[str], summed: Sequence[str]) -> dict[str, Tensor]:
        paths = [*averaged, *sorted(summed)]
        names = tuple(path if path is CONSTANTS else repr(path) if path else "the tensor" for path in paths)
        crossing = Collective(
            self.channel, self._call, self.device, names, len(averaged), tuple(self.remarks.items())
        )
        return dict(zip(paths, cross(crossing, [self.leaves[path] for path in paths]), strict=True))

    def rebuild(self) -> Tree:
        return self._structure.unflatten(map(self.leaves.get, self._structure.paths, self._all))


class _OpenMean:
    """A `gs.Mean` whose losses have taken its place in the tree."""

    def __init__(self, mean: Mean, path: str) -> None:
        self.given, self._is_total = as_given(mean)
        self.paths = [join(path, inner) for inner in flatten(self.given)[1].paths]
        count = checked_count(mean, path or "the gs.Mean")
        self.count: Scalar = count.double() if isinstance(count, Tensor) else count

    def total_of(self, x: Tensor, scalar_dtype: torch.dtype) -> Tensor:
        # Scalars take one dtype, so that gs.Mean(0, 0) on an idle rank matches a tensor on the others.
        x = x.to(scalar_dtype) if not x.ndim and not x.is_complex() else widened(x) if is_inexact(x) else x
        x = x if self._is_total else x * self.count
        if isinstance(self.count, Tensor):
            return torch.where(self.count != 0, x, 0)
        return x if self.count else torch.zeros_like(x)


def _open_means(tree: Tree) -> tuple[Tree, dict[str, _OpenMean]]:
    leaves, structure = flatten(tree)
    found = {path: x for path, x in zip(structure.paths, leaves, strict=True) if isinstance(x, Mean)}
    means = {path: _OpenMean(found[path], path) for path in sorted(found)}
    if not means:
        return tree, means
    opened = [
        means[path].given if path in means else x for path, x in zip(structure.paths, leaves, strict=True)
    ]
    return structure.unflatten(opened), means
