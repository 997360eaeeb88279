import types
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import gradsync as gs
from gradsync._guard import channel
from tests.guard.common import assert_all_raise, caught
from tests.reference import F64, assert_exact, assert_same_bits, counting, plain_grad, randn, refused


def loss(p, batch):
    return (batch["x"] @ p["w"]).sin().mean()


@pytest.mark.parametrize("n", [1, 3, 20])
@pytest.mark.parametrize("sync", [True, False])
def test_split_is_weighted_by_rows(engine, n, sync):
    params, batch = {"w": randn(3)}, {"x": randn(7, 3), "ids": list("abcdefg"), "rate": 0.1}
    value, grads = gs.value_and_grad(loss, engine=engine, sync=sync)(params, gs.Microbatches.split(batch, n))
    assert_exact(value, loss(params, batch))
    assert_exact(grads, plain_grad(lambda p: loss(p, batch), params))


def test_state_is_threaded_and_aux_is_a_list(engine):
    def fn(w, seen, x, *, names):
        return (w * x).mean(), seen * 10 + len(x), names

    step = gs.value_and_grad(fn, has_state=True, has_aux=True, engine=engine)
    pieces, names = gs.Microbatches([torch.ones(1), torch.full((3,), 3.0)]), gs.Microbatches("ab")
    assert step(torch.tensor(1.0), torch.tensor(0), pieces, names=names) == ((2.5, 13, ["a", "b"]), 2.5)


def test_pieces_are_read_lazily_and_let_go(engine):
    alive = weakref.WeakSet()

    def pieces():
        for _ in range(20):
            assert len(alive) <= 2
            x = torch.ones(3)
            alive.add(x.untyped_storage())
            yield x

    def fn(w, x):
        return gs.Mean((w * x).sum(), x.sum())

    assert gs.grad(fn, engine=engine)(torch.tensor(1.0), gs.Microbatches(pieces())) == 1


def test_half_precision_accumulates_in_single(engine):
    pieces = gs.Microbatches(torch.tensor([256.0] + [1] * 8, dtype=torch.bfloat16).unbind())
    step = gs.grad(lambda w, x: gs.Mean(w * x, 1 / 9), engine=engine)
    assert step(torch.ones((), dtype=torch.bfloat16), pieces) == 264


def test_leaves_that_share_a_gradient_accumulate_apart(engine):
    step = gs.grad(lambda p, x: ((p[0] + p[1]) * x).sum() + (p[0] * x).sum() * (x[0] > 1), engine=engine)
    grads = step(
        [torch.ones(2), torch.ones(2)], gs.Microbatches([torch.full((2,), k) for k in (1.0, 2.0, 3.0)])
    )
    torch.testing.assert_close(grads, [torch.full((2,), 11 / 3), torch.full((2,), 2.0)])


@pytest.mark.parametrize("count", [0, torch.tensor(0)])
@pytest.mark.parametrize("make", [gs.Mean, gs.Mean.of])
def test_a_piece_that_counts_nothing_adds_nothing(engine, count, make):
    step = gs.value_and_grad(lambda w, piece: make(w * piece[0], piece[1]), engine=engine)
    assert step(torch.tensor(2.0), gs.Microbatches([(torch.nan, count), (3.0, 1)])) == (6, 3)
    assert step(torch.tensor(2.0), (torch.nan, count)) == (0, 0)


def test_bad_pieces():
    w, step = torch.ones(()), gs.grad(lambda w, *pieces: dict.fromkeys(pieces[0], w))
    with refused("'x' has 3", "'y' has 2", "gs.Microbatches([piece"):
        gs.Microbatches.split({"x": torch.ones(3), "y": ["a", "b"]}, 2)
    with refused("Tensor", "split"):
        gs.Microbatches(torch.ones(3))
    with refused("n=0"):
        gs.Microbatches.split(torch.ones(3), 0)
    with refused("no pieces", "earlier call"):
        step(w, gs.Microbatches([]))
    with refused("disagree on 'b'", "piece 1", "None"):
        step(w, gs.Microbatches(["ab", "a"]))
    with refused("ended after 1 pieces"):
        step(w, gs.Microbatches("a"), gs.Microbatches("ab"))
    once = gs.Microbatches(iter("a"))
    step(w, once)
    with refused("used up"):
        step(w, once)


def test_no_pieces_at_all_give_zeros_once_the_losses_are_known():
    step = gs.value_and_grad(lambda w, x: [w * x, gs.Mean(w, 1)])
    step(torch.ones(()), gs.Microbatches([2.0]))
    assert step(torch.ones(()), gs.Microbatches([])) == ([0, 0], 0)


def test_token_counts(ranks, engine):
    params, counts = {"w": randn(3)}, [[1, 7, 0], [3, 13]]
    pieces = [[randn(count, 3) for count in rank] for rank in counts]

    def work(world):
        step = gs.value_and_grad(
            lambda p, x: gs.Mean.of(loss(p, {"x": x}), (x[:, 0] != 0).sum()), engine=engine
        )
        with counting() as ops:
            result = step(params, gs.Microbatches(pieces[world.rank]))
        assert ops["allreduce_"] == 1
        return result

    results, whole = ranks(2, work), {"x": torch.cat(pieces[0] + pieces[1])}
    assert_same_bits(results)
    assert_exact(results[0], (loss(params, whole), plain_grad(lambda p: loss(p, whole), params)))


