"""A distributed module, gathered a block at a time, gives one process's result."""

import functools
import itertools

import pytest
import torch
import torch.utils.checkpoint
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import gradsync as gs
from tests.blocks.common import WIDTH, Block, Net, build, check, data, distributed, plain, small_units
from tests.reference import assert_exact, randn, refused


def fit(model, x, **options):
    return model.heads[0](model(x, **options)).square().mean()


def two_losses(model, x):
    features = gs.tag(model(x), "features")
    return {"a": model.heads[0](features).square().mean(), "b": model.heads[1](features).sin().mean()}


def with_penalty(model, x):
    return fit(model, x) + gs.penalties.r1(lambda x: model.heads[0](model(x)), x)


def test_weights_masks_stops_and_jacobians(by_block):
    def job(world):
        whole, x = build(), data()
        model, own = distributed(whole), gs.shard(x)
        a, b = (plain(whole, lambda m, name=name: two_losses(m, x)[name]) for name in "ab")
        a, b = (
            {n: torch.zeros_like(p) if g[n] is None else g[n] for n, p in whole.named_parameters()}
            for g in (a, b)
        )

        weighted = {n: 2 * a[n] + 0.5 * b[n] for n in a}
        for options in [{}, {"overlap": True}, {"loss_scale": 64}, {"engine": "func"}]:
            check(gs.grad(two_losses, weights={"a": 2, "b": 0.5}, **options), model, weighted, own)
        stopped = {n: a[n] + b[n] * n.startswith("heads") for n in a}
        check(gs.grad(two_losses, stop={"b": "features"}), model, stopped, own)
        mask = gs.mask(model, without="layers.[01].*") | {"layers.2.up.weight": torch.arange(7.0)[:, None]}
        check(gs.grad(two_losses, masks={"b": mask}), model, {n: a[n] + b[n] * mask[n] for n in a}, own)

        values, jac = gs.value_and_jacobian(two_losses, unused="zeros")(model, own)
        assert_exact(values, two_losses(whole, x))
        assert_exact(gs.replicate({"a": jac["a"], "b": jac["b"]}), {"a": a, "b": b})
        _, alone = gs.value_and_jacobian(two_losses, unused="zeros", sync=False)(whole, x)
        assert_exact(gs.replicate(gs.rules.upgrad(jac)), gs.rules.upgrad(alone))

        step = gs.grad(two_losses, stop={"b": "features"})
        found = step.explain(model, own)
        assert found.reached == step.explain(whole, own).reached
        assert "6 blocks, gathered in 6 units" in repr(found)
        assert "whole, since torch.func" in repr(gs.grad(fit, engine="func").explain(model, own))
        assert gs.verify(step, model, x)
        assert not gs.verify(gs.grad(lambda m, x: m(x).sum()), model, x)

    by_block(3, job)


def test_penalties_checkpoints_and_nested_transforms(by_block):
    def job(world):
        whole, x = build(), data()
        model, own = distributed(whole), gs.shard(x)
        check(gs.grad(with_penalty), model, plain(whole, lambda m: with_penalty(m, x)), own)

        expected = plain(whole, lambda m: fit(m, x))
        torchs = [
            functools.partial(torch.utils.checkpoint.checkpoint, use_reentrant=r) for r in (False, True)
        ]
        for run in [gs.checkpoint, *torchs]:
            check(gs.grad(functools.partial(fit, run=run)), model, expected, own)
            check(gs.grad(lambda m, x, run=run: run(fit, m, x.requires_grad_())), model, expected, own)

        def slopes(model, x):
            return torch.func.vmap(torch.func.grad(lambda row: model(row).sum()))(x).square().mean()

        check(gs.grad(slopes), model, plain(whole, lambda m: slopes(m, x)), own)

        def inner_norm(model, x):
            grads = gs.grad(fit, sync=False, unused="zeros")(model, x)
            return sum(grad.square().sum() for grad in grads.values())

        def by_hand(model):
            grads = torch.autograd.grad(
                fit(model, x), list(model.parameters()), None, True, True, allow_unused=True
            )
            return sum(grad.square().sum() for grad in grads if grad is not None)

        found, wanted = gs.replicate(gs.grad(inner_norm)(model, x)), plain(whole, by_hand)
        assert_exact(found, wanted)

    by_block(2, job)


class Tangled(Net):
    """Tied and shared weights, a block that runs twice, a parent that reads a block, and frozen blocks."""

    def __init__(self):
        super().__init__()
        self.layers[2].up.weight = self.layers[0].up.weight
        self.layers[1].down.bias = self.stem.bias
        self.layers.append(self.layers[1])
        self.layers[3].requires_grad_(False)
        self.layers[2].down.requires_grad_(False)

    def forward(self, x):
        weight = self.layers[3].down.weight
        assert isinstance(weight, nn.Parameter)
        left, right = self.layers[1].up.weight.T.chunk(2, 1)
        doubled = self.layers[0].down.weight.float().mul_(2).double()
        x = super().forward(x)
        return (
            x + (x @ left).sum(1, keepdim=True) * (x @ right).mean(1, keepdim=True) + x @ weight @ doubled.T
        )


