"""The gradients of a synced call: into the buffer, over the wire, and out as views.

See [Note: counts] in `weighting.py`, and [Note: the gradient buffer] in `_wire/buffer_layout.py`.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from gradsync._autodiff.chain import CollectiveChain
from gradsync._collectives.averaging import average
from gradsync._guard.channel import Channel
from gradsync._guard.checksum import ReplicatedValues
from gradsync._step.arguments.call import Call, Piece
from gradsync._step.forward import Forward
from gradsync._step.losses.accumulator import Accumulator, Result, mean_values
from gradsync._step.losses.parse import UNKNOWN, Kinds
from gradsync._step.planning.plan import EVERY_KIND, Plan
from gradsync._step.planning.tail import Sums
from gradsync._step.planning.weighting import (
    Weighting,
    by_global_counts,
    by_own_counts,
    needs_global_counts,
    overlap_obstacle,
    passes_of,
    read_on_host,
)
from gradsync._step.state.replicated import with_constants
from gradsync._step.state.transfer import StateTransfer
from gradsync._tree.scalars import Scalar, entries, is_known_zero
from gradsync._wire.buffer_layout import WireOptions
from gradsync._wire.exchange import Exchange
from gradsync._wire.grad_buffer import GradBuffer
from gradsync._wire.reduction import Reduction, schedule_of

_EVERY_ROW = "every row"


class SyncedGradients:
    """Takes the gradients of a synced call. It weighs each piece, and finishes with the exchange.

    There is one buffer. Only where several counts go into one gradient and are not known until the end, as
    under micro-batches, does each kind keep a buffer of its own until then.
    """

    def __init__(self, call: Call, accumulator: Accumulator, channel: Channel, last: Kinds) -> None:
        self._call, self._accumulator, self._channel, self._last = call, accumulator, channel, last
        self._wire = call.wire_options(channel)
        self._predivisor = predivisor_of(self._wire)
        self._plan: Plan
        self._state: StateTransfer | None = None
        self._weighting = Weighting((), {})
        self._is_plan_final = False
        """Whether the ranks have agreed on the losses of the whole call."""
        self._buffers: dict[str, GradBuffer] = {}
        """By the kind of the passes that add to it. A Jacobian's rows all share one."""
        self._reduction: Reduction | None = None
        """The exchange of the buffer, once it has begun."""

    @property
    def is_sending(self) -> bool:
        return self._reduction is not None

    def weigh(self, forward: Forward, piece: Piece) -> Weighting:
        """Find the plan after a forward pass, and settle with the peers what its backward passes need."""
        self._guess_plan()
        if piece.is_last or forward.has_any_collectives or forward.has_blocks:
            self._agree_on_plan(sends_counts=needs_global_counts(self._plan, forward, piece))
        plan, self._is_plan_final = self._plan, piece.is_last
        if forward.run is not None:
            forward.run.scope.state(CollectiveChain).notes = plan.kinds

        counts = self._call.as_scalars(forward.losses.counts)
        if needs_global_counts(plan, forward, piece):
            totals = forward.totals or total_counts(plan, self._channel, forward.losses.counts)
            passes = passes_of(plan, forward, piece)
            self._weighting = by_global_counts(
                passes, counts if forward.totals else read_on_host(counts), totals, self._channel.size
            )
        else:
            self._weighting = by_own_counts(
                plan, read_on_host(counts) if self._call.options.unused == "none" else counts
            )
        if self._wire.overlap and overlap_obstacle(plan, forward, piece) is None:
            self._reduction = self._begin_reduction()
        return self._weighting

    def buckets(self, row: str) -> Mapping[int, Sequence[int]]:
        return self._plan.layout.members[row]

    def add(self, row: str, kind: str, is_final: bool, bucket: int, grads: Mapping[int, Tensor]) -> None:
        factor = self._weighting.factors.get(kind, 1)
        if grads and not is_known_zero(factor):
            buffer = self._buffer(_EVERY_ROW if self._call.options.per_loss else kind)
            buffer.add(bucket, grads, factor / self._predivisor)
        if is_final and self._reduction is not None:
            self._reduction.complete(bucket)

    def finish(self) -> Result:
        """Sum everything over the ranks, and turn the sums into means."""
        if not self._is_plan_final:
            self._guess_plan()
            self._agree_on_plan()
        call, accumulator, plan = self._call, self._accumulator, self._plan
        self._reduction = self._reduction or self._begin_reduction()
        buffer = self._reduction.buffer
        own = Sums(accumulator.totals, accumulator.counts, senders=min(accumulator.pieces, 1))
        if self._state is not None:
            self._state.write(buffer.flat[plan.layout.state_span], accumulator.pieces > 0)
        tags = call.cache.tags
        tags |= accumulator.tags
        flags = plan.scalars.pack_tags(tags, call.loss_options.stopped_by(accumulator.totals))
        used = self._used_inputs(buffer)
        summed = self._reduction.finish([*plan.scalars.pack(own, accumulator.rowless, used), *flags])
        if self._channel.size == 1:
            accumulator.check_rows()
        values, counts, senders = take_means(plan, buffer, summed, self._channel, call.scale, call.dtype)
        rows = self._rows(buffer, counts)
        for row, index in plan.scalars.unused(summed, used):
            del rows[row][index]
        state = self._state and call.replicated.receive(
            self._state.read(buffer.flat[plan.layout.state_span], senders)
        )
        return Result(plan.kinds, values, rows, state, senders, plan.scalars.missing_tags(summed, tags))

    def _used_inputs(self, buffer: GradBuffer) -> Mapping[str, set[int]]:
        return buffer.used

    def _rows(self, buffer: GradBuffer, counts: Mapping[str, Scalar]) -> dict[str, dict[int, Tensor]]:
        """The gradients, from the averaged buffer and the global counts."""
        return {row: buffer.gradients(row) for row in self._plan.divisors}

    def _replicated_values(self) -> ReplicatedValues:
        return replicated_values(self._call, self._accumulator)

    def _guess_plan(self) -> None:
        """Take the plan for the state and the losses so far, with each `None` as it was in the last call."""
        accumulator = self._accumulator
        call = self._call
        self._state = call.replicated.transfer(
            accumulator.state, call.dtype, self._channel, self._wire.device
        )
        self._take_plan(accumulator.kinds_with([self._last]))

    def _agree_on_plan(self, sends_counts: bool = False) -> None:
        """If this rank returned a `None`, replace its guess by the plan of all ranks.

        It need not ask its peers if the guess fills each `None` with one loss, and leads to the very exchange
        that they predict. With `sends_counts`, that is the exchange of the counts.
        """
        own, guess, channel = self._accumulator.kinds, self._plan, self._channel
        if UNKNOWN not in own.values():
            return
        if sends_counts or guess.combines_counts:
            next_exchange = guess.counts_manifest
        else:
            _, next_exchange = schedule_of(guess.layout, channel)
        is_filled = guess.kinds.keys() == own.keys() and UNKNOWN not in guess.kinds.values()
        if not (is_filled and channel.expects(next_exchange)):
            self._take_plan(self._accumulator.kinds_with(channel.ask(dict(own))))

    def _take_plan(self, kinds: Kinds) -> None:
        self._plan = self._call.plan(kinds, None if self._state is None else self._state.layout, self._wire)

    def _buffer(self, kind: str) -> GradBuffer:
        """The buffer for `kind`. If a later piece has changed the plan, its contents move to a new one."""
        if self._reduction is not None:
            return self._reduction.buffer
        old = self._buffers.get(kind)
        if old is None or old.layout is not self._plan.layout:
            self._buffers[kind] = GradBuffer(self._plan.layout)
            if old is not None:
                self._buffers[kind].absorb(old)
        return self._buffers[kind]

    def _begin_reduction(self) -> Reduction:
        """Combine the buffers into one, and begin its exchange."""
        first = next(iter(self._buffers), EVERY_KIND)
        buffer = self._buffer(first)
        is_merged = any(planned.kind == EVERY_KIND for planned in self._weighting.passes)
        if self._plan.combines_counts and not is_merged:
            # The counts are final now, so each kind's buffer is multiplied by R / N, and they are added up.
            totals = total_counts(self._plan, self._channel, self._accumulator.counts)
            buffer.scale(average(self._channel.size, totals.get(first, 1)))
            for kind in list(self._buffers)[1:]:
                buffer.absorb(self._buffers.pop(kind), average(self._channel.size, totals[kind]))
        return Reduction(buffer, self._channel, self._replicated_values())


