"""Collectives in code that runs twice: under `gs.checkpoint`, and under torch's own."""

import pytest
import torch

import gradsync as gs
from tests.autodiff.test_checkpoint import TORCH, directly
from tests.reference import assert_exact, assert_same_bits, counting, plain_grad, randn, refused

X = randn(7, 3, seed=1)
PARAMS = {"a": randn(3, 3, seed=2), "b": randn(3, 3, seed=3)}


def alone(x):
    return x


def layer(h, w, total):
    """Centres its rows on the mean of all ranks. The count is a constant, which must stay one."""
    h = h @ w
    sums, count = total((h.sum(0), torch.ones_like(h[:, 0]).sum()))
    assert not count.requires_grad
    return (h - sums / count).tanh()


def flat(p, x, checkpoint, total):
    return checkpoint(lambda h: layer(h, p["b"], total), checkpoint(layer, x, p["a"], total))


def nested(p, x, checkpoint, total):
    return checkpoint(lambda h: layer(flat(p, h, checkpoint, total), p["a"], total), x)


def rows(net, p, x, checkpoint, total):
    return net(p, x, checkpoint, total).sin().sum()


def penalty(net, p, x, checkpoint, total):
    return gs.penalties.input_grad(lambda x: net(p, x, checkpoint, total).sin().sum(1), x).square().sum()


def checkpointed_penalty(net, p, x, checkpoint, total):
    return checkpoint(penalty, net, p, x, checkpoint, total)


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("net", [flat, nested])
@pytest.mark.parametrize("loss", [rows, penalty, checkpointed_penalty])
def test_checkpoints_equal_one_process(ranks, engine, size, net, loss):
    def work(world):
        def fn(p, x):
            return gs.Mean(loss(net, p, x, gs.checkpoint, gs.all_sum), len(x))

        return gs.grad(fn, engine=engine)(PARAMS, gs.shard(X))

    results = ranks(size, work)
    assert_same_bits(results)
    assert_exact(results[0], plain_grad(lambda p: loss(net, p, X, directly, alone) / 7, PARAMS))


def test_a_recomputation_sends_nothing(ranks, engine):
    def work(world, checkpoint):
        with counting() as ops:
            gs.grad(lambda p: rows(nested, p, gs.shard(X), checkpoint, gs.all_sum), engine=engine)(PARAMS)
        return ops["allreduce_"]

    assert ranks(2, work, gs.checkpoint) == ranks(2, work, directly) == [3 + 3 + 1] * 2


@pytest.mark.parametrize("transform", [gs.grad, gs.value_and_jacobian])
def test_a_rank_that_uses_no_output_of_a_checkpoint_still_crosses_it(ranks, engine, transform):
    def work(world):
        def fn(p):
            y = nested(p, gs.shard(X), gs.checkpoint if world.rank else directly, gs.all_sum)
            return [y.sin().sum(), y.cos().sum()] if world.rank == 1 else [None, None]

        result = transform(fn, engine=engine)(PARAMS)
        return result if transform is gs.grad else result[1].combine([1, 1])

    def whole(p):
        y = nested(p, X, directly, alone)[3:5]
        return (y.sin().sum() + y.cos().sum()) / 3

    assert_exact(ranks(3, work), [plain_grad(whole, PARAMS)] * 3)


def test_a_gather_whose_result_is_changed_in_place(ranks, engine):
    def loss(p, x, checkpoint, gather):
        def block(x):
            keys, shift = gather((x @ p["a"], x.clone()))
            return (keys.mul_(2) + shift.add_(1)).sin()

        return checkpoint(block, x).logsumexp(0).sum()

    def work(world):
        return gs.grad(loss, engine=engine)(PARAMS, gs.shard(X), gs.checkpoint, gs.all_gather)

    assert_exact(ranks(3, work)[0], plain_grad(lambda p: loss(p, X, directly, alone), PARAMS))


def test_in_a_nested_transform(ranks, engine):
    def adapted(p, x, checkpoint, total):
        grads = gs.grad(lambda p: rows(flat, p, x, checkpoint, total), sync=False, engine=engine)(p)
        return rows(flat, {name: p[name] - 0.1 * g for name, g in total(grads).items()}, x, checkpoint, total)

    def work(world):
        step = gs.grad(lambda p, x: gs.Mean(adapted(p, x, gs.checkpoint, gs.all_sum), len(x)), engine=engine)
        return step(PARAMS, gs.shard(X))

    def whole(p):
        grads = torch.autograd.grad(rows(flat, p, X, directly, alone), list(p.values()), create_graph=True)
        return rows(
            flat, {name: p[name] - 0.1 * g for name, g in zip(p, grads, strict=True)}, X, directly, alone
        )

    assert_exact(ranks(2, work)[0], plain_grad(lambda p: whole(p) / 7, PARAMS))


