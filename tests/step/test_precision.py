"""Autocast and loss scaling."""

import contextlib

import pytest
import torch
from torch import nn

import gradsync as gs
from tests.reference import module_grads


@pytest.fixture
def model():
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("place", ["inside", "around"])
def test_autocast_gives_torchs_own_gradient(engine, model, dtype, place):
    (params, apply), x = gs.functional(model), torch.randn(4, 8)

    def autocast(here):
        return torch.autocast("cpu", dtype) if here == place else contextlib.nullcontext()

    def loss(call):
        with autocast("inside"):
            with torch.no_grad():
                target = call(-x)
            return (call(x) - target).float().square().mean()

    with autocast("around"):
        grads = gs.grad(lambda p: loss(lambda x: apply(p, x)), loss_scale=1024, engine=engine)(params)
        expected = loss(model)
    (expected * 1024).backward()
    torch.testing.assert_close(grads, {name: grad / 1024 for name, grad in module_grads(model).items()})


@pytest.mark.parametrize("sync", [True, False])
def test_a_scale_rescues_gradients_that_underflow(engine, sync):
    def fn(w):
        return (w.half() * 2).float() * 2**-30

    assert gs.grad(fn, engine=engine, sync=sync)(torch.ones(())) == 0
    step = gs.value_and_grad(fn, loss_scale=gs.LossScale(), engine=engine, sync=sync)
    assert step(torch.ones(())) == (2**-29, 2**-29)


def test_a_dynamic_scale_with_a_gradient_penalty(engine, model):
    (params, apply), x = gs.functional(model), torch.randn(16, 8)

    def fn(p, half):
        with torch.autocast("cpu", torch.float16, enabled=half):
            return gs.penalties.wgan_gp(lambda x: apply(p, x), x, -x, mix=0.25) + apply(p, x).float().mean()

    scale, skipped = gs.LossScale(2.0**24), 0
    while not gs.all_finite(grads := gs.grad(fn, loss_scale=scale, engine=engine)(params, True)):
        scale, skipped = scale.update(False), skipped + 1
        assert skipped < 16
    assert skipped
    torch.testing.assert_close(grads, gs.grad(fn)(params, False), rtol=0.02, atol=2e-3)
