"""Giving each rank its data."""

from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import torch

from gradsync._collectives.differentiable import cross
from gradsync._guard.channels import channel_of
from gradsync._transport.world import Group
from gradsync._tree.rows import Rows
from gradsync._tree.structure import Tree
from gradsync._wire.tensors import Collective

_T = TypeVar("_T")
_NOTHING: Any = object()


def shard(batch: Tree, *, group: Group = None) -> Tree:
    """This rank's rows of a global batch, cut as `torch.tensor_split` cuts. It runs no collective.

    Where the rows do not divide evenly, return a `gs.Mean` from the loss to stay exact.

    Args:
        batch: A pytree, the same on every rank. Tensors, arrays and lists of strings are cut along
            dimension 0, and other leaves pass through.
        group: The process group; by default the whole job.

    Example:
        ```python
        mine = gs.shard({"x": torch.randn(8, 3), "names": list("abcdefgh")})
        assert len(mine["x"]) == len(mine["names"])
        ```
    """
    channel = channel_of(group)
    rows = Rows(batch, "Cut it yourself, as in `items[world.rank :: world.size]`.")
    return rows.part(channel.rank, channel.size)[0]


def lockstep(iterable: Iterable[_T], *, fill: _T = _NOTHING, group: Group = None) -> Iterator[_T]:
    """Iterate so that all ranks stop together. Each item costs one tiny all-reduce on the host.

    Args:
        iterable: This rank's data. Without `fill`, all ranks stop when the first runs out.
        fill: What ranks that have run out get until the last one does. `gs.Microbatches([])` makes them
            abstain.
        group: The process group; by default the whole job.

    Example:
        ```python
        assert list(gs.lockstep(range(3))) == [0, 1, 2]
        ```
    """
    channel = channel_of(group)
    call = "gs.lockstep" if fill is _NOTHING else "gs.lockstep(fill=...)"
    crossing = Collective(channel, call, channel.wire_device(), ("who has data",))
    items = iter(iterable)
    while True:
        item = next(items, _NOTHING)
        if item is _NOTHING:
            items = iter(())  # Some iterators start again once they have ended.
        [supplied] = cross(crossing, [torch.tensor(item is not _NOTHING, device="cpu")])
        if int(supplied) < (channel.size if fill is _NOTHING else 1):
            return
        yield fill if item is _NOTHING else item
