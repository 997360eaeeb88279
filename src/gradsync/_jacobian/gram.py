"""The Gram matrix of a Jacobian, in float64, a bounded chunk at a time."""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from gradsync._jacobian.blocks import Block
from gradsync._torch.foreach import copy_each
from gradsync._torch.func import func_level

# Elements in a chunk: few enough for a CPU's cache, and enough to keep an accelerator busy.
_CPU_CHUNK, _DEVICE_CHUNK = 2**17, 2**23


def gram_of(blocks: Sequence[Block], size: int, device: torch.device) -> Tensor:
    """The inner products of the `size` rows that `blocks` make up, on `device` if that has float64."""
    if device.type == "mps":
        device = torch.device("cpu")
    groups: dict[tuple[int, ...], list[list[Tensor]]] = {}
    for block in blocks:
        groups.setdefault(block.rows, []).append([_real(vector) for vector in block.vectors])
    gram = torch.zeros(size, size, dtype=torch.float64, device=device)
    for rows, group in groups.items():
        width = max(1024, (_CPU_CHUNK if device.type == "cpu" else _DEVICE_CHUNK) // len(rows))
        part = gram.new_zeros(len(rows), len(rows))
        for matrix in _in_float64(_chunks(group, width), device):
            part += _products(matrix)
        gram += part if len(rows) == size else _placed(part, rows, size)
    return gram.triu() + gram.triu(1).T


def _real(vector: Tensor) -> Tensor:
    return torch.view_as_real(vector.resolve_conj()).reshape(-1) if vector.is_complex() else vector


def _chunks(group: Sequence[list[Tensor]], width: int) -> Iterator[Sequence[Tensor]]:
    """The rows, under `2 * width` columns at a time: long vectors are cut, and short ones are joined."""
    held: list[Sequence[Tensor]] = []
    columns = 0
    for vectors in group:
        long = vectors[0].numel() > width
        for pieces in zip(*(vector.split(width) for vector in vectors), strict=True) if long else [vectors]:
            if pieces[0].numel() == width:
                yield pieces
                continue
            held.append(pieces)
            columns += pieces[0].numel()
            if columns >= width:
                yield _joined(held)
                held, columns = [], 0
    if held:
        yield _joined(held)


def _joined(held: Sequence[Sequence[Tensor]]) -> Sequence[Tensor]:
    return held[0] if len(held) == 1 else [torch.cat(pieces) for pieces in zip(*held, strict=True)]


def _in_float64(chunks: Iterable[Sequence[Tensor]], device: torch.device) -> Iterator[Tensor]:
    """Each chunk as a matrix, in the memory of the one before unless a graph needs that: it is in cache."""
    rows: Sequence[Tensor] = ()
    for chunk in chunks:
        recorded = func_level() > 0 or any(row.requires_grad for row in chunk)
        if recorded or chunk[0].device != device or not rows or rows[0].shape != chunk[0].shape:
            matrix = torch.stack(list(chunk)).to(device).to(torch.float64)
            rows = () if recorded else matrix.unbind()
        else:
            copy_each(rows, chunk)
        yield matrix


def _products(matrix: Tensor) -> Tensor:
    columns = matrix.T
    # On some CPUs MKL takes these up to six times faster three at a time. Others lose about a sixth.
    if matrix.is_cpu and 3 < len(matrix) <= 15:
        return torch.cat([rows.mm(columns) for rows in matrix.tensor_split([*range(3, len(matrix), 3)])])
    return matrix.mm(columns)


def _placed(part: Tensor, rows: Sequence[int], size: int) -> Tensor:
    """A matrix of zeros with `part` in these rows and columns."""
    positions = torch.arange(size, device=part.device)
    index = torch.stack([positions[row] for row in rows])  # A tensor made from a list waits for a GPU.
    return part.new_zeros(size, size).index_put((index[:, None], index), part)
