import os

import pytest
import torch

from tests.jobs import Jobs
from tests.ranks import Pool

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


@pytest.fixture(params=["func", "autograd"])
def engine(request):
    return request.param


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
