"""Where each leaf lies in a flat buffer of real floats, and how it gets in and out."""

import itertools
import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from gradsync._torch.foreach import copy_each
from gradsync._tree.leaves import Spec, memory_order

_LARGE_LEAF = 2**15  # From this many elements on, a CPU spends more on a second pass than on a Python call.


class Layout:
    """Leaves side by side, each in its own memory order, so that a result can be a view.

    A complex number takes two floats. An integer wider than a byte takes one float for each of its eight
    bytes, which keeps a sum over 65,536 ranks exact in float32.
    """

    def __init__(self, specs: Iterable[Spec]) -> None:
        self.specs = tuple(specs)
        slots = [_slot(spec) for spec in self.specs]
        *offsets, self.size = itertools.accumulate((math.prod(shape) for shape, _ in slots), initial=0)
        self.dtypes = {spec.dtype for spec in self.specs}
        self._slots = [(*slot, offset) for slot, offset in zip(slots, offsets, strict=True)]
        self._all_real = all(dtype.is_floating_point for dtype in self.dtypes)

    def views(self, flat: Tensor) -> list[Tensor]:
        """Each leaf's slot in `flat`."""
        start, view = flat.storage_offset(), flat.as_strided
        return [view(shape, strides, start + offset) for shape, strides, offset in self._slots]

    def write(self, flat: Tensor, views: list[Tensor], leaves: Sequence[Tensor | None], scale: float) -> None:
        """Fill `flat`, whose slots are `views`, with `scale * leaves`. `None` stands for zeros."""
        targets, sources = [], []
        for view, leaf in zip(views, leaves, strict=True):
            if leaf is None:
                view.zero_()
            else:
                targets.append(view)
                sources.append(leaf if self._all_real else _encode(leaf))
        if (
            scale != 1
            and flat.is_cpu
            and self.dtypes == {flat.dtype}
            and self.size > _LARGE_LEAF * len(views)
        ):
            for target, source in zip(targets, sources, strict=True):
                torch.mul(source, scale, out=target)
            return
        copy_each(targets, sources)
        if scale != 1:
            flat.mul_(scale)

    def pack(self, leaves: Sequence[Tensor | None], dtype: torch.dtype, room: int) -> Tensor:
        """What `write` would fill, and `room` zeros. Nothing is written in place, as a compiler prefers."""
        parts = []
        for spec, (shape, strides, _), leaf in zip(self.specs, self._slots, leaves, strict=True):
            slot = torch.zeros(shape, device=spec.device) if leaf is None else _encode(leaf)
            parts.append(slot.permute(memory_order(strides)).reshape(-1).to(dtype))
        return torch.cat([*parts, parts[0].new_zeros(room)])

    def read(self, views: list[Tensor]) -> list[Tensor]:
        """The leaves in `views`, uncopied where the dtype allows. Integers and bools come back as int64."""
        if not views or self.dtypes == {views[0].dtype}:
            return views
        return [_decode(view, spec.dtype) for view, spec in zip(views, self.specs, strict=True)]


def _width(dtype: torch.dtype) -> int:
    """How many floats one element takes."""
    if dtype.is_complex:
        return 2
    return 1 if dtype.is_floating_point or dtype.itemsize == 1 else 8


def _slot(spec: Spec) -> tuple[tuple[int, ...], tuple[int, ...]]:
    width = _width(spec.dtype)
    if width == 1:
        return spec.shape, spec.strides
    return (*spec.shape, width), (*(stride * width for stride in spec.strides), 1)


def _encode(leaf: Tensor) -> Tensor:
    if leaf.is_complex():
        return torch.view_as_real(leaf.resolve_conj())
    if _width(leaf.dtype) == 1:
        return leaf
    return (leaf.long().unsqueeze(-1) >> torch.arange(0, 64, 8, device=leaf.device)) & 255


def _decode(view: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype.is_floating_point:
        return view.to(dtype)
    if dtype.is_complex:
        pairs = view.to(dtype.to_real())
        return torch.view_as_complex(pairs.clone() if pairs.storage_offset() % 2 else pairs)
    if _width(dtype) == 1:
        return view.long()
    return (view.long() << torch.arange(0, 64, 8, device=view.device)).sum(-1)