def test_tied_shared_repeated_frozen_and_idle_blocks(ranks):
    def job(world):
        whole, x = build(Tangled), data()
        expected = plain(whole, lambda m: fit(m, x))
        assert expected["heads.1.weight"] is None

        def close(step, model):
            for _ in range(2):  # The cast to float32 rounds each rank's gradient.
                torch.testing.assert_close(
                    gs.replicate(step(model, gs.shard(x))), expected, rtol=1e-5, atol=1e-6
                )

        for blocks in [None, nn.Linear, ()]:
            with small_units():
                close(gs.grad(fit), distributed(whole, blocks=blocks))
        close(gs.grad(fit), distributed(whole))

        def decayed(model, x):
            return fit(model, x) + sum(p.square().sum() for p in model.parameters())

        whole = build()
        model = distributed(whole)
        expected = plain(whole, lambda m: decayed(m, x))
        model.layers[1].up.weight.register_hook(lambda grad: 3 * grad)
        expected["layers.1.up.weight"] *= 3
        with small_units():
            check(gs.grad(decayed), model, expected, gs.shard(x))

    ranks(3, job)


def test_a_hook_on_a_view_sees_the_sum_of_its_uses(by_block):
    def job(world):
        def loss(model, x):
            weight = model.layers[0].up.weight.t()
            weight.register_hook(torch.sign)
            return (model(x) @ weight).sin().sum() + (model.stem(x) @ weight).sum()

        whole, x = build(), data()
        check(gs.grad(loss), distributed(whole), plain(whole, lambda m: loss(m, x)), x)

    by_block(2, job)


def test_complex_views_and_casts_of_a_weight(by_block):
    def job(world):
        def loss(model, x):
            pairs = torch.view_as_complex(model.layers[0].up.weight.view(-1)[:30].view(WIDTH, 3, 2))
            turned = model.layers[1].up.weight.to(torch.complex128).mul_(1j)
            return ((model(x) + 1j) @ pairs).sin().real.sum() + ((model(x) + 1j) @ turned.T).cos().imag.sum()

        whole, x = build(), data()
        check(gs.grad(loss), distributed(whole), plain(whole, lambda m: loss(m, x)), x)

    by_block(2, job)


def test_a_module_that_is_not_differentiated(by_block):
    def job(world):
        whole, original, x = build(), build(seed=1), data()
        model, teacher, own = distributed(whole), distributed(original), gs.shard(x)

        def distil(model, teacher, x):
            return (model(x) - teacher(x)).square().mean()

        expected = plain(whole, lambda m: distil(m, original, x))
        check(gs.grad(distil), model, expected, teacher, own)
        check(gs.grad(distil), whole, expected, teacher, own)
        assert_exact(
            gs.grad(lambda x, m: fit(m, x))(x, teacher), torch.func.grad(lambda x: fit(original, x))(x)
        )

        def with_weight(model, x):
            return fit(model, x), model.layers[1].up.weight.T

        for mode in [torch.enable_grad, torch.inference_mode]:
            with mode():
                value, weight = gs.evaluate(with_weight, has_aux=True)(model, own)
            assert_exact((value, weight), with_weight(whole, x))

    by_block(2, job)


def test_under_jit_the_blocks_run_eagerly(by_block):
    def job(world):
        whole, x = build(), data()
        step = gs.jit(lambda model, x: gs.grad(fit)(model, x))
        check(step, distributed(whole), plain(whole, lambda m: fit(m, x)), gs.shard(x))
        assert "distributed parameters" in repr(step.explain())

    by_block(2, job)


def test_autocast_and_bfloat16(by_block):
    def job(world):
        def mixed(model, x):
            with torch.autocast("cpu", torch.bfloat16):
                return fit(model, x).float()

        x = data().float()
        for loss, dtype in [(mixed, torch.float32), (fit, torch.bfloat16)]:
            whole = build().to(dtype)
            # Every rank has the same rows, so it rounds as one process does.
            found = gs.replicate(gs.grad(loss)(distributed(whole), x.to(dtype)))
            torch.testing.assert_close(found, plain(whole, lambda m: loss(m, x.to(dtype))), rtol=0, atol=0)  # noqa: B023

    by_block(2, job)


def counted(model, batch):
    """Two means with their own counts. The second is `None` where it has no rows."""
    x, has_label = batch
    features = model(x)
    a, b = model.heads[0](features), model.heads[1](features)[has_label]
    return {"a": gs.Mean(a.square().sum(), len(a)), "b": gs.Mean(b.sin().sum(), len(b)) if len(b) else None}


