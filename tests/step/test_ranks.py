"""Steps on real ranks, against one process."""

import pytest
import torch

import gradsync as gs
from tests.reference import F64, assert_exact, assert_same_bits, counting, plain_grad, randn


def model(p, x, tag=gs.tag):
    h = (x @ p["trunk"]).tanh()
    y = tag(h.softmax(1), "a") * h
    return {"one": (y @ p["one"]).sin().mean(), "two": (y @ p["two"]).square().mean()}


@pytest.mark.parametrize("size", [2, 3, 4])
def test_one_all_reduce_gives_the_whole_batch_gradient(ranks, engine, size):
    params, x = {"trunk": randn(3, 4), "one": randn(4), "two": randn(4), "idle": randn(2)}, randn(12, 3)

    def work(world):
        shuffled = dict(reversed(params.items())) if world.rank else params
        step = gs.value_and_grad(model, weights={"two": 0.5}, stop={"two": "a"}, engine=engine)
        for _ in range(3):
            with counting() as ops:
                result = step(shuffled, gs.shard(x))
            assert (ops["allreduce_"], ops["_local_scalar_dense"], ops["broadcast_"]) == (1, 0, 0)
        return result

    def total(p):
        return model(p, x)["one"] + 0.5 * model(p, x, lambda a, _: a.detach())["two"]

    results = ranks(size, work)
    assert_same_bits(results)
    assert_exact(results[0], (model(params, x), plain_grad(total, params)))


def test_a_count_for_each_task(ranks, engine):
    def work(world):
        counts, sums = [(4, 0, 0), (1, 3, 0)][world.rank], [(8.0, 0, 0), (2.0, 9.0, 0)][world.rank]

        def fn(w):
            return [gs.Mean(w[i] * sums[i], torch.tensor(counts[i])) for i in range(3)]

        values, grad = gs.value_and_grad(fn, engine=engine)(torch.ones(3, dtype=F64))
        return values, grad.tolist()

    assert ranks(2, work) == [([2, 3, 0], [2, 3, 0])] * 2


def test_no_targets(ranks, engine):
    def work(world):
        def fn(w, boxes):
            return gs.Mean((w * boxes).sum(), len(boxes)) if len(boxes) else gs.Mean(torch.tensor(0.0), 0)

        step, w = gs.value_and_grad(fn, engine=engine), torch.tensor(2.0, dtype=F64)
        return step(w, torch.arange(3.0 * world.rank)), step(w, torch.empty(0))

    assert ranks(2, work) == [((2, 1), (0, 0))] * 2


def test_idle_against_zero(ranks, engine):
    def work(world):
        params = {name: torch.ones(2, dtype=F64) for name in "ABC"}
        step = gs.grad(
            lambda p: 0 * p["C"].sum() + (p["A"].sum() if world.rank else 0), unused="none", engine=engine
        )
        opt = gs.optimizer(torch.optim.AdamW, lr=0.1, weight_decay=0.5)
        params, state = opt.step(params, dict(params), opt.init(params))
        return step(params), (params, state), opt.step(params, step(params), state)

    for grads, (params, state), (new_params, new_state) in ranks(2, work):
        assert grads["A"].tolist() == [0.5, 0.5]
        assert grads["B"] is None
        assert_same_bits([(params["B"], state["B"]), (new_params["B"], new_state["B"])])
        assert (new_params["C"] < 0.95 * params["C"]).all()


def test_two_networks_in_one_forward(ranks, engine):
    params, z = {"g": randn(2, 2), "d": randn(2)}, randn(6, 2)

    def gan(p, z):
        score = ((z @ p["g"]).tanh() @ p["d"]).sigmoid().mean()
        return {"g": -score, "d": score * 2}

    def work(world):
        masks = {name: gs.mask(params, only=name) for name in "gd"}
        return gs.grad(gan, masks=masks, engine=engine)(params, gs.shard(z))

    assert_exact(ranks(2, work)[0], {n: plain_grad(lambda p, n=n: gan(p, z)[n], params)[n] for n in "gd"})


@pytest.mark.parametrize("wire_dtype", [None, torch.bfloat16])
def test_complex_after_a_real_leaf_of_odd_length(ranks, engine, wire_dtype):
    def work(world):
        params, c = {"a": torch.zeros(3), "w": torch.tensor(0j)}, [1 + 2j, 3 - 4j][world.rank]
        step = gs.grad(
            lambda p: (p["w"] - c).abs().square() + p["a"].sum(), engine=engine, wire_dtype=wire_dtype
        )
        return step(params)

    torch.testing.assert_close(ranks(2, work), [{"a": torch.ones(3), "w": torch.tensor(-4 + 2j)}] * 2)


def test_the_wire_is_as_wide_as_it_must_be(ranks, engine):
    def work(world):
        half, double = torch.tensor(60000, dtype=torch.float16), torch.tensor(1 + 2**-40, dtype=F64)
        step = gs.grad(lambda w, x: w * x, engine=engine)
        mean_of = gs.grad(lambda w: gs.Mean.of(w * half, 1000), engine=engine)
        grads = [step(torch.ones_like(x), x) for x in (half, double)] + [mean_of(torch.ones_like(half))]
        return [grad.item() for grad in grads]

    assert ranks(2, work) == [[60000, 1 + 2**-40, 60000]] * 2


