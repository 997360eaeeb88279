"""Each private torch name in `gradsync._torch.interception` still means what it meant."""

import pytest
import torch

from gradsync._autodiff.refusals import guard_data_assignment
from gradsync._torch.interception import BeforeCollectives, WithoutCollectives, collective_operators


def test_assigning_to_data_is_intercepted_only_under_torch_func():
    guard_data_assignment()
    plain = torch.ones(())
    with pytest.raises(RuntimeError, match=r"assigning to `\.data`"):
        torch.func.grad(lambda w: setattr(plain, "data", 2 * w))(torch.ones(()))
    three = torch.tensor(3.0)
    assert torch.func.grad(lambda w: setattr(plain, "data", three) or w * plain)(torch.ones(())) == 3


def test_collectives_are_known_and_can_be_stopped(ranks):
    assert {"c10d::allreduce_", "c10d::broadcast_", "_c10d_functional::all_reduce"} <= set(
        collective_operators()
    )

    def work(world):
        with WithoutCollectives(), pytest.raises(RuntimeError, match="may not run"):
            torch.distributed.all_reduce(torch.ones(1) + 1)

    ranks(2, work)


def test_a_collectives_group_is_known_before_it_runs(ranks):
    def work(world):
        from torch.distributed._functional_collectives import all_reduce

        group, x, seen = torch.distributed.new_group(), torch.ones(1), []
        with BeforeCollectives(lambda name: seen.append((name, x.item()))):
            torch.distributed.all_reduce(x, group=group)
            all_reduce(x, "sum", group).wait()
        assert seen == [(group.group_name, 1), (group.group_name, 2)]

    ranks(2, work)
