"""Trees that no longer stand for a distributed module: made before it was cut, or saved by another rank."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import gradsync as gs
from tests.distributed_leaves import mesh_of, spread_out

CHANGES = {
    "distribute": (lambda model: model, gs.distribute),
    "distribute a part": (lambda model: model, lambda model: gs.distribute(model[0])),
    "replicate": (gs.distribute, gs.replicate),
    "there and back": (gs.distribute, lambda model: gs.distribute(gs.replicate(model))),
}


def train(model, params, apply):
    opt = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        grads = gs.grad(lambda params: apply(params, torch.ones(3)).square().sum())(params)
        gs.assign_grads(model, gs.replicate(grads))
        opt.step()
        opt.zero_grad()
    return gs.replicate(dict(model.named_parameters()))


@pytest.mark.parametrize("change", CHANGES)
def test_params_from_before_the_module_was_replaced_are_an_error_and_new_ones_train(ranks, change):
    def on_rank(world):
        before, after = CHANGES[change]

        def start():
            torch.manual_seed(0)
            return nn.Sequential(nn.Linear(3, 4))

        def changed():
            model = before(start())
            params, apply = gs.functional(model)
            after(model)
            return model, params, apply

        with pytest.raises(gs.UsageError, match=r"`gs\.functional` again"):
            train(*changed())
        plain = start()
        expected = train(plain, *gs.functional(plain))
        model, _, _ = changed()
        assert_close(train(model, *gs.functional(model)), expected)
        model, _, apply = changed()
        gs.functional(model)
        assert_close(train(model, dict(model.named_parameters()), apply), expected)

    ranks(2, on_rank)


def test_shards_that_another_rank_saved_are_refused(ranks, tmp_path):
    def on_rank(world):
        whole = {"w": torch.arange(4.0)}
        torch.save(spread_out(whole, mesh_of((2,))), tmp_path / str(world.rank))
        torch.distributed.barrier()
        own, other = (torch.load(tmp_path / str(rank)) for rank in (world.rank, 1 - world.rank))
        assert_close(gs.replicate(own), whole)
        for call in (gs.replicate, gs.distribute, gs.grad(lambda params: params["w"].sum())):
            with pytest.raises(gs.UsageError, match=rf"shard {1 - world.rank} of .*w.*torch\.save"):
                call(other)

    ranks(2, on_rank)
