"""Finishing a synced call: one all-reduce, and the global values and gradients that come out of it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gradsync._autodiff.engines import Grads
from gradsync._collectives import averaging as counts
from gradsync._errors import MismatchError
from gradsync._guard.channel import Channel
from gradsync._guard.checksum import ReplicatedValues
from gradsync._step.call import Call
from gradsync._step.local import TOTAL, Result
from gradsync._step.losses import PLAIN, UNKNOWN, Kinds, resolve, with_empty_means
from gradsync._step.options import LossOptions, Options
from gradsync._step.route import Route, route_of
from gradsync._step.state import StateTransfer
from gradsync._step.tally import Tally
from gradsync._transport.world import default_device
from gradsync._tree.scalars import Scalar, is_free_to_read
from gradsync._wire.exchange import Block, Cargo, Received


class Reduction:
    """The exchange that ends one call."""

    def __init__(
        self, tally: Tally, call: Call, options: Options, mix: LossOptions, channel: Channel
    ) -> None:
        self._tally, self._call, self._options, self._mix, self._channel = tally, call, options, mix, channel
        self._device = channel.wire_device(call.params.device or default_device())
        self._state = StateTransfer(call.state, tally.state, self._device) if options.has_state else None

    def run(self, last_kinds: Kinds | None) -> Result:
        """`last_kinds` are the losses of this transform's previous call."""
        route = self._agreed_route(last_kinds)
        used = self._used(route) if self._options.unused == "none" else []
        received = self._exchange(route, used)

        totals, parts, senders, changed, flags = received.scalars.split_with_sizes(route.sizes)
        over = _divisors(route, _numbers(parts), *_numbers(senders))
        values = {
            name: (total / over.get(kind, 1)).to(route.value_dtype)
            for (name, kind), total in zip(route.kinds.items(), totals.unbind(), strict=True)
        }
        for name, block in zip(route.blocks, received.blocks, strict=True):
            kind = self._options.kind_of(name, route.kinds)
            by = over[kind] / self._share(kind) * self._options.scale
            if isinstance(by, Tensor) or by != 1:
                block.flat.div_(by)
        rows = self._rows(route, received.blocks, None if all(used) else flags.tolist())
        state = None
        if self._state is not None:
            sums = route.packet.side.read(received.side.views)
            state = self._state.incoming(sums, changed, counts.divisor(senders[0]))
        return Result(route.kinds, values, rows, state)

    def _agreed_route(self, last_kinds: Kinds | None) -> Route:
        """The route, once it is known what this rank's `None`s stand for on the others."""
        kinds = self._tally.kinds
        if UNKNOWN not in kinds.values():
            return self._route(kinds)
        guess = with_empty_means(resolve(kinds, [last_kinds or {}]), self._tally.counts)
        if guess.keys() == kinds.keys() and UNKNOWN not in guess.values():
            route = self._route(guess)
            if self._channel.expects(route.packet.manifest):
                return route
        return self._route(
            with_empty_means(resolve(kinds, self._channel.ask(dict(kinds))), self._tally.counts)
        )

    def _route(self, kinds: Kinds) -> Route:
        state = self._state.signature if self._state else None
        return route_of(kinds, self._call, state, self._options, self._mix, self._device)

    def _used(self, route: Route) -> list[bool]:
        """For each leaf of each block, whether this rank has a gradient for it."""
        sums = self._tally.blocks
        return [name in sums and sums[name].used[i] for name, subset in route.blocks.items() for i in subset]

    def _share(self, kind: str) -> int:
        """What a block is divided by on its way in. For plain losses that saves a pass on the way out."""
        return self._channel.size if kind == PLAIN else 1

    def _exchange(self, route: Route, used: list[bool]) -> Received:
        tally, took_part = self._tally, self._tally.pieces > 0
        side, changes = self._state.outgoing(self._channel.rank, took_part) if self._state else ([], [])
        scalars = [tally.totals.get(name, 0) for name in route.kinds]
        scalars += [part for kind in route.counted for part in counts.split(tally.counts.get(kind, 0))]
        scalars += [took_part, took_part and self._call.rows is not None, *changes, *used]
        cargo = (self._cargo(name, route) for name in route.blocks)
        donated = self._lone_packed(route)
        return route.packet.exchange(self._channel, cargo, side, scalars, self._claims(), donated=donated)

    def _lone_packed(self, route: Route) -> Tensor | None:
        """The route's only block, if this rank has it packed."""
        total = self._tally.blocks.get(next(iter(route.blocks))) if len(route.blocks) == 1 else None
        return total.leaves[0] if total and total.is_packed else None

    def _cargo(self, name: str, route: Route) -> Cargo:
        """A block, taken out of the tally so that its memory is free once it is packed."""
        total, subset = self._tally.blocks.pop(name, None), route.blocks[name]
        if total is None:
            return Cargo([None] * len(subset))
        leaves, scale = total.leaves, total.scale / self._share(self._options.kind_of(name, route.kinds))
        if total.is_packed and leaves[0] is not None:
            return Cargo(leaves[0], scale)
        return Cargo(leaves if len(subset) == len(leaves) else [leaves[index] for index in subset], scale)

    def _claims(self) -> ReplicatedValues:
        params, scale = self._call.params, self._options.scale
        texts = {"unused": self._options.unused, **self._mix.describe(params)}
        constants = dict(self._mix.constants)
        if isinstance(scale, Tensor):
            constants["loss_scale"] = scale
        else:
            texts["loss_scale"] = str(scale)
        return ReplicatedValues(
            texts, constants, params.names, self._call.inputs, self._mix.mask_tensors(params)
        )

    def _rows(self, route: Route, blocks: list[Block], flags: list[float] | None) -> dict[str, Grads]:
        """The blocks as rows of views: one for each loss, or one for their sum."""
        per_loss, is_used = self._options.per_loss, iter(flags or ())
        if not per_loss:
            for block in blocks[1:]:
                blocks[0].flat.add_(block.flat)
        rows: dict[str, Grads] = {}
        leaves: list[Tensor] = []
        for (name, subset), layout, block in zip(
            route.blocks.items(), route.packet.blocks, blocks, strict=True
        ):
            if per_loss or not rows:
                leaves = layout.read(block.views)
            row = rows.setdefault(name if per_loss else TOTAL, [None] * len(self._call.inputs))
            for index, leaf in zip(subset, leaves, strict=True):
                if flags is None or next(is_used):
                    row[index] = leaf
        return rows


def _numbers(vector: Tensor) -> Sequence[Scalar]:
    """The entries of `vector` in double precision: on the host if that is free, where they cost less."""
    return vector.tolist() if is_free_to_read(vector) else vector.double().unbind()


def _divisors(route: Route, parts: Sequence[Scalar], senders: Scalar, by_rows: Scalar) -> dict[str, Scalar]:
    """What the totals of each kind are divided by."""
    pairs = zip(route.counted, parts[::2], parts[1::2], strict=True)
    over = {kind: counts.divisor(high + low) for kind, high, low in pairs}
    if PLAIN in over:
        is_mixed = (by_rows > 0) & (by_rows < senders)
        if isinstance(is_mixed, Tensor):  # Raising would mean waiting for the device.
            over[PLAIN] = torch.where(is_mixed, torch.nan, over[PLAIN])
        elif is_mixed:
            raise MismatchError(
                "Some ranks passed `gs.Microbatches.split`, which weighs a plain loss by rows, and others "
                "did not. Use it on every rank (n may differ, and may be 1), or return a gs.Mean."
            )
    return over
