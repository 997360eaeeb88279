"""Recomputation sees the parameters, state and random numbers of the call that recorded it."""

import collections
import functools
import weakref

import pytest
import torch
import torch.utils.checkpoint
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import gradsync as gs
from tests.modules.test_functional import moved
from tests.reference import assert_exact, module_grads, plain_grad, randn, refused

TORCH = functools.partial(torch.utils.checkpoint.checkpoint, use_reentrant=False)
EVERY = pytest.mark.parametrize(
    ("engine", "checkpoint"),
    [("func", gs.checkpoint), ("autograd", gs.checkpoint), ("autograd", TORCH)],
    ids=["func", "autograd", "torch"],
)


def directly(fn, *args):
    return fn(*args)


class Net(nn.Module):
    def __init__(self, checkpoint, *extra, repeats=1):
        super().__init__()
        self.checkpoint, self.repeats = checkpoint, repeats
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(3, 3), *(e() for e in extra), nn.Tanh()) for _ in "ab"
        )
        self.double()

    def forward(self, x):
        for block in [*self.blocks] * self.repeats:
            x = self.checkpoint(block, x)
        return x


def spectral():
    return nn.utils.parametrizations.spectral_norm(nn.Linear(3, 3))


@EVERY
def test_two_calls_with_different_parameters_and_dropout(engine, checkpoint):
    model, x = Net(checkpoint, nn.Dropout), randn(5, 3)
    params, apply = gs.functional(model)
    (first, one), (second, two) = moved(model, params), moved(model, params)
    one.checkpoint = two.checkpoint = directly

    torch.manual_seed(1)
    grads = gs.grad(lambda p: apply(p[1], apply(p[0], x)).sum(), engine=engine)([first, second])
    after = torch.rand(1)
    torch.manual_seed(1)
    two(one(x)).sum().backward()
    assert_exact(grads, [module_grads(one), module_grads(two)])
    assert torch.rand(1) == after


@EVERY
@pytest.mark.parametrize("repeats", [1, 2])
def test_state_over_several_passes(engine, checkpoint, repeats):
    model, x = Net(checkpoint, spectral, lambda: nn.BatchNorm1d(3), repeats=repeats), randn(5, 3)
    params, state, apply = gs.functional_with_state(model)
    params, twin = moved(model, params)
    twin.checkpoint = directly

    def fn(p, state):
        y, state = apply(p, state, x)
        y, state = apply(p, state, y)
        return [y.sin().sum(), y.square().sum()], state

    step = gs.value_and_jacobian(fn, has_state=True, engine=engine)
    if checkpoint is TORCH and repeats == 2:
        with refused("more than once", "gs.checkpoint"):
            step(params, state)
        return
    (_, state), jac = step(params, state)
    y = twin(twin(x))
    (y.sin().sum() + y.square().sum()).backward()
    assert_exact((jac.combine([1, 1]), state), (module_grads(twin), dict(twin.named_buffers())))


@EVERY
def test_under_a_gradient_penalty(engine, checkpoint):
    model, x = Net(checkpoint), randn(5, 3)
    params, apply = gs.functional(model)
    params, twin = moved(model, params)
    twin.checkpoint = directly
    grads = gs.grad(lambda p: gs.penalties.r1(lambda x: apply(p, x), x), engine=engine)(params)
    [slope] = torch.autograd.grad(twin(x.requires_grad_()).sum(), x, create_graph=True)
    (slope.square().sum() / 10).backward()
    assert_exact(grads, module_grads(twin))


@EVERY
def test_closures_nests_and_stopped_tags(engine, checkpoint):
    def losses(p, checkpoint, tag):
        a = p["w"].sin()
        b = a * p["v"]

        def block(x):
            inner = checkpoint(lambda y: tag(y * a, "t").tanh() * y, x)
            return {"y": inner + b * p["w"], "label": "text"}

        y = checkpoint(block, b)["y"]
        return y.sum(), y.square().sum()

    def whole(p):
        return losses(p, directly, lambda x, _: x)[0] + losses(p, directly, lambda x, _: x.detach())[1]

    params = {"w": randn(3), "v": randn(3)}
    grads = gs.grad(lambda p: losses(p, checkpoint, gs.tag), stop={1: "t"}, engine=engine)(params)
    assert_exact(grads, plain_grad(whole, params))


def test_around_apply_and_a_derivative(engine):
    model, x = Net(directly), randn(5, 3)
    params, apply = gs.functional(model)

    def fn(p, checkpoint):
        return checkpoint(lambda x: gs.penalties.r1(lambda x: apply(p, x), x) + apply(p, x).sum(), x)

    params = moved(model, params)[0]
    assert_exact(
        gs.grad(fn, engine=engine)(params, gs.checkpoint), plain_grad(lambda p: fn(p, directly), params)
    )


def test_autocast_is_replayed(engine):
    def fn(w, checkpoint):
        with torch.autocast("cpu", torch.bfloat16):
            return checkpoint(lambda x: (x @ w).tanh() @ w, w * 2).float().sum()

    step, w = gs.grad(fn, engine=engine), torch.randn(4, 4)
    torch.testing.assert_close(step(w, gs.checkpoint), step(w, directly), rtol=0.02, atol=0.05)


