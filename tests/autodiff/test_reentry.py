"""Functions that run a backward pass inside their backward, as reversible layers do."""

import pytest
import torch
from torch import nn

import gradsync as gs
from gradsync._wire import buffer_layout
from tests.reference import assert_exact, module_grads, randn, refused


class Reentrant(torch.autograd.Function):
    @staticmethod
    def forward(x, layer):
        return layer(x)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.layer = inputs[1]
        ctx.save_for_backward(inputs[0])

    @staticmethod
    def backward(ctx, grad):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            ctx.layer(x).backward(grad)
        return x.grad, None


def two_layers():
    return nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)).double()


def test_hidden_parameters_are_an_error_on_every_call(engine):
    model = two_layers()
    params, apply = gs.functional(model)
    earlier = model[1].bias.grad = randn(3)
    expected = earlier.clone()
    step = gs.grad(
        lambda p, x: apply.call(p, lambda m: Reentrant.apply(m[0](x), m[1])).sum(),
        engine=engine,
    )
    for _ in range(2):
        with refused("backward", "'1.", "gs.checkpoint"):
            step(params, randn(4, 3))
    assert model[1].weight.grad is None
    assert model[1].bias.grad is earlier
    assert_exact(earlier, expected)


def hiding(apply, p, x):
    return apply.call(p, lambda m: Reentrant.apply(m[0](x), m[1])).sum()


def test_a_first_piece_that_counts_nothing_vouches_for_nothing(engine):
    model, x = two_layers(), randn(4, 3)
    params, apply = gs.functional(model)
    for total in (hiding, lambda apply, p, x: model[1](apply(p, x)).sum()):
        step = gs.grad(lambda p, x, total: gs.Mean(total(apply, p, x), len(x)), engine=engine)
        with refused("'1."):
            step(params, gs.Microbatches([x[:0], x]), total)


def test_also_where_a_mask_wants_nothing_before_the_function(engine):
    params, apply = gs.functional(two_layers())
    masks = {"loss": gs.mask(params, only="1.*")}
    with refused("'1."):
        gs.grad(lambda p: hiding(apply, p, randn(4, 3)), masks=masks, engine=engine)(params)


def test_also_in_a_large_model(engine, monkeypatch):
    monkeypatch.setattr(buffer_layout, "_MIN_BUCKET_BYTES", 0)
    params, apply = gs.functional(two_layers())
    with refused("'1."):
        gs.grad(lambda p: hiding(apply, p, randn(4, 3)), engine=engine)(params)


def test_a_backward_that_reads_the_module_sees_the_given_parameters_or_raises():
    class Product(Reentrant):
        @staticmethod
        def backward(ctx, grad):
            return grad @ ctx.layer.weight, None

    params, apply = gs.functional(two_layers())
    moved, x = {name: w + 1 for name, w in params.items()}, randn(3)

    def loss(p):
        return apply.call(p, lambda m: Product.apply(m[0](x), m[1])).sum()

    assert_exact(gs.grad(loss)(moved)["0.bias"], moved["1.weight"].sum(0))
    assert_exact(gs.grad(loss, engine="autograd")(moved)["0.bias"], moved["1.weight"].sum(0))
    with refused("'1.weight'", 'engine="autograd"'):
        gs.grad(loss, engine="func")(moved)


def test_the_graph_of_an_argument_is_left_alone(engine):
    source = randn(3).requires_grad_()
    fake = Reentrant.apply(source, torch.sin).tanh()
    gs.grad(lambda p, x: (p["w"] * x).sum(), engine=engine)({"w": randn(3), "idle": randn(3)}, fake)
    fake.sum().backward()
    assert_exact(source.grad, source.cos() * (1 - source.sin().tanh() ** 2))


def test_also_where_no_parameter_lies_before_the_function():
    params, apply = gs.functional(two_layers())

    def loss(p, x):
        decay = sum(w.square().sum() for w in p.values())
        return apply.call(p, lambda m: m[1](Reentrant.apply(2 * x.requires_grad_(), m[0]))).sum() + decay

    with refused("backward()", "'0."):
        gs.grad(loss, engine="autograd")(params, randn(4, 3))


@pytest.mark.parametrize("first", [False, True])
def test_one_without_parameters_is_exact(first):
    model, x = two_layers().append(nn.Linear(1, 1).double()), randn(4, 3)
    params, apply = gs.functional(model)

    def forward(m):
        h = x.clone().requires_grad_() if first else m[0](x)
        return m[1](Reentrant.apply(h, torch.sin)).square().sum()

    grads = gs.grad(lambda p: apply.call(p, forward), engine="autograd")(params)
    forward(model).backward()
    assert_exact(grads, module_grads(model))


def test_a_backward_call_in_fn_itself_is_allowed():
    def loss(w):
        x = torch.ones(3, dtype=w.dtype, requires_grad=True)
        (w * x).square().sum().backward()
        return (w * x.grad).sum()

    w = randn(3)
    assert_exact(gs.grad(loss, engine="autograd")(w), 2 * w**2)
