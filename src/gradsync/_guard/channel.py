"""A process group behind the guards that keep its ranks in step."""

import collections
import contextlib
import ctypes
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import DebugLevel, get_debug_level  # type: ignore[attr-defined]

from gradsync._errors import GradSyncError, RankLostError
from gradsync._guard.checksum import ReplicatedValues, StepChecksum
from gradsync._guard.handshake import Handshake, Notes
from gradsync._guard.lost_ranks import find_lost_ranks, is_called, needing_the_store
from gradsync._guard.manifest import Manifest, digest, explain
from gradsync._guard.prediction import History
from gradsync._guard.rank_store import RankStore
from gradsync._guard.rendezvous import meet
from gradsync._guard.waiting import ends_promptly, outcome_of
from gradsync._torch.distributed import group_timeout

_CPU = torch.device("cpu")
_SECONDS_TO_REPORT = 10


class Channel:
    """Runs one group's collectives. Without a group, it is a world of one.

    The ranks meet at the first exchange, unless they have a `board`. `job` is the whole job's channel.
    """

    def __init__(
        self, group: dist.ProcessGroup | None, board: RankStore | None = None, job: "Channel | None" = None
    ) -> None:
        self._group = (lambda: None) if group is None else weakref.ref(group)
        self.rank, self.size = (0, 1) if group is None else (group.rank(), group.size())
        self._backends = "" if group is None else dist.get_backend_config(group)
        # torch's fake group runs a program for its shapes alone; no peer will ever answer.
        self._has_peers = self.size > 1 and "fake" not in self._backends
        # torch's debugging wrapper meets the peers before it even starts a collective.
        self._starts_late = group is not None and get_debug_level() == DebugLevel.DETAIL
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
        if self._has_peers and device.type == "cpu" and "cpu:" not in self._backends:
            return torch.device(self._backends.split(":")[0], torch.accelerator.current_device_index())
        return device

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

    def all_reduce(self, buffers: Sequence[Tensor]) -> None:
        """Sum each of `buffers` over the ranks, in place."""
        for buffer in buffers:
            self._wait(dist.all_reduce, buffer)

    def broadcast(self, buffer: Tensor, src: int) -> None:
        """Overwrite `buffer` with that of the group's rank `src`."""
        self._wait(dist.broadcast, buffer, group_src=src)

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
            self.all_reduce([torch.zeros(n, dtype=d, device=predicted.device) for n, d in predicted.buffers])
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

    def _is_queued(self, buffer: Tensor) -> bool:
        """Whether a device queues the collectives on `buffer`, while the host goes on."""
        return not (buffer.is_cpu or f"{buffer.device.type}:gloo" in self._backends)

    def _wait(self, collective: Callable[..., Any], buffer: Tensor, **options: int) -> None:
        group = self._group()
        if group is None or self.size == 1:
            return
        if not self._has_peers:
            collective(buffer, group=group, **options)
            return
        if self._is_queued(buffer):
            with self._guarded() as agreement:
                agreement.announce(self._calls)
            collective(buffer, group=group, **options)
            return
        with self._guarded() as agreement:
            if self._starts_late:
                agreement.announce(self._calls)
            start = time.monotonic()
            work = collective(buffer, group=group, async_op=True, **options)
            try:
                if not ends_promptly(work):
                    agreement.announce(self._calls)
                while (outcome := outcome_of(work)) is None and not is_called(agreement.board):
                    self._check_late_stamps()
            finally:
                if not work.is_completed():
                    # gloo cannot cancel it, and freeing the group would wait for it: the exit would hang.
                    ctypes.pythonapi.Py_IncRef(ctypes.py_object(group))
            if outcome is not True:
                raise find_lost_ranks(agreement.board, self._calls, time.monotonic() - start) from outcome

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
        group = self._group()
        assert group is not None
        members, seconds = dist.get_process_group_ranks(group), group_timeout(group).total_seconds()
        job = self._job._agreement.board if self._job and self._job._agreement else None
        return meet(group.get_group_store(), dist.get_rank(), members, seconds, job)
