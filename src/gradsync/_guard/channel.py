"""A process group behind the guards that keep its ranks in step."""

import collections
import contextlib
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gradsync._errors import GradSyncError, RankLostError
from gradsync._guard.checksum import ReplicatedValues, StepChecksum
from gradsync._guard.handshake import PATIENCE, Handshake, Notes
from gradsync._guard.lost_ranks import find_lost_ranks, is_called, needing_the_store
from gradsync._guard.manifest import Manifest, digest, explain
from gradsync._guard.prediction import History
from gradsync._guard.rank_store import RankStore
from gradsync._guard.rendezvous import meet
from gradsync._torch.distributed import group_timeout
from gradsync._transport.transport import Transfer, Transport

_CPU = torch.device("cpu")
_SECONDS_TO_REPORT = 10
_SECONDS_TO_ABANDON = 3


class Pending:
    """A collective that is in flight. Several may be, and they may be waited for in any order."""

    def __init__(self, transfer: Transfer, wait: Callable[[Transfer], None]) -> None:
        self._state: Transfer | Tensor = transfer
        self._wait = wait

    def is_done(self) -> bool:
        """Whether `wait` would return at once. This never blocks."""
        return isinstance(self._state, Tensor) or self._state.is_done()

    def wait(self) -> Tensor:
        """The result, or a `RankLostError`. From here on this object holds no other tensor."""
        if isinstance(self._state, Transfer):
            self._wait(self._state)
            self._state = self._state.result()
        return self._state


