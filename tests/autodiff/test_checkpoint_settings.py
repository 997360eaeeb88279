"""A recomputation sees the first run's settings, on whichever thread it runs."""

import contextlib
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import dropout, scaled_dot_product_attention

import gradsync as gs
from tests.autodiff.test_checkpoint import Net, directly
from tests.modules.test_functional import moved
from tests.reference import assert_exact, module_grads, plain_grad, randn


def test_r1_over_attention(engine):
    params, x = {"w": randn(4, 4)}, randn(2, 1, 3, 4)

    def loss(p, checkpoint):
        def attend(h):
            return scaled_dot_product_attention(h @ p["w"], h, h)

        return gs.penalties.r1(lambda x: checkpoint(attend, x).sin().sum((1, 2, 3)), x)

    expected = plain_grad(lambda p: loss(p, directly), params)
    assert_exact(gs.grad(loss, engine=engine)(params, gs.checkpoint), expected)


def settings():
    autocast = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
    return autocast, torch.backends.cuda.flash_sdp_enabled(), torch.backends.cudnn.enabled


@pytest.mark.parametrize(
    "changed",
    [
        lambda: torch.autocast("cpu", torch.float16),
        lambda: sdpa_kernel(SDPBackend.MATH),
        lambda: torch.backends.cudnn.flags(enabled=False),
    ],
    ids=["autocast", "attention", "cudnn"],
)
def test_a_setting_holds_for_the_recomputation_and_no_longer(engine, changed):
    seen, before = types.SimpleNamespace(runs=[]), settings()

    def loss(w):
        with changed():
            return gs.checkpoint(lambda w: (seen.runs.append(settings()), w.sin())[1], w)

    gs.grad(loss, engine=engine)(torch.ones(()))
    first, second = seen.runs
    assert first == second != before == settings()


def test_each_devices_generator_is_rewound_even_with_no_argument_on_it(engine, monkeypatch):
    generators = [torch.Generator(), torch.Generator()]
    module = types.SimpleNamespace(
        device_count=lambda: 2,
        get_rng_state=lambda device: generators[device.index].get_state(),
        set_rng_state=lambda state, device: generators[device.index].set_state(state),
    )
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("xpu"))
    monkeypatch.setattr(torch, "get_device_module", lambda device: module)
    monkeypatch.setattr(torch, "autocast", lambda *args: contextlib.nullcontext())

    def run(checkpoint):
        def block(w):
            return sum((w * torch.rand(3, generator=generator)).sin().sum() for generator in generators)

        for seed, generator in enumerate(generators):
            generator.manual_seed(seed)
        grad = gs.grad(lambda w: checkpoint(block, w) * checkpoint(block, w), engine=engine)(torch.ones(3))
        return grad, [generator.get_state() for generator in generators]

    torch.testing.assert_close(run(gs.checkpoint), run(directly))


def on_another_thread(fn):
    """As CUDA runs a backward pass: with new node numbers, and none of the caller's context variables."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(fn).result(60)


@pytest.mark.parametrize("by_func", [False, True])
def test_nested_checkpoints_whose_backward_pass_is_on_another_thread(by_func):
    model, x = Net(gs.checkpoint, nn.Dropout), randn(5, 3)
    params, apply = gs.functional(model)
    params, twin = moved(model, params)
    twin.checkpoint = directly

    def loss(call, scale, checkpoint):
        def inner(h):
            return gs.all_sum(dropout(h) * scale).sin()

        return checkpoint(lambda x: checkpoint(inner, call(x)) * scale, x).sum()

    def ours(p):
        return loss(lambda x: apply(p, x), p["blocks.0.0.bias"].exp(), gs.checkpoint)

    torch.manual_seed(1)
    if by_func:
        value, pullback = torch.func.vjp(ours, params)
        [grads] = on_another_thread(lambda: pullback(torch.ones_like(value)))
    else:
        leaves = {name: x.clone().requires_grad_() for name, x in params.items()}
        on_another_thread(ours(leaves).backward)
        grads = {name: x.grad for name, x in leaves.items()}
    torch.manual_seed(1)
    loss(twin, twin.blocks[0][0].bias.exp(), directly).backward()
    assert_exact(grads, module_grads(twin))
