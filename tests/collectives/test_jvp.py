"""Forward-mode derivatives of the collectives."""

import contextlib
import warnings

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn.functional import pad

import gradsync as gs
from tests.reference import assert_exact, plain_grad, randn

X, TANGENT, PARAMS = randn(7, 3, seed=1), randn(7, 3, seed=2), {"w": randn(3, 3, seed=3)}


@contextlib.contextmanager
def warnings_of_torch_ignored():
    """A process's first jvp loads formulas with torch.jit.script, which is deprecated."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*torch.jit.script")
        yield


def across_ranks(h):
    mean = gs.all_mean(gs.Mean(h.sum(0), len(h)))
    return (h - mean) * gs.all_gather(h.sin()).logsumexp(0) + gs.all_sum((h.cos().sum(), len(h)))[0]


def alone(h):
    return (h - h.mean(0)) * h.sin().logsumexp(0) + h.cos().sum()


@warnings_of_torch_ignored()
def by_func(fn, x, tangent):
    return torch.func.jvp(fn, (x,), (tangent,))


@warnings_of_torch_ignored()
def by_dual_tensors(fn, x, tangent):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(fn(forward_ad.make_dual(x, tangent))))


@pytest.mark.parametrize("jvp", [by_func, by_dual_tensors])
def test_tangents_equal_one_process(ranks, jvp):
    results = ranks(3, lambda world: gs.all_gather(jvp(across_ranks, *gs.shard((X, TANGENT)))))
    assert_exact(results, [by_func(alone, X, TANGENT)] * 3)


def test_padding_has_no_tangent(ranks):
    def work(world):
        x = X[world.rank, None, : 2 + world.rank]
        return by_func(lambda x: gs.all_gather(x, pad=5), x, torch.ones_like(x))

    value = torch.cat([pad(X[:1, :2], (0, 1), value=5), X[1:2]])
    assert_exact(ranks(2, work)[0], (value, (value != 5).double()))


@pytest.mark.parametrize("checkpoint", [gs.checkpoint, lambda fn, x: fn(x)], ids=["checkpoint", "direct"])
def test_a_loss_on_a_tangent_that_one_rank_does_not_use(ranks, engine, checkpoint):
    def row_losses(p, layer, x, tangent):
        value, slope = by_func(lambda x: checkpoint(layer, x @ p["w"]), x, tangent)
        return (value * slope).sin().sum(1)

    def work(world):
        def fn(p):
            losses = row_losses(p, across_ranks, *gs.shard((X, TANGENT)))
            return losses.sum() if world.rank else None

        return gs.grad(fn, engine=engine)(PARAMS)

    assert_exact(
        ranks(3, work)[0], plain_grad(lambda p: row_losses(p, alone, X, TANGENT)[3:].sum() / 3, PARAMS)
    )


def test_a_hessian_vector_product_by_forward_over_reverse(ranks):
    def product(layer, x):
        return by_func(torch.func.grad(lambda w: layer(x @ w).sin().sum()), PARAMS["w"], TANGENT[:3])

    assert_exact(ranks(2, lambda world: gs.all_sum(product(across_ranks, gs.shard(X))))[0], product(alone, X))


def test_a_second_derivative_by_forward_over_forward(ranks, engine):
    def curvature(p, layer, x, tangent):
        return by_func(lambda x: by_func(lambda x: layer(x @ p["w"]), x, tangent)[1], x, tangent)[1].sum()

    def work(world):
        return gs.value_and_grad(curvature, engine=engine)(PARAMS, across_ranks, *gs.shard((X, TANGENT)))

    def whole(p):
        return curvature(p, alone, X, TANGENT) / 2

    assert_exact(ranks(2, work)[0], (whole(PARAMS), plain_grad(whole, PARAMS)))
