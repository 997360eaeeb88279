"""State on real ranks: each reduction, the warning for state that would be blended, and bad input."""

import warnings

import pytest
import torch
from torch import nn
from torch.ao.quantization import MinMaxObserver
from torch.testing import assert_close

import gradsync as gs
from tests.reference import F64, assert_exact, counting, randn, refused

INF, NAN = torch.inf, torch.nan


def updated(state, update, reduce_state=None, pieces=1, w=None, **options):
    """The state after one step whose function applies `update` in each of `pieces` micro-batches."""
    step = gs.grad(
        lambda w, state, _: (w.sum(), update(state)), has_state=True, reduce_state=reduce_state, **options
    )
    return step(torch.ones(2) if w is None else w, state, gs.Microbatches([torch.ones(1)] * pieces))[1]


def assert_all_equal(results, expected):
    assert_close(results, [expected] * len(results), rtol=0, atol=0, equal_nan=True)


def test_a_queue_is_an_error_at_any_step_and_is_exact_once_its_keys_are_gathered(ranks, engine):
    def work(world):
        keys = torch.tensor([[1.0, 2.0], [5.0, 8.0]])[world.rank]

        def enqueue(gather, state):
            def fn(w, state):
                return w, {
                    "queue": torch.cat([gather(keys), state["queue"]])[:4],
                    "steps": state["steps"] + 1,
                }

            return gs.grad(fn, has_state=True, engine=engine)(torch.ones(()), state)[1]

        empty = {"queue": torch.zeros(4), "steps": 0}
        state = enqueue(gs.all_gather, enqueue(gs.all_gather, empty))
        for gather in (lambda keys: keys, lambda _: torch.tensor([1.0, 2.0]).roll(world.rank)):
            with pytest.raises(gs.ReplicaError, match=r"""state's 'queue': .*reduce_state.*"mean", "sum\""""):
                enqueue(gather, state)
        gathered = updated(empty, lambda state: {"queue": gs.all_gather(keys)}, engine=engine)
        return gathered["queue"].tolist()

    assert ranks(2, work) == [[1, 2, 5, 8]] * 2


def test_every_rank_is_told_even_one_that_holds_the_mean_or_had_no_data(ranks):
    def work(world):
        def update(state):
            return {"same": state["same"] + 0.1, "float": state["float"] + world.rank, "int": world.rank}

        state = {"same": randn(9, seed=0), "float": torch.zeros(2), "int": 0}
        with pytest.raises(gs.ReplicaError, match=r"'float'.*'int'"):
            updated(state, update, pieces=int(world.rank < 3))
        return updated(state, update, {"*": "mean", "int": "first"}, int(world.rank < 3))["float"].tolist()

    assert ranks(4, work) == [[1, 1]] * 4


def test_running_statistics_and_named_leaves_are_combined(ranks):
    def work(world):
        _, state, apply = gs.functional_with_state(nn.Sequential(nn.BatchNorm1d(3, affine=False)))
        x = torch.arange(6.0).view(2, 3) + 10 * world.rank

        def update(state):
            return {"norm": apply({}, state["norm"], x)[1], "mean": x[0, 0]}

        state = updated({"norm": state, "mean": 0.0}, update, {"mean": "mean"}, pieces=1)
        return state["norm"]["0.running_mean"], state["mean"]

    assert_close(ranks(2, work), [(torch.tensor([0.65, 0.75, 0.85]), torch.tensor(5.0))] * 2)


def test_observers_keep_the_extremes_of_all_ranks(ranks, engine):
    def work(world):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            _, state, apply = gs.functional_with_state(MinMaxObserver())
        x = torch.tensor([[-1.0, 1.0], [0.0, 9.0]])[world.rank]
        rules = {"min_val": "min", "max_val": "max"}
        state = updated(state, lambda state: apply({}, state, x)[1], rules, engine=engine)
        return state["min_val"], state["max_val"]

    assert ranks(2, work) == [(-1, 9)] * 2


