"""Every cycle of exchanges is predicted once it has repeated, in bounded memory."""

import functools
import itertools
import random
import tracemalloc
from unittest import mock

import pytest
import torch

import gradsync as gs
from gradsync._guard import prediction
from gradsync._guard.handshake import Handshake
from gradsync._guard.manifest import Manifest
from gradsync._guard.prediction import ExchangeHistory
from tests.guard.common import loss, make_batch, make_params, two_losses


@functools.cache
def manifest(name):
    return Manifest(str(name), {})


def misses(history, names):
    count = 0
    for name in names:
        count += history.predicted is not manifest(name)
        history.record(manifest(name))
    return count


def layers(names):
    return [*(("forward", n) for n in names), "counts", *(("backward", n) for n in names[::-1]), "gradient"]


CYCLES = {
    "one step": "s",
    "generator and critic in lockstep": "lc" * 5 + "lg",
    "five means": "mmmmmbbbbbs",
    "counts and gradient": "cg",
    "50 equal layers": layers([0] * 50),
    "50 layers of four widths": layers([n // 13 + n % 3 // 2 for n in range(50)]),
    "500 different layers": layers(range(500)),
    "an evaluation every 5000 steps": "cg" * 5000 + "e" * 7,
    "layers, with a log and an evaluation": ([*layers([0, 0, 1])] * 10 + ["log"]) * 20 + ["evaluate"] * 3,
}


@pytest.mark.parametrize("name", CYCLES)
def test_a_cycle_is_predicted_after_two_rounds(name):
    history, cycle = ExchangeHistory(), list(CYCLES[name])
    misses(history, ["broadcast", *cycle, *cycle, cycle[0]])
    assert misses(history, cycle[1:] + cycle * 7) == 0


def test_every_short_cycle_is_predicted_after_three_rounds_whatever_came_before():
    before = random.Random(0)
    for length in range(1, 10):
        for cycle in itertools.product("ab", repeat=length):
            history = ExchangeHistory()
            misses(history, before.choices("abc", k=4))
            misses(history, cycle * (3 + 4 // length))  # It must also outlast the four before it.
            assert misses(history, cycle * 4) == 0, cycle


def test_the_steps_between_rare_events_are_predicted_from_the_start():
    lengths = [100, 300, 50, 1000, 7]
    assert misses(ExchangeHistory(), "".join("lcg" * length + "e" for length in lengths)) <= 4 * len(lengths)


def test_a_predicted_call_searches_nothing_and_the_history_stays_bounded():
    history = ExchangeHistory()
    misses(history, "abc" * 3)
    tracemalloc.start()
    try:
        with mock.patch.object(prediction, "_distance_to_longest_match", side_effect=AssertionError):
            assert misses(history, itertools.islice(itertools.cycle("abc"), 150_000)) == 0
        assert tracemalloc.get_traced_memory()[1] < 2**20  # The whole history would take more.
    finally:
        tracemalloc.stop()


def generator_and_critic(rank):
    for number in gs.lockstep(range(4)):
        gs.grad(two_losses if number == 3 else loss)(make_params(), make_batch(rank))


def five_means(rank):
    def fn(w):
        for _ in range(5):
            w = gs.all_mean(w * (rank + 1)).sin()
        return w.sum()

    gs.grad(fn)(torch.ones(2))


@pytest.mark.parametrize("one_round", [generator_and_critic, five_means])
def test_ranks_shake_no_hands_once_a_cycle_has_repeated(ranks, one_round):
    def job(world):
        counts = []
        for _ in range(6):
            with mock.patch.object(Handshake, "offer", autospec=True, side_effect=Handshake.offer) as offer:
                one_round(world.rank)
            counts.append(offer.call_count)
        return counts

    for counts in ranks(2, job):
        assert counts[0] > 0
        assert counts[2:] == [0] * 4
