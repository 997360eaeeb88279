"""An all-gather of rows whose number differs by rank, and its transpose, a reduce-scatter.

Each begins with a small exchange on the host, whose layout does not depend on the numbers of rows, so new
numbers need no handshake. Once it has shown that all ranks are in this call, the rows follow in one
collective. Every rank sends a buffer of the same size: for each leaf, a block padded to the most rows.
"""

import functools
import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from gradsync._errors import MismatchError, UsageError, name_ranks
from gradsync._tree.leaves import widest_real
from gradsync._wire.tensors import Collective, Reply, sum_with_flags

_ALIGNMENT = 16  # Bytes, so that a block can be viewed as any dtype.


class _Block:
    """The place of one leaf in a rank's buffer. `shapes` has the leaf's shape on each rank."""

    def __init__(self, shapes: list[list[int]], rank: int) -> None:
        self.own_shape = shapes[rank]
        self.rows = [shape[0] for shape in shapes]
        self.widths: dict[tuple[int, ...], list[int]] = {}
        """Each shape of a row, and the ranks that have it. A rank with no rows is ignored."""
        has_rows = any(self.rows)
        for sender, (rows, *width) in enumerate(shapes):
            if rows or not has_rows:
                self.widths.setdefault(tuple(width), []).append(sender)
        self.shape = (max(self.rows), *map(max, zip(*self.widths, strict=True)))
        self.numel = math.prod(self.shape)

    def own_part(self, block: Tensor) -> Tensor:
        """The corner of `block` that this rank's tensor fills."""
        if not self.own_shape[0]:
            return block.new_empty(self.own_shape)
        return block[tuple(map(slice, self.own_shape))]

    def join(self, blocks: Tensor) -> Tensor:
        """The rows in use, from one block for each rank, in memory of their own."""
        rows = blocks.clone(memory_format=torch.contiguous_format).view(
            len(self.rows) * self.shape[0], *self.shape[1:]
        )
        return rows if len(rows) == sum(self.rows) else rows.index_select(0, self._in_use(rows.device))

    def split(self, rows: Tensor) -> Tensor:
        """The transpose of `join`: one flat block for each rank."""
        padded = len(self.rows) * self.shape[0]
        if len(rows) < padded:
            rows = rows.new_zeros(padded, *self.shape[1:]).index_copy_(0, self._in_use(rows.device), rows)
        return rows.reshape(len(self.rows), self.numel)

    def _in_use(self, device: torch.device) -> Tensor:
        is_used = torch.arange(self.shape[0], device="cpu") < torch.tensor(self.rows, device="cpu")[:, None]
        return is_used.flatten().nonzero()[:, 0].to(device, non_blocking=True)


def gather_rows(
    collective: Collective, tensors: Sequence[Tensor], flags: Sequence[bool], pad: float | None = None
) -> Reply:
    """The `Operation` that concatenates the ranks' rows. With `pad`, rows are padded to the widest."""
    channel = collective.channel
    tables = [torch.zeros(channel.size, x.ndim, dtype=torch.int64, device="cpu") for x in tensors]
    for table, x in zip(tables, tensors, strict=True):
        table[channel.rank] = torch.tensor(x.shape, device="cpu")
    with channel.reserved():
        header = exchange_shapes(collective, tensors, tables, flags)
        blocks = [_Block(table.tolist(), channel.rank) for table in header.tensors]
        for name, block, x in zip(collective.names, blocks, tensors, strict=True):
            _check_widths(name, block, x.dtype, pad)
        own, block_bytes = _packed(blocks, tensors, pad, collective.device)
        received = channel.start_all_gather(own).wait() if len(own) else own.view(channel.size, 0)

    results = [
        block.join(memory.view(x.dtype)[:, : block.numel]).to(x.device)
        if block.numel
        else torch.empty(sum(block.rows), *block.shape[1:], dtype=x.dtype, device=x.device)
        for block, x, memory in zip(blocks, tensors, received.split_with_sizes(block_bytes, 1), strict=True)
    ]
    vjp = functools.partial(_scatter_rows, blocks=dict(zip(collective.names, blocks, strict=True)))
    return Reply(results, header.flags, _gather_derivatives, vjp)


