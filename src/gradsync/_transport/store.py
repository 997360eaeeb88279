"""The store at which a job's ranks meet: rank 0 serves it, unless the launcher does."""

import functools
import os
import socket
import sys
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from gradsync._errors import RankLostError, UsageError
from gradsync._transport.launchers import Place, find_store
from gradsync._transport.timed_store import TimedStore

_SECONDS_TO_GIVE_UP = 10


def open_store(place: Place, seconds: float) -> TimedStore:
    """Serve the job's store or connect to it, within `seconds`."""
    host, port = find_store(place, os.environ)
    host, timeout = "127.0.0.1" if host == "localhost" else host, timedelta(seconds=seconds)
    if place.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        try:
            server = _serve(host, port)
        except (OSError, dist.DistError) as error:
            raise UsageError(
                f"Rank 0 cannot listen on {host}:{port}. Set MASTER_ADDR to its own host, and MASTER_PORT to "
                "a free port."
            ) from error
        server.set_timeout(timeout)
        return TimedStore(lambda: server, seconds)
    # torch tries to connect for a while longer than its timeout, and must not be cut short at exit.
    store = TimedStore(lambda: tcp_store(host, port, timeout=timeout), seconds + _SECONDS_TO_GIVE_UP)
    try:
        store.request(lambda _: None)
    except RankLostError as error:
        raise RankLostError(
            f"Rank 0 did not arrive at {host}:{port} within {seconds:g} seconds. Check that it started, and "
            "that MASTER_ADDR and MASTER_PORT point to it."
        ) from error
    store.timeout = seconds
    return store


def tcp_store(host: str, port: int, **options: Any) -> TCPStore:
    """A `TCPStore` that follows `USE_LIBUV` as torch's own do. Windows builds have no libuv."""
    use_libuv = os.environ.get("USE_LIBUV", "0" if sys.platform == "win32" else "1") == "1"
    try:
        return TCPStore(host, port, use_libuv=use_libuv, **options)
    except RuntimeError as error:
        if "without libuv" in str(error):
            raise UsageError("This build of torch has no libuv. Set USE_LIBUV=0 on every rank.") from error
        raise


@functools.lru_cache(maxsize=1)
def _serve(host: str, port: int) -> TCPStore:
    """The server outlives its group, since a peer that starts again may connect before rank 0 has."""
    fd = None
    if host == "::1" or host.startswith("127."):  # Left alone, it would listen on every interface.
        family = socket.AF_INET6 if host == "::1" else socket.AF_INET
        fd = socket.create_server((host, port), family=family).detach()
    return tcp_store(host, port, is_master=True, multi_tenant=True, master_listen_fd=fd)