def test_activations_are_dropped(engine):
    seen = collections.deque()  # The second run would append to a copy of a list.

    def block(x):
        hidden = x.exp()
        seen.append(weakref.ref(torch.func.debug_unwrap(hidden).untyped_storage()))
        return hidden.sin()

    def fn(w):
        y = gs.checkpoint(block, w)
        assert seen[0]() is None
        return y.sum()

    gs.grad(fn, engine=engine)(torch.ones(3))
    assert len(seen) == 2


def test_a_closure_over_a_loop_variable(engine):
    def fn(p, checkpoint):
        h = torch.ones(3, dtype=torch.float64)
        for name in "ab":
            h = checkpoint(lambda h: (h @ p[name]).sin(), h)  # noqa: B023
        return h.sum()

    params = {"a": randn(3, 3), "b": randn(3, 3)}
    assert_exact(
        gs.grad(fn, engine=engine)(params, gs.checkpoint), plain_grad(lambda p: fn(p, directly), params)
    )


CURRENT = None


def test_what_the_default_engine_cannot_follow_is_an_error():
    def through_a_global(p):
        global CURRENT
        CURRENT = p[0]
        y = gs.checkpoint(lambda: CURRENT.sin())
        CURRENT = p[1]
        return y.sum()

    def mapped(h, w):
        return h @ torch.vmap(torch.sin)(w)

    params = [randn(3), randn(3)]
    with refused("global variable"):
        gs.grad(through_a_global)(params)
    with refused("as an argument"):
        gs.grad(lambda p: gs.checkpoint(lambda h: mapped(h, p[1]), p[0]))(params)
    assert_exact(gs.grad(lambda p: gs.checkpoint(mapped, *p))(params), gs.grad(lambda p: mapped(*p))(params))


def test_outside_a_transform():
    model, x = Net(TORCH), randn(5, 3)
    params, apply = gs.functional(model)
    params, twin = moved(model, params)
    with refused("outside a transform", "gs.checkpoint"):
        apply(params, x)
    model.checkpoint = gs.checkpoint
    twin(x).sum().backward()
    assert_exact(plain_grad(lambda p: gs.checkpoint(apply, p, x).sum(), params), module_grads(twin))
    assert_exact(plain_grad(lambda p: apply(p, x).sum(), params), module_grads(twin))


def dense_skips(layers, x, checkpoint):
    features = [x]
    for layer in layers:
        features.append(checkpoint(lambda layer, features: layer(sum(features)), layer, features))
    return features[-1]


def carried_in_a_closure(layers, x, checkpoint):
    carry = {"h": [x]}
    carry["self"] = carry
    for layer in layers:
        carry["h"][0] = checkpoint(lambda layer: layer(carry["self"]["h"][0]).tanh(), layer)
    return carry["h"][0]


@pytest.mark.parametrize("forward", [dense_skips, carried_in_a_closure])
def test_containers_that_change_after_the_call(engine, forward):
    model, x = nn.ModuleList(nn.Linear(3, 3) for _ in range(3)).double(), randn(4, 3)
    params, apply = gs.functional(model)
    step = gs.grad(
        lambda p: apply.call(p, lambda m: forward(m, x, gs.checkpoint)).square().sum(), engine=engine
    )
    forward(model, x, directly).square().sum().backward()
    assert_exact(step(params), module_grads(model))


@pytest.mark.parametrize("as_argument", [False, True])
def test_a_tensor_that_changes_after_the_call_is_an_error(engine, as_argument):
    def loss(w):
        time = torch.zeros(())
        if as_argument:
            y = gs.checkpoint(lambda time: (w + time).sin(), time)
        else:
            y = gs.checkpoint(lambda: (w + time).sin())
        time += 0.5
        return y.sum()

    with pytest.raises((gs.UsageError, RuntimeError), match="modified by an inplace operation"):
        gs.grad(loss, engine=engine)(randn(3))


def test_an_outer_checkpoint_frees_the_arguments_of_an_inner_one():
    watched = []

    def outer(w):
        h = w.exp() + 1
        watched.append(StorageWeakRef(h.untyped_storage()))
        return gs.checkpoint(torch.sin, h)

    def loss(w):
        y = gs.checkpoint(outer, w)
        assert watched[0].expired()
        return y.sum()

    w = randn(3)
    assert_exact(gs.grad(loss, engine="autograd")(w), (w.exp() + 1).cos() * w.exp())


@pytest.mark.parametrize(
    "checkpoint",
    [
        functools.partial(torch.utils.checkpoint.checkpoint, use_reentrant=True),
        lambda fn, x: gs.checkpoint(TORCH, fn, x),
    ],
    ids=["reentrant", "inside ours"],
)
def test_no_use_of_torchs_checkpoint_gets_by_outside_a_transform(checkpoint):
    params, apply = gs.functional(nn.Linear(3, 3).double())
    with refused("outside a transform"):
        apply.call(params, lambda m: checkpoint(m, randn(3).requires_grad_()))
