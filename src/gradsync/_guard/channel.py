"""A process group behind the guards that keep its ranks in step. `handshake.py` defines the terms."""

import collections
import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from gradsync._errors import GradSyncError, MismatchError, ReplicaError, UsageError
from gradsync._guard.checksum import NOTHING_REPLICATED, HostCopy, ReplicatedValues, StepChecksum
from gradsync._guard.handshake import Notes
from gradsync._guard.lost_ranks import give_up_after_interrupt
from gradsync._guard.manifest import Manifest, digest
from gradsync._guard.peers import Peers
from gradsync._guard.prediction import ExchangeHistory
from gradsync._guard.rank_store import RankStore
from gradsync._torch.sequence import sequence_number
from gradsync._transport.transport import Transfer, Transport
from gradsync._tree.scalars import is_free_to_read

_CPU = torch.device("cpu")
before_exchange: ContextVar[Callable[["Channel"], None] | None] = ContextVar("before_exchange", default=None)
"""Code that leaves an exchange in flight sets this, to end it before the next begins on any channel."""


class Pending:
    """A collective that is in flight. Several may be, and they may be waited for in any order."""

    def __init__(self, transfer: Transfer, wait: Callable[[Transfer], None]) -> None:
        self._state: Transfer | Tensor = transfer
        self._wait = wait

    def wait(self) -> Tensor:
        """The result, or a `RankLostError`. From here on this object holds no other tensor."""
        if isinstance(self._state, Transfer):
            self._wait(self._state)
            self._state = self._state.result()
        return self._state


class _LateCheck(NamedTuple):
    """A check of values that are on their way from a device to the host."""

    is_ready: Callable[[], bool]
    find_error: Callable[[], GradSyncError | None]


