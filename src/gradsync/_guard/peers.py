"""One rank's link to the other ranks of a group: meeting them, waiting for them, and parting from them."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch.distributed as dist

from gradsync._errors import GradSyncError, RankLostError
from gradsync._guard.disagreement import compare_reports
from gradsync._guard.handshake import Handshake
from gradsync._guard.lost_ranks import PATIENCE, find_lost_ranks, lost_rank_search_has_begun
from gradsync._guard.rank_store import RankStore
from gradsync._guard.rendezvous import meet
from gradsync._torch.distributed import group_timeout
from gradsync._transport.timed_store import TimedStore
from gradsync._transport.transport import Transfer, Transport

_SECONDS_TO_REPORT = 10
_SECONDS_TO_LEAVE = 3


class Peers:
    """The ranks meet at first use, unless they have a `store` already. `job` is the whole job's link."""

    def __init__(self, transport: Transport, store: RankStore | None, job: "Peers | None") -> None:
        self._transport, self._job = transport, job
        self._handshake = None if store is None else Handshake(store)
        self._fatal: tuple[type[GradSyncError], str] | None = None
        self.is_disconnected = False
        """Whether the group is unusable for good, so that collectives may be left unfinished."""

    def disconnect(self, error: GradSyncError) -> None:
        """Make every later use of the group raise `error` again."""
        self._fatal, self.is_disconnected = (type(error), str(error)), True

    @contextlib.contextmanager
    def connected(self) -> Iterator[Handshake]:
        """The handshake, for as long as every rank is there. A group that lost one stays unusable."""
        if self._fatal is not None:
            raise self._fatal[0](self._fatal[1])
        try:
            self._handshake = self._handshake or Handshake(self._meet())
            yield self._handshake
        except RankLostError as error:
            self.disconnect(error)
            raise

    def announce(self, call: int) -> None:
        with self.connected() as handshake:
            handshake.announce(call)

    def wait_for(self, transfer: Transfer, call: int, watch: Callable[[], None]) -> None:
        """Wait for a collective that is slow or has failed. `watch` runs now and then, and may raise."""
        with self.connected() as handshake:
            handshake.announce(call)
            failure = None
            while failure is None and not lost_rank_search_has_begun(handshake.store):
                try:
                    if transfer.ends_within(PATIENCE):
                        return
                except RuntimeError as error:
                    failure = error
                else:
                    watch()
            raise find_lost_ranks(handshake.store, call, time.monotonic() - transfer.started_at) from failure

    def disagreement(
        self, call: int, report: Mapping[str, Any], if_silent: Mapping[str, Any] | None = None
    ) -> GradSyncError:
        """The error for a call on which the ranks disagree, from this rank's `report` and the others'."""
        with self.connected() as handshake:
            return compare_reports(handshake.store, call, report, _SECONDS_TO_REPORT, if_silent)

    def report_error(self, call: int, cause: BaseException | None) -> GradSyncError:
        """Tell the peers that this rank raised in the middle of `call`, waiting only briefly for them."""
        report = {"raised": repr(cause) if cause else "an error"}
        with self.connected() as handshake:
            return compare_reports(handshake.store, call, report, _SECONDS_TO_LEAVE, None)

    def leave(self) -> None:
        """Say that this rank is exiting."""
        if self._handshake is not None and not self.is_disconnected:
            with contextlib.suppress(RankLostError):
                self._handshake.store.leave()

    def may_destroy_group(self, has_crashed: bool) -> bool:
        """Whether destroying the group at exit is sure to return. Under NCCL all ranks must be exiting."""
        if not self._transport.destroying_waits:
            return True
        with contextlib.suppress(RankLostError), self.connected() as handshake:
            return not has_crashed and handshake.store.all_get_here("exit", _SECONDS_TO_LEAVE)
        return False

    def _meet(self) -> RankStore:
        group = self._transport.group()
        assert group is not None
        whole = group.get_group_store()
        store = TimedStore(lambda: whole, group_timeout(group).total_seconds())
        job = self._job._handshake.store if self._job and self._job._handshake else None
        return meet(store, dist.get_rank(), dist.get_process_group_ranks(group), job)
