"""Giving each rank its data."""

import types
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, Subset

from gradsync._collectives.differentiable import run_collective
from gradsync._errors import UsageError
from gradsync._guard.channels import channel_of
from gradsync._transport.world import Group
from gradsync._tree.rows import Rows, rows_of_part
from gradsync._tree.structure import Tree, flatten
from gradsync._wire.tensors import Collective

_T = TypeVar("_T")
_NOTHING: Any = object()
_sources: weakref.WeakKeyDictionary[Iterator[Any], Iterable[Any]] = weakref.WeakKeyDictionary()
"""What each live `lockstep` iterates over."""


def shard(batch: Tree, *, group: Group = None) -> Tree:
    """This rank's rows of a batch or a data set, cut as `torch.tensor_split` cuts. It runs no collective.

    Nothing is padded or dropped. Where the rows do not divide evenly, return a `gs.Mean` from the loss.

    Args:
        batch: A pytree, the same on every rank. Tensors, arrays and lists of strings are cut along
            dimension 0, and other leaves pass through. Or a `range`, or a map-style data set, which gives a
            `Subset`.
        group: The process group; by default the whole job.

    Example:
        ```python
        mine = gs.shard({"x": torch.randn(8, 3), "names": list("abcdefgh")})
        assert len(mine["x"]) == len(mine["names"])
        loader = torch.utils.data.DataLoader(gs.shard(torch.utils.data.TensorDataset(torch.arange(7))))
        ```
    """
    channel = channel_of(group)
    if isinstance(batch, range):
        return batch[rows_of_part(len(batch), channel.rank, channel.size)]
    if isinstance(batch, DataLoader):
        raise UsageError("gs.shard got a DataLoader. Shard its data set: `DataLoader(gs.shard(dataset))`.")
    if _is_dataset(batch):
        if isinstance(batch, IterableDataset) or not hasattr(batch, "__len__"):
            raise UsageError(
                f"The rows of the {type(batch).__name__} given to gs.shard cannot be counted and indexed. "
                "Take `itertools.islice(rows, world.rank, None, world.size)`."
            )
        return Subset(batch, range(len(batch))[rows_of_part(len(batch), channel.rank, channel.size)])
    rows = Rows(batch, "Cut it yourself. For a list of samples, take `samples[world.rank :: world.size]`.")
    return rows.part(channel.rank, channel.size)[0]


def _is_dataset(batch: Any) -> bool:
    """Whether `batch` is one of torch's data sets, or acts as one without being an array or a pytree."""
    if isinstance(batch, Dataset) or hasattr(batch, "__getitems__"):
        return True
    if hasattr(batch, "shape") or isinstance(batch, Sequence | Mapping):
        return False
    return hasattr(batch, "__getitem__") and any(leaf is batch for leaf in flatten(batch)[0])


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
    items = _in_lockstep(iterable, fill, group)
    _sources[items] = iterable
    return items


def _in_lockstep(iterable: Iterable[_T], fill: _T, group: Group) -> Iterator[_T]:
    channel = channel_of(group)
    call = "gs.lockstep" if fill is _NOTHING else "gs.lockstep(fill=...)"
    collective = Collective(channel, call, channel.wire_device(), ("who has data",))
    items = iter(iterable)
    while True:
        item = next(items, _NOTHING)
        if item is _NOTHING:
            items = iter(())  # Some iterators start again once they have ended.
        [supplied] = run_collective(collective, [torch.tensor(item is not _NOTHING, device="cpu")])
        if int(supplied) < (channel.size if fill is _NOTHING else 1):
            return
        yield fill if item is _NOTHING else item


def refuse_padding(pieces: Iterable[Any]) -> None:
    """Raise if `pieces` come from a `DistributedSampler` that repeats rows."""
    sampler = _distributed_sampler(pieces)
    if sampler is None or type(sampler).__len__ is not DistributedSampler.__len__:
        return  # A subclass with a length of its own need not pad.
    rows = len(sampler.dataset)  # type: ignore[arg-type]
    if len(sampler) * sampler.num_replicas == sampler.total_size > rows:
        raise UsageError(
            f"The loader's DistributedSampler pads {rows} rows to {sampler.total_size} by repeating some, so "
            "gs.evaluate would count those twice. Use `DataLoader(gs.shard(dataset))`, with no sampler."
        )


def _distributed_sampler(source: Any) -> DistributedSampler[Any] | None:
    """The sampler beneath any `lockstep`, progress bar, loader and batch sampler."""
    if source is None or isinstance(source, DistributedSampler):
        return source
    if isinstance(source, types.GeneratorType):
        return _distributed_sampler(_sources.get(source))
    inner = (getattr(source, name, None) for name in ("batch_sampler", "sampler", "iterable"))
    return _distributed_sampler(next((x for x in inner if x is not None), None))