class Channel:
    """Runs one group's collectives. Without a group, it is a world of one.

    The ranks meet at the first exchange, unless they have a `board`. `job` is the whole job's channel.
    """

    def __init__(
        self, group: dist.ProcessGroup | None, board: RankStore | None = None, job: "Channel | None" = None
    ) -> None:
        self._transport = Transport(group)
        self.rank, self.size = self._transport.rank, self._transport.size
        self._has_peers = self._transport.has_peers
        self._agreement = None if board is None else Handshake(board)
        self._job = job
        self._history = History()
        self._unchecked: collections.deque[tuple[StepChecksum, Manifest]] = collections.deque()
        self._fatal: tuple[type[GradSyncError], str] | None = None
        self._calls = 0
        self.failures = 0
        """How many calls raised on this rank since its last exchange."""

    @property
    def is_broken(self) -> bool:
        """Whether the ranks have parted for good, so that collectives may be left unfinished."""
        return self._fatal is not None

    def wire_device(self, device: torch.device = _CPU) -> torch.device:
        """`device`, or this rank's GPU if the group serves nothing else, as NCCL alone does."""
        return self._transport.wire_device(device)

    def expects(self, manifest: Manifest) -> bool:
        """Whether this is the exchange that the group is predicted to make next."""
        predicted = self._history.predict()
        return predicted is not None and predicted.digest == manifest.digest

    def ask(self, notes: Notes) -> list[Notes]:
        """Every rank's notes for the next exchange, for a rank that cannot describe it alone."""
        if not self._has_peers:
            return [notes]
        predicted = self._history.predict()
        usual = predicted.notes if predicted else {}
        with self._guarded() as agreement:
            return agreement.ask(self._calls + 1, notes, usual, self._check_late_stamps)

    def begin(
        self, manifest: Manifest, claims: ReplicatedValues, fingerprints: dict[str, str] | None
    ) -> StepChecksum:
        """Make sure that the next exchange is safe to run, and return its stamp.

        A new exchange waits for all ranks and compares their replicas in full. One with `fingerprints` always
        waits, and compares those.
        """
        visit = self._history.visits(manifest)
        stamp = StepChecksum(self._calls + 1, self.failures, claims, visit, manifest.device)
        if self._has_peers:
            self._check_late_stamps()
            self._calls, self.failures = self._calls + 1, 0
            is_expected = self.expects(manifest)
            has_asked = self._agreement is not None and self._agreement.has_asked(self._calls)
            if fingerprints is not None:
                self._agree(manifest, stamp, {"replicas": fingerprints})
            elif not is_expected or has_asked:
                self._agree(manifest, stamp, {} if visit or is_expected else claims.fingerprints())
            self._history.record(manifest)
        return stamp

    def start_all_reduce(self, flat: Tensor) -> Pending:
        """Start to sum `flat` over the ranks, in place."""
        return self._start(self._transport.all_reduce, flat)

    def start_reduce_scatter(self, flat: Tensor) -> Pending:
        """Start to sum `flat`, of `size * n` elements. The result is a new tensor with this rank's `n`."""
        return self._start(self._transport.reduce_scatter, flat)

    def start_all_gather(self, flat: Tensor) -> Pending:
        """Start to gather `flat`, of `n` elements of any dtype. The result has the shape `[size, n]`."""
        return self._start(self._transport.all_gather, flat)

    def all_reduce(self, buffers: Sequence[Tensor]) -> None:
        """Sum each of `buffers` over the ranks, in place."""
        for buffer in buffers:
            self.start_all_reduce(buffer).wait()

    def broadcast(self, buffer: Tensor, src: int) -> None:
        """Overwrite `buffer` with that of the group's rank `src`."""
        self._start(lambda flat: self._transport.broadcast(flat, src), buffer).wait()

    def abandon(self, checksum: StepChecksum, manifest: Manifest, started: int) -> None:
        """Give up an exchange after `started` of its collectives, while handling the error that ended it.

        Zeros take the place of the others, so the peers finish, find the checksum spoiled, and raise.
        """
        if not self._has_peers or self.is_broken:
            return
        self._transport.never_free()
        if started == len(manifest.collectives):  # The peers will finish this step, and notice at the next.
            self.failures += 1
            return
        with contextlib.suppress(RankLostError), self._guarded() as agreement:
            agreement.announce(checksum.call)
            self._start_zeros(manifest, started)
            agreement.board.confer(checksum.call, {"raised": repr(sys.exc_info()[1])}, _SECONDS_TO_ABANDON)

    def finish(self, stamp: StepChecksum, manifest: Manifest, summed: Tensor) -> None:
        """Check the summed stamp: now on a CPU, and on a GPU in a later call, once it has arrived."""
        stamp.receive(summed, self.size)
        if not self._has_peers:
            return
        if not stamp.is_ready():
            self._unchecked.append((stamp, manifest))
        elif not stamp.holds():
            self._check_late_stamps(wait=True)  # An earlier call is the likelier cause.
            raise self._disagreement(stamp.call, manifest.account | stamp.report(), {})

    def close(self) -> None:
        """Check the stamps that have arrived, and tell the peers that this rank is leaving."""
        if self._agreement is not None and not self.is_broken:
            self._check_late_stamps()
            with contextlib.suppress(dist.DistError):
                self._agreement.board.post("left", True)

    def _agree(self, manifest: Manifest, stamp: StepChecksum, hashes: dict[str, Any]) -> None:
        offer = manifest.digest + (digest(hashes) if hashes else "")
        with self._guarded() as agreement:
            offers = agreement.shake_hands(self._calls, offer, manifest.notes, self._check_late_stamps)
        predicted = self._history.predict()
        if all((theirs or (predicted and predicted.digest)) == offer for theirs in offers.values()):
            return
        followers, known = [rank for rank, theirs in offers.items() if theirs is None], {}
        if followers and predicted is not None:
            # They are already in the predicted all-reduce. Zeros release them, and spoil their stamp.
            for pending in self._start_zeros(predicted):
                pending.wait()
            self._history.record(predicted)
            known = dict.fromkeys(followers, predicted.account)
        raise self._disagreement(stamp.call, manifest.account | stamp.report() | hashes, known)

    def _check_late_stamps(self, wait: bool = False) -> None:
        while self._unchecked and (wait or self._unchecked[0][0].is_ready()):
            stamp, manifest = self._unchecked.popleft()
            if not stamp.holds():
                self._unchecked.clear()
                error = self._disagreement(stamp.call, manifest.account | stamp.report(), {})
                self._fatal = type(error), str(error)  # Each rank may have got to another call by now.
                raise error

    def _disagreement(self, call: int, report: dict[str, Any], known: dict[int, Any]) -> GradSyncError:
        with self._guarded() as agreement:
            reports = known | agreement.board.confer(call, report, _SECONDS_TO_REPORT)
        return explain(dict(sorted(reports.items())))

    def _start_zeros(self, manifest: Manifest, started: int = 0) -> list[Pending]:
        return [
            self._start(
                getattr(self._transport, operation), torch.zeros(size, dtype=dtype, device=manifest.device)
            )
            for operation, size, dtype in manifest.collectives[started:]
        ]

    def _start(self, start: Callable[[Tensor], Transfer], flat: Tensor) -> Pending:
        if self._has_peers and (self._fatal is not None or self._transport.hides_waiting(flat)):
            with self._guarded() as agreement:
                agreement.announce(self._calls)
        return Pending(start(flat), self._wait)

    def _wait(self, transfer: Transfer) -> None:
        start = time.monotonic()
        try:
            with contextlib.suppress(RuntimeError):  # The slow path meets the same failure, and explains it.
                if transfer.ends_promptly():
                    return
            with self._guarded() as agreement:
                agreement.announce(self._calls)
                failure = None
                while not is_called(agreement.board):
                    try:
                        if transfer.ends_within(PATIENCE):
                            return
                    except RuntimeError as error:
                        failure = error
                        break
                    self._check_late_stamps()
                raise find_lost_ranks(agreement.board, self._calls, time.monotonic() - start) from failure
        except BaseException:
            self._transport.never_free()
            raise

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[Handshake]:
        """The agreement, for as long as every rank is there. A group that lost one stays unusable."""
        if self._fatal is not None:
            raise self._fatal[0](self._fatal[1])
        try:
            with needing_the_store():
                self._agreement = self._agreement or Handshake(self._meet())
                yield self._agreement
        except RankLostError as error:
            self._fatal = RankLostError, str(error)
            raise

    def _meet(self) -> RankStore:
        group = self._transport.group()
        assert group is not None
        members, seconds = dist.get_process_group_ranks(group), group_timeout(group).total_seconds()
        job = self._job._agreement.board if self._job and self._job._agreement else None
        return meet(group.get_group_store(), dist.get_rank(), members, seconds, job)
