"""Sending each rank its own rows."""

import functools
import numbers
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from gradsync._collectives.differentiable import value_of
from gradsync._collectives.named_leaves import NamedLeaves
from gradsync._errors import UsageError
from gradsync._guard.channels import keeps_collectives
from gradsync._torch.transforms import OutsideTransforms
from gradsync._transport.world import Group
from gradsync._tree.leaves import name_leaf
from gradsync._tree.structure import Tree
from gradsync._wire.all_to_all import route_rows


def all_to_all(x: Tree, counts: Sequence[int] | Tensor | None = None, *, group: Group = None) -> Tree:
    """Send the first `counts[0]` rows to rank 0, the next `counts[1]` to rank 1, and so on.

    It is differentiable inside a loss, with the scale that gives the one-process gradient.

    Args:
        x: A tensor, or a pytree of tensors that are all split alike along dimension 0.
        counts: The number of rows for each rank, which may be 0; by default equal parts. The host waits to
            read a tensor that is on a GPU.
        group: The process group; by default the whole job.

    Returns:
        The rows that were sent to this rank, in the order of their senders.

    Example:
        ```python
        counts = torch.arange(gs.init().size) + 2
        tokens = torch.randn(int(counts.sum()), 8)
        arrived, arrived_counts = gs.all_to_all(tokens, counts), gs.all_to_all(counts)
        assert torch.equal(gs.all_to_all(arrived, arrived_counts), tokens)  # The way back.
        ```
    """
    leaves = NamedLeaves(x, "gs.all_to_all", group)
    rows = {path: leaf for path, leaf in leaves.given.items() if leaf is not None}
    for path, leaf in (rows or {"": None}).items():
        if not isinstance(leaf, Tensor) or not leaf.ndim:
            found = "a scalar" if isinstance(leaf, Tensor) else f"a {type(leaf).__name__}"
            raise UsageError(
                f"gs.all_to_all got {found} for {name_leaf(path, 'x')}. Pass a tensor with rows."
            )
    size = leaves.channel.size
    if size == 1 and keeps_collectives.get():  # `step.explain` runs fn alone, so all rows stay here.
        counts = None
    parts = [len(next(iter(rows.values()))) // size] * size if counts is None else _as_ints(counts, size)
    return leaves.rebuild(leaves.reduce(rows, functools.partial(route_rows, counts=parts)))


def _as_ints(counts: Any, size: int) -> list[int]:
    with OutsideTransforms():
        if isinstance(counts, list | tuple):
            parts = [_on_host(count) for count in counts]
        else:
            parts = _on_host(counts)
    if not isinstance(parts, list) or len(parts) != size or not all(map(_is_count, parts)):
        raise UsageError(
            f"gs.all_to_all got counts={parts!r:.80}. Give one integer for each of the {size} ranks, such as "
            f"`torch.bincount(destinations, minlength={size})`."
        )
    return parts


def _on_host(x: Any) -> Any:
    x = value_of(x, "gs.all_to_all") if isinstance(x, Tensor) else x
    return x.tolist() if hasattr(x, "tolist") else x


def _is_count(x: Any) -> bool:
    return isinstance(x, numbers.Integral) and not isinstance(x, bool)
