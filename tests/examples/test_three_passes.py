"""Three passes: the gradient of the sum, with the same bits on all ranks."""

import pytest
import torch
import torch.nn.functional as F

import gradsync as gs
from examples import three_passes
from tests.examples.common import assert_ranks_match, changes, run_forked
from tests.reference import module_grads


def make_batches():
    return [(x.double(), y.double()) for x, y in three_passes.make_batches("cpu")]


def plain_backward(model, batches):
    model.zero_grad()
    total = sum(F.mse_loss(model(x), y) for x, y in batches)
    total.backward()
    return total


@pytest.mark.parametrize("size", [2, 4])
def test_training_equals_one_process(ranks, size):
    model, steps = three_passes.make_model().double(), [make_batches() for _ in range(4)]

    def job(world):
        return gs.all_mean(three_passes.train(model, steps)), model.state_dict()

    results = ranks(size, job)
    opt, history = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9), []
    for batches in steps:
        history.append(plain_backward(model, batches))
        opt.step()
    assert_ranks_match(results, (torch.stack(history), model.state_dict()))


@pytest.mark.parametrize("size", [2, 4])
def test_three_losses_of_one_transform_give_the_same_gradient(ranks, size, engine):
    model, batches = three_passes.make_model().double(), make_batches()

    def job(world):
        params, apply = gs.functional(model)
        step = gs.grad(lambda p, batches: [F.mse_loss(apply(p, x), y) for x, y in batches], engine=engine)
        return step(params, gs.shard(batches))

    results = ranks(size, job)
    plain_backward(model, batches)
    assert_ranks_match(results, module_grads(model))


def test_the_script_learns_on_ranks(jobs):
    [(before, after)] = changes(run_forked(jobs, "three_passes", ranks=4))
    assert after < 0.05 * before