def test_a_counter_adds_every_ranks_rows_in_every_piece(ranks, engine):
    def work(world):
        def count(state, pieces):
            return updated(state, lambda rows: rows + 2, {"*": "sum"}, pieces, engine=engine)

        first = count(0, 1)
        return first, count(first, 3 * world.rank), count(2**60 + 1, 1), count(0.5, 1 - world.rank)

    assert ranks(2, work) == [(4, 10, 2**60 + 5, 2.5)] * 2


def test_a_hidden_state_stays_on_its_rank_and_off_the_wire(ranks, engine):
    lstm, x = nn.LSTM(2, 3).double(), randn(2, 4, 5, 2)

    def work(world):
        params, apply = gs.functional(lstm)

        def loss(params, state, x):
            y, hidden = apply(params, x, state["hidden"])
            return y.mean(), {"hidden": hidden}

        step = gs.grad(loss, has_state=True, reduce_state={"hidden.*": "local"}, engine=engine)
        mine = x.split([3, 2], dim=2)[world.rank]
        state = {"hidden": tuple(torch.zeros(2, 1, mine.shape[2], 3, dtype=F64))}
        for chunk in mine:
            _, state = step(params, state, chunk)
        assert not state["hidden"][0].requires_grad
        return torch.stack(state["hidden"])

    assert_exact(torch.cat(ranks(2, work), dim=2), torch.stack(lstm(x.flatten(0, 1))[1]))


DTYPES = [
    torch.float16,
    torch.bfloat16,
    torch.float32,
    F64,
    torch.int8,
    torch.uint8,
    torch.int32,
    torch.int64,
]
SHAPES = [(), (0,), (5,), (2, 3, 1, 2), (2**16,)]


@pytest.mark.parametrize("how", ["mean", "sum", "min", "max", "first"])
def test_each_reduction_over_dtypes_and_shapes(ranks, how):
    dtypes = [dtype for dtype in DTYPES if dtype.is_floating_point or how != "mean"]
    dtypes += [torch.complex64] if how not in ("min", "max") else []
    dtypes += [torch.bool] if how not in ("mean", "sum") else []

    def leaves(seed):
        """Small multiples of 3, so that every reduction of three of them is exact in every dtype."""
        generator = torch.Generator().manual_seed(seed)
        draws = [3 * torch.randint(-2, 3, shape, generator=generator) for shape in SHAPES]
        draws[3] = draws[3].contiguous(memory_format=torch.channels_last)
        return [(x + 9 * seed if dtype == torch.uint8 else x).to(dtype) for dtype in dtypes for x in draws]

    def expected(old, *news):
        wide = torch.stack(news).to(torch.complex128 if old.is_complex() else F64)
        if how == "sum":
            return (wide.sum(0) - 2 * old.to(wide.dtype)).to(old.dtype)
        if how == "first":
            return news[0]
        return {"mean": torch.mean, "min": torch.amin, "max": torch.amax}[how](wide, 0).to(old.dtype)

    def work(world):
        with counting() as ops:
            state = updated(leaves(0), lambda _: leaves(1 + world.rank), {"*": how})
        assert ops["allreduce_"] == 1
        assert [x.untyped_storage().nbytes() for x in state] == [x.nbytes for x in state]
        assert state[3].is_contiguous(memory_format=torch.channels_last)
        return state

    assert_all_equal(ranks(3, work), list(map(expected, *map(leaves, range(4)))))


def test_nans_and_infinities(ranks):
    old = torch.tensor([0, 0, 0, INF, 0])
    news = torch.tensor([[1, INF, -INF, INF, 3], [NAN, 1, 1, INF, 6], [1, 1, 1, INF, 9]])
    constant = torch.cat([randn(50), torch.tensor([NAN, -INF, torch.finfo(F64).min])])
    rules = {how: how for how in ("mean", "sum", "min", "max", "first")}

    def work(world):
        state = {**dict.fromkeys(rules, old), "constant": constant}
        return updated(state, lambda state: state | dict.fromkeys(rules, news[world.rank]), rules)

    expected = {"mean": news.mean(0), "sum": news.sum(0), "min": news.amin(0), "max": news.amax(0)}
    assert_all_equal(ranks(3, work), {**expected, "first": news[0], "constant": constant})


