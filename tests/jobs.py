"""Ranks that may crash, hang or exit, as those of the shared pool may not.

One server imports torch and forks them, so that they start at once. Each leaves through the interpreter's own
exit, as a script does.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle

from tests.ranks import free_port

ROOT = Path(__file__).parents[1]
ENV = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
DEADLINE = 90
"""Far less than `gs.init`'s default timeout, so a job that ends by then has not waited for that."""


class Ending(NamedTuple):
    code: int | None
    """`None` for a rank that was still running when the others had ended."""
    result: Any
    """What the rank returned or raised."""


def torchrun_variables(rank, size, port):
    return {"RANK": rank, "WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}


class Jobs:
    """`jobs(size, fn)` runs `fn(rank)` on `size` fresh processes, and returns how each one ended."""

    def __init__(self):
        command = [sys.executable, "-c", "import tests.preload, tests.jobs; tests.jobs.serve()"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._server = subprocess.Popen(command, cwd=ROOT, env=os.environ | ENV, text=True, **pipes)

    def __call__(self, size, fn, *, variables=torchrun_variables, stuck=(), deadline=DEADLINE):
        """All but the `stuck` ranks must have ended by the deadline."""
        port = free_port()
        envs = [{k: str(v) for k, v in variables(rank, size, port).items()} for rank in range(size)]
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            (folder / "job").write_bytes(cloudpickle.dumps(fn))
            print(json.dumps([name, envs, stuck, deadline]), file=self._server.stdin, flush=True)
            codes = json.loads(self._server.stdout.readline())
            for rank in range(size):
                print(f"--- rank {rank}\n{(folder / f'{rank}.log').read_text()}")
            paths = [folder / f"{rank}.result" for rank in range(size)]
            results = [cloudpickle.loads(path.read_bytes()) if path.exists() else None for path in paths]
        assert [rank for rank, code in enumerate(codes) if code is None] == list(stuck), results
        return list(map(Ending, codes, results))

    def close(self):
        self._server.communicate(timeout=2 * DEADLINE)


def serve():
    while request := sys.stdin.readline():
        folder, envs, stuck, deadline = json.loads(request)
        pids = []
        for rank, env in enumerate(envs):
            pids.append(os.fork())
            if not pids[-1]:
                return _be_a_rank(Path(folder), rank, env)
        print(json.dumps(_reap(pids, stuck, time.monotonic() + deadline)), flush=True)


def _be_a_rank(folder, rank, env):
    log = os.open(folder / f"{rank}.log", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.environ.update(env)
    path = folder / f"{rank}.result"
    try:
        path.write_bytes(cloudpickle.dumps(cloudpickle.loads((folder / "job").read_bytes())(rank)))
    except Exception as error:
        path.write_bytes(cloudpickle.dumps(error))
        raise


def _reap(pids, stuck, deadline):
    codes = {}
    while set(range(len(pids))) - set(codes) - set(stuck) and time.monotonic() < deadline:
        time.sleep(0.02)
        for rank, pid in enumerate(pids):
            if rank not in codes and (ended := os.waitpid(pid, os.WNOHANG))[0]:
                codes[rank] = os.waitstatus_to_exitcode(ended[1])
    for rank, pid in enumerate(pids):
        if rank not in codes:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
    return [codes.get(rank) for rank in range(len(pids))]


def results_of(endings):
    """What the ranks returned, all of which must have ended well."""
    assert [ending.code for ending in endings] == [0] * len(endings), endings
    return [ending.result for ending in endings]


def run_all(*commands, seconds=180):
    """Run launchers side by side, and return what each printed. All must succeed."""
    with tempfile.TemporaryDirectory() as folder:
        logs = [Path(folder, str(index)) for index in range(len(commands))]
        processes = []
        try:
            for command, log in zip(commands, logs, strict=True):
                with log.open("w") as file:
                    words, env = list(map(str, command)), os.environ | ENV
                    processes.append(subprocess.Popen(words, cwd=ROOT, env=env, stdout=file, stderr=file))
            codes = [process.wait(seconds) for process in processes]
        finally:
            for process in processes:
                process.terminate()  # Unlike a kill, this lets torchrun end its workers.
                process.wait()
        outputs = [log.read_text() for log in logs]
    assert not any(codes), "\n".join(outputs)
    return outputs


def torchrun(*args, address="127.0.0.1", port=None):
    place = [f"--master-addr={address}", f"--master-port={port or free_port()}"]
    return [sys.executable, "-m", "torch.distributed.run", *place, *args]
