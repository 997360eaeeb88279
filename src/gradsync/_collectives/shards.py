"""Gathering sharded leaves, and summing values that were computed from shards."""

from collections.abc import Mapping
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


def holds_distributed(tree: Tree) -> bool:
    """Whether some leaf is distributed. Arguments of any kind are asked this, so it never raises."""
    if default_group() is None:
        return False
    try:
        leaves = optree.tree_leaves(tree, namespace=NAMESPACE)
    except RecursionError:
        return False
    return any(map(is_distributed, dict(zip(map(type, leaves), leaves, strict=True)).values()))


def gather_tree(tree: Tree, call: str, copy: bool = False) -> Tree:
    """`tree` with whole, plain tensors for its distributed leaves. Each mesh costs one exchange.

    A leaf that this rank holds in full keeps its memory, unless `copy` is set.
    """
    refuse_unlogged()
    leaves, structure = flatten(tree)
    sharded: dict[Placement, dict[int, Spec]] = {}
    distributed = {index: leaf for index, leaf in enumerate(leaves) if is_distributed(leaf)}
    local = {index: local_of(leaf) for index, leaf in distributed.items()}
    _check_own_shards({structure.paths[index]: leaf for index, leaf in distributed.items()}, call)
    for shard in local.values():  # A rank with no rows would not read its shard, and so not raise.
        check_filled(shard)
    for index, leaf in distributed.items():
        spec = Spec.of(leaf)
        leaves[index] = local[index]
        if spec.placement is not None and spec.placement.shards > 1:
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


def _check_own_shards(leaves: Mapping[str, Any], call: str) -> None:
    """Raise for a leaf that another rank has pickled. Its mesh still has that rank's coordinate."""
    sharded = ((path, x.device_mesh) for path, x in leaves.items() if x.placements[-1].is_shard())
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
