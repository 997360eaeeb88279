"""Running a function on fresh local ranks, from a notebook or a script.

The ranks are started as torchrun starts them: each finds its place in the environment, and all meet at a
`TCPStore` that the launcher holds.
"""

import contextlib
import os
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch

from gradsync._errors import RankLostError, UsageError
from gradsync._launch.job_files import Failure, JobFiles
from gradsync._launch.processes import Processes
from gradsync._transport.store import tcp_store

T = TypeVar("T")

_INSIDE = "GRADSYNC_LAUNCHED"
_SECONDS_TO_FIND_THE_CAUSE = 3


def launch(fn: Callable[..., T], *args: Any, nprocs: int = 2) -> list[T]:
    """Run `fn(*args)` on fresh processes of this machine, with `gs.init()` done, and return their results.

    This is torchrun for a notebook cell; a script needs no `__main__` guard for it. Functions, classes and
    lambdas travel by cloudpickle, with the globals that they use, so each rank works on its own copy. What
    the ranks print appears as they print it. They listen on loopback only, and share the cores unless
    `OMP_NUM_THREADS` is set. Each takes a GPU; where there are too few, they share them, over gloo.
    However the call ends, no process outlives it. Seeds and torch's global settings do not travel: set them
    in `fn`. It needs a POSIX system.

    Args:
        fn: What each rank runs. In it, `gs.init()` returns the rank's `World`.
        *args: Its arguments. Tensors on a GPU arrive on the rank's own.
        nprocs: The number of ranks.

    Returns:
        What `fn` returned, by rank, with all tensors on the CPU.

    Raises:
        Exception: The one that a rank raised first, with the rank and its traceback as the cause.
        RankLostError: If a rank ended without an exception, for instance for lack of memory.

    Example:
        ```python
        def total(start):
            world = gs.init()
            return gs.all_sum(torch.tensor(start + world.rank, device=world.device)).item()

        assert gs.launch(total, 10.0, nprocs=2) == [21, 21]
        ```
    """
    if not callable(fn):
        raise UsageError(f"gs.launch got a {type(fn).__name__} to run. Write `gs.launch(fn, *args)`.")
    if not isinstance(nprocs, int) or nprocs < 1:
        raise UsageError(f"nprocs is {nprocs!r}. Use a number of processes, 1 or more.")
    if _INSIDE in os.environ:
        raise UsageError(
            "gs.launch was called in a rank that gs.launch started. If a module calls it on import, put "
            'that call under `if __name__ == "__main__":`.'
        )
    with tempfile.TemporaryDirectory(prefix="gradsync-") as folder:
        files = JobFiles(Path(folder))
        files.send_job(fn, args)
        with _store() as port, Processes() as processes:
            for rank in range(nprocs):
                processes.start(_command(folder, processes.parent_pipe), _environment(rank, nprocs, port))
            error = _first_error(processes, files, nprocs)
        if error is not None:
            raise error
        return [files.receive_result(rank) for rank in range(nprocs)]


@contextlib.contextmanager
def _store() -> Iterator[int]:
    """Serve a store on a free loopback port. Left to itself, it would listen on every interface."""
    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    store = tcp_store(host, port, is_master=True, master_listen_fd=listener.detach())
    try:
        yield port
    finally:
        del store  # A notebook keeps the frames of the last traceback, and this would keep the port.


def _command(folder: str, parent_pipe: int) -> list[str]:
    path = [entry for entry in sys.path if isinstance(entry, str)]
    start = f"import sys; sys.path[:] = {path!r}; from gradsync._launch.worker import main"
    return [sys.executable, "-c", f"{start}; main({folder!r}, {parent_pipe})"]


def _environment(rank: int, size: int, port: int) -> dict[str, str]:
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    return {
        "OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // size)),
        **os.environ,
        **dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank)),
        **dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(size)),
        **dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], loopback),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        _INSIDE: "1",
    }


def _first_error(processes: Processes, files: JobFiles, size: int) -> BaseException | None:
    """Wait until all ranks have ended, or one has failed; then the error that caused all others, if any."""
    running, failures, deadline = size, list[Failure](), float("inf")
    while running and time.monotonic() < deadline and all(failure.is_secondary for failure in failures):
        for rank, code in processes.relay_and_reap():
            running -= 1
            if not files.has_result(rank):
                failures.append(files.receive_failure(rank) or _lost(rank, code))
                deadline = min(deadline, time.monotonic() + _SECONDS_TO_FIND_THE_CAUSE)
    return min(failures, key=lambda failure: (failure.is_secondary, failure.time)).error if failures else None


def _lost(rank: int, code: int) -> Failure:
    if code >= 0:
        message = f"Rank {rank} exited with code {code} before fn returned. Its output may say why."
    else:
        advice = "It may have run out of memory." if -code == signal.SIGKILL else "Its output may say where."
        message = f"Rank {rank} was ended by signal {-code} ({signal.strsignal(-code)}). {advice}"
    return Failure(RankLostError(message), is_secondary=False, time=float("-inf"))
