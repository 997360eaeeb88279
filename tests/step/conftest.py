import pytest
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore


@pytest.fixture(params=[0, 1], ids=["rank 0", "rank 1"])
def fake_world(request):
    """One of eight ranks, in a group that sends nothing."""
    dist.init_process_group("fake", rank=request.param, world_size=8, store=FakeStore())
    yield
    dist.destroy_process_group()
