"""Leaves that are `DTensor`s. Other files work on their local shards, since `DTensor`'s dispatch is slow.

A distributed leaf is cut along dimension 0 over the last dimension of its mesh, as `torch.chunk` cuts, or is
whole on every rank. It is replicated over any other dimension of the mesh.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from gradsync._errors import UsageError
from gradsync._torch.dtensor import dtensor_like, new_dtensor, shards_of

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


class Placement(NamedTuple):
    """How a distributed leaf lies on its mesh."""

    mesh: "DeviceMesh"
    is_sharded: bool

    @property
    def shards(self) -> int:
        """The number of ranks that share the rows."""
        return self.mesh.size(self.mesh.ndim - 1) if self.is_sharded else 1

    def local_rows(self, rows: int) -> range:
        """This rank's rows of a leaf that has `rows`. The last ranks may have none."""
        most = math.ceil(rows / self.shards)
        start = most * self.mesh.get_local_rank(self.mesh.ndim - 1) if self.is_sharded else 0
        return range(rows)[start : start + most]

    def wrap(self, local: Tensor, shape: Sequence[int]) -> Tensor:
        """The `DTensor` of this global `shape` that holds `local` on this rank. Nothing is sent."""
        placements = _placements(self.mesh.ndim, self.is_sharded)
        if local.requires_grad:
            from torch.distributed.tensor import DTensor

            whole = torch.empty(shape, device="meta")
            return DTensor.from_local(local, self.mesh, placements, shape=whole.shape, stride=whole.stride())
        return new_dtensor(local, self.mesh, placements, tuple(shape))


@functools.cache
def _placements(dims: int, is_sharded: bool) -> tuple[Any, ...]:
    from torch.distributed.tensor import Replicate, Shard  # The import takes a second.

    return (Replicate(),) * (dims - 1) + (Shard(0) if is_sharded else Replicate(),)


def is_distributed(leaf: Any) -> bool:
    """Whether `leaf` is a `DTensor`."""
    return type(leaf) is not Tensor and isinstance(leaf, Tensor) and hasattr(leaf, "device_mesh")


def has_distributed(leaves: Sequence[Any]) -> bool:
    """Whether some leaf is a `DTensor`."""
    return set(map(type, leaves)) != {Tensor} and any(map(is_distributed, leaves))


def placement_of(leaf: Any, name: str = "A leaf") -> Placement | None:
    """`None` for anything but a `DTensor`. It raises for one that `gs.distribute` could not have made."""
    if not is_distributed(leaf):
        return None
    *outer, last = leaf.placements
    is_sharded = last.is_shard(0) and type(last).__name__ == "Shard"
    if len(outer) > 1 or not all(p.is_replicate() for p in outer) or not (is_sharded or last.is_replicate()):
        raise UsageError(
            f"{name} is a DTensor placed as {leaf.placements}, but gradsync shards only dimension 0, over "
            "the last dimension of a 1-D or 2-D mesh. Pass its `.full_tensor()` to `gs.distribute`."
        )
    return Placement(leaf.device_mesh, is_sharded)


def local_of(leaf: Tensor) -> Tensor:
    """This rank's part of a distributed leaf, in the same memory and with no graph. Other leaves pass."""
    return shards_of([leaf])[0].detach() if is_distributed(leaf) else leaf


def whole_of(leaf: Tensor) -> Tensor:
    """All of a distributed leaf, by torch's own differentiable all-gather. Other leaves pass."""
    return leaf.full_tensor() if is_distributed(leaf) else leaf  # type: ignore[attr-defined]


def like(local: Tensor, leaf: Tensor) -> Tensor:
    """The inverse of `local_of`: `local`, placed as `leaf` is."""
    return dtensor_like(local, leaf) if is_distributed(leaf) else local


def map_local(fn: Callable[..., Tensor], leaf: Tensor, *others: Tensor) -> Tensor:
    """`fn` of this rank's parts of some leaves that are placed alike. It must treat each row alone."""
    placement = placement_of(leaf)
    if placement is None:
        return fn(leaf, *others)
    local = fn(local_of(leaf), *map(local_of, others))
    return placement.wrap(local, (len(leaf), *local.shape[1:]) if placement.is_sharded else local.shape)


def own_rows(whole: Tensor, placement: Placement | None) -> Tensor:
    """A view of what this rank would hold of `whole`, if that were placed so."""
    if placement is None or not placement.is_sharded:
        return whole
    rows = placement.local_rows(len(whole))
    return whole[rows.start : rows.stop]


def sharding_of(placement: Placement | None) -> Placement | None:
    """`placement`, if it leaves a rank only a part of the leaf."""
    return placement if placement and placement.shards > 1 else None


def addresses(tensors: Sequence[Tensor]) -> list[int]:
    """Where this rank's part of each tensor starts in memory. It is 0 for one with no memory of its own."""
    try:
        found = list(map(Tensor.data_ptr, tensors))
    except RuntimeError:
        return [0] if len(tensors) == 1 else [address for x in tensors for address in addresses([x])]
    if 0 in found:  # A DTensor has the address 0.
        return [x.data_ptr() for x in shards_of(tensors)]
    return found