def test_integers_are_exact_in_a_float32_step(ranks):
    def work(world):
        news = torch.tensor([[2**62 + 1, -(2**62) - 1], [2**62 + 2, -(2**62) - 2]])[world.rank]
        rules = {"min": "min", "max": "max"}
        return updated(dict.fromkeys(rules, news * 0), lambda _: dict.fromkeys(rules, news), rules)

    expected = {"min": [2**62 + 1, -(2**62) - 2], "max": [2**62 + 2, -(2**62) - 1]}
    assert_all_equal(ranks(2, work), {how: torch.tensor(x) for how, x in expected.items()})


def test_a_rank_with_no_piece_has_no_say(ranks):
    rules = {how: how for how in ("mean", "sum", "min", "max")}
    old = {"mean": 0.1, "sum": 1.0, "min": -9.0, "max": 9.0}

    def work(world):
        def update(state):
            return {
                "mean": 1.0 * world.rank,
                "sum": state["sum"] + 1,
                "min": 1.0 * world.rank,
                "max": -1.0 * world.rank,
            }

        return updated(old, update, rules, pieces=world.rank), updated(old, update, rules, pieces=0)

    new = {"mean": 1.5, "sum": 4.0, "min": 1.0, "max": -1.0}
    assert_all_equal(
        ranks(3, work), tuple({k: torch.tensor(x) for k, x in tree.items()} for tree in (new, old))
    )


def test_a_python_float_is_as_precise_as_the_parameters(ranks):
    def work(world):
        wide = updated(1e8, lambda x: x + 1, w=torch.ones(2, dtype=F64))
        return wide.item(), updated(1.0, lambda x: x + 1).dtype

    assert ranks(2, work) == [(1e8 + 1, torch.float32)] * 2


def test_half_precision_under_autocast_and_an_old_leaf_that_requires_grad(ranks):
    def work(world):
        old = [torch.ones(2, dtype=torch.float16), torch.ones(2, requires_grad=True)]
        with torch.autocast("cpu"):
            new = updated(old, lambda state: [x + 1 for x in state], {"*": "sum"})
        return [(x.tolist(), x.requires_grad) for x in new]

    assert ranks(2, work) == [[([3, 3], False)] * 2] * 2


def test_the_narrower_glob_wins_in_either_order(ranks):
    rules = {"*": "sum", "a.*": "max", "a.y": "local", "b": "min"}

    def work(world):
        new = {"a": {"x": 1 + world.rank, "y": 1 + world.rank}, "b": 1 + world.rank, "c": 1 + world.rank}
        mine = dict(reversed(rules.items())) if world.rank else rules
        return updated({"a": {"x": 0, "y": 0}, "b": 0, "c": 0}, lambda _: new, mine)

    assert ranks(2, work) == [{"a": {"x": 2, "y": 1 + rank}, "b": 1, "c": 3} for rank in range(2)]


def test_an_unsynced_step_reduces_nothing_but_checks_its_globs(ranks):
    def work(world):
        with refused("reduce_state='row'", "matches no leaf"):
            updated({"rows": 0}, lambda state: state, {"row": "sum"}, sync=False)
        return updated(0, lambda rows: rows + 1 + world.rank, {"*": "sum"}, sync=False)

    assert ranks(2, work) == [1, 2]


def test_the_jacobian_takes_the_option(ranks):
    def work(world):
        def fn(w, rows):
            return w.sum(), rows + 2

        options = {"has_state": True, "reduce_state": {"*": "sum"}}
        return gs.value_and_jacobian(fn, **options)(torch.ones(2), 1)[0][1]

    assert ranks(2, work) == [5, 5]