def test_plain_losses_are_averaged_over_all_pieces_of_all_ranks(ranks):
    def work(world):
        pieces = [[1.0, 2.0, 3.0], [], [10.0]][world.rank]
        step = gs.value_and_grad(
            lambda w, s, x: ({"a": w * x}, s + x), has_state=True, reduce_state={"*": "mean"}
        )
        return step(torch.ones((), dtype=F64), torch.zeros((), dtype=F64), gs.Microbatches(pieces))

    assert ranks(3, work) == [(({"a": 4}, 8), 4)] * 3


PIECES = {
    "tensor": (lambda x: x, lambda piece: piece),
    "dict": (lambda x: {"x": x, "t": torch.tensor(1), "names": ["a"] * 9}, lambda piece: piece["x"]),
    "object": (lambda x: types.SimpleNamespace(x=x, y=x[:, 0]), lambda piece: piece.x),
    "array": (np.asarray, torch.as_tensor),
    "strings": (
        lambda x: [" ".join(map(repr, row)) for row in x.tolist()],
        lambda piece: torch.tensor([list(map(float, row.split())) for row in piece], dtype=F64),
    ),
}


def test_a_plain_loss_is_a_mean_over_the_rows_of_any_pieces(ranks):
    params, x = {"w": randn(3)}, randn(9, 3)

    def work(world):
        mine, results = [x[:5].split([1, 4]), [], [x[5:8], x[8:]]][world.rank], []
        for wrap, unwrap in PIECES.values():
            step = gs.value_and_grad(lambda p, piece, unwrap=unwrap: loss(p, {"x": unwrap(piece)}))
            results.append(step(params, gs.Microbatches(map(wrap, mine))))
        results.append(gs.value_and_grad(loss)(params, gs.Microbatches({"x": x} for x in [*mine, x[:0]])))
        loader = DataLoader(gs.shard(torch.eye(7, dtype=F64)[6]), batch_size=2)
        return results, gs.evaluate(torch.mean)(gs.Microbatches(loader))

    expected = loss(params, {"x": x}), plain_grad(lambda p: loss(p, {"x": x}), params)
    for results, value in ranks(3, work):
        assert_exact(results, [expected] * (len(PIECES) + 1))
        assert value == 1 / 7


def test_pieces_whose_tensors_share_no_first_dimension_count_equally():
    mean = gs.evaluate(lambda piece, *_: piece[0].mean())
    pieces = [(torch.zeros(1), torch.ones(2)), (torch.ones(3), torch.ones(2))]
    assert mean(gs.Microbatches(pieces)) == 0.5
    others = gs.Microbatches([torch.ones(5)] * 2)  # The rows that `split` has cut hold beside any others.
    assert mean(gs.Microbatches.split([torch.tensor([0.0, 0.0, 3.0])], 2), others) == 1


def test_a_piece_may_hold_a_long_chain_of_objects():
    chain = None
    for _ in range(2000):
        chain = types.SimpleNamespace(next=chain)
    pieces = [types.SimpleNamespace(chain=chain, x=x) for x in (torch.zeros(3), torch.ones(1))]
    assert gs.evaluate(lambda piece: piece.x.mean())(gs.Microbatches(pieces)) == 0.25


ROWS, ROWLESS = (torch.ones(2), torch.ones(2)), (torch.ones(2), torch.ones(3))


@pytest.mark.parametrize("sync", [True, False])
def test_one_rank_may_not_mix_rows_with_pieces_that_have_none(sync):
    with pytest.raises(gs.MismatchError, match=r"no first dimension.*gs\.Mean\.of"):
        gs.grad(lambda w, x: w * x[0].mean(), sync=sync)(torch.ones(()), gs.Microbatches([ROWS, ROWLESS]))


@pytest.mark.parametrize("is_late", [False, True], ids=["at once", "as on a GPU"])
@pytest.mark.parametrize("other", [None, [ROWLESS], [ROWS, ROWLESS]], ids=["whole", "rowless", "both"])
def test_a_mix_over_the_ranks_is_an_error_unless_every_loss_is_a_mean(ranks, other, is_late):
    def work(world):
        batch = gs.Microbatches([ROWS]) if world.rank else gs.Microbatches(other) if other else ROWS
        plain, w = gs.grad(lambda w, x: w * x[0].mean()), torch.ones(())
        with mock.patch.object(channel, "is_free_to_read", return_value=not is_late):
            assert gs.grad(lambda w, x: gs.Mean(w * x[0].sum(), 2))(w, batch) == 1
            assert plain(w, gs.Microbatches([]) if world.rank else ROWS) == 1
            if is_late:
                assert plain(w, batch).isfinite()
            return caught(plain, w, batch)

    assert_all_raise(ranks(2, work), gs.MismatchError, "whole batch", "on every rank")


def test_a_first_call_in_which_one_rank_has_no_piece_and_the_other_no_loss(ranks):
    def work(world):
        return gs.value_and_grad(lambda w, x: None)(torch.ones(()), gs.Microbatches([1] * world.rank))

    assert ranks(2, work) == [(0, 0)] * 2
