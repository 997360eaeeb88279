"""One exchange: leaves, scalars and a stamp, packed into a flat buffer and summed over the ranks.

    | block | block | ... | side leaves | scalars | stamp |

With a narrow wire the blocks go in a buffer of their own, and the rest follows at full precision.
"""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gradsync._guard import checksum as stamps
from gradsync._guard.channel import Channel
from gradsync._guard.manifest import Manifest
from gradsync._tree.layout import Layout
from gradsync._tree.leaves import widest_real
from gradsync._tree.scalars import Scalar, vector
from gradsync._wire.memory import allocate, extended

_NO_LEAVES, _NO_CLAIMS = Layout([]), stamps.ReplicatedValues()


class Cargo(NamedTuple):
    """What goes into one block: `scale` times its leaves, or times the block already packed."""

    leaves: Sequence[Tensor | None] | Tensor
    scale: float = 1


class Block(NamedTuple):
    """A summed block, and the slots of its leaves."""

    flat: Tensor
    views: list[Tensor]


class Received(NamedTuple):
    blocks: list[Block]
    side: Block
    scalars: Tensor


class Exchange:
    """The geometry of an exchange. Building one takes time, so callers keep them by structure."""

    def __init__(
        self,
        call: str,
        leaves: Mapping[str, str],
        device: torch.device,
        *,
        blocks: Sequence[Layout] = (),
        side: Layout = _NO_LEAVES,
        scalars: int = 0,
        at_least: torch.dtype = torch.float32,
        wire_dtype: torch.dtype | None = None,
        notes: Mapping[str, str] | None = None,
    ) -> None:
        self.blocks, self.side, self.device = tuple(blocks), side, device
        dtypes = [dtype for layout in (*blocks, side) for dtype in layout.dtypes]
        self.dtype = widest_real([*dtypes, at_least, wire_dtype or at_least])
        self._sizes = [*(layout.size for layout in blocks), side.size, scalars + stamps.SIZE]
        bulk, rest = sum(self._sizes[:-2]), sum(self._sizes[-2:])
        if wire_dtype is None or wire_dtype == self.dtype or not bulk:
            buffers: tuple[tuple[int, torch.dtype], ...] = ((bulk + rest, self.dtype),)
        else:
            buffers = ((bulk, wire_dtype), (rest, self.dtype))
        self.manifest = Manifest(call, leaves, buffers, device, notes or {})

    def meet(self, channel: Channel, fingerprints: dict[str, str]) -> None:
        """Wait for every rank, and raise unless all have this manifest and these fingerprints."""
        self.exchange(channel, fingerprints=fingerprints)

    def exchange(
        self,
        channel: Channel,
        cargo: Iterable[Cargo] = (),
        side: Sequence[Tensor | None] = (),
        scalars: Sequence[Scalar] = (),
        claims: stamps.ReplicatedValues = _NO_CLAIMS,
        *,
        fingerprints: dict[str, str] | None = None,
        donated: Tensor | None = None,
    ) -> Received:
        """Sum everything over the ranks of `channel`. No tensor may require grad.

        `donated` is the first cargo, already packed, whose memory may serve as the buffer.
        """
        reused = None if donated is None else extended(donated, *self.manifest.buffers[0], self.device)
        buffers = [] if reused is None else [reused]
        buffers += [allocate(*kind, self.device) for kind in self.manifest.buffers[len(buffers) :]]
        if len(buffers) == 1:
            *flats, tail = buffers[0].split_with_sizes(self._sizes)
        else:
            *flats, tail = buffers[0].split(self._sizes[:-2]) + buffers[1].split(self._sizes[-2:])
        if donated is not None and reused is not None:
            flats[0] = donated
        *blocks, aside = map(_load, (*self.blocks, self.side), flats, itertools.chain(cargo, [Cargo(side)]))

        stamp = channel.begin(self.manifest, claims, fingerprints)
        tail.copy_(vector([*scalars, *stamp.numbers], self.dtype, self.device))
        summed, slot = tail.split_with_sizes([len(scalars), stamps.SIZE])
        stamp.write(slot)
        channel.all_reduce(buffers)
        channel.finish(stamp, self.manifest, slot)

        if len(buffers) > 1:
            flats = list(buffers[0].to(self.dtype).split(self._sizes[:-2]))
            blocks = [
                Block(flat, layout.views(flat)) for flat, layout in zip(flats, self.blocks, strict=True)
            ]
        return Received(blocks, aside, summed)


def _load(layout: Layout, flat: Tensor, cargo: Cargo) -> Block:
    views = layout.views(flat)
    if isinstance(cargo.leaves, Tensor):
        if cargo.leaves is not flat or cargo.scale != 1:
            torch.mul(cargo.leaves, cargo.scale, out=flat)
    elif views:
        layout.write(flat, views, cargo.leaves, cargo.scale)
    return Block(flat, views)