def total_of(model, x, has_label):
    features = model(x)
    return model.heads[0](features).square().mean() + model.heads[1](features)[has_label].sin().sum(1).mean()


@pytest.mark.parametrize("shape", [(3,), (2, 2)], ids=["1-D", "2-D"])
def test_ranks_with_different_work(by_block, shape):
    def job(world):
        whole, x = build(), data(12)
        model = distributed(whole, mesh=init_device_mesh("cpu", shape))
        step = gs.grad(counted)
        for has_label in [torch.arange(12) % 3 != 0, torch.arange(12) < 2]:
            expected = plain(whole, lambda m: total_of(m, x, has_label))  # noqa: B023
            check(step, model, expected, gs.shard((x, has_label)))

        # The ranks have two pieces, none, and one.
        rows = [[slice(0, 1), slice(1, 7)], [], [slice(7, 12)], []][world.rank]
        pieces = gs.Microbatches([(x[part], has_label[part]) for part in rows])
        assert_exact(gs.replicate(step(model, pieces)), expected)
        assert_exact(sum(gs.evaluate(counted)(model, pieces).values()), total_of(whole, x, has_label))

        def on_rank_one(model, x):
            return gs.Mean(
                model(x).square().sum() * (1 if world.rank == 1 else torch.nan), int(world.rank == 1)
            )

        assert_exact(
            gs.replicate(gs.grad(on_rank_one)(model, x)), plain(whole, lambda m: m(x).square().sum())
        )

    by_block(torch.Size(shape).numel(), job)


class Routed(nn.Module):
    """Runs only the experts that its rows choose."""

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(3, 3) for _ in range(4))

    def forward(self, x, choice):
        for number in choice.unique().tolist():
            x = torch.where(choice[:, None] == number, self.experts[number](x).tanh(), x)
        return x


def test_ranks_may_use_different_parts_of_a_block(by_block):
    def job(world):
        def loss(model, x, choice):
            for layer in model:
                x = layer(x, choice)
            return x.square().mean()

        whole = build(lambda: nn.ModuleList(Routed() for _ in range(3)))
        batch = data(), torch.tensor([0, 0, 0, 1, 2, 0])
        expected = plain(whole, lambda m: loss(m, *batch))
        assert expected["1.experts.3.weight"] is None
        check(gs.grad(loss), distributed(whole), expected, *gs.shard(batch))

        def recomputed(model, x, choice):
            for layer in model:
                x = gs.checkpoint(layer, x, choice)
            return x.square().mean()

        def with_slope(model, x, choice):
            return gs.penalties.r1(lambda x: model[2](model[1](model[0](x, choice), choice), choice), x)

        for other in [recomputed, with_slope]:
            expected = plain(whole, functools.partial(other, x=batch[0], choice=batch[1]))
            check(gs.grad(other), distributed(whole), expected, *gs.shard(batch))

    by_block(2, job)


def test_collectives_of_the_loss_interleave_with_the_blocks(by_block):
    def normed():
        return nn.Sequential(
            nn.Linear(3, WIDTH), nn.BatchNorm1d(WIDTH), Block(), nn.BatchNorm1d(WIDTH), Block()
        )

    def job(world):
        whole, x = build(normed), data(7)
        model, target = gs.sync_batchnorm(distributed(whole)), randn(7, WIDTH, seed=2)

        def loss(model, x):
            return (gs.all_gather(model(x)) * target).sin().sum()

        expected = plain(whole, lambda m: (m(x) * target).sin().sum())
        check(gs.grad(loss), model, expected, gs.shard(x))

        def on_rank_zero(model, x):
            return gs.Mean(loss(model, x), int(world.rank == 0))

        check(gs.grad(on_rank_zero), model, expected, gs.shard(x))
        for _ in range(4):
            whole(x)
        assert_exact(dict(model.named_buffers()), dict(whole.named_buffers()))

    by_block(2, job)


def test_what_would_be_lost_is_refused(ranks):
    def job(world):
        model, x, kept = distributed(build()), data(), []

        for name, alias in itertools.product(["stem.weight", "layers.1.up.weight"], ["T", "data"]):

            def writes(model, x, name=name, alias=alias):
                with torch.no_grad():
                    getattr(model.get_parameter(name), alias).mul_(2)
                return fit(model, x)

            with refused(name, "in place"):
                gs.grad(writes)(model, x)

        shards = model.layers[1].up.weight
        with refused("layers.1.up.weight", "from outside the call"):
            gs.grad(lambda m, x: fit(m, x) + shards.sum().full_tensor())(model, x)
        gs.grad(lambda m, x: kept.append(m.layers[1].up.weight) or fit(m, x))(model, x)
        with refused("layers.1.up.weight", "kept from an earlier call"):
            kept[0].sum()

    ranks(2, job)