BAD_INPUT = [
    ({"rows": "summ"}, ["'summ'", "'rows'", "Did you mean 'sum'?"]),
    ({"rows": sum}, ["the reductions are", "'local'"]),
    ("sum", ["Pass a dict"]),
    ({"row": "sum"}, ["reduce_state='row'", "matches no leaf", "Did you mean 'rows'?"]),
    ({"nest": "sum"}, ["Did you mean 'nest.*'?"]),
    ({"nest.*": "sum", "*.x": "max"}, ["'nest.x'", "both", "Narrow"]),
    ({"rows": "mean"}, ["'rows'", "int64", "floating"]),
    ({"flag": "sum"}, ["'flag'", '"max"']),
    ({"b.x": "min"}, ["'b.x'", "no order"]),
    ({"grows": "sum"}, ["'grows'", "shape [1]", "zeros of the shape [2]"]),
    ({"name": "first"}, ["'name'", "not a tensor", "gs.broadcast"]),
]


def test_bad_input_is_refused_on_every_rank_and_the_next_step_works(ranks):
    def work(world):
        state = {"rows": 0, "flag": True, "nest": {"x": 0.0, "y": 0.0}, "b": {"x": torch.tensor(1j)}}
        state |= {"grows": torch.zeros(1), "name": "text"}
        for rules, words in BAD_INPUT:
            with refused(*words):
                updated(state, lambda state: state | {"grows": torch.ones(2)}, rules)
        with refused("has_state=True"):
            gs.grad(torch.sum, reduce_state={"*": "sum"})(torch.ones(()))
        return updated(0, lambda rows: rows + 1, {"*": "sum"})

    assert ranks(2, work) == [2, 2]


@pytest.mark.parametrize("other", [None, {"rows": "first"}, {"rows": "local"}])
def test_ranks_that_differ_in_the_option_are_told(ranks, other):
    def work(world):
        def step(rules):
            return updated({"rows": 0}, lambda state: {"rows": state["rows"] + 1}, rules)

        for _ in range(3):
            step({"rows": "sum"})
        with pytest.raises(gs.MismatchError, match=r"on reduce_state, which must be the same.*'rows': 'sum'"):
            step(other if world.rank else {"rows": "sum"})

    ranks(2, work)


@pytest.mark.usefixtures("fake_world")
def test_on_meta_nothing_is_read_and_nothing_is_float64():
    rules = {how: how for how in ("mean", "sum", "min", "max", "first", "local")}
    state = {
        name: [torch.ones(2, device="meta"), torch.ones(3, device="meta"), 1.0] for name in [*rules, "other"]
    }
    dtypes = set()

    class Watch(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and result.is_meta:
                dtypes.add(result.dtype)
            return result

    with Watch():
        globs = {f"{how}.*": how for how in rules}
        new = updated(state, lambda state: state, globs, w=torch.ones(2, device="meta"))
    assert all(leaves[0].is_meta for leaves in new.values())
    assert torch.float32 in dtypes
    assert F64 not in dtypes


def test_more_layers_cost_no_more_kernels_than_in_plain_torch(ranks):
    def work(world):
        def extra_operators(layers):
            model, x = (
                nn.Sequential(*(nn.BatchNorm1d(4, affine=False) for _ in range(layers))),
                torch.ones(2, 4),
            )
            _, state, apply = gs.functional_with_state(model)
            for _ in range(2):
                with counting() as ours:
                    state = updated(state, lambda state: apply({}, state, x)[1])
            gs.assign_params(model, {}, state)
            with counting() as plain:
                model(x)
            del ours["bytes"], ours["detach"]  # Detaching a leaf runs no kernel.
            return ours.total() - plain.total()

        return extra_operators(53) - extra_operators(3)

    assert ranks(2, work) == [0, 0]
