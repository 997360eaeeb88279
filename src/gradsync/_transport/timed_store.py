"""Talking to the job's store with a time limit.

torch's `TCPStore` waits for ever for a reply from a host that has frozen or dropped off the network, and
Ctrl-C does not end that wait. So a thread makes the requests, and the caller waits for the thread.
"""

import concurrent.futures
import queue
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeAlias

import torch.distributed as dist
from torch.distributed import Store  # type: ignore[attr-defined]

from gradsync._errors import RankLostError

_LONGEST_QUEUE = 1000
_Request: TypeAlias = tuple[Callable[[Store], Any], concurrent.futures.Future[Any]]


class TimedStore:
    """Makes requests in order, on the store that `connect` returns. After one has failed, all raise."""

    def __init__(self, connect: Callable[[], Store], timeout: float) -> None:
        self.timeout = timeout
        self._failure: str | None = None
        self._last_sent: concurrent.futures.Future[Any] | None = None
        self._requests: queue.SimpleQueue[_Request | None] = queue.SimpleQueue()
        threading.Thread(target=_serve, args=(connect, self._requests), name="gradsync", daemon=True).start()
        weakref.finalize(self, self._requests.put, None)

    def request(self, make: Callable[[Store], Any]) -> Any:
        """What `make(store)` returns."""
        return self._reply(self._submit(make))

    def send(self, make: Callable[[Store], Any]) -> None:
        """Run `make(store)` without waiting for it. If it fails, a later call raises."""
        last = self._last_sent
        if last is not None and (last.done() or self._requests.qsize() > _LONGEST_QUEUE):
            self._reply(last)
        self._last_sent = self._submit(make)

    def _submit(self, make: Callable[[Store], Any]) -> concurrent.futures.Future[Any]:
        if self._failure is not None:
            raise RankLostError(self._failure)
        reply: concurrent.futures.Future[Any] = concurrent.futures.Future()
        self._requests.put((make, reply))
        return reply

    def _reply(self, reply: concurrent.futures.Future[Any]) -> Any:
        try:
            return reply.result(self.timeout)
        except concurrent.futures.TimeoutError:
            self._failure = (
                f"Rank 0 or its launcher, which serves the job's store, did not answer within "
                f"{self.timeout:g} seconds. Its host has frozen or dropped off the network. Check it, and "
                "restart the job."
            )
            raise RankLostError(self._failure) from None
        except dist.DistError as error:
            self._failure = (
                "Rank 0 or its launcher exited or was killed: the job's store is gone. Look at its output "
                "for the cause. If it ran out of data first, loop over `gs.lockstep(loader)`."
            )
            raise RankLostError(self._failure) from error


def _serve(connect: Callable[[], Store], requests: queue.SimpleQueue[_Request | None]) -> None:
    store = None
    for make, reply in iter(requests.get, None):
        try:
            store = connect() if store is None else store
            reply.set_result(make(store))
        except Exception as error:
            reply.set_exception(error)