class Channel:
    """Runs one group's collectives. Without a group, it is a world of one.

    An exchange is `begin`, the collectives of its manifest, and `finish` or `abandon`. Exchanges do not nest.
    The ranks meet at the first one, unless they have a `store` already. `job` is the whole job's channel.
    """

    def __init__(
        self, group: dist.ProcessGroup | None, store: RankStore | None = None, job: "Channel | None" = None
    ) -> None:
        self._transport = Transport(group)
        self.rank, self.size = self._transport.rank, self._transport.size
        self.has_peers = self._transport.has_peers
        self.peers: Peers = Peers(self._transport, store, job.peers if job else None)
        self._history = ExchangeHistory()
        self._unchecked: collections.deque[_LateCheck] = collections.deque()
        self._one_thread = threading.RLock()
        self._asked_about = self._own_collectives = 0
        self._open: Manifest | None = None
        self._unstarted = 0
        """How many collectives the open exchange has yet to start."""
        self._is_in_doubt = False
        """Set while this rank tells its peers something. An interrupt there leaves unknown what they know."""
        self.calls = 0
        """The number of the latest exchange, which is the same on every rank."""
        self.failures = 0
        """How many calls have raised on this rank. While the ranks' numbers differ, they are a call apart."""
        self._failures_sent = 0

    def wire_device(self, device: torch.device = _CPU) -> torch.device:
        """`device`, or this rank's GPU if the group serves nothing else, as NCCL alone does."""
        return self._transport.wire_device(device)

    def is_user_collective(self, group_name: str) -> bool:
        """Whether a collective that is starting on the group of this name is on ours, and not gradsync's."""
        group = self._transport.group()
        return group is not None and group.group_name == group_name and not self._is_in_doubt

    def user_collectives(self) -> int:
        """A number that grows with each collective that code other than gradsync's runs on this group."""
        return sequence_number(self._transport.group()) - self._own_collectives

    @contextlib.contextmanager
    def reserved(self) -> Iterator[None]:
        """Refuse other threads' exchanges, for a call that does more than one exchange's work."""
        self._reserve()
        try:
            yield
        finally:
            self._one_thread.release()

    @contextlib.contextmanager
    def synced_call(self) -> Iterator[None]:
        """Enclose a call that has work left after its exchange.

        If that work fails here, the peers may still finish, and a retry must not pair with their next call.
        """
        calls = self.calls
        try:
            yield
        except BaseException as error:
            is_shared = isinstance(error, MismatchError | ReplicaError)
            if self.calls != calls and self._open is None and not is_shared:
                self.failures += 1
            raise

    def expects(self, manifest: Manifest) -> bool:
        """Whether this is the exchange that the group is predicted to make next."""
        predicted = self._history.predicted
        return predicted is not None and predicted.digest == manifest.digest

    def ask(self, notes: Notes) -> list[Notes]:
        """The distinct notes of all ranks for the next exchange, for a rank that cannot describe it alone."""
        if not self.has_peers:
            return [notes]
        with self.reserved():
            self._recover()
            predicted = self._history.predicted
            self._is_in_doubt, self._asked_about = True, self.calls + 1
            with self.peers.connected() as handshake:
                found = handshake.ask(
                    self._asked_about, notes, predicted.notes if predicted else {}, self._check_late
                )
            self._is_in_doubt = False
        return found

    def begin(
        self, manifest: Manifest, replicated: ReplicatedValues, fingerprints: dict[str, str] | None
    ) -> StepChecksum:
        """Make sure that the next exchange is safe to run, and return its checksum.

        A new exchange waits for all ranks and compares their replicas in full. One with `fingerprints` always
        waits, and compares those.
        """
        if not self.has_peers:
            return StepChecksum(0, 0, replicated if self.size > 1 else NOTHING_REPLICATED, 0, manifest.device)
        self._reserve()
        try:
            self._recover()
            self._check_late()
            visit, is_expected = self._history.visits(manifest), self.expects(manifest)
            checksum = StepChecksum(self.calls + 1, self.failures, replicated, visit, manifest.device)
            hashes: dict[str, Any] | None = None
            if fingerprints is not None:
                hashes = {"replicas": fingerprints}
            elif not visit and (replicated.replicas or replicated.masks):
                self.check_pending()  # Hashing waits for the device, which a disagreement may block.
                hashes = replicated.fingerprints()

            # After a failure the peers may be anywhere, even in a collective that follows an exchange.
            has_failed = self.failures != self._failures_sent
            must_wait = hashes or not is_expected or has_failed or self._asked_about == checksum.call
            self._is_in_doubt = True
            self.calls, self._failures_sent = checksum.call, self.failures
            if must_wait:
                self._shake_hands(manifest, checksum, hashes or {})
            self._history.record(manifest)
            self._open, self._unstarted, self._is_in_doubt = manifest, len(manifest.collectives), False
        except BaseException:
            self._one_thread.release()
            raise
        return checksum

    def start_all_reduce(self, flat: Tensor) -> Pending:
        """Start to sum `flat` over the ranks, in place."""
        return self._start(self._transport.all_reduce, flat)

    def start_reduce_scatter(self, flat: Tensor) -> Pending:
        """Start to sum `flat`, of `size * n` elements. The result is a new tensor with this rank's `n`."""
        return self._start(self._transport.reduce_scatter, flat)

    def start_all_gather(self, flat: Tensor) -> Pending:
        """Start to gather `flat`, of `n` elements of any dtype. The result has the shape `[size, n]`."""
        return self._start(self._transport.all_gather, flat)

    def start_all_to_all(self, flat: Tensor, sent: list[int], received: list[int]) -> Pending:
        """Start to send `sent[r]` elements of `flat` to each rank `r`, and to get `received[r]` from it."""
        return self._start(lambda flat: self._transport.all_to_all(flat, sent, received), flat)

    def broadcast(self, buffer: Tensor, src: int) -> None:
        """Overwrite `buffer` with that of the group's rank `src`."""
        self._start(lambda flat: self._transport.broadcast(flat, src), buffer).wait()

    def finish(self, checksum: StepChecksum, manifest: Manifest, summed: Tensor) -> None:
        """Check the summed checksum: now on a CPU, and on a GPU in a later call, once it has arrived."""
        if not self.has_peers:
            return
        checksum.receive(summed, self.size)
        if not checksum.is_ready():
            find_error = functools.partial(self._checksum_error, checksum, manifest)
            self._unchecked.append(_LateCheck(checksum.is_ready, find_error))
        elif not checksum.holds():
            self._close_exchange()
            self.check_pending()  # An earlier call is the likelier cause.
            raise self.peers.disagreement(checksum.call, manifest.report | checksum.report())
        self._close_exchange()

    def check(self, values: Tensor, find_error: Callable[[list[float]], GradSyncError | None]) -> None:
        """Raise the error that `find_error` finds in `values`, a vector that is the same on every rank.

        Like the checksum, values on a GPU are read in a later call, and their error ends the group. A rank
        with no peers may have no later call, so it waits for its device.
        """
        if values.is_meta:
            return
        if self.has_peers and not is_free_to_read(values):
            copy = HostCopy(values)
            self._unchecked.append(_LateCheck(copy.is_ready, lambda: find_error(copy.read())))
        elif error := find_error(values.tolist()):
            self.check_pending()  # If the exchange was spoiled, its values mean nothing.
            raise error

    def abandon(self) -> GradSyncError | None:
        """Give up the open exchange, if there is one, while handling the error that ended it.

        Zeros take the place of its other collectives, so the peers find the checksum spoiled. Returns the
        error that they then raise.
        """
        if self._open is None:
            return None
        self._transport.never_free()
        error = None
        if not self._unstarted:  # The peers will finish this step, and notice at the next.
            self.failures += 1
        elif not self._is_in_doubt:
            with contextlib.suppress(GradSyncError):
                self.peers.announce(self.calls)
                self._start_zeros(self._open, len(self._open.collectives) - self._unstarted)
                error = self.peers.report_error(self.calls, sys.exc_info()[1])
        self._close_exchange()
        return error

    def fail(self, error: BaseException, is_sending: bool) -> None:
        """A call has ended in `error` on this rank. If it `is_sending`, the open exchange is its own."""
        if is_sending and self._open is not None:
            self.abandon()
        elif not isinstance(error, MismatchError | ReplicaError):
            self.failures += 1  # The peers learn of it in the next exchange.

    def check_pending(self) -> None:
        """Wait for the device until all late checks have been made."""
        self._check_late(wait=True)

    def close(self) -> None:
        """Make the late checks whose values have arrived, and tell the peers that this rank is leaving."""
        if not self.peers.is_disconnected:
            self._check_late()
            self.peers.leave()

    def _reserve(self) -> None:
        if not self._one_thread.acquire(blocking=False):
            raise UsageError(
                f"The thread {threading.current_thread().name!r} made a synced call while another thread was "
                "in one on the same group, so the ranks could not keep one order. Make all such calls from "
                "one thread, or give this one a group of its own, from `dist.new_group()`."
            )

    def _close_exchange(self) -> None:
        if self._open is not None:
            self._open, self._unstarted = None, 0
            self._one_thread.release()

    def _recover(self) -> None:
        """Deal with an exchange that an interrupt left open, and raise if the group is unusable."""
        if make_way := before_exchange.get():
            make_way(self)
        if error := self.abandon():
            raise error
        if self.peers.is_disconnected or self._is_in_doubt:
            with self.peers.connected() as handshake:
                raise give_up_after_interrupt(handshake.store)

    def _shake_hands(self, manifest: Manifest, checksum: StepChecksum, hashes: dict[str, Any]) -> None:
        predicted = self._history.predicted
        offer = manifest.digest.hex() + (digest(hashes).hex() if hashes else "")
        with self.peers.connected() as handshake:
            outcome = handshake.offer(
                checksum.call,
                offer,
                manifest.notes,
                predicted.digest.hex() if predicted else None,
                self._check_late,
            )
        if outcome.is_agreed:
            return
        followed = predicted if outcome.has_followers else None
        if followed is not None:
            for pending in self._start_zeros(followed):
                pending.wait()
            self._history.record(followed)
        self._is_in_doubt = False
        self.check_pending()
        report = manifest.report | checksum.report() | hashes
        raise self.peers.disagreement(checksum.call, report, if_silent=followed.report if followed else None)

    def _check_late(self, wait: bool = False) -> None:
        """Make the late checks whose values have reached the host, or `wait` for all."""
        while self._unchecked and (wait or self._unchecked[0].is_ready()):
            if error := self._unchecked.popleft().find_error():
                self._unchecked.clear()
                self.peers.disconnect(error)  # Each rank may have got to another call by now.
                raise error

    def _checksum_error(self, checksum: StepChecksum, manifest: Manifest) -> GradSyncError | None:
        if checksum.holds():
            return None
        return self.peers.disagreement(checksum.call, manifest.report | checksum.report())

    def _start_zeros(self, manifest: Manifest, started: int = 0) -> list[Pending]:
        return [
            self._start(
                getattr(self._transport, operation), torch.zeros(size, dtype=dtype, device=manifest.device)
            )
            for operation, size, dtype in manifest.collectives[started:]
        ]

    def _start(self, start: Callable[[Tensor], Transfer], flat: Tensor) -> Pending:
        if self.has_peers and (self.peers.is_disconnected or self._transport.hides_waiting(flat)):
            self.peers.announce(self.calls)
        was_in_doubt, self._is_in_doubt = self._is_in_doubt, True
        before = self.user_collectives()
        try:
            transfer = start(flat)
        except RuntimeError:  # The back end refused, or memory ran out, so nothing was sent.
            self._is_in_doubt = was_in_doubt
            raise
        self._own_collectives += self.user_collectives() - before
        if self._unstarted:
            self._unstarted -= 1
        self._is_in_doubt = was_in_doubt
        return Pending(transfer, self._wait)

    def _wait(self, transfer: Transfer) -> None:
        try:
            if not transfer.succeeds_promptly():
                self.peers.wait_for(transfer, self.calls, self._check_late)
        except BaseException:
            self._transport.never_free()
            raise
