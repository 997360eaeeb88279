"""Parameters that differ by rank."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import gradsync as gs
from tests.blocks.common import build, distributed
from tests.reference import assert_exact, plain_grad, randn, refused

EXPERTS, WIDTH = 4, 3


class Mixture(nn.Module):
    """Sends each token to one expert. The last expert never gets one."""

    def __init__(self):
        super().__init__()
        self.router = nn.Linear(WIDTH, EXPERTS - 1)
        self.experts = nn.Parameter(torch.randn(EXPERTS, WIDTH, WIDTH))

    def forward(self, x, group):
        gate, choice = self.router(x).softmax(1).max(1)
        if len(self.experts) == EXPERTS:
            return x + gate[:, None] * (x[:, None] @ self.experts[choice]).squeeze(1).tanh()
        order, each = choice.argsort(), len(self.experts)
        counts = torch.bincount(choice // each, minlength=EXPERTS // each)
        tokens, chosen = gs.all_to_all((x[order], choice[order] % each), counts, group=group)
        done = (tokens[:, None] @ self.experts[chosen]).squeeze(1).tanh() if len(tokens) else tokens
        back = gs.all_to_all(done, gs.all_to_all(counts, group=group), group=group)
        return x + gate[:, None] * back[order.argsort()]


def mixture_loss(model, x, group=None):
    for layer in model:
        x = layer(x, group)
    return gs.Mean(x.square().sum(), len(x))


@pytest.mark.parametrize("shape", [(4,), (2, 2)], ids=["1-D", "2-D"])
def test_experts_with_clipping_and_one_that_gets_no_tokens(by_block, shape):
    def job(world):
        whole, mesh = build(lambda: nn.ModuleList([Mixture(), Mixture()])), init_device_mesh("cpu", shape)
        model, group = distributed(whole, mesh=mesh), mesh.get_group(mesh.ndim - 1)
        step = gs.value_and_grad(mixture_loss, local="*.experts")
        opt, theirs = gs.optimizer(torch.optim.AdamW, lr=0.1), torch.optim.AdamW(whole.parameters(), lr=0.1)
        state = opt.init(model)
        assert gs.verify(
            gs.grad(lambda m, x: mixture_loss(m, x, group), local="*.experts"), model, randn(8, WIDTH, seed=0)
        )
        assert not step.explain(model, randn(8, WIDTH), group).unreached
        for number in range(3):
            x = y = randn(11, WIDTH, seed=number)
            theirs.zero_grad()
            for layer in whole:
                y = layer(y, None)
            (expected := y.square().sum(1).mean()).backward()
            assert nn.utils.clip_grad_norm_(whole.parameters(), 0.1) > 0.1
            assert not whole[0].experts.grad[-1].any()
            theirs.step()

            assert_exact(gs.evaluate(mixture_loss, local="*.experts")(model, gs.shard(x), group), expected)
            value, grads = step(model, gs.shard(x), group)
            grads = gs.clip_by_global_norm(grads, 0.1)
            assert_exact(value, expected)
            torch.testing.assert_close(gs.replicate(grads), {n: p.grad for n, p in whole.named_parameters()})
            model, state = opt.step(model, grads, state)
        torch.testing.assert_close(gs.replicate(model).state_dict(), whole.state_dict())

    by_block(4, job)


def test_class_centres_on_three_ranks(ranks):
    def job(world):
        whole = {"trunk": randn(3, 4, seed=0), "centres": randn(6, 4, seed=1)}
        x, labels = randn(9, 3, seed=2), torch.arange(9) % 6
        params, classes = gs.distribute(whole), gs.shard(torch.arange(6))

        def losses(params, batch):
            assert params["centres"].shape == (2, 4)
            features, labels = gs.all_gather((batch[0] @ params["trunk"], batch[1]))
            logits = features @ params["centres"].T
            normaliser = gs.all_gather(logits.logsumexp(1)[None]).logsumexp(0)
            correct = gs.all_sum((logits * (labels[:, None] == classes)).sum(1))
            decay = gs.Mean(params["centres"].square().sum(), len(classes))
            return {"fit": (normaliser - correct).mean(), "decay": decay}

        fit = plain_grad(lambda p: F.cross_entropy(x @ p["trunk"] @ p["centres"].T, labels), whole)
        decay = plain_grad(lambda p: p["centres"].square().sum(1).mean(), whole)
        batch, total = gs.shard((x, labels)), {name: fit[name] + 0.5 * decay[name] for name in whole}
        for engine in ["func", "autograd"]:
            step = gs.grad(losses, local="centres", weights={"decay": 0.5}, engine=engine)
            assert_exact(gs.replicate(step(params, batch)), total)
        assert_exact(gs.replicate(step(params, gs.Microbatches.split(batch, 2))), total)
        _, jac = gs.value_and_jacobian(losses, local=["centres"])(params, batch)
        assert_exact(gs.replicate([jac["fit"], jac["decay"]]), [fit, decay])

        def own(params):
            return gs.Mean(params["centres"].square().sum(), len(params["centres"]))

        assert_exact(gs.replicate(gs.grad(own, local="centres", overlap=True)(params)), decay)
        assert gs.grad(own, local="centres", sync=False)(params)["centres"].shape == (2, 4)

        with refused("local='centre'", "Did you mean 'centres'"):
            gs.grad(own, local="centre")(params)
        with refused("'centres'", "none is distributed"):
            gs.grad(own, local="centres")(whole)
        with refused("'centres'", "the same for all rows"):
            gs.grad(own, local="centres", masks={"loss": {"trunk": 1, "centres": torch.ones(6, 1)}})(params)
        with refused("local is 3"):
            gs.grad(own, local=3)

    ranks(3, job)
