"""Averaging gradients that ordinary `backward()` calls left on the parameters."""

import functools
from collections.abc import Mapping

import torch
from torch import Tensor

from gradsync._collectives.averaging import average
from gradsync._errors import UsageError
from gradsync._guard.channel import Channel
from gradsync._guard.checksum import ReplicatedValues
from gradsync._tree.signature import Signature, signature_of
from gradsync._tree.structure import Tree, flatten
from gradsync._wire.buffer_layout import BufferLayout, Tail, WireOptions
from gradsync._wire.grad_buffer import GradBuffer
from gradsync._wire.reduction import Reduction

_ROW = "the parameters"


def average_grads(parameters: Tree, frozen: Mapping[str, Tensor], channel: Channel) -> None:
    """Set each `.grad` to its mean over the ranks, in one all-reduce, unless it is `None` on all of them.

    The checksum covers the `frozen` parameters too.
    """
    leaves, structure = flatten(parameters)
    signature = signature_of(leaves, structure, "the parameters")
    if signature.is_distributed:
        raise UsageError(
            "gs.sync_grads got distributed parameters, whose gradients come from a transform already synced. "
            "Take them with `gs.value_and_grad` and `gs.assign_grads`, and leave out gs.sync_grads."
        )
    inputs: list[Tensor] = [leaves[index] for index in signature.inexact]
    device = channel.wire_device(signature.device or torch.device("cpu"))
    buffer = GradBuffer(_layout(signature, WireOptions("gs.sync_grads", device, channel.size)))
    with channel.synced_call(), torch.no_grad():
        for number, members in buffer.layout.members[_ROW].items():
            buffer.add(number, {i: grad.to_dense() for i in members if (grad := inputs[i].grad) is not None})
        present = [x.grad is not None for x in inputs]
        replicated = ReplicatedValues(names=signature.names, replicas=inputs, held=frozen)
        flags = Reduction(buffer, channel, replicated).finish(present)
        for total in buffer.sums(_ROW):
            average(total, channel.size, in_place=True)
        is_used = present if all(present) else flags.tolist()
        for index, grad in buffer.gradients(_ROW).items():
            if is_used[index]:
                inputs[index].grad = grad


@functools.lru_cache(maxsize=32)
def _layout(signature: Signature, wire: WireOptions) -> BufferLayout:
    count = len(signature.inexact)
    return BufferLayout(signature, {_ROW: range(count)}, Tail(scalars=count), wire)
