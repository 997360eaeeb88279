"""The store at which a job's ranks meet: rank 0 serves it, unless the launcher does."""

import functools
import os
import socket
from datetime import timedelta

import torch.distributed as dist
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from gradsync._errors import RankLostError, UsageError
from gradsync._transport.launchers import Place, find_store


def open_store(place: Place, seconds: float) -> TCPStore:
    host, port = find_store(place, os.environ)
    host, timeout = "127.0.0.1" if host == "localhost" else host, timedelta(seconds=seconds)
    if place.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        try:
            store = _serve(host, port)
        except (OSError, dist.DistError) as error:
            raise UsageError(
                f"Rank 0 cannot listen on {host}:{port}. Set MASTER_ADDR to its own host, and MASTER_PORT to "
                "a free port."
            ) from error
        store.set_timeout(timeout)
        return store
    try:
        return TCPStore(host, port, timeout=timeout)
    except dist.DistError as error:
        raise RankLostError(
            f"Rank 0 did not arrive at {host}:{port} within {seconds:g} seconds. Check that it started, and "
            "that MASTER_ADDR and MASTER_PORT point to it."
        ) from error


@functools.lru_cache(maxsize=1)
def _serve(host: str, port: int) -> TCPStore:
    """It outlives its group, since a peer that starts again may connect before rank 0 has started again."""
    fd = None
    if host == "::1" or host.startswith("127."):  # Left alone, it would listen on every interface.
        family = socket.AF_INET6 if host == "::1" else socket.AF_INET
        fd = socket.create_server((host, port), family=family).detach()
    return TCPStore(host, port, is_master=True, multi_tenant=True, master_listen_fd=fd)
