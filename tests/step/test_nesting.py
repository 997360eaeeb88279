"""Derivatives inside a loss: nested transforms, and the penalties."""

import copy

import pytest
import torch
from torch import nn

import gradsync as gs
from tests.reference import F64, assert_exact, module_grads, plain_grad, randn, refused


def fit(p, x):
    return gs.Mean((x @ p["w"]).tanh().sub(p["b"]).square().sum(), len(x))


@pytest.mark.parametrize("inner_engine", ["func", "autograd"])
def test_second_order_maml(ranks, engine, inner_engine):
    params, tasks = {"w": randn(3), "b": randn(), "rate": randn()}, randn(2, 2, 5, 3)

    def work(world):
        inner = gs.grad(fit, sync=False, engine=inner_engine)

        def outer(p, support, query):
            for _ in range(2):
                grads = inner(p, gs.Microbatches.split(support, 2))
                p = {name: x - p["rate"] * grads[name] for name, x in p.items()}
            return fit(p, query)

        return gs.grad(outer, engine=engine)(params, *tasks[world.rank])

    def adapted(p, support, query):
        for _ in range(2):
            w, b = torch.autograd.grad(fit(p, support).total / 5, [p["w"], p["b"]], create_graph=True)
            p = {"w": p["w"] - p["rate"] * w, "b": p["b"] - p["rate"] * b, "rate": p["rate"]}
        return fit(p, query).total / 5

    assert_exact(
        ranks(2, work)[0], plain_grad(lambda p: sum(adapted(p, *task) for task in tasks) / 2, params)
    )


def test_a_nested_value_is_differentiable_and_the_inner_gradient_is_partial(engine):
    def outer(w):
        value, grad = gs.value_and_grad(lambda x: x * x * w, sync=False, engine=engine)(w)
        return value + grad

    assert gs.value_and_grad(outer, engine=engine)(torch.tensor(2.0)) == (8 + 8, 12 + 8)


def test_inside_torch_func(engine):
    step, w, x = gs.grad(lambda w, x: (w * x).sin().sum(), sync=False, engine=engine), randn(3), randn(4, 3)
    assert_exact(torch.vmap(step, (None, 0))(w, x), x * (w * x).cos())
    assert_exact(torch.func.jacrev(step)(w, x[0]), torch.diag(-(x[0] ** 2) * (w * x[0]).sin()))


def test_penalty_alone(ranks, engine):
    def work(world):
        params, x = {"w": torch.tensor([3.0, 4.0], dtype=F64), "b": randn()}, randn(5, 2, seed=world.rank)

        def fn(p):
            def critic(x):
                return x @ p["w"] + p["b"]

            return {"r1": gs.penalties.r1(critic, x), "gp": gs.penalties.wgan_gp(critic, x, -x)}

        jac = gs.value_and_jacobian(fn, unused="none", engine=engine)(params)[1]
        return jac["r1"], jac["gp"]

    r1, gp = ranks(2, work)[0]
    assert_exact([r1["w"].tolist(), gp["w"].tolist()], [[3.0, 4.0], [4.8, 6.4]])
    assert r1["b"] is gp["b"] is None


@pytest.mark.parametrize("critic", [lambda w, x: x @ w, lambda w, x: w.sum().expand(len(x))])
def test_no_nan_at_a_zero_gradient(engine, critic):
    def fn(w):
        x, f = torch.ones(3, 2), lambda x: critic(w, x)
        return gs.penalties.wgan_gp(f, x, x), gs.penalties.r1(f, x), gs.penalties.path_length(f, x, 1.0)[0]

    values, grad = gs.value_and_grad(fn, engine=engine)(torch.zeros(2))
    assert values == (1, 0, 1)
    assert grad.tolist() == [0, 0]


def test_a_critic_with_attention(engine):
    critic = nn.TransformerEncoderLayer(4, 2, 8, dropout=0, batch_first=True, norm_first=True).double()
    (params, apply), (real, fake), mix = gs.functional(critic), randn(2, 3, 5, 4), torch.rand(3, dtype=F64)
    step = gs.grad(
        lambda p: gs.penalties.wgan_gp(lambda x: apply(p, x).sin(), real, fake, mix=mix), engine=engine
    )
    grads = step(params)

    x = torch.lerp(fake, real, mix[:, None, None]).requires_grad_()
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        [slope] = torch.autograd.grad(critic(x).sin().sum(), x, create_graph=True)
    (slope.flatten(1).norm(dim=1) - 1).square().mean().backward()
    assert_exact(grads, module_grads(critic))

    by_hand = gs.grad(lambda p: torch.func.grad(lambda x: apply(p, x).sin().sum())(real).sum(), engine=engine)
    with refused("no second derivative", "SDPBackend.MATH"):
        by_hand(params)


def test_path_length(engine):
    params, z, noise = {"w": randn(4, 6)}, randn(5, 2, 4), randn(5, 6)

    def generator(p, z):
        return (z @ p["w"]).tanh().sum(1)

    def lengths(p):
        latents = z.clone().requires_grad_()
        [slope] = torch.autograd.grad((generator(p, latents) * noise).sum(), latents, create_graph=True)
        return slope.square().sum(2).mean(1).sqrt()

    def fn(p, target):
        return gs.penalties.path_length(lambda z: generator(p, z), z, target, noise=noise, decay=0.1)

    grads, target = gs.grad(fn, has_state=True, engine=engine)(params, torch.tensor(2.0, dtype=F64))
    assert_exact(grads, plain_grad(lambda p: (lengths(p) - 2).square().mean(), params))
    assert_exact(target, 1.8 + 0.1 * lengths(params).mean())


def test_penalties_work_under_plain_backward_and_evaluate():
    critic, x = nn.Linear(2, 1), torch.randn(3, 2)
    gs.penalties.r1(critic, x).backward()
    torch.testing.assert_close(critic.weight.grad, critic.weight.detach())
    value = gs.evaluate(lambda: gs.penalties.r1(copy.deepcopy(critic), x))()
    torch.testing.assert_close(value.float(), critic.weight.square().sum() / 2)


def test_bad_critics():
    with refused("has_aux=True"):
        gs.penalties.r1(lambda x: (x, {}), torch.ones(2))
    with refused("int64"):
        gs.penalties.r1(lambda x: x, torch.arange(2))
    with refused("[2]", "[3]"):
        gs.penalties.wgan_gp(lambda x: x, torch.ones(2), torch.ones(3))


def test_a_critic_that_changes_its_input_in_place(engine):
    def fn(w):
        features = w * 1
        return gs.penalties.input_grad(lambda x: x.mul_(2), features) * features

    assert gs.value_and_grad(fn, engine=engine)(torch.tensor(3.0)) == (6, 2)


def test_a_step_of_a_class_without_arithmetic_cannot_be_differentiated(engine):
    opt = gs.optimizer(torch.optim.NAdam, lr=0.1)
    with refused("opt.step", "arithmetic"):
        gs.grad(lambda w: opt.step(w, w, opt.init(w))[0], engine=engine)(torch.ones(()))
