"""Summing a gradient buffer over the ranks, message by message.

With overlap, buckets leave in one order on all ranks, and each waits for those before it. The best order is
the one in which the backward pass completes them. So in a layout's first step the ranks add up when each
bucket was complete, and from then on all follow that order.
"""

import collections
import weakref
from collections.abc import Sequence

from torch import Tensor

from gradsync._guard.channel import Channel, Pending
from gradsync._guard.checksum import ReplicatedValues
from gradsync._guard.manifest import Manifest
from gradsync._recent import keep_recent
from gradsync._torch.profiler import named_range
from gradsync._tree.scalars import Scalar
from gradsync._wire.buffer_layout import BufferLayout, Message
from gradsync._wire.exchange import Exchange
from gradsync._wire.grad_buffer import GradBuffer

_SHARDED_IN_FLIGHT = 2  # Each holds a whole bucket's memory.

_orders: weakref.WeakKeyDictionary[Channel, dict[bytes, tuple[int, ...]]] = weakref.WeakKeyDictionary()
"""The orders that each group has learnt, by the digest of the manifest in the default order."""


def schedule_of(layout: BufferLayout, channel: Channel) -> tuple[list[Message], Manifest]:
    """The messages in which `layout` travels next, and their manifest."""
    default = layout.schedule(layout.default_order)
    order = _orders.get(channel, {}).get(default[1].digest) if layout.wire.overlap else None
    return default if order is None else layout.schedule(order)


class Reduction:
    """The exchange of one buffer. Making one checks that the ranks agree on the layout."""

    def __init__(self, buffer: GradBuffer, channel: Channel, replicated: ReplicatedValues) -> None:
        self.buffer, self._channel = buffer, channel
        messages, self._manifest = schedule_of(buffer.layout, channel)
        *unsent, self._last = messages
        self._unsent = collections.deque(unsent)
        self._in_flight: collections.deque[tuple[Message, Pending]] = collections.deque()
        self._completed: dict[int, int] = {}
        """When each bucket was complete, counted in buckets."""
        self._exchange = Exchange(channel, self._manifest, replicated)

    def complete(self, number: int) -> None:
        """Nothing more will be added to this bucket. Send all that is next in the order and complete."""
        self._completed[number] = len(self._completed)
        while self._unsent and all(bucket in self._completed for bucket in self._unsent[0].buckets):
            self._send(self._unsent.popleft())

    def finish(self, scalars: Sequence[Scalar]) -> Tensor:
        """Send the rest with `scalars` in the tail, and wait for everything. Returns the summed scalars."""
        while self._unsent:
            self._send(self._unsent.popleft())
        while self._in_flight:
            self._receive()
        numbers = self.buffer.layout.timed_buckets
        times = [self._completed.get(number, len(numbers)) for number in numbers]
        summed = self._exchange.finish(self._memory(self._last), [*scalars, *times])
        if times and not summed.is_meta:
            self._learn_order(summed[len(scalars) :])
        return summed[: len(scalars)]

    def _memory(self, message: Message) -> Tensor:
        buckets = [self.buffer.outgoing(number) for number in message.buckets]
        return buckets[0] if message.span is None else self.buffer.flat[message.span]

    def _send(self, message: Message) -> None:
        while sum(sent.span is None for sent, _ in self._in_flight) >= _SHARDED_IN_FLIGHT:
            self._receive()
        self._in_flight.append((message, self._exchange.start(self._memory(message).to(message.dtype))))

    def _receive(self) -> None:
        message, pending = self._in_flight.popleft()
        with named_range(message.operation, self._manifest.call):
            result = pending.wait()
        if message.span is None:
            [number] = message.buckets
            is_whole = message.operation == "all_reduce"
            part = self._own_part(number, result) if is_whole else result
            self.buffer.parts[self.buffer.layout.buckets[number].part].copy_(part)
        elif result.dtype != self.buffer.layout.dtype:
            self.buffer.flat[message.span].copy_(result)

    def _own_part(self, number: int, whole: Tensor) -> Tensor:
        layout = self.buffer.layout
        placement = layout.specs[layout.buckets[number].inputs[0]].placement
        assert placement is not None
        [shard] = placement.local_rows(placement.shards)
        return whole.tensor_split(placement.shards)[shard]

    def _learn_order(self, times: Tensor) -> None:
        """The first time, this waits for the device."""
        layout, orders = self.buffer.layout, _orders.setdefault(self._channel, {})
        key = layout.schedule(layout.default_order)[1].digest
        if key not in orders:
            keep_recent(orders, key, tuple(sorted(layout.default_order, key=times.tolist().__getitem__)))
