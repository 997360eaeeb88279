"""SimCLR: synced BatchNorm in checkpointed chunks, and a gathered loss, equal one process."""

import pytest
import torch

import gradsync as gs
from examples import simclr
from tests.examples.common import assert_ranks_match, changes, run_forked
from tests.reference import module_grads, randn


@pytest.mark.parametrize("shards", [(5, 2), (4, 1, 3)])
def test_two_steps_equal_one_process(ranks, engine, shards):
    model, batches = simclr.make_model().double(), randn(2, sum(shards), 2, 1, 8, 8)

    def work(world):
        params, state, apply = gs.functional_with_state(gs.sync_batchnorm(model))
        step = simclr.make_step(apply, engine=engine)
        for pairs in batches:
            (value, state), grads = step(params, state, pairs.split(shards)[world.rank])
        return value, grads, state

    results = ranks(len(shards), work)
    for pairs in batches:
        # A chunk of the whole batch is every rank's chunk of that number.
        chunks = zip(*(mine.tensor_split(simclr.CHUNKS) for mine in pairs.split(shards)), strict=True)
        loss = simclr.contrastive_loss(torch.cat([model(torch.cat(chunk).flatten(0, 1)) for chunk in chunks]))
    loss.backward()
    assert_ranks_match(results, (loss.detach(), module_grads(model), dict(model.named_buffers())))


def test_the_script_learns_features_on_ranks(jobs):
    (untrained, trained), (_, with_all_labels) = changes(run_forked(jobs, "simclr"))
    assert trained > untrained + 0.05
    assert with_all_labels > 0.95
