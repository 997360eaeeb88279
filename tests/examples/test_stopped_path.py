"""Stopped path: equal to one process in which the second loss pools with `a_ij.detach()`."""

import copy

import pytest
import torch
import torch.nn.functional as F

import gradsync as gs
from examples import stopped_path
from tests.examples.common import assert_ranks_match, changes, run_forked


def batch_labelled(rows, dtype=torch.float64):
    x, _, targets = stopped_path.make_batch(14, "cpu")
    labels = torch.full((14,), stopped_path.UNLABELLED)
    labels[rows] = torch.randint(4, (len(rows),))
    return x.to(dtype), labels, targets.to(dtype)


def plain_backward(model, batch):
    x, labels, targets = batch
    e = model.encode(x.double())
    a = model.attend(e).softmax(dim=1)
    loss2 = F.mse_loss(model.regress((a.detach() * e).sum(1)), targets.double())
    loss1 = F.cross_entropy(model.classify((a * e).sum(1)), labels) if labels.max() >= 0 else e.new_zeros(())
    (loss1 + loss2).backward()
    return {"loss1": loss1, "loss2": loss2}


def gradient(world, model, batch, scale):
    params, apply = gs.functional(model)
    return stopped_path.make_step(apply, scale)(params, gs.Microbatches.split(gs.shard(batch), 3))[1]


@pytest.mark.parametrize("size", [2, 4])
def test_training_equals_one_process(ranks, size):
    """Autocast leaves float64 alone. Labels are on some pieces, on one rank, nowhere, and everywhere."""
    model = stopped_path.Model().double()
    batches = [batch_labelled(rows) for rows in ([0, 1, 5, 13], [12], [], list(range(14)))]

    def job(world):
        params, _, history = stopped_path.train(*gs.functional(model), batches)
        return params, history

    results = ranks(size, job)
    opt, history = torch.optim.AdamW(model.parameters(), lr=2e-2), []
    for batch in batches:
        opt.zero_grad()
        history.append(plain_backward(model, batch))
        opt.step()
    assert_ranks_match(results, (dict(model.named_parameters()), history))


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.float32, 1e-3)])
def test_the_gradient_comes_back_unscaled(ranks, size, dtype, tolerance):
    """Adam would hide a wrong factor. With float32 parameters the passes really run in float16."""
    model, batch = stopped_path.Model().to(dtype), batch_labelled([0, 1, 5, 13], dtype)
    results = ranks(size, gradient, model, batch, gs.LossScale(1024.0))
    exact = copy.deepcopy(model).double()
    plain_backward(exact, batch)
    assert_ranks_match(results, {name: p.grad.to(dtype) for name, p in exact.named_parameters()}, tolerance)


def test_a_float16_overflow_on_one_rank_skips_the_step_on_all(ranks):
    model, batch = stopped_path.Model(), batch_labelled([], torch.float32)
    batch[2][-1] = 1e3

    def job(world):
        params, scale, _ = stopped_path.train(*gs.functional(model), [batch])
        return params, scale.value

    assert_ranks_match(ranks(2, job), (model.state_dict(), torch.tensor(2.0**15)), tolerance=0)


def test_the_script_learns_and_verifies_itself_on_ranks(jobs):
    output = run_forked(jobs, "stopped_path")
    assert [after < 0.6 * before for before, after in changes(output)] == [True, True]
    assert "2 ranks against one process: equal" in output
