"""Two hosts: two network namespaces, joined by one virtual cable and to nothing else."""

import subprocess
import uuid

import pytest
import torch

from examples import resume
from tests.jobs import run_all, torchrun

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
        job = ["--nnodes=2", f"--node-rank={index}", resume.__file__, tmp_path / "two.pt", "--steps=12"]
        return enter + torchrun(*job, address=ADDRESSES[0], port=29500)

    first, second = run_all(on_host(0), on_host(1))
    assert "step 12" in first
    assert "step 12" not in second  # A world of one there would have reported too.
    params = torch.load(tmp_path / "two.pt", weights_only=True)["params"]
    torch.testing.assert_close(params, resume.train(tmp_path / "one.pt", 12)[0], rtol=1e-4, atol=1e-5)
