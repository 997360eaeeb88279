"""Collectives under `gs.Microbatches`."""

import pytest
import torch
from torch.nn.functional import one_hot

import gradsync as gs
from tests.autodiff.test_checkpoint import directly
from tests.reference import assert_exact, assert_same_bits, plain_grad, randn

EXPERTS = 3
PARAMS = {"router": randn(4, EXPERTS, seed=1), "experts": randn(EXPERTS, 4, 4, seed=2)}


def mixture(p, x, total):
    """Top-1 routing, with the Switch Transformer's balance loss over the tokens of all ranks."""
    probabilities = (x @ p["router"]).softmax(1)
    gate, choice = probabilities.max(1)
    y = gate[:, None] * torch.einsum("ni,nij->nj", x, p["experts"][choice])
    load, mass, tokens = total((one_hot(choice, EXPERTS).sum(0), probabilities.sum(0), len(x)))
    return (y - x).square().sum(), EXPERTS * (load * mass).sum() / tokens**2


@pytest.mark.parametrize("checkpoint", [directly, gs.checkpoint])
@pytest.mark.parametrize("balance_is_counted", [False, True])
@pytest.mark.parametrize(
    "tokens", [[(5, 2), (1, 4), (3, 3)], [(4, 1, 2), (0, 6, 3)]], ids=["2 ranks", "3 ranks"]
)
def test_a_mixture_of_experts_balanced_over_all_ranks(ranks, engine, tokens, balance_is_counted, checkpoint):
    pieces = [[randn(rows, 4) for rows in by_rank] for by_rank in tokens]
    sizes = torch.tensor(tokens).sum(1).double()

    def fn(p, x):
        error, balance = checkpoint(mixture, p, x, gs.all_sum)
        return {
            "error": gs.Mean(error, len(x)),
            "balance": gs.Mean.of(balance, len(x)) if balance_is_counted else balance,
        }

    def work(world):
        step = gs.value_and_grad(fn, weights={"balance": 0.3}, engine=engine)
        return [step(PARAMS, gs.Microbatches(piece[world.rank] for piece in pieces)) for _ in range(3)][-1]

    def whole(p):
        errors, balances = map(
            torch.stack, zip(*(mixture(p, torch.cat(x), lambda t: t) for x in pieces), strict=True)
        )
        balance = balances @ sizes / sizes.sum()
        return {"error": errors.sum() / sizes.sum(), "balance": balance}

    results = ranks(len(tokens[0]), work)
    assert_same_bits(results)
    grads = plain_grad(lambda p: whole(p)["error"] + 0.3 * whole(p)["balance"], PARAMS)
    assert_exact(results[0], (whole(PARAMS), grads))


def test_a_plain_loss_over_split_pieces_is_weighted_by_rows(ranks, engine):
    w, parts = {"w": randn(3)}, [randn(5, 3), randn(2, 3)]

    def row_losses(p, x, total):
        return (x @ p["w"] - total((x @ p["w"]).tanh().sum())).square()

    def work(world):
        step = gs.grad(lambda p, x: row_losses(p, x, gs.all_sum).mean(), engine=engine)
        return step(w, gs.Microbatches.split(parts[world.rank], 2))

    pieces = [torch.cat(piece) for piece in zip(*(x.tensor_split(2) for x in parts), strict=True)]
    expected = plain_grad(lambda p: torch.cat([row_losses(p, x, lambda t: t) for x in pieces]).mean(), w)
    assert_exact(ranks(2, work)[0], expected)


@pytest.mark.parametrize("pieces", [(2, 3, 2), (2, 1, 2), (0, 2, 2), (0, 0, 1)])
@pytest.mark.parametrize("good_steps", [0, 4])
@pytest.mark.parametrize(
    ("transform", "collective"), [(gs.grad, gs.all_sum), (gs.grad, gs.all_gather), (gs.evaluate, gs.all_mean)]
)
def test_different_numbers_of_pieces_are_an_error_on_every_rank(
    ranks, pieces, good_steps, transform, collective
):
    def work(world):
        step, w = transform(lambda w, x: collective(w * x).sum()), torch.ones(2)
        for _ in range(good_steps):
            step(w, gs.Microbatches([1.0] * 2))
        with pytest.raises(gs.MismatchError, match=r"Microbatches.*the same number of pieces"):
            step(w, gs.Microbatches([1.0] * pieces[world.rank]))

    ranks(3, work)


def test_pieces_of_different_local_calls_are_not_paired(ranks):
    def work(world):
        step = gs.grad(lambda w, x: gs.all_sum(w * x), sync=False)
        calls = (step(torch.ones(()), gs.Microbatches([1.0] * n)) for n in (1 + world.rank, 2 - world.rank))
        with pytest.raises(gs.MismatchError, match=r"Microbatches.*the same number of pieces"):
            list(calls)

    ranks(2, work)