@pytest.mark.parametrize("checkpoint", [gs.checkpoint, TORCH], ids=["ours", "torch"])
@pytest.mark.parametrize("loss", [rows, penalty])
def test_under_plain_backward(ranks, checkpoint, loss):
    def work(world):
        return gs.all_sum(plain_grad(lambda p: loss(nested, p, gs.shard(X), checkpoint, gs.all_sum), PARAMS))

    assert_exact(ranks(2, work)[0], plain_grad(lambda p: loss(nested, p, X, directly, alone), PARAMS))


@pytest.mark.parametrize("loss", [rows, penalty])
def test_torchs_checkpoint_sends_again_and_is_exact(ranks, loss):
    def work(world):
        step = gs.grad(lambda p, x: gs.Mean(loss(flat, p, x, TORCH, gs.all_sum), len(x)), engine="autograd")
        return step(PARAMS, gs.shard(X))

    assert_exact(ranks(3, work)[0], plain_grad(lambda p: loss(flat, p, X, directly, alone) / 7, PARAMS))


def test_torchs_checkpoint_that_only_some_ranks_recompute_is_an_error(ranks):
    def work(world):
        def fn(w):
            outputs = [TORCH(lambda x: (w * gs.all_sum(x)).sin().sum(), x) for x in X[:2]]
            return outputs[world.rank]

        with pytest.raises(gs.MismatchError, match=r"use gs\.checkpoint"):
            gs.grad(fn, engine="autograd")(X[0])

    ranks(2, work)


def test_a_recomputation_that_calls_another_collective_is_an_error(engine):
    calls = iter([gs.all_sum, gs.all_mean])
    with refused("gs.all_sum the first time", "gs.all_mean the second"):
        gs.grad(lambda w: gs.checkpoint(lambda w: next(calls)(w).sin(), w), engine=engine)(torch.ones(()))


def test_a_stopped_tag_between_checkpointed_collectives(ranks, engine):
    def losses(p, x, checkpoint, total, tag):
        y = checkpoint(lambda x: layer(tag(layer(x, p["a"], total), "t"), p["b"], total), x)
        return y.sin().sum(), y.cos().sum()

    def work(world):
        step = gs.grad(losses, stop={1: "t"}, engine=engine)
        return step(PARAMS, gs.shard(X), gs.checkpoint, gs.all_sum, gs.tag)

    def whole(p):
        passing, stopped = (
            losses(p, X, directly, alone, tag) for tag in (lambda x, _: x, lambda x, _: x.detach())
        )
        return (passing[0] + stopped[1]) / 2

    assert_exact(ranks(2, work)[0], plain_grad(whole, PARAMS))


def test_a_constant_derivative_inside_the_loss_adds_no_collective_to_the_backward_pass(ranks, engine):
    def loss(p, x, checkpoint, total):
        value = rows(flat, p, x, checkpoint, total)
        [slope] = torch.autograd.grad(value, p["a"], retain_graph=True)
        return value * total(slope).square().sum()

    def work(world, checkpoint):
        with counting() as ops:
            grads = gs.grad(loss, engine=engine)(PARAMS, gs.shard(X), checkpoint, gs.all_sum)
        return grads, ops["allreduce_"]

    [(grads, sent), _], [(_, sent_directly), _] = ranks(2, work, gs.checkpoint), ranks(2, work, directly)
    assert sent == sent_directly
    assert_exact(grads, plain_grad(lambda p: loss(p, X, directly, alone) / 2, PARAMS))


def test_a_second_attempt_on_one_rank_alone_replays_a_checkpoints_collectives(ranks):
    def work(world):
        def fn(p, x):
            y = flat(p, x, gs.checkpoint, gs.all_sum)
            names = gs.all_gather([str(world.rank)])
            if world.rank:
                torch.ones(()).requires_grad_()  # torch.func refuses this, so this rank runs fn again.
            return gs.Mean(gs.all_gather(y).sin().sum() * len(names), len(x))

        step = gs.grad(fn)
        return [step(PARAMS, gs.shard(X)) for _ in range(2)]

    expected = plain_grad(lambda p: rows(flat, p, X, directly, alone) * 2 * 2 / 7, PARAMS)
    assert_exact(ranks(2, work), [[expected] * 2] * 2)
