"""Stopping and resuming."""

import io

import torch
from torch import nn

import gradsync as gs
from examples import resume
from tests.guard.common import assert_all_raise, caught, make_batch
from tests.jobs import run_all, torchrun
from tests.reference import assert_same_bits


def test_everything_that_training_holds_resumes_bit_for_bit(ranks):
    """Parameters, BatchNorm's state, the optimizer's and the loss scale, into a job that starts afresh."""

    def job(world, saved, numbers):
        model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
        params, state, apply = gs.functional_with_state(gs.broadcast(model))
        opt, scale = gs.optimizer(torch.optim.AdamW, lr=0.1), gs.LossScale(3.0, growth_interval=2)
        opt_state = opt.init(params)
        if saved:
            params, state, opt_state, scale = torch.load(io.BytesIO(saved), weights_only=True)

        def loss(params, state, batch):
            output, state = apply(params, state, batch)
            return (output - batch[:, :1]).square().mean(), state

        for number in numbers:
            batch = gs.shard(make_batch(number, 9)).float()
            grads, state = gs.grad(loss, has_state=True, loss_scale=scale)(params, state, batch)
            params, opt_state = opt.step(params, grads, opt_state)
            scale = scale.update(gs.all_finite(grads))
        torch.save((params, state, opt_state, scale), file := io.BytesIO())
        return file.getvalue(), (params, state, opt_state, scale.value, scale.streak)

    saved, _ = ranks(3, job, None, range(3))[0]
    results = ranks(3, job, None, range(7)) + ranks(3, job, saved, range(3, 7))
    assert_same_bits([result for _, result in results])


def test_the_example_resumes_on_another_number_of_ranks(ranks, tmp_path):
    def job(world, steps):
        return resume.train(tmp_path / "moved", steps)[0]

    ranks(2, job, 7)
    ranks(4, job, 14)
    results = ranks(3, job, 21)
    assert_same_bits(results)
    torch.testing.assert_close(results[0], resume.train(tmp_path / "alone", 21)[0], rtol=1e-4, atol=1e-5)


def test_a_checkpoint_that_only_rank_0_can_see(ranks, tmp_path):
    resume.train(tmp_path / "0", 3)
    errors = ranks(2, lambda world: caught(resume.train, tmp_path / str(world.rank), 5))
    assert_all_raise(errors, gs.MismatchError, "gs.load")


def test_the_example_survives_a_killed_rank_under_torchrun(ranks, tmp_path):
    """The store is torchrun's, so the second attempt finds the keys of the first in it."""
    path = tmp_path / "run"
    [output] = run_all(
        torchrun("--nproc-per-node=2", "--max-restarts=1", resume.__file__, path, "--kill-at=25")
    )
    assert "resuming from step 20" in output
    undisturbed = ranks(2, lambda world: resume.train(tmp_path / "undisturbed", 50))
    assert_same_bits([gs.load(path, None)[:2], *undisturbed])
