"""Each private torch name in `gradsync._torch.distributed` still means what it meant."""

from datetime import timedelta

import torch.distributed as dist

from gradsync._torch.distributed import group_timeout


def test_group_timeout(ranks):
    def work(world):
        return group_timeout(dist.new_group(timeout=timedelta(seconds=77)))

    assert ranks(2, work)[0] == timedelta(seconds=77)
