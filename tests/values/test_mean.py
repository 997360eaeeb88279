"""A `gs.Mean` is a value: what happens later to the tensors that it was made from does not change it."""

import collections
import copy

import pytest
import torch

import gradsync as gs
from tests.reference import refused

Pair = collections.namedtuple("Pair", "first second")
NESTS = {
    "alone": lambda x: x,
    "dict": lambda x: {"a": [x], "b": None},
    "ordered": lambda x: collections.OrderedDict(a=(x,)),
    "named": lambda x: Pair(x, None),
    "default": lambda x: collections.defaultdict(list, a=x),
}


def changed_later(is_total, nest):
    """A loss of `w`, whose total and container go on to hold more."""

    def fn(w):
        total = 2 * w if is_total else 1 * w
        given = nest(total)
        mean = gs.Mean(given, 2) if is_total else gs.Mean.of(given, 2)
        total += 100 * w
        if isinstance(given, dict):
            given["a"] = total
        return mean

    return fn


@pytest.mark.parametrize("is_total", [True, False])
def test_later_changes_do_not_reach_a_mean(ranks, engine, is_total):
    def work(world):
        w = torch.tensor(1.0)
        steps = [gs.value_and_grad(changed_later(is_total, nest), engine=engine) for nest in NESTS.values()]
        means = [gs.all_mean(changed_later(is_total, nest)(w)) for nest in NESTS.values()]
        return [step(w) for step in steps], means

    values = [1, {"a": [1], "b": 0}, {"a": (1,)}, (1, 0), {"a": 1}]
    for results, means in ranks(2, work):
        assert results == [(value, 1) for value in values]
        assert means == [nest(1) for nest in NESTS.values()]


def test_a_large_total_is_not_copied_so_a_change_to_it_is_refused():
    total = torch.ones(3)
    mean = gs.Mean({"w": total}, 2)
    kept = copy.deepcopy(mean)
    assert mean.total["w"] is total
    total += 1
    with refused("[3]", "changed in place", "clone"):
        gs.all_mean(mean)
    assert gs.all_mean(kept)["w"].tolist() == [0.5] * 3
