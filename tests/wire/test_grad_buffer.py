"""Gradients of several buckets, which are added to the buffer while the backward pass runs."""

from unittest import mock

import pytest
import torch
from torch import nn

import gradsync as gs
from gradsync._wire import grad_buffer
from tests.reference import (
    F64,
    assert_exact,
    assert_same_bits,
    counting,
    module_grads,
    plain_grad,
    randn,
    small_buckets,
)


def packed(step, *args):
    """The result of a step in which even these parameters fill several buckets."""
    with small_buckets():
        step(*args)  # A new graph takes the checks first.
        return step(*args)


def losses(p, x):
    rows = nn.functional.embedding(x.argmax(1), p["table"], sparse=True)
    h = (x @ p["w"] + rows).tanh() @ p["w"]
    return {"one": (h * p["scale"]).square().mean(), "two": h.sin().mean() + 0 * p["zero"].sum()}


def parameters():
    return {"w": randn(3, 3), "table": randn(3, 3), "scale": randn(), "zero": randn(2), "idle": randn(2)}


@pytest.mark.parametrize("size", [2, 3])
def test_equals_one_process(ranks, engine, size):
    params, x = parameters(), randn(12, 3)

    def work(world):
        step = gs.value_and_grad(losses, weights={"two": 0.5}, loss_scale=64, unused="none", engine=engine)
        first = packed(step, params, gs.shard(x))
        with counting() as ops:
            packed(step, params, gs.shard(-x))
        assert ops["allreduce_"] == 2  # One for each call.
        return first

    results = ranks(size, work)
    assert_same_bits(results)
    expected = plain_grad(lambda p: losses(p, x)["one"] + 0.5 * losses(p, x)["two"], params)
    assert_exact(results[0], (losses(params, x), expected | {"idle": None}))


@pytest.mark.parametrize("rows", [(5, 2), (7, 0)])
def test_counts_and_a_rank_that_takes_the_other_path(ranks, engine, rows):
    params, x = parameters(), randn(7, 3)

    def work(world):
        def fn(p, x):
            return gs.Mean.of((x @ p["w"]).sin().mean() * p["scale"], torch.tensor(len(x)))

        step, own = gs.grad(fn, engine=engine), x.split(rows)[world.rank]
        return packed(step, params, own if world.rank else gs.Microbatches([own]))

    for grads in ranks(2, work):
        assert_exact(grads, plain_grad(lambda p: (x @ p["w"]).sin().mean() * p["scale"], params))


@pytest.mark.parametrize("grows", [False, True])
def test_state_travels_behind_the_gradient_even_if_it_grows(engine, grows):
    def fn(w, state):
        return w.square().sum(), {"seen": state["seen"].repeat(500 if grows else 1) + 1}

    w, seen = randn(4), torch.arange(3)
    grad, state = packed(gs.grad(fn, has_state=True, engine=engine), w, {"seen": seen})
    assert_exact((grad, state), (2 * w, {"seen": seen.repeat(500 if grows else 1) + 1}))


def test_a_loss_that_is_a_parameter(engine):
    params = {"a": torch.tensor(3.0, dtype=F64), "b": randn(2)}
    grads = packed(gs.grad(lambda p: p["a"], unused="none", engine=engine), params)
    assert grads == {"a": 1, "b": None}


def test_a_large_model_allocates_one_buffer_and_spoils_no_earlier_result(engine):
    model = nn.Sequential(*(nn.Linear(1100, 1100) for _ in range(3))).double()
    params, apply = gs.functional(model)
    step, batches = gs.grad(lambda p, x: apply(p, x).square().mean(), engine=engine), randn(3, 2, 1100)
    with mock.patch.object(grad_buffer, "allocate", wraps=grad_buffer.allocate) as allocate:
        results = [step(params, gs.Microbatches.split(x, 2)) for x in batches]
    assert allocate.call_count == len(batches)
    for x, grads in zip(batches, results, strict=True):
        model.zero_grad()
        model(x).square().mean().backward()
        assert_exact(grads, module_grads(model))


@pytest.mark.parametrize("is_sharded", [False, True])
def test_large_leaves_are_scaled_as_they_are_copied(ranks, is_sharded):
    params, x = {"w": randn(301, 400), "idle": randn(200, 400), "b": randn(400)}, randn(6, 301)

    def loss(p, x):
        return (x @ p["w"] + p["b"]).sin().mean()

    def work(world):
        return gs.replicate(gs.grad(loss)(gs.distribute(params) if is_sharded else params, gs.shard(x)))

    assert_exact(ranks(3, work), [plain_grad(lambda p: loss(p, x), params)] * 3)
