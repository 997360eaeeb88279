"""The runner of `make gpu-check`. `.ci/run` runs the checks themselves."""

import os
import subprocess
import sys
from pathlib import Path

SCRIPT = """
import os, sys, time
from gpu_check import __main__ as command
from gpu_check.runner import Check, Setting, require

def wrong(world):
    assert world.rank == 0, "off by one"

def hangs(world):
    time.sleep(600 * world.rank)

def crashes(world):
    os.abort()

def lacks_a_package(world):
    require("no_such_package")

def right(world):
    return f"on {world.size} ranks"

if __name__ == "__main__":
    two = Setting("cpu", 2, "gloo")
    checks = [Check(wrong, two), Check(hangs, two, 5), Check(crashes, Setting("cpu"))]
    command.all_checks = lambda gpus: [*checks, Check(lacks_a_package, two), Check(right, two)]
    sys.exit(command.main())
"""


def test_a_check_that_fails_hangs_or_crashes_hides_no_other(tmp_path):
    (tmp_path / "checks.py").write_text(SCRIPT)
    path = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
    env = os.environ | {"PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        [sys.executable, "checks.py"], cwd=tmp_path, env=env, capture_output=True, text=True, timeout=240
    )
    *_, wrong, hangs, crashes, lacks, right, _, summary = done.stdout.splitlines()
    assert wrong.endswith("AssertionError: off by one")
    assert hangs.endswith("no result after 5 s")
    assert crashes.endswith("rank 0 crashed")
    assert lacks.endswith("needs no_such_package")
    assert right.endswith("on 2 ranks")
    assert (summary, done.returncode) == ("1 passed, 3 failed, 1 skipped", 1)
    assert "in wrong" in done.stderr
    assert "Timeout (" in done.stderr  # The stack of the rank that hung.
