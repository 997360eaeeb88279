"""Averaging gradients that ordinary `backward()` calls left on the parameters."""

import functools

import torch
from torch import Tensor

from gradsync._guard.channel import Channel
from gradsync._guard.checksum import ReplicatedValues
from gradsync._tree.signature import Signature, signature_of
from gradsync._tree.structure import Tree, flatten
from gradsync._wire.exchange import Cargo, Exchange


def average_grads(parameters: Tree, channel: Channel) -> None:
    """Set each `.grad` to its mean over the ranks, in one all-reduce, unless it is `None` on all of them."""
    leaves, structure = flatten(parameters)
    signature = signature_of(leaves, structure, "the parameters")
    inputs: list[Tensor] = [leaves[index] for index in signature.inexact]
    packet = _packet(signature, channel.wire_device(signature.device or torch.device("cpu")))
    with torch.no_grad():
        grads = [None if x.grad is None else x.grad.to_dense() for x in inputs]
        present = [grad is not None for grad in grads]
        claims = ReplicatedValues(names=signature.names, replicas=inputs)
        [block], _, flags = packet.exchange(channel, [Cargo(grads, 1 / channel.size)], (), present, claims)
        is_used = present if all(present) else flags.tolist()
        for x, grad, used in zip(inputs, packet.blocks[0].read(block.views), is_used, strict=True):
            if used:
                x.grad = grad.to(x.device)


@functools.lru_cache(maxsize=32)
def _packet(signature: Signature, device: torch.device) -> Exchange:
    inputs = signature.inexact
    return Exchange(
        "gs.sync_grads",
        signature.describe(inputs),
        device,
        blocks=[signature.layout(inputs)],
        scalars=len(inputs),
    )
