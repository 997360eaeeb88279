"""Gathering sharded leaves, and summing values that were computed from shards."""

from collections.abc import Container, Sequence
from typing import Any

import optree
import torch.distributed as dist
from torch import Tensor

from gradsync._autodiff.refusals import refuse_unlogged
from gradsync._errors import UsageError, name_ranks
from gradsync._guard.channel import Channel
from gradsync._guard.channels import channel_of
from gradsync._transport.world import Group, default_group
from gradsync._tree.distributed import Placement, is_distributed, local_of
from gradsync._tree.leaves import Spec, name_leaf
from gradsync._tree.signature import Signature
from gradsync._tree.structure import NAMESPACE, Tree, flatten
from gradsync._tree.unfilled import check_filled
from gradsync._wire.gather_shards import gather_shards
from gradsync._wire.tensors import Collective, sum_with_flags


def shard_channel(placement: Placement) -> Channel:
    """The channel of the ranks that share the rows of a leaf."""
    return channel_of(placement.mesh.get_group(placement.mesh.ndim - 1))


def sum_over_shards(partial: Tensor, placement: Placement, call: str) -> Tensor:
    """The sum of `partial` over the ranks that share the rows, in one all-reduce. It records no graph."""
    channel = shard_channel(placement)
    collective = Collective(channel, call, channel.wire_device(partial.device), ("the partial sums",))
    return sum_with_flags(collective, [partial.detach()], ()).tensors[0]


def sum_over_replicas(shard: Tensor, placement: Placement, call: str) -> Tensor:
    """The sum of `shard` over the ranks that hold the same rows, of which a 2-D mesh has several."""
    if placement.mesh.size() == placement.shards:
        return shard
    channel = channel_of(placement.mesh.get_group(0))
    collective = Collective(channel, call, channel.wire_device(shard.device), ("the shard's gradient",))
    return sum_with_flags(collective, [shard], ()).tensors[0]


def is_shared_by(placement: Placement, group: Group) -> bool:
    """Whether the mesh of a leaf has just the ranks of `group`."""
    members = range(dist.get_world_size()) if group is None else dist.get_process_group_ranks(group)
    return set(placement.mesh.mesh.flatten().tolist()) == set(members)


def holds_distributed(tree: Tree) -> bool:
    """Whether some leaf is distributed. Arguments of any kind are asked this, so it never raises."""
    if default_group() is None:
        return False
    try:
        leaves = optree.tree_leaves(tree, namespace=NAMESPACE)
    except RecursionError:
        return False
    return any(map(is_distributed, dict(zip(map(type, leaves), leaves, strict=True)).values()))


def gather_tree(tree: Tree, call: str, copy: bool = False, kept: Container[int] = ()) -> Tree:
    """`tree` with whole, plain tensors for its distributed leaves. Each mesh costs one exchange.

    A leaf that this rank holds in full keeps its memory, unless `copy` is set. One whose id is in `kept`
    becomes this rank's rows.
    """
    refuse_unlogged()
    leaves, structure = flatten(tree)
    sharded: dict[Placement, dict[int, Spec]] = {}
    distributed = {index: leaf for index, leaf in enumerate(leaves) if is_distributed(leaf)}
    shards = checked_shards([(structure.paths[index], leaf) for index, leaf in distributed.items()], call)
    for (index, leaf), shard in zip(distributed.items(), shards, strict=True):
        spec = Spec.of(leaf)
        leaves[index] = shard
        if spec.placement is not None and spec.placement.shards > 1 and id(leaf) not in kept:
            sharded.setdefault(spec.placement, {})[index] = spec
        elif copy:
            leaves[index] = leaves[index].clone()
    for placement, specs in sharded.items():
        names, shards = [repr(structure.paths[index]) for index in specs], [leaves[index] for index in specs]
        whole = gather_shards(
            shard_channel(placement), f"the gathering in {call}", names, list(specs.values()), shards
        )
        for index, leaf in zip(specs, whole, strict=True):
            leaves[index] = leaf
    return structure.unflatten(leaves)


def checked_shards(leaves: Sequence[tuple[str, Tensor]], call: str) -> list[Tensor]:
    """This rank's rows of some distributed leaves, which are given with their paths."""
    _check_own_shards(leaves, call)
    shards = [local_of(leaf) for _, leaf in leaves]
    for shard in shards:  # A rank with no rows would not read its shard, and so not raise.
        check_filled(shard)
    return shards


def _check_own_shards(leaves: Sequence[tuple[str, Any]], call: str) -> None:
    """Raise for a leaf that another rank has pickled. Its mesh still has that rank's coordinate."""
    sharded = ((path, x.device_mesh) for path, x in leaves if x.placements[-1].is_shard())
    for path, mesh in {id(mesh): (path, mesh) for path, mesh in sharded}.values():
        coordinate = mesh.get_coordinate()
        if coordinate and coordinate[-1] != (own := mesh.get_local_rank(mesh.ndim - 1)):
            raise UsageError(
                f"{call} got shard {coordinate[-1]} of {name_leaf(path, 'a DTensor')} on the rank that holds "
                f"shard {own}. `torch.save` keeps only its caller's rows. Use `gs.save`."
            )


def check_shards_within(params: Signature, group: Group, call: str) -> None:
    """Raise unless the ranks that sum a gradient include all that share the rows of its leaves."""
    if group is None:
        return
    members = dist.get_process_group_ranks(group)
    for placement in {spec.placement for spec in params.input_specs if spec.placement}:
        holders = dist.get_process_group_ranks(placement.mesh.get_group(placement.mesh.ndim - 1))
        if not set(holders) <= set(members):
            raise UsageError(
                f"The parameters are distributed over {name_ranks(holders)}, but the group of {call} has "
                f"only {name_ranks(members)}. Pass the same `group` to both."
            )
