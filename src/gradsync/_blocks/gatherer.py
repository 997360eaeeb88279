"""Deciding when the blocks of a call are gathered, and when their gradients leave.

[Note: gathered blocks]
A block's parameters are *deferred* tensors (`deferred.py`), and blocks travel in *units* (`units.py`). A rank
holds one unit whole, the *current* one. When an operator reads another, the rank drops the current one and
takes that from the *round* in flight (`rounds.py`). The next round then fetches the unit that came next in
the last call, and sends the gradients that have arrived for the unit before. A wrong guess costs one round.
Sums are linear, so a gradient may leave in parts, and nothing needs to know when it is complete.

That needs all ranks to read the same units in the same order, and the guard raises if they do not. But ranks
with one forward pass may have different work: a loss is `None` or counts nothing on one of them, or one has
fewer micro-batches. So they compare an outline of their work, before each piece and before its backward
passes. If the outlines differ, they *vote* on each round until the next comparison: every rank says what it
needs, and all serve the same wish, with zeros for a gradient that they lack. Nothing is fetched ahead then.

The ranks' graphs may also differ inside a block, as with experts. One rank may then read the block's weights
for a gradient that another computes without them. So if the graphs differ in size, a gradient's arrival
counts as a read, and only the order of the units has to agree.
"""

import contextlib
import functools
import weakref
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gradsync._blocks.deferred import deferred
from gradsync._blocks.rounds import ADVICE, Gradient, Key, Rounds
from gradsync._blocks.units import Units
from gradsync._context import Setting
from gradsync._errors import GradSyncError, MismatchError, UsageError, name_ranks
from gradsync._guard.channel import Channel, before_exchange
from gradsync._guard.manifest import digest
from gradsync._recent import keep_recent
from gradsync._torch.transforms import OutsideTransforms
from gradsync._tree.scalars import Scalar

_orders: weakref.WeakKeyDictionary[Channel, dict[tuple[str, str], list[int]]] = weakref.WeakKeyDictionary()
"""For each function and model, the units that its last piece read. All ranks of a group have the same."""


class _Wish(NamedTuple):
    """What a rank needs next. The greatest wins a vote, so that a backward pass that lags catches up."""

    unit: int = -1
    is_gather: int = False
    key: int = 0