_gather_derivatives = functools.partial(gather_rows, pad=0)


def _packed(
    blocks: Sequence[_Block], tensors: Sequence[Tensor], pad: float | None, device: torch.device
) -> tuple[Tensor, list[int]]:
    """This rank's buffer as bytes, and how many of them each block takes."""
    lengths = [block.numel * x.element_size() for block, x in zip(blocks, tensors, strict=True)]
    block_bytes = [length + -length % _ALIGNMENT for length in lengths]
    own = torch.zeros(sum(block_bytes), dtype=torch.uint8, device=device)
    for block, x, memory in zip(blocks, tensors, own.split_with_sizes(block_bytes), strict=True):
        if block.numel:
            slot = memory.view(x.dtype)[: block.numel].view(block.shape)
            if pad and len(block.widths) > 1:
                slot.fill_(pad)
            block.own_part(slot).copy_(x.to_dense())
    return own, block_bytes


def _scatter_rows(
    collective: Collective, tensors: Sequence[Tensor], flags: Sequence[bool], blocks: Mapping[str, _Block]
) -> Reply:
    """The `Operation` that sums gathered tensors over the ranks, and gives each rank its own part.

    The caller's `checksum_fields` must make sure that all ranks have the `blocks` of the same gather.
    """
    chosen = [blocks[name] for name in collective.names]
    dtype = widest_real(x.dtype for x in tensors)
    parts = [block.split(x.to_dense()) for block, x in zip(chosen, tensors, strict=True)]
    parts = [torch.view_as_real(x.resolve_conj()).flatten(1) if x.is_complex() else x for x in parts]
    flat = torch.cat([part.to(collective.device, dtype) for part in parts], 1).flatten()
    with collective.channel.reserved():
        header = exchange_shapes(collective, tensors, [], flags)
        own = collective.channel.start_reduce_scatter(flat).wait() if len(flat) else flat

    results = []
    for block, x, part in zip(
        chosen, tensors, own.split_with_sizes([p.shape[1] for p in parts]), strict=True
    ):
        values = torch.complex(part[::2], part[1::2]) if x.is_complex() else part
        results.append(block.own_part(values.view(block.shape)).to(x.device, x.dtype))
    return Reply(results, header.flags, functools.partial(_scatter_rows, blocks=blocks), _gather_derivatives)


def exchange_shapes(
    collective: Collective, tensors: Sequence[Tensor], tables: Sequence[Tensor], flags: Sequence[bool]
) -> Reply:
    """Sum `tables` and `flags` on the host, and raise unless all ranks are about to send such `tensors`."""
    kinds = [
        (name, f"{x.ndim}-d {str(x.dtype).removeprefix('torch.')} on {collective.device.type}")
        for name, x in zip(collective.names, tensors, strict=True)
    ]
    header = collective._replace(
        device=collective.channel.wire_device(),
        names=tuple(f"the shapes of {name}" for name in collective.names[: len(tables)]),
        handshake_fields=(*collective.handshake_fields, *kinds),
    )
    reply = sum_with_flags(header, tables, flags)
    if header.device.type != "cpu":  # Under NCCL alone it went by the GPU, whose checksum is read late.
        collective.channel.check_pending()
    return reply


def _check_widths(name: str, block: _Block, dtype: torch.dtype, pad: float | None) -> None:
    """Every rank has the same shapes to go by, so all raise or none does."""
    if len(block.widths) == 1:
        return
    if pad is None:
        found = ", ".join(
            f"{list(width)} on {name_ranks(ranks)}" for width, ranks in [*block.widths.items()][:8]
        )
        raise MismatchError(
            f"Ranks disagree on the shape of a row of {name} in gs.all_gather: {found}. Pass `pad=0`, or "
            "another value, to pad every row to the widest."
        )
    is_inexact = dtype.is_floating_point or dtype.is_complex
    if not is_inexact and torch.tensor(pad, device="cpu").to(dtype).item() != pad:
        raise UsageError(
            f"gs.all_gather got pad={pad!r}, which {name} cannot hold as {dtype}. Gather that leaf in a call "
            "of its own, with another `pad`."
        )
