"""Running an example as its users do, and comparing ranks with one process."""

import contextlib
import io
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

from torch.testing import assert_close

from tests.jobs import results_of
from tests.reference import assert_same_bits

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(script, *args, ranks=None):
    """Run `examples/<script>.py` under torchrun, or under plain python if `ranks` is not given."""
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    launcher = [*torchrun, f"--nproc-per-node={ranks}"] if ranks else []
    command = [sys.executable, *launcher, str(EXAMPLES / f"{script}.py"), *args]
    env = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    pipe = subprocess.PIPE
    with subprocess.Popen(command, env=env, stdout=pipe, stderr=pipe, text=True) as process:
        try:
            out, err = process.communicate(timeout=240)
        finally:
            process.terminate()  # Unlike a kill, this lets torchrun end its workers.
    assert process.returncode == 0, err
    return subprocess.CompletedProcess(command, 0, out, err)


def run_forked(jobs, script, *args, ranks=2):
    """What `examples/<script>.py` prints as the main program of `ranks` processes with torchrun's variables.

    They are forks, which saves each of them the seconds that importing torch takes.
    """

    def job(rank):
        path = EXAMPLES / f"{script}.py"
        sys.argv, sys.path = [str(path), *args], [str(path.parent), *sys.path]
        with contextlib.redirect_stdout(io.StringIO()) as output:
            runpy.run_path(str(path), run_name="__main__")
        return output.getvalue()

    return "".join(results_of(jobs(ranks, job, deadline=240)))


def changes(output):
    """The `(before, after)` of each line such as `loss: 0.9 -> 0.1`."""
    return [(float(a), float(b)) for a, b in re.findall(r": ([\d.]+) -> ([\d.]+)", output)]


def assert_ranks_match(results, expected, tolerance=1e-10):
    """Every rank has the same bits, and they are `expected` to rounding."""
    assert_same_bits(results)
    assert_close(results[0], expected, rtol=tolerance, atol=tolerance)
