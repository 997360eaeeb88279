import os

import pytest
import torch

from tests.jobs import Jobs
from tests.ranks import Pool

os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
os.environ.setdefault("MPLBACKEND", "agg")
torch.set_num_threads(1)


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


@pytest.fixture(autouse=True)
def _no_group_left():
    """In a world of one, `gs.distribute` makes a process group."""
    yield
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
