"""A pool of real gloo ranks, started once and shared by the tests."""

import contextlib
import gc
import multiprocessing
import multiprocessing.connection
import os
import socket
import sys
import time
import traceback
import warnings
from pathlib import Path

import cloudpickle
import torch
import torch.distributed as dist

import gradsync as gs
from gradsync._transport.transport import starting_threads_of

TIMEOUT = 120
MOST_THREADS = 50
"""The ranks are replaced once one has more.

Some groups outlive their job, in a cache or after an error, and each has a thread that keeps waking.
They would pile up over the session, and slow every later test.
"""
FRAMEWORKS = ["lightning", "transformers.modeling_utils", "transformers.trainer"]
"""The ranks' server imports those that the collected tests have imported."""


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _serve(rank, pipe):
    """Run each job in a process group of its own, so that no test sees what another left behind."""
    from torch.distributed.tensor.debug import _clear_sharding_prop_cache

    gc.freeze()  # The frameworks came after `tests.preload`.
    torch.set_num_threads(1)
    warnings.simplefilter("error")
    os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo", RANK=str(rank), LOCAL_RANK=str(rank))
    pipe.send_bytes(b"")  # Started.
    while True:
        try:
            job = pipe.recv_bytes()
        except EOFError:
            return
        try:
            fn, args, size, port = cloudpickle.loads(job)
            os.environ.update(WORLD_SIZE=str(size), MASTER_PORT=str(port))
            torch.manual_seed(0)
            with starting_threads_of("gloo"):  # For the groups that the job makes, too.
                reply = cloudpickle.dumps((True, fn(gs.init(device="cpu", timeout=60), *args)))
        except BaseException:
            reply = cloudpickle.dumps((False, traceback.format_exc()))
        pipe.send_bytes(reply)
        try:
            pipe.recv_bytes()  # Every rank has replied.
        except EOFError:
            return
        if dist.is_initialized():
            dist.destroy_process_group()
        _clear_sharding_prop_cache()  # It would give the next job this one's meshes, which compare equal.


def _threads_of(process):
    return len(list(Path(f"/proc/{process.pid}/task").glob("*")))


class Pool:
    """`pool(size, fn, *args)` runs `fn(world, *args)` on `size` ranks and returns their results by rank."""

    def __init__(self):
        self.workers = []

    def __call__(self, size, fn, *args):
        if any(_threads_of(process) > MOST_THREADS for process, _ in self.workers):
            self.close()
        context = multiprocessing.get_context("forkserver")
        frameworks = [name for name in FRAMEWORKS if name in sys.modules]
        context.set_forkserver_preload(["tests.preload", "tests.ranks", *frameworks])
        started = len(self.workers)
        for rank in range(started, size):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(rank, theirs), daemon=True)
            process.start()
            theirs.close()
            self.workers.append((process, ours))
        try:
            for _, pipe in self.workers[started:]:  # Importing torch does not count against the job's time.
                pipe.recv_bytes()
            return self._run([pipe for _, pipe in self.workers[:size]], fn, args)
        except BaseException:
            self.close()
            raise

    def _run(self, pipes, fn, args):
        job = cloudpickle.dumps((fn, args, len(pipes), free_port()))
        for pipe in pipes:
            pipe.send_bytes(job)
        deadline, results = time.monotonic() + TIMEOUT, {}
        while waiting := [pipe for pipe in pipes if pipe not in results]:
            ready = multiprocessing.connection.wait(waiting, max(0, deadline - time.monotonic()))
            assert ready, f"ranks {[pipes.index(pipe) for pipe in waiting]} did not finish"
            for pipe in ready:
                succeeded, results[pipe] = cloudpickle.loads(pipe.recv_bytes())
                assert succeeded, f"rank {pipes.index(pipe)} failed:\n{results[pipe]}"
        for pipe in pipes:
            pipe.send_bytes(b"")
        return [results[pipe] for pipe in pipes]

    def close(self):
        for process, pipe in self.workers:
            with contextlib.suppress(OSError):
                pipe.close()
            process.kill()
            process.join()
        self.workers = []
