"""`gs.all_to_all`, against one process that holds every rank's rows."""

import warnings

import pytest
import torch
import torch.utils.checkpoint

import gradsync as gs
from tests.guard.common import assert_all_raise, caught
from tests.reference import assert_exact, plain_grad, randn, refused

ROUTES = [[2, 0, 1], [0, 0, 0], [1, 0, 3]]
"""The rows from each rank to each. Rank 1 neither sends nor gets any."""


def routed(parts, routes=ROUTES):
    pieces = [part.split(counts) for part, counts in zip(parts, routes, strict=True)]
    return [torch.cat(arrivals) for arrivals in zip(*pieces, strict=True)]


def test_rows_of_any_dtype_and_strides_arrive_in_the_order_of_their_senders(ranks):
    def rows(rank):
        x = randn(2, sum(ROUTES[rank]), seed=rank).T
        return {"x": x, "half": x.bfloat16()[:, 0], "is": x > 0, "z": (x * 1j).conj(), "none": x[:, :0]}

    def work(world):
        equal_parts = gs.all_to_all(torch.arange(6) + 10 * world.rank)
        nothing = gs.all_to_all(torch.ones(0, 2))
        return gs.all_to_all(rows(world.rank), torch.tensor(ROUTES[world.rank])), equal_parts, nothing

    for rank, (found, equal_parts, nothing) in enumerate(ranks(3, work)):
        expected = {name: routed([rows(r)[name] for r in range(3)])[rank] for name in rows(0)}
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
        assert equal_parts.tolist() == [10 * sender + 2 * rank + i for sender in range(3) for i in range(2)]
        assert nothing.shape == (0, 2)


def test_derivatives_equal_one_process(ranks, engine):
    params, parts = {"w": randn(2, 2), "v": randn(2)}, [randn(sum(counts), 2) for counts in ROUTES]

    def expert(p, h):
        return (h * p["v"]).sin().cumsum(0)

    def on_ranks(p, x, rank):
        counts = torch.tensor(ROUTES[rank])
        return gs.all_to_all(expert(p, gs.all_to_all(x @ p["w"], counts)), gs.all_to_all(counts))

    def alone(p, x):
        outputs = [expert(p, h) for h in routed((x @ p["w"]).split([len(part) for part in parts]))]
        return torch.cat(routed(outputs, list(zip(*ROUTES, strict=True))))

    def losses(net):
        def penalty(p, x):
            return torch.func.grad(lambda x: net(p, x).square().sum())(x).square().sum()

        def tangent(p, x):
            with warnings.catch_warnings():  # torch loads its rules for forward mode with `jit.script`.
                warnings.simplefilter("ignore")
                return torch.func.jvp(lambda x: net(p, x), (x,), (x.cos(),))[1].square().sum()

        return [lambda p, x: (net(p, x) * x).sum(), penalty, tangent]

    def work(world):
        def net(p, x):
            return on_ranks(p, x, world.rank)

        fns = [*losses(net), losses(lambda p, x: gs.checkpoint(net, p, x))[0]]
        if engine == "autograd":
            fns += losses(lambda *args: torch.utils.checkpoint.checkpoint(net, *args, use_reentrant=False))[
                :1
            ]
        return [gs.grad(fn, engine=engine)(params, parts[world.rank]) for fn in fns]

    expected = [plain_grad(lambda p, fn=fn: fn(p, torch.cat(parts)) / 3, params) for fn in losses(alone)]
    for found in ranks(3, work):
        assert_exact(found, expected + expected[:1] * (len(found) - 3))


def test_a_rank_whose_rows_are_constants_or_that_ignores_what_it_gets(ranks, engine):
    def work(world):
        def loss(w):
            arrived = gs.all_to_all(torch.ones(2) * (w if world.rank else 5), [2, 0])
            return w * 0 if world.rank else arrived.square().sum()

        return gs.grad(loss, engine=engine)(torch.tensor(3.0))

    assert ranks(2, work) == [2 * 2 * 3 / 2] * 2


def test_a_mismatch_raises_on_every_rank_and_leaves_them_in_step(ranks):
    def work(world):
        rank, x = world.rank, torch.ones(4, 2)
        for _ in range(4):  # The next call is now predicted, so no handshake precedes it.
            gs.all_to_all(x)
        errors = [
            caught(gs.all_to_all, torch.ones(4, 2 + rank)),
            caught(gs.all_to_all, x.double() if rank else x),
            caught(gs.all_to_all if rank else gs.all_gather, x),
            caught(gs.all_to_all, x, [2, 2 + rank]),
            caught(gs.all_to_all, x, [4 + rank, -rank]),
            caught(gs.all_to_all, x[rank:]),
        ]
        assert gs.all_to_all(torch.full((2,), rank)).tolist() == [0, 1]
        return errors

    width, dtype, call, *counts = zip(*ranks(2, work), strict=True)
    assert_all_raise(width, gs.MismatchError, "shape of a row", "[3]")
    assert_all_raise(dtype, gs.MismatchError, "float64")
    assert_all_raise(call, gs.MismatchError, "gs.all_gather")
    for errors in counts:
        assert_all_raise(errors, gs.UsageError, "On rank 1", "`counts`")


@pytest.mark.parametrize("counts", [[1, 1], 2, [2.0], torch.ones(1, 1, dtype=torch.int64), "2"], ids=str)
def test_bad_counts(counts):
    with refused("one integer for each of the 1 ranks"):
        gs.all_to_all(torch.ones(2), counts)


def test_a_world_of_one_and_leaves_without_rows():
    x = torch.ones(2)
    assert gs.all_to_all(x, [torch.tensor(2)]).add_(1).tolist() == [2, 2] != x.tolist()
    for bad in (torch.ones(()), {"a": "text"}, None):
        with refused("Pass a tensor with rows"):
            gs.all_to_all(bad)


def test_neither_direction_reads_the_device(fake_world, engine):
    def loss(w):
        return gs.all_to_all(torch.ones(8, 3, device="meta") * w).sum()

    assert gs.grad(loss, engine=engine)(torch.ones(3, device="meta")).is_meta
