"""Span head: a staged backward pass equals one process, and activation gradients stay on their rank."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import gradsync as gs
from examples import span_head
from tests.examples.common import assert_ranks_match, changes, run_forked
from tests.reference import module_grads

OUT = span_head.LENGTH


@pytest.mark.parametrize("size", [2, 4])
def test_the_staged_backward_equals_one_process(ranks, size):
    model = span_head.make_model().double()
    batch = span_head.make_batch(7, "cpu")
    batch["start"] = torch.tensor([OUT, OUT, 3, 0, 9, 11, 4])
    batch["end"] = torch.tensor([OUT, OUT, 5, 2, OUT, OUT, 4])
    moved = {name: p.detach() + 0.1 * torch.randn_like(p) for name, p in model.named_parameters()}
    results = ranks(size, lambda world: span_head.step(moved, gs.functional(model)[1], gs.shard(batch)))

    model.load_state_dict(moved)
    hidden = model[:-1](batch["tokens"])
    hidden.retain_grad()
    logits = model[-1](hidden)
    start = F.cross_entropy(logits[..., 0], batch["start"], ignore_index=OUT)
    end = F.cross_entropy(logits[..., 1], batch["end"], ignore_index=OUT)
    ((start + end) / 2).backward()
    assert_ranks_match(
        [result[:2] for result in results], ({"start": start, "end": end}, module_grads(model))
    )
    assert_close([result[2] for result in results], hidden.grad.tensor_split(size), rtol=0, atol=1e-12)


def test_the_script_learns_on_ranks(jobs):
    output = run_forked(jobs, "span_head")
    assert [after < 0.2 * before for before, after in changes(output)] == [True, True]
