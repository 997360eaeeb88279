"""Completing what each rank computed from its own shards."""

from torch import Tensor

from gradsync._guard.channel import Channel
from gradsync._guard.channels import channel_of
from gradsync._tree.distributed import Placement
from gradsync._wire.tensors import Collective, sum_tensors


def shard_channel(placement: Placement) -> Channel:
    """The channel of the ranks that share the rows of a leaf."""
    return channel_of(placement.mesh.get_group(placement.mesh.ndim - 1))


def sum_over_shards(partial: Tensor, placement: Placement, call: str) -> Tensor:
    """The sum of `partial` over the ranks that share the rows, in one all-reduce. It records no graph."""
    channel = shard_channel(placement)
    collective = Collective(channel, call, channel.wire_device(partial.device), ("the partial sums",))
    return sum_tensors(collective, [partial.detach()])[0]
