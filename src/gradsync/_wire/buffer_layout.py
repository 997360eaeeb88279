"""Where everything lies in a step's buffer, and in which messages it travels.

[Note: the gradient buffer]

    | bucket | bucket | ... | state | scalars | checksum |

A *row* is one gradient: the total, or one loss's in a Jacobian. Each row is cut into *buckets* of consecutive
leaves, which are filled as the backward pass completes them. The part after the buckets is the *tail*.

A *message* is what one collective carries. By default the whole buffer is one message. With overlap each
bucket is a message, and so is the tail. A bucket of sharded leaves is always a message of its own, and lies
outside the buffer, so that its memory is free as soon as it has been reduce-scattered.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from gradsync._guard.checksum import CHECKSUM_SIZE
from gradsync._guard.manifest import Manifest
from gradsync._tree.distributed import Placement
from gradsync._tree.leaves import Spec, widest_real
from gradsync._tree.signature import Signature
from gradsync._wire.layout import Layout, ShardedLayout, runs

# Small buckets free the raw gradients early, and large ones cost less Python and keep a fast network busy.
_BUCKETS_IN_A_ROW, _MIN_BUCKET_BYTES, _MAX_BUCKET_BYTES = 16, 2**24, 2**25


class Bucket(NamedTuple):
    row: str
    inputs: tuple[int, ...]
    """The positions of its leaves among the inputs."""
    layout: Layout
    span: slice | None
    """Where it lies in the buffer; `None` for sharded leaves."""
    part: slice
    """For sharded leaves, where this rank's part of their sum lies among the other such parts."""


class Message(NamedTuple):
    operation: str
    size: int
    dtype: torch.dtype
    buckets: tuple[int, ...]
    span: slice | None


class WireOptions(NamedTuple):
    """What a layout depends on, apart from its contents."""

    call: str
    device: torch.device
    ranks: int
    wire_dtype: torch.dtype | None = None
    overlap: bool = False


class Tail(NamedTuple):
    """What travels with the gradients."""

    scalars: int
    state: int = 0
    """The number of floats in the state."""
    dtype: torch.dtype = torch.float32
    """The narrowest dtype that will do."""
    fields: Mapping[str, str] = {}
    """What else the ranks must agree on, such as each leaf of the state."""
    loss_kinds: Mapping[str, str] = {}
    """The kind of each loss."""


class BufferLayout:
    """The layout for these `rows`, each of which has the positions of the inputs that it carries."""

    def __init__(
        self, params: Signature, rows: Mapping[str, Sequence[int]], tail: Tail, wire: WireOptions
    ) -> None:
        self.specs, self.rows, self.tail, self.wire = params.input_specs, rows, tail, wire
        self.dtype = widest_real(
            [*(spec.dtype for spec in self.specs), tail.dtype, wire.wire_dtype or tail.dtype]
        )
        self.placed_elsewhere = {
            index for index, spec in enumerate(self.specs) if spec.placement or spec.device != wire.device
        }
        """The inputs whose gradients are `DTensor`s, or belong on another device than the buffer's."""
        self.buckets: list[Bucket] = []
        self.row_spans: dict[str, tuple[slice, slice]] = {}
        """Where each row lies in the buffer, and among the parts."""
        self.members: dict[str, dict[int, tuple[int, ...]]] = {}
        """For each row, the inputs of each of its buckets, by the bucket's number."""
        end = self.parts_size = 0
        for row, inputs in rows.items():
            start, first_part, self.members[row] = end, self.parts_size, {}
            for members, layout in self._cut(inputs):
                if isinstance(layout, ShardedLayout):
                    span, part = None, slice(self.parts_size, self.parts_size + layout.part_size)
                    self.parts_size = part.stop
                else:
                    span, part = slice(end, end + layout.size), slice(0)
                    end = span.stop
                self.members[row][len(self.buckets)] = members
                self.buckets.append(Bucket(row, members, layout, span, part))
            self.row_spans[row] = slice(start, end), slice(first_part, self.parts_size)
        self.state_span = slice(end, end + tail.state)
        self.timed_buckets = range(len(self.buckets) if wire.overlap else 0)
        """The buckets that have a scalar in the tail, which says when they were complete."""
        self.size = self.state_span.stop + tail.scalars + len(self.timed_buckets) + CHECKSUM_SIZE

        self._fields = {**params.describe(params.inexact), **tail.fields}
        self._fields["the gradients on the wire"] = "; ".join(
            f"{len(inputs)} leaves ({hash(tuple(inputs)) % 10**6}) for {row}" for row, inputs in rows.items()
        )
        self._fields["overlap"] = str(wire.overlap)
        self._schedules: dict[tuple[int, ...], tuple[list[Message], Manifest]] = {}
        self.default_order = tuple(n for members in self.members.values() for n in reversed(members))

    def schedule(self, order: tuple[int, ...]) -> tuple[list[Message], Manifest]:
        """The messages and their manifest, if the buckets leave in this `order`."""
        if order not in self._schedules:
            messages = self._messages(order)
            collectives = tuple(message[:3] for message in messages)
            manifest = Manifest(
                self.wire.call,
                self._fields | {"the order of the buckets": str(hash(order))},
                device=self.wire.device,
                notes=self.tail.loss_kinds,
                collectives=collectives,
            )
            self._schedules[order] = messages, manifest
        return self._schedules[order]

    def _messages(self, order: tuple[int, ...]) -> list[Message]:
        dtype = self.wire.wire_dtype or self.dtype
        alone = [n for n in order if self.wire.overlap or self.buckets[n].span is None]
        together = tuple(sorted(set(order).difference(alone)))
        messages = []
        for number in alone:
            _, _, layout, span, _ = self.buckets[number]
            # On a 2-D mesh several ranks hold each shard, so all get the whole sum and keep their part.
            scatters = isinstance(layout, ShardedLayout) and layout.shards == self.wire.ranks
            operation = "reduce_scatter" if scatters else "all_reduce"
            messages.append(Message(operation, layout.size, dtype, (number,), span))
        start = self.state_span.start
        if together and dtype == self.dtype:
            return [*messages, Message("all_reduce", self.size, dtype, together, slice(0, self.size))]
        if together:  # The tail keeps its full precision on a narrow wire.
            messages.append(Message("all_reduce", start, dtype, together, slice(0, start)))
        return [*messages, Message("all_reduce", self.size - start, self.dtype, (), slice(start, self.size))]

    def _cut(self, inputs: Sequence[int]) -> Iterator[tuple[tuple[int, ...], Layout]]:
        """The buckets of one row. Leaves that are sharded differently never share one."""
        sizes = {index: math.prod(self.specs[index].shape) * self.dtype.itemsize for index in inputs}
        # With overlap, smaller buckets also let the first message leave sooner.
        least = _MIN_BUCKET_BYTES // 4 if self.wire.overlap else _MIN_BUCKET_BYTES
        limit = min(max(sum(sizes.values()) // _BUCKETS_IN_A_ROW, least), _MAX_BUCKET_BYTES)
        for placement in dict.fromkeys(_sharding(self.specs[index]) for index in inputs):
            alike = [index for index in inputs if _sharding(self.specs[index]) == placement]
            for members in runs(alike, sizes.__getitem__, limit):
                specs = [self.specs[index] for index in members]
                yield members, ShardedLayout(specs, placement.shards) if placement else Layout(specs)


def _sharding(spec: Spec) -> Placement | None:
    """The placement of a leaf that is cut into more than one shard."""
    return spec.placement if spec.placement and spec.placement.shards > 1 else None