class Gatherer:
    """The blocks of one call. Its deferred tensors can be read inside `running`."""

    def __init__(self, units: Units, rounds: Rounds) -> None:
        self.units, self.rounds = units, rounds
        self._is_running = self._is_voting = self._has_voted = False
        self._do_graphs_differ = False
        self._current: int | None = None
        self._gradient: Gradient | None = None
        """What has arrived and has not been sent."""
        self._keys: Sequence[Key] = ()
        self._block, self._blocks_hash = "", 0
        """The block that was read last, and a hash of the blocks that this piece has read in turn."""
        self._order: list[int] = []
        self._last_order: list[int] = []
        self._follows_last = True

    def stand_ins(self) -> dict[int, Tensor]:
        """A deferred tensor for each parameter of a block, by its position."""
        device = self.units.device
        return {
            x.position: deferred(x.name, x.like, device, functools.partial(self._read, x.block, number, n))
            for number, unit in enumerate(self.units.all)
            for n, x in enumerate(unit.leaves)
        }

    @contextlib.contextmanager
    def running(self, function: str | None) -> Iterator[None]:
        """Enclose all pieces of a call of `function`. With `None`, the ranks may each do as they like."""
        orders, key = _orders.setdefault(self.rounds.channel, {}), (function or "", self.units.digest)
        self._last_order = orders.pop(key, [])  # After an error, all ranks start afresh.
        self._is_running, self._is_voting = True, function is None
        try:
            # On a GPU, a backward pass in fn would otherwise read the blocks from another thread.
            with (
                Setting(before_exchange, self._before_exchange),
                torch.autograd.set_multithreading_enabled(False),
            ):
                yield
                self.settle()
        except Exception:
            with contextlib.suppress(GradSyncError):
                self.rounds.end()
            raise
        finally:
            self._is_running, self._current, self._gradient = False, None, None
            self.rounds.whole.clear()
            self.rounds.abandon()
        keep_recent(orders, key, self._last_order)

    def any_has_piece(self, has_piece: bool) -> bool:
        """Before each micro-batch and after the last: whether some rank has another."""
        answers = set(self.rounds.compare("the start of a piece of gs.Microbatches", [has_piece]))
        self._is_voting = len(answers) > 1
        return (1,) in answers

    def settle(self) -> None:
        """End a forward pass, or the backward passes, on all ranks."""
        self._serve_peers()
        self._is_voting = False

    def compare_work(
        self, outline: object, keys: Sequence[Key], kinds: Mapping[str, str], nodes: int = 0
    ) -> None:
        """After a forward pass, settle how to go on. `outline` is `None` on a rank that had no piece.

        `keys` and `kinds` are those of the plan, on which the ranks must have agreed. `nodes` is the size of
        this rank's graph.
        """
        numbers = [outline is not None, self._blocks_hash, int.from_bytes(digest(outline)[:6], "little")]
        table = self.rounds.compare("the end of the forward pass", [*numbers, nodes], kinds)
        hashes = {rank: blocks for rank, (has_piece, blocks, *_) in enumerate(table) if has_piece}
        if odd := [rank for rank, blocks in hashes.items() if blocks != hashes[min(hashes)]]:
            raise MismatchError(
                f"{name_ranks(odd).capitalize()} ran other blocks of a distributed module than rank "
                f"{min(hashes)}, but {ADVICE}."
            )
        self._is_voting, self._keys = len({row[:-1] for row in table}) > 1, keys
        self._do_graphs_differ = len({row[-1] for row in table}) > 1

    def add(self, key: Key, index: int, grad: Tensor, factor: Scalar) -> None:
        """Take this rank's gradient for the input `index`, or a part of it."""
        unit = self.units.unit_of[index]
        if self._do_graphs_differ and not self._is_voting and unit != self._current:
            self._switch_to(unit)
        if self._gradient is not None and self._gradient[:2] != (unit, key):
            self._send()
        if self._gradient is None:
            self._gradient = Gradient(unit, key, {}, factor)
        leaves = self._gradient.leaves
        leaves[index] = leaves[index] + grad if index in leaves else grad

    def end_piece(self) -> None:
        """Send what is left, and drop the whole units, so that every piece starts alike."""
        if self._gradient is not None:
            self._send()
        self.settle()
        if not self._has_voted:
            self._last_order = self._order
        self.rounds.whole.clear()
        self._has_voted, self._current, self._order, self._follows_last = False, None, [], True
        self._block, self._blocks_hash = "", 0

    def _read(self, block: str, unit: int, number: int) -> Tensor:
        if block is not self._block:
            self._block, self._blocks_hash = block, zlib.crc32(block.encode(), self._blocks_hash)
        if unit != self._current:
            if not self._is_running:
                raise UsageError(
                    f"{self.units.all[unit].leaves[number].name!r} of a distributed module was kept from an "
                    "earlier call of a transform, outside which it has no values. Keep a `.clone()`."
                )
            # A later operator may read the values outside inference mode, or under another transform.
            with torch.inference_mode(False), OutsideTransforms():
                self._switch_to(unit)
        return self.rounds.whole[unit][number]

    def _switch_to(self, unit: int) -> None:
        rounds, self._current = self.rounds, None
        self._keep_only(unit)
        rounds.end()
        self._keep_only(unit)
        if self._is_voting:
            while unit not in rounds.whole:
                self._vote(_Wish(unit, is_gather=True))
        else:
            if unit not in rounds.whole:
                rounds.start(unit, None)
                rounds.end()
            self._order.append(unit)
            is_done = self._gradient is not None and self._gradient.unit != unit
            rounds.start(self._guess_next(), self._take_gradient() if is_done else None)
        self._current = unit

    def _keep_only(self, unit: int) -> None:
        for other in self.rounds.whole.keys() - {unit}:
            del self.rounds.whole[other]

    def _guess_next(self) -> int | None:
        """The unit that came next in the last piece, or else the next in the direction of the last move."""
        order, last = self._order, self._last_order
        self._follows_last &= last[len(order) - 1 : len(order)] == order[-1:]
        if self._follows_last:
            return last[len(order)] if len(order) < len(last) else None
        guess = order[-1] + (-1 if len(order) > 1 and order[-2] > order[-1] else 1)
        sizes = self.units.sizes  # A wrong guess at a large unit, such as an embedding, would set the peak.
        return guess if 0 <= guess < len(sizes) and sizes[guess] <= 2 * sizes[order[-1]] else None

    def _take_gradient(self) -> Gradient | None:
        gradient, self._gradient = self._gradient, None
        return gradient

    def _send(self) -> None:
        if not self._is_voting:
            self.rounds.start(None, self._take_gradient())
        while self._gradient is not None:
            self._vote(_Wish(self._gradient.unit, key=self._keys.index(self._gradient.key)))

    def _vote(self, own: _Wish) -> _Wish:
        """Serve the wish that wins, and return it."""
        wish = _Wish(*max(self.rounds.compare("the vote on the next block", own)))
        self._has_voted = True
        if wish.is_gather:
            is_needed = wish == own or wish.unit in self.rounds.whole
            self.rounds.start(wish.unit, None)
            self.rounds.end()
            if not is_needed:
                del self.rounds.whole[wish.unit]
        elif wish != _Wish():
            zeros = Gradient(wish.unit, self._keys[wish.key], {})
            is_own = self._gradient is not None and self._gradient[:2] == zeros[:2]
            self.rounds.start(None, self._take_gradient() if is_own else zeros)
        return wish

    def _serve_peers(self) -> None:
        """Go on until no rank needs anything, and leave no round in flight."""
        while self._is_voting and self._vote(_Wish()) != _Wish():
            pass
        self.rounds.end()

    def _before_exchange(self, channel: Channel) -> None:
        """Make way for an exchange that is not a round, such as a collective of the loss."""
        if self.rounds.is_beginning:
            return
        self._serve_peers()
        if channel is not self.rounds.channel and not self._is_voting:
            # A peer that waited for a round instead would never come to that other group.
            self.rounds.compare("a collective on another group", [0])
