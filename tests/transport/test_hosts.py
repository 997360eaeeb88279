"""Two hosts: two network namespaces, joined by one virtual cable and to nothing else."""

import contextlib
import os
import subprocess
import time
import uuid

import psutil
import pytest
import torch

import gradsync as gs
from examples import resume
from gradsync._guard.processes import has_ended
from tests.jobs import ENV, run_all, torchrun

ADDRESSES = ["10.0.0.1", "10.0.0.2"]


def ip(command):
    subprocess.run(["ip", *command.split()], check=True, capture_output=True, timeout=30)


@pytest.fixture
def hosts():
    names, made = [f"gradsync-{uuid.uuid4().hex[:8]}" for _ in ADDRESSES], []
    try:
        try:
            for name in names:
                ip(f"netns add {name}")
                made.append(name)
            ip(f"-n {names[0]} link add cable type veth peer name cable netns {names[1]}")
            ip(f"netns exec {names[0]} true")
        except (FileNotFoundError, subprocess.CalledProcessError) as error:
            pytest.skip(f"cannot make network namespaces here: {getattr(error, 'stderr', error)}")
        for name, address in zip(names, ADDRESSES, strict=True):
            ip(f"-n {name} address add {address}/24 dev cable")
            ip(f"-n {name} link set cable up")
            ip(f"-n {name} link set lo up")
        yield names
    finally:
        for name in made:
            ip(f"netns delete {name}")


def test_torchrun_on_two_hosts_agrees_with_one_process(hosts, tmp_path):
    def on_host(index):
        enter = ["ip", "netns", "exec", hosts[index], "env", "GLOO_SOCKET_IFNAME=cable"]
        job = ["--nnodes=2", f"--node-rank={index}", resume.__file__, tmp_path / "two", "--steps=12"]
        return enter + torchrun(*job, address=ADDRESSES[0], port=29500)

    first, second = run_all(on_host(0), on_host(1))
    assert "step 12" in first
    assert "step 12" not in second  # A world of one there would have reported too.
    params = gs.load(tmp_path / "two", None)[0]
    torch.testing.assert_close(params, resume.train(tmp_path / "one", 12)[0], rtol=1e-4, atol=1e-5)


CUT_OFF = """
import os, pathlib, sys, time
import gradsync as gs

folder, rank = pathlib.Path(sys.argv[1]), gs.init(timeout=15).rank
try:
    while True:
        gs.all_sum(1)
        (folder / f"{rank}.running").touch()
        time.sleep(0.05)
except gs.RankLostError as error:
    (folder / f"{rank}.error").write_text(f"{os.getpid()} {error}")
    raise
"""


def wait_until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_both_workers_end_when_node_0_drops_off_the_network(hosts, tmp_path):
    (tmp_path / "script.py").write_text(CUT_OFF)
    launchers = []
    try:
        for index, host in enumerate(hosts):
            job = ["--nnodes=2", f"--node-rank={index}", tmp_path / "script.py", tmp_path]
            command = ["ip", "netns", "exec", host, *torchrun(*job, address=ADDRESSES[0], port=29500)]
            launchers.append(
                subprocess.Popen(command, env=os.environ | ENV | {"GLOO_SOCKET_IFNAME": "cable"})
            )
        wait_until(lambda: len(list(tmp_path.glob("*.running"))) == 2, 180)
        ip(f"-n {hosts[0]} link set cable down")
        files = [tmp_path / f"{rank}.error" for rank in range(2)]
        wait_until(lambda: all(file.exists() and file.read_text() for file in files), 60)
        pids, errors = zip(*(file.read_text().split(" ", 1) for file in files), strict=True)
        wait_until(lambda: all(has_ended(int(pid)) for pid in pids), 30)
    finally:
        for launcher in launchers:  # torchrun itself may be waiting for the store.
            with contextlib.suppress(psutil.NoSuchProcess):
                for worker in psutil.Process(launcher.pid).children(recursive=True):
                    worker.kill()
            launcher.kill()
            launcher.wait()
    assert errors[0].startswith("Rank 1 ")
    assert "serves the job's store, did not answer within 15 seconds" in errors[1]