def predivisor_of(wire: WireOptions) -> int:
    """What gradients are divided by on their way into the buffer. See the end of [Note: counts]."""
    return wire.ranks if wire.device.type == "cpu" else 1


def take_means(
    plan: Plan, buffer: GradBuffer, summed: Tensor, channel: Channel, scale: Scalar, dtype: torch.dtype
) -> tuple[dict[str, Tensor], dict[str, Scalar], Scalar]:
    """Divide the summed `buffer` by the global counts. Returns the values, those counts and the senders."""
    if channel.size > 1:
        plan.scalars.check_rows(summed, channel)
    totals, counts, senders = plan.scalars.unpack(summed)
    counts[EVERY_KIND] = channel.size  # The counts have weighed such a row already.
    wire = plan.layout.wire
    for row, kind in plan.divisors.items():
        for total in buffer.sums(row):
            average(total, counts[kind] / predivisor_of(wire), scale, in_place=True)
    return mean_values(plan.kinds, totals, counts, dtype, wire.device), counts, senders


def total_counts(plan: Plan, channel: Channel, counts: Mapping[str, Scalar]) -> dict[str, Scalar]:
    """Each kind's count over all ranks, in one all-reduce of a few numbers."""
    scalars, exchange = plan.scalars, Exchange(channel, plan.counts_manifest)
    return scalars.unpack_counts(entries(exchange.finish(scalars=scalars.pack_counts(counts))))


def replicated_values(call: Call, accumulator: Accumulator) -> ReplicatedValues:
    """All that must be the same on every rank, beyond the layout."""
    texts, constants = (
        {"unused": str(call.options.unused), **call.bound.texts},
        dict(call.bound.weight_tensors),
    )
    if isinstance(call.options.scale, Tensor):
        constants["loss_scale"] = call.options.scale
    else:
        texts["loss_scale"] = str(call.options.scale)
    held, written = call.replicated.equal_tensors(call.originals, call.params)
    held = with_constants(held, accumulator.applied, call.params, call.options.state_rules)
    masks, state = call.bound.mask_tensors, call.replicated.equal_state()
    return ReplicatedValues(texts, constants, call.params.names, call.inputs, masks, state, held, written)