def test_a_narrow_wire_halves_the_traffic_and_keeps_the_scalars_exact(ranks):
    x = torch.randn(2, 10_000)

    def work(world):
        def fn(w, seen):
            return gs.Mean((w * x[world.rank]).sum() * 0 + w @ x[world.rank], 1001 + world.rank), seen + 257

        with counting() as ops:
            step = gs.value_and_grad(fn, has_state=True, wire_dtype=torch.bfloat16)
            result = step(torch.ones(10_000), torch.tensor(2**40))
        return result, ops["allreduce_"], ops["bytes"]

    results = ranks(2, work)
    assert_same_bits(results)
    ((value, seen), grad), reduces, traffic = results[0]
    assert (reduces, seen) == (2, 2**40 + 257)
    assert 20_000 < traffic < 21_000
    torch.testing.assert_close(value, x.sum() / 2003)
    torch.testing.assert_close(grad * 2003, x.sum(0), rtol=0.01, atol=0.03)


def test_masked_leaves_stay_off_the_wire(ranks):
    def work(world):
        params = {"big": torch.ones(10_000), "small": torch.ones(2)}
        masks = {"b": gs.mask(params, only="small")}
        with counting() as ops:
            gs.value_and_jacobian(lambda p: dict.fromkeys("ab", p["big"].sum()), masks=masks)(params)
        return ops["allreduce_"], ops["bytes"] // 10_000

    assert ranks(2, work) == [(1, 4)] * 2


def test_state_is_averaged_or_rank_zeros_or_untouched(ranks, engine):
    constant = torch.cat([randn(50), torch.tensor([-torch.inf, -0.0])])

    def work(world):
        def fn(w, s):
            rank = world.rank
            new = {"mean": s["mean"] + rank, "steps": s["steps"] - 5 - rank, "flag": s["flag"] ^ (rank == 0)}
            return w, {**new, "constant": s["constant"].clone(), "n": s["n"] + 1 + rank, "name": s["name"]}

        state = {"mean": torch.zeros(2).half(), "steps": torch.tensor(0).int(), "flag": torch.tensor(False)}
        state |= {"constant": constant, "n": 0, "name": "text"}
        rules = {"mean": "mean"} | dict.fromkeys(["steps", "flag", "n"], "first")
        return gs.grad(fn, has_state=True, reduce_state=rules, engine=engine)(
            torch.ones((), dtype=F64), state
        )[1]

    for state in ranks(3, work):
        assert state.pop("name") == "text"
        expected = {"mean": torch.ones(2).half(), "steps": torch.tensor(-5).int(), "flag": torch.tensor(True)}
        assert_same_bits([state, {**expected, "constant": constant, "n": torch.tensor(1)}])


def test_staged_gradients_sync_at_once(ranks, engine):
    params, x = {"w": randn(3)}, randn(7, 3)

    def work(world):
        mine = gs.shard(x)
        summed = gs.grad(lambda p: (mine @ p["w"]).sin().sum(), sync=False, engine=engine)(params)
        return gs.all_mean(gs.Mean(summed, len(mine)))

    assert_exact(ranks(3, work)[2], plain_grad(lambda p: (x @ p["w"]).sin().mean(), params))


def test_evaluate_counts_exactly(ranks):
    def work(world):
        step = gs.evaluate(
            lambda hits: {"rate": gs.Mean(hits, 2**30 + 1), "rare": hits if world.rank else None}
        )
        return step(torch.tensor(2**30 + world.rank))

    assert ranks(2, work) == [{"rate": (2**31 + 1) / (2**31 + 2), "rare": (2**30 + 1) / 2}] * 2


def test_state_that_fn_updates_in_place(ranks, engine):
    def work(world):
        def fn(w, s):
            s["rebound"] = s["rebound"] + world.rank
            s["written"].add_(world.rank)
            return w, s

        state = {"rebound": torch.zeros(()), "written": torch.zeros(())}
        return gs.grad(fn, has_state=True, reduce_state={"*": "mean"}, engine=engine)(torch.ones(()), state)[
            1
        ], state

    assert ranks(2, work) == [({"rebound": 0.5, "written": 0.5}, {"rebound": 0, "written": 0})] * 2


def test_an_empty_mean_stands_for_a_nest_but_not_for_a_plain_loss(ranks):
    def work(world):
        def step(other):
            return gs.value_and_grad(lambda w: other(w) if world.rank else gs.Mean(0, 0))(torch.ones(()))

        with pytest.raises(gs.MismatchError, match="plain loss on rank 1"):
            step(lambda w: w)
        return step(lambda w: gs.Mean({"u": 4 * w, "v": 2 * w}, 2))

    assert ranks(2, work) == [({"u": 2, "v": 1}, 3)] * 2


def test_a_jacobian_is_a_tree(ranks):
    def work(world):
        step = gs.value_and_jacobian(lambda w, x: {"a": w[0] * x, "b": w[1]}, sync=False)
        assert not gs.all_finite(step(torch.ones(2), torch.nan)[1])
        return gs.all_mean(step(torch.ones(2), world.rank)[1]).combine([1, 10]).tolist()

    assert ranks(2, work) == [[0.5, 10]] * 2
