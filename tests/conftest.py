import gc
import os

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from gradsync._transport.world import lone_world
from tests.jobs import Jobs
from tests.ranks import Pool
from tests.reference import without_inductor

os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
os.environ.setdefault("MPLBACKEND", "agg")
torch.set_num_threads(1)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Collection imports a million objects that live to the end, so the garbage collector leaves them out."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="session")
def ranks():
    pool = Pool()
    yield pool
    pool.close()


@pytest.fixture(scope="session")
def jobs():
    server = Jobs()
    yield server
    server.close()


@pytest.fixture(params=["auto", "func", "autograd"])
def engine(request):
    return request.param


@pytest.fixture(params=["tree", "module"])
def route(request):
    return request.param


@pytest.fixture
def graphs():
    """The graphs that have been compiled. Inductor's C++ build is left out unless a test is about it."""
    with without_inductor() as made:
        yield made


@pytest.fixture(autouse=True)
def _no_group_left():
    """In a world of one, `gs.distribute` makes a process group, and `gs.init` notes its device."""
    [before] = lone_world
    yield
    lone_world[0] = before
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=[0, 1], ids=["rank 0", "rank 1"])
def fake_world(request):
    """One of eight ranks, in a group that sends nothing."""
    dist.init_process_group("fake", rank=request.param, world_size=8, store=FakeStore())
    yield
    dist.destroy_process_group()
