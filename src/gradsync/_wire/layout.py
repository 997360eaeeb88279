"""Where each leaf lies in a flat buffer of real floats, and how it gets in and out."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from gradsync._torch.foreach import copy_each, zero_each
from gradsync._tree.leaves import Spec, memory_order

_T = TypeVar("_T")
_LARGE_LEAF = 2**15  # From this many elements on, a CPU spends more on a second pass than on a Python call.


class Layout:
    """Leaves side by side, each in its own memory order, so that a result can be a view.

    A leaf's *slot* is its view of the buffer. A complex number takes two floats. An integer wider than a
    byte takes one float for each of its eight bytes, which keeps a sum over 65,536 ranks exact in float32.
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

    def encode(self, leaves: Sequence[Tensor]) -> Sequence[Tensor]:
        """`leaves` in the shapes of their slots."""
        return leaves if self._all_real else list(map(_encode, leaves))

    def write(self, views: list[Tensor], leaves: Sequence[Tensor | None]) -> None:
        """Fill the slots with `leaves`. `None` stands for zeros."""
        given = [(view, leaf) for view, leaf in zip(views, leaves, strict=True) if leaf is not None]
        if len(given) < len(views):
            zero_each([view for view, leaf in zip(views, leaves, strict=True) if leaf is None])
        copy_each([view for view, _ in given], self.encode([leaf for _, leaf in given]))

    def write_scaled(
        self, flat: Tensor, views: list[Tensor], leaves: Sequence[Tensor | None], factor: Tensor | float
    ) -> None:
        """Fill `flat`, whose slots are `views`, with `factor * leaves`."""
        if isinstance(factor, Tensor):  # A piece that counts nothing adds nothing, even if it has a NaN.
            self.write(views, leaves)
            flat.mul_(factor).masked_fill_(factor == 0, 0)
            return
        are_large = flat.is_cpu and self.dtypes == {flat.dtype} and self.size > _LARGE_LEAF * len(views)
        if factor == 1 or not are_large:
            self.write(views, leaves)
            if factor != 1:
                flat.mul_(factor)
            return
        for view, leaf in zip(views, leaves, strict=True):
            if leaf is None:
                view.zero_()
            else:
                torch.mul(self.encode([leaf])[0], factor, out=view)

    def packed(self, leaves: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
        """The contents of each slot as a vector. Unlike a write into views, the compiler makes this free."""
        pairs = zip(self.encode(leaves), self._slots, strict=True)
        return [x.permute(memory_order(strides)).reshape(-1).to(dtype) for x, (_, strides, _) in pairs]

    def unpacked(self, flat: Tensor) -> list[Tensor]:
        """`read(views(flat))`, in operators that the compiler follows at any offset in the storage."""
        views = []
        for shape, strides, start in self._slots:
            order = memory_order(strides)
            stored = flat[start : start + math.prod(shape)].view([shape[dim] for dim in order])
            views.append(stored.permute([order.index(dim) for dim in range(len(shape))]))
        return self.read(views)

    def read(self, views: list[Tensor]) -> list[Tensor]:
        """The leaves in `views`, uncopied where the dtype allows. Integers and bools come back as int64."""
        if not views or self.dtypes == {views[0].dtype}:
            return views
        return [_decode(view, spec.dtype) for view, spec in zip(views, self.specs, strict=True)]

    def contents(self, views: list[Tensor]) -> list[Tensor]:
        """What the slots hold, unrounded, in a form that any layout of the same leaves can write."""
        return views


class ShardedLayout(Layout):
    """Sharded leaves, ready for a reduce-scatter: rank 0's rows of every leaf, then rank 1's, and so on.

    Each rank's part has one size, so a leaf's rows are padded to a multiple of the number of shards.
    """

    def __init__(self, specs: Iterable[Spec], shards: int) -> None:
        self._whole, self.shards = tuple(specs), shards
        super().__init__(
            spec._replace(shape=(math.ceil(spec.shape[0] / shards), *spec.shape[1:])) for spec in self._whole
        )
        self.part_size, self.size = self.size, self.size * shards
        self._own_rows = [spec.local.shape[0] for spec in self._whole]

    def views(self, flat: Tensor) -> list[Tensor]:
        return [
            flat.as_strided((self.shards, *shape), (self.part_size, *strides), flat.storage_offset() + start)
            for shape, strides, start in self._slots
        ]

    def encode(self, leaves: Sequence[Tensor]) -> Sequence[Tensor]:
        encoded = []
        for leaf in super().encode(leaves):
            rows = math.ceil(leaf.shape[0] / self.shards)
            encoded.append(torch.unflatten(padded(leaf, rows * self.shards), 0, (self.shards, rows)))
        return encoded

    def contents(self, views: list[Tensor]) -> list[Tensor]:
        return [view.flatten(0, 1)[: spec.shape[0]] for view, spec in zip(views, self._whole, strict=True)]

    def read_part(self, part: Tensor) -> list[Tensor]:
        """This rank's shard of each leaf, from its part of the buffer."""
        shards = self.read(super().views(part))
        return [x if x.shape[0] == n else x[:n] for x, n in zip(shards, self._own_rows, strict=True)]


def runs(items: Sequence[_T], size_of: Callable[[_T], int], limit: int) -> Iterator[tuple[_T, ...]]:
    """`items` in consecutive runs, each of which ends once it has reached the size `limit`."""
    start = total = 0
    for end, item in enumerate(items, 1):
        total += size_of(item)
        if total >= limit or end == len(items):
            yield tuple(items[start:end])
            start, total = end, 0


def padded(leaf: Tensor, rows: int) -> Tensor:
    """`leaf`, with rows of zeros added until it has `rows`."""
    missing = rows - leaf.shape[0]
    return torch.cat([leaf, leaf.new_zeros(missing, *leaf.shape[1:])]) if missing else leaf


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
    if dtype.is_complex:  # It is a copy, since `torch.save` refuses two dtypes in one storage.
        return torch.view_as_complex(view.to(dtype.to_real(), copy=True))
    if _width(dtype) == 1:
        return view.long()
    return (view.long() << torch.arange(0, 64, 8, device=view.device)).sum(-1)
