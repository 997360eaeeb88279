"""Running each check in fresh processes, so that one that crashes, hangs or spoils CUDA hides no other."""

import collections
import contextlib
import faulthandler
import importlib.util
import multiprocessing
import multiprocessing.connection
import os
import signal
import socket
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

import gradsync as gs
from gradsync._guard.channels import channel_of
from gradsync._transport.transport import Transport

SECONDS_KEPT_FOR_EACH = 10
"""What a check must leave for each that follows it."""


class Skip(Exception):
    """This machine lacks something that the check needs."""


def require(module):
    if importlib.util.find_spec(module) is None:
        raise Skip(f"needs {module}")


class Setting(NamedTuple):
    """Where a check runs. Without a back end there is no process group."""

    device: str
    ranks: int = 1
    backend: str | None = None


class Check(NamedTuple):
    """`fn(world)` runs on every rank. It raises if it fails, and may return a note for the table."""

    fn: Callable[[gs.World], str | None]
    setting: Setting
    seconds: float = 60

    @property
    def name(self):
        return self.fn.__name__.replace("_", " ")


class Outcome(NamedTuple):
    result: str
    note: str
    seconds: float = 0


def run_all(checks, seconds):
    """The outcome of each check, within `seconds` in all. The output of those that fail goes to stderr."""
    # The ranks are forks of a server that has done the imports. A fork cannot use CUDA once its parent has,
    # and this variable keeps `torch.cuda.is_available()` from counting as a use.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "torch.distributed.tensor", __name__])
    deadline, outcomes = time.monotonic() + seconds, []
    for number, check in enumerate(checks):
        start, following = time.monotonic(), len(checks) - number - 1
        left = deadline - start
        allowed = min(check.seconds, max(left - following * SECONDS_KEPT_FOR_EACH, left / (following + 1)))
        with tempfile.TemporaryDirectory(prefix="gpu-check-") as folder:
            outcome = _run(context, check._replace(seconds=max(allowed, 1)), Path(folder))
            for log in sorted(Path(folder).glob("*.log")) if outcome.result == "FAIL" else ():
                tail = log.read_text(errors="replace").splitlines()[-60:]
                print(
                    f"--- {check.name}, {log.stem} of {check.setting.ranks}", *tail, sep="\n", file=sys.stderr
                )
        outcomes.append(outcome._replace(seconds=time.monotonic() - start))
    return outcomes


def format_table(checks, outcomes):
    rows = [("Check", "Ranks", "Back end", "Result", "Seconds", "Note")]
    for check, (result, note, seconds) in zip(checks, outcomes, strict=True):
        _, ranks, backend = check.setting
        rows.append((check.name, str(ranks), backend or "", result, f"{seconds:.1f}", note))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    counts = collections.Counter(outcome.result for outcome in outcomes)
    return "\n".join(
        [*lines, "", f"{counts['pass']} passed, {counts['FAIL']} failed, {counts['skip']} skipped"]
    )


def _run(context, check, folder):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with contextlib.ExitStack() as stack:
        pipes = []
        for rank in range(check.setting.ranks):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(check, rank, port, folder, theirs))
            process.start()
            theirs.close()
            pipes.append(stack.enter_context(ours))
            stack.callback(_kill, process)
        return _collect(pipes, check.seconds)


def _collect(pipes, seconds):
    """The first failure, or else rank 0's outcome."""
    deadline, outcomes = time.monotonic() + seconds, {}
    while waiting := [pipe for pipe in pipes if pipe not in outcomes]:
        ready = multiprocessing.connection.wait(waiting, max(0, deadline - time.monotonic()))
        if not ready:
            return Outcome("FAIL", f"no result after {seconds:.0f} s")
        for pipe in ready:
            try:
                outcomes[pipe] = pipe.recv()
            except (EOFError, ConnectionError):
                return Outcome("FAIL", f"rank {pipes.index(pipe)} crashed")
            if outcomes[pipe].result == "FAIL":
                return outcomes[pipe]
    return outcomes[pipes[0]]


def _kill(process):
    """End a rank, and whatever it has started."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    process.join(5)


def _serve(check, rank, port, folder, pipe):
    os.setpgrp()
    with (folder / f"rank {rank}.log").open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    faulthandler.enable()
    faulthandler.dump_traceback_later(0.9 * check.seconds)  # If the check hangs, the log shows where.
    tempfile.tempdir = str(folder)  # The ranks share it, and it is removed however they end.
    try:
        torch.manual_seed(0)
        note = check.fn(_join(check.setting, rank, port))
        channel_of(None).check_pending()  # On a GPU the latest checksums have not been read yet.
        outcome = Outcome("pass", note or "")
    except Skip as reason:
        outcome = Outcome("skip", str(reason))
    except Exception as error:
        traceback.print_exc()
        outcome = Outcome("FAIL", f"{type(error).__name__}: {error}".splitlines()[0][:100])
    sys.stdout.flush()
    sys.stderr.flush()
    pipe.send(outcome)
    pipe.poll(None)  # A rank that left now would look lost to a peer that is still working.


def _join(setting, rank, port):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    if setting.ranks > 1:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(setting.ranks))
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        if setting.backend == "nccl":
            return gs.init()
        return gs.init(
            backend="gloo", device=torch.device(setting.device, 0 if setting.device == "cuda" else None)
        )
    if setting.backend == "nccl":
        alone = {"backend": "cpu:gloo,cuda:nccl", "device_id": torch.device("cuda", 0)}
    else:
        alone = {"backend": setting.backend}
    if setting.backend:
        Transport.skips_group_of_one = False
        dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1, **alone)
    return gs.init(device=setting.device)
