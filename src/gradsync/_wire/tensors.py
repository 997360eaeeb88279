"""Summing a list of tensors over the ranks, in one exchange."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gradsync._guard.channel import Channel
from gradsync._tree.layout import Layout
from gradsync._tree.leaves import Spec
from gradsync._wire.exchange import Cargo, Exchange


@dataclass(frozen=True)
class Collective:
    """A collective over some named tensors: the first `averaged` are averaged, and the others summed."""

    channel: Channel
    call: str
    device: torch.device
    names: tuple[str, ...]
    averaged: int = 0
    remarks: tuple[tuple[str, str], ...] = ()
    """What else the ranks must agree on."""
    notes: tuple[tuple[str, str], ...] = ()


def sum_tensors(crossing: Collective, tensors: Sequence[Tensor]) -> list[Tensor]:
    # Row-major, since ranks that compute the same shapes need not get the same strides.
    traits = tuple((x.shape, x.dtype) for x in tensors)
    packet = _packet(replace(crossing, channel=None), traits)  # type: ignore[arg-type]
    dense, split = [x.to_dense() for x in tensors], crossing.averaged
    [averaged], summed, _ = packet.exchange(crossing.channel, [Cargo(dense[:split])], dense[split:])
    if split:
        averaged.flat.div_(crossing.channel.size)
    results = [*packet.blocks[0].read(averaged.views), *packet.side.read(summed.views)]
    return [_like(result, x) for result, x in zip(results, dense, strict=True)]


def _like(result: Tensor, x: Tensor) -> Tensor:
    """`result` with the device and strides of `x`. A scalar owns its memory, so a log keeps no buffer."""
    if x.ndim and x.is_contiguous() and x.device == result.device:
        return result
    return torch.empty_like(x, dtype=result.dtype).copy_(result)


@functools.lru_cache(maxsize=128)
def _packet(crossing: Collective, traits: tuple[tuple[torch.Size, torch.dtype], ...]) -> Exchange:
    specs = [Spec.of(torch.empty(shape, dtype=dtype, device="meta")) for shape, dtype in traits]
    leaves = dict(zip(crossing.names, map(str, specs), strict=True)) | dict(crossing.remarks)
    averaged, summed = Layout(specs[: crossing.averaged]), Layout(specs[crossing.averaged :])
    return Exchange(
        crossing.call, leaves, crossing.device, blocks=[averaged], side=summed, notes=dict(crossing.notes)
    )
