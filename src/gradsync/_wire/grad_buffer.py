"""The memory that every backward pass and every micro-batch of a step adds into.

See [Note: the gradient buffer] in `buffer_layout.py`.
"""

import functools
from collections.abc import Mapping

from torch import Tensor

from gradsync._torch.foreach import add_each
from gradsync._transport.memory import allocate
from gradsync._tree.scalars import Scalar
from gradsync._wire.buffer_layout import BufferLayout
from gradsync._wire.layout import ShardedLayout


class GradBuffer:
    """One step's gradients: this rank's until they are sent, and the sums over the ranks afterwards."""

    def __init__(self, layout: BufferLayout) -> None:
        self.layout = layout
        self.used: dict[str, set[int]] = {row: set() for row in layout.rows}
        """For each row, the inputs that have had a gradient on this rank."""
        self._filled: dict[int, tuple[Tensor, list[Tensor]]] = {}
        """The memory and the slots of each bucket that has been written."""

    @classmethod
    def of(cls, layout: BufferLayout, flat: Tensor) -> "GradBuffer":
        """The buffer whose rows a graph has written into `flat`. It has no slots, so it can only be sent."""
        buffer = cls(layout)
        buffer.flat = flat
        buffer._filled = {number: (flat[bucket.span], []) for number, bucket in enumerate(layout.buckets)}
        return buffer

    @functools.cached_property
    def flat(self) -> Tensor:
        """It is allocated at the first write, by when the backward pass has freed some activations."""
        return self._allocate(self.layout.size)

    @functools.cached_property
    def parts(self) -> Tensor:
        """This rank's parts of the sharded buckets, once they have been summed."""
        return self._allocate(self.layout.parts_size)

    def add(self, number: int, grads: Mapping[int, Tensor], factor: Scalar = 1) -> None:
        """Add `factor * grads` to a bucket. `grads` has some of its leaves, by position among the inputs."""
        row, inputs, layout, span, _ = self.layout.buckets[number]
        self.used[row].update(grads)
        if number not in self._filled:
            memory = self._allocate(layout.size) if span is None else self.flat[span]
            self._filled[number] = memory, self._write(number, memory, grads, factor)
        elif isinstance(factor, Tensor):
            scratch = self._allocate(layout.size)
            self._write(number, scratch, grads, factor)
            self._filled[number][0].add_(scratch)
        else:
            slots = dict(zip(inputs, self._filled[number][1], strict=True))
            leaves = [grad.to(self.layout.wire.device) for grad in grads.values()]
            add_each([slots[index] for index in grads], layout.encode(leaves), factor)

    def absorb(self, other: "GradBuffer", factor: Scalar = 1) -> None:
        """Move `factor * other` into this buffer, whose layout may differ but has all that `other` holds."""
        for number in list(other._filled):
            row, inputs, layout, *_ = other.layout.buckets[number]
            contents = dict(zip(inputs, layout.contents(other._filled.pop(number)[1]), strict=True))
            used = other.used[row].intersection(inputs)
            for own, members in self.layout.members.get(row, {}).items():
                if common := used.intersection(members):
                    self.add(own, {index: contents[index] for index in common}, factor)

    def scale(self, factor: Scalar) -> None:
        for memory, _ in self._filled.values():
            memory.mul_(factor)

    def outgoing(self, number: int) -> Tensor:
        """A bucket's memory, with zeros if nothing was added. A sharded one then leaves this buffer."""
        if number not in self._filled:
            self.add(number, {})
        is_sharded = self.layout.buckets[number].span is None
        return (self._filled.pop(number) if is_sharded else self._filled[number])[0]

    def sums(self, row: str) -> list[Tensor]:
        """After the exchange: all the memory that a row's gradient lies in."""
        span, parts = self.layout.row_spans[row]
        return [self.flat[span], self.parts[parts]] if self.layout.parts_size else [self.flat[span]]

    def gradients(self, row: str) -> dict[int, Tensor]:
        """After the exchange: the row's leaves, as views where the dtype allows, placed like the inputs."""
        found: dict[int, Tensor] = {}
        for number, inputs in self.layout.members[row].items():
            _, _, layout, _, part = self.layout.buckets[number]
            if isinstance(layout, ShardedLayout):
                found.update(zip(inputs, layout.read_part(self.parts[part]), strict=True))
            else:
                found.update(zip(inputs, layout.read(self._filled[number][1]), strict=True))
        for index in self.layout.placed_elsewhere & found.keys():
            spec = self.layout.specs[index]
            found[index] = spec.wrap(found[index].to(spec.device))
        return found

    def _allocate(self, size: int) -> Tensor:
        return allocate(size, self.layout.dtype, self.layout.wire.device)

    def _write(
        self, number: int, memory: Tensor, grads: Mapping[int, Tensor], factor: Scalar
    ) -> list[Tensor]:
        _, inputs, layout, *_ = self.layout.buckets[number]
        slots = layout.views(memory)
        layout.write_scaled(memory, slots, list(map(grads.get, inputs)), factor)
        return slots
