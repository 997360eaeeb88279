"""Large gradients on a CPU, which are computed straight into the buffer."""

from unittest import mock

import pytest
import torch
from torch import nn

import gradsync as gs
from gradsync._step import packing
from gradsync._wire import memory
from tests.reference import F64, assert_exact, assert_same_bits, counting, module_grads, plain_grad, randn


def packed(step, *args):
    """The result of a step for which even these parameters count as large."""
    step(*args)  # A new graph is checked first, on the ordinary path.
    spy = mock.patch.object(packing.passes, "run_into", wraps=packing.passes.run_into)
    with mock.patch.object(packing, "_LARGE", 0), spy as run_into:
        result = step(*args)
    run_into.assert_called_once()
    return result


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
        return packed(step, params, own) if world.rank else [step(params, own) for _ in range(2)][-1]

    for grads in ranks(2, work):
        assert_exact(grads, plain_grad(lambda p: (x @ p["w"]).sin().mean() * p["scale"], params))


@pytest.mark.parametrize("grows", [False, True])
def test_state_travels_behind_the_gradient_even_if_it_outgrows_the_room(engine, grows):
    def fn(w, state):
        return w.square().sum(), {"seen": state["seen"].repeat(500 if grows else 1) + 1}

    w, seen = randn(4), torch.arange(3)
    grad, state = packed(gs.grad(fn, has_state=True, engine=engine), w, {"seen": seen})
    assert_exact((grad, state), (2 * w, {"seen": seen.repeat(500 if grows else 1) + 1}))


@pytest.mark.parametrize("has_huge_pages", [False, True])
def test_a_large_model_allocates_one_buffer_and_spoils_no_earlier_result(engine, has_huge_pages, monkeypatch):
    monkeypatch.setattr(memory, "_has_huge_pages", lambda: has_huge_pages)
    model = nn.Sequential(*(nn.Linear(1700, 1700) for _ in range(3))).double()
    params, apply = gs.functional(model)
    step, batches = gs.grad(lambda p, x: apply(p, x).square().mean(), engine=engine), randn(3, 2, 1700)
    for _ in range(2):  # These leave a used block to spare.
        step(params, batches[0])
    with mock.patch("gradsync._wire.exchange.allocate", side_effect=AssertionError("a second buffer")):
        results = [step(params, x) for x in batches]
    for x, grads in zip(batches, results, strict=True):
        model.zero_grad()
        model(x).square().mean().backward()
        assert_exact(grads, module_grads(model))


def test_a_loss_that_is_a_parameter(engine):
    params = {"a": torch.tensor(3.0, dtype=F64), "b": randn(2)}
    grads = packed(gs.grad(lambda p: p["a"], unused="none", engine=engine), params)
    assert grads == {"a": 1, "b": None}
