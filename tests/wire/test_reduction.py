"""Buckets that leave during the backward pass."""

import contextlib
from unittest import mock

import pytest
import torch

import gradsync as gs
from gradsync._guard.channel import Channel
from tests.guard.common import assert_all_raise, caught
from tests.reference import assert_exact, assert_same_bits, counting, plain_grad, randn, small_buckets


def chain(params, x, order, visit=lambda name: None):
    """Apply the layers in `order`. `visit` is called as the backward pass reaches each one."""
    for name in order:
        x = (x @ params[name]).tanh()
        if x.requires_grad:
            x.register_hook(lambda grad, name=name: visit(name))
    return x.square().mean()


@contextlib.contextmanager
def events():
    """A list that gets "send" for each all-reduce that starts."""
    log, start = [], Channel.start_all_reduce
    with mock.patch.object(Channel, "start_all_reduce", lambda *args: log.append("send") or start(*args)):
        yield log


@pytest.mark.parametrize("pieces", [None, 2])
def test_buckets_leave_in_the_order_in_which_the_last_backward_pass_completes_them(ranks, engine, pieces):
    params, x = {name: randn(3, 3) for name in ["a", "b", "c", "idle"]}, randn(8, 3)

    def work(world):
        with small_buckets(), events() as log:
            step = gs.grad(lambda p, x: chain(p, x, "cab", log.append), overlap=True, engine=engine)
            for _ in range(3):
                log.clear()
                grads = step(params, gs.Microbatches.split(gs.shard(x), pieces) if pieces else gs.shard(x))
            assert "Overlap: during the last backward pass" in str(step.explain(params, x))
        return grads, log

    for grads, log in ranks(2, work):
        assert_exact(grads, plain_grad(lambda p: chain(p, x, "cab"), params))
        earlier = ["b", "a", "c"] if pieces else []
        assert log[: len(earlier) + 8] == [*earlier, "send", "b", "send", "a", "send", "c", "send", "send"]


def test_the_default_is_one_all_reduce_however_many_buckets(ranks):
    params, x = {name: randn(3, 3) for name in "abc"}, randn(8, 3)

    def work(world):
        with small_buckets(), counting() as ops:
            gs.grad(chain)(params, x, "abc")
        return ops["allreduce_"]

    assert ranks(2, work) == [1, 1]


def test_ranks_may_use_different_parameters_in_different_orders(ranks, engine):
    params, x = {name: randn(3, 3) for name in "abcde"}, randn(4, 3)
    rounds = [["abc", "cb", "da"], ["d", "abcd", "dcba"], ["", "a", "b"]]

    def work(world):
        with small_buckets():
            step = gs.grad(chain, overlap=True, unused="none", engine=engine)
            return [step(params, x, orders[world.rank]) for orders in rounds]

    results = ranks(3, work)
    assert_same_bits(results)
    for grads, orders in zip(results[0], rounds, strict=True):
        expected = plain_grad(
            lambda p, orders=orders: sum(chain(p, x, order) for order in orders) / 3, params
        )
        assert_exact(
            grads, {name: grad if name in "".join(orders) else None for name, grad in expected.items()}
        )


@pytest.mark.parametrize("is_sharded", [False, True])
def test_a_rank_that_raises_with_buckets_in_flight_releases_the_others(ranks, is_sharded):
    params, x = {name: randn(3, 3) for name in "abc"}, randn(4, 3)

    def work(world):
        tree = gs.distribute(params) if is_sharded else params

        def loss(p, fails):
            return chain(p, x, "abc", lambda name: 1 / 0 if fails and name == "a" else None)

        with small_buckets():
            step = gs.grad(loss, overlap=True)
            step(tree, False), step(tree, False)
            if world.rank != 1:
                return caught(step, tree, False)
            with pytest.raises(ZeroDivisionError):
                step(tree, True)

    assert_all_raise(ranks(3, work)[::2], gs.MismatchError, "ank 1", "ZeroDivisionError")


def test_a_backward_pass_inside_a_function_keeps_its_own_gradients():
    class Adjoint(torch.autograd.Function):
        """It differentiates the parameter that it was given, as adjoint methods do."""

        @staticmethod
        def forward(ctx, x, w):
            ctx.x, ctx.w = x, w
            return (x @ w).tanh()

        @staticmethod
        def backward(ctx, grad):
            with torch.enable_grad():
                x = ctx.x.detach().requires_grad_()
                return torch.autograd.grad((x @ ctx.w).tanh(), (x, ctx.w), grad)

    params, x = {name: randn(3, 3) for name in "ab"}, randn(4, 3)
    with small_buckets():
        step = gs.grad(lambda p: Adjoint.apply(x @ p["a"] @ p["b"], p["b"]).sum(), engine="autograd")
        results = [step(params) for _ in range(2)]
    assert_exact(results, [plain_grad(lambda p: (x @ p["a"] @ p["b"] @ p["b"]).tanh().sum(), params)] * 2)


def test_a_gradient_is_freed_before_the_next_but_one_is_computed(engine):
    import weakref

    alive, most = weakref.WeakSet(), []

    def loss(params, x):
        for w in params:
            w.register_hook(lambda grad: alive.add(grad.untyped_storage()) or most.append(len(alive)))
            x = x @ w
        return x.sum()

    with small_buckets():
        gs.grad(loss, engine=engine)([randn(3, 3) for _ in range(8)], randn(2, 3))
    assert len(most) >= 8
    assert max(most) == 1


def test_an_iterator_is_never_read_ahead_and_explain_says_what_that_costs():
    def pieces():
        x = torch.zeros(())
        for value in (1, 2, 6):
            yield x.fill_(value)

    step, w = gs.grad(torch.mul, overlap=True), torch.ones(())
    assert step(w, gs.Microbatches(pieces())) == 3
    assert "Overlap: none, since the last micro-batch" in str(step.explain(w, gs.Microbatches(pieces())))
