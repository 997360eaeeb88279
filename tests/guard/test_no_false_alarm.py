"""Programs that are irregular, but right, run to the end with the gradients of one process."""

import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import gradsync as gs
from gradsync._guard.rank_store import RankStore
from gradsync._transport import transport
from tests.guard.common import descend, loss, make_batch, make_params, row_losses
from tests.reference import assert_exact, assert_same_bits, counting, plain_grad


def whole(seeds):
    return torch.cat([make_batch(seed) for seed in seeds])


def test_a_slow_rank(ranks):
    """It sleeps for longer than a roll call lasts, before a step that is expected and before a new one."""

    def job(world):
        grads = []
        for number, transform in enumerate([gs.grad] * 3 + [gs.value_and_grad]):
            time.sleep(5 if number >= 2 and world.rank == number - 2 else 0)
            grads.append(transform(loss)(make_params(), make_batch(world.rank)))
        return grads[2], grads[3][1]

    expected = plain_grad(lambda params: loss(params, whole(range(3))), make_params())
    assert_exact(ranks(3, job), [(expected, expected)] * 3)


def regulariser(params, batch):
    return {"fit": loss(params, batch), "smooth": params["trunk"].square().sum()}


SCHEDULES = {  # For each step, the loss and the leaves that it trains.
    "generator and critic": lambda n: (loss, ["trunk"] if n % 3 == 2 else ["head", "bias"]),
    "lazy regulariser": lambda n: (regulariser if n % 4 == 0 else loss, ["trunk", "head", "bias"]),
    "unfreezing": lambda n: (loss, ["bias", "head", "trunk"][: 1 + n // 5]),
    "no pattern": lambda n: ([loss, regulariser][n * n % 7 % 2], ["trunk", "head"][: 1 + n * n % 5 % 2]),
}


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_steps_that_change(ranks, schedule):
    def train(grad, batch):
        params = make_params()
        for fn, names in map(SCHEDULES[schedule], range(14)):
            part = {name: params[name] for name in names}
            params |= descend(part, grad(lambda part, fn=fn, rest=params: fn(rest | part, batch), part))
        return params

    def summed(losses):
        return sum(losses.values()) if isinstance(losses, dict) else losses

    results = ranks(2, lambda world: train(lambda fn, part: gs.grad(fn)(part), make_batch(world.rank)))
    assert_same_bits(results)
    assert_exact(results[0], train(lambda fn, part: plain_grad(lambda p: summed(fn(p)), part), whole([0, 1])))


@pytest.mark.parametrize("period", [[0], [0, 1], [0, 0, 0, 0, 0, 1]])
def test_a_prompt_steady_step_is_one_all_reduce_and_leaves_the_store_alone(ranks, period):
    def job(world):
        def run():
            for turn in period:
                gs.grad([loss, regulariser][turn])(make_params(), make_batch(world.rank))

        run(), run()
        spies = {
            name: mock.patch.object(RankStore, name, autospec=True, side_effect=getattr(RankStore, name))
            for name in ("read", "post")
        }
        patient = mock.patch.object(transport, "_SECONDS_TO_POLL", 60)
        with patient, counting() as counts, spies["read"] as read, spies["post"] as post:
            run()
        return counts["allreduce_"], post.call_count, read.call_count

    assert ranks(2, job) == [(len(period), 0, 0)] * 2


def test_a_rank_that_is_kept_waiting_writes_to_the_store_once(ranks):
    def job(world):
        step = gs.grad(loss)
        for _ in range(2):
            step(make_params(), make_batch(world.rank))
        time.sleep(1.5 * world.rank)
        with mock.patch.object(RankStore, "post", autospec=True, side_effect=RankStore.post) as post:
            step(make_params(), make_batch(world.rank))
        return post.call_count

    assert ranks(2, job)[0] == 1


def test_groups_side_by_side(ranks):
    """Each pair has its own model and its own number of steps, and both also sync with the whole job."""

    def job(world):
        pair = world.rank % 2
        group = [dist.new_group([0, 2]), dist.new_group([1, 3])][pair]
        params = gs.broadcast(descend(make_params(), make_params(), world.rank / 10), group=group)
        for _ in range(3):
            for _ in range(1 + pair):
                params = descend(params, gs.grad(loss, group=group)(params, make_batch(world.rank)))
            assert gs.all_sum(1) == 4
        gs.check_replicas(params, group=group)
        return params

    for rank, result in enumerate(ranks(4, job)):
        pair = rank % 2
        params, batch = descend(make_params(), make_params(), pair / 10), whole([pair, pair + 2])
        for _ in range(3 + 3 * pair):
            params = descend(params, plain_grad(lambda p, batch=batch: loss(p, batch), params))
        assert_exact(result, params)


def test_the_order_of_keys_does_not_matter(ranks):
    def job(world):
        def turned(tree):
            return dict(reversed(tree.items())) if world.rank else tree

        step = gs.grad(lambda *args: turned(regulariser(*args)), weights=turned({"fit": 1, "smooth": 0}))
        return step(gs.broadcast(turned(make_params())), make_batch(world.rank))

    assert_exact(ranks(2, job), [plain_grad(lambda p: loss(p, whole([0, 1])), make_params())] * 2)


def counted(params, batch):
    return gs.Mean(row_losses(params, batch).sum(), len(batch))


def nest(params, batch):
    return {"plain": loss(params, batch), "pair": (counted(params, batch), params["bias"] + 1)}


# Who has the loss at each step: at first only a late rank, then all, and then each in turn or none.
PRESENT = [[2], [0, 1, 2], [0, 1, 2], [1], [1], [0, 2], [], [0], [0, 1, 2]]


@pytest.mark.parametrize("first", [0, 1], ids=["at first", "later"])
@pytest.mark.parametrize("extra", [loss, counted, nest])
def test_none_stands_for_what_the_others_have(ranks, extra, first):
    def job(world):
        def losses(params, batch, present):
            return {
                "main": loss(params, batch),
                "extra": extra(params, batch) if world.rank in present else None,
            }

        step = gs.value_and_grad(losses)
        return [step(make_params(), make_batch(world.rank), present) for present in PRESENT[first:]]

    def expected(params, present):
        share = len(present) / 3
        mean = loss(params, whole(present)) if present else params["bias"] * 0
        parts = {
            loss: [share * mean],
            counted: [mean],
            nest: [share * mean, mean, share * (params["bias"] + 1)],
        }
        return loss(params, whole(range(3))) + sum(parts[extra])

    def total(values):
        parts = values.values() if isinstance(values, dict) else values
        return values if isinstance(values, torch.Tensor) else sum(map(total, parts))

    results = ranks(3, job)
    assert_same_bits(results)
    for (values, grads), present in zip(results[0], PRESENT[first:], strict=True):
        assert_exact(total(values), expected(make_params(), present))
        assert_exact(grads, plain_grad(lambda p, present=present: expected(p, present), make_params()))


def test_none_at_the_turn_from_one_kind_of_loss_to_another(ranks):
    """The group expects the plain loss again, which is all that the rank with `None` has to go by."""

    def job(world):
        for _ in range(3):
            gs.grad(lambda params: {"fit": loss(params, make_batch(0))})(make_params())
        return gs.grad(lambda params: {"fit": None if world.rank else counted(params, make_batch(0))})(
            make_params()
        )

    assert_exact(ranks(2, job), [plain_grad(lambda p: loss(p, make_batch(0)), make_params())] * 2)


@pytest.mark.parametrize("first", [0, 1], ids=["at first", "later"])
@pytest.mark.parametrize("fn", [loss, counted])
def test_ranks_with_no_pieces_abstain(ranks, fn, first):
    def job(world):
        step = gs.value_and_grad(fn)
        pieces = [[make_batch(world.rank)] * (world.rank in present) for present in PRESENT[first:]]
        return [step(make_params(), gs.Microbatches(mine)) for mine in pieces]

    def expected(params, present):
        return loss(params, whole(present)) if present else params["bias"] * 0

    results = ranks(3, job)
    assert_same_bits(results)
    for (value, grads), present in zip(results[0], PRESENT[first:], strict=True):
        assert_exact(value, expected(make_params(), present))
        assert_exact(grads, plain_grad(lambda p, present=present: expected(p, present), make_params()))


def test_an_overflow_on_one_rank_makes_all_skip_and_keep_their_state(ranks):
    def with_state(params, state, batch):
        return loss(params, batch), {"mean": 0.9 * state["mean"] + 0.1 * batch.mean()}

    def train(world, numbers):
        opt, scale = gs.optimizer(torch.optim.AdamW, lr=0.1), gs.LossScale(1024)
        params, state = make_params(), {"mean": torch.zeros(()).double()}
        opt_state, scales = opt.init(params), []
        for number in numbers:
            batch = make_batch(10 * number + world.rank)
            batch[0, 0] = torch.inf if (number, world.rank) == (2, 1) else batch[0, 0]
            step = gs.grad(with_state, has_state=True, reduce_state={"mean": "mean"}, loss_scale=scale)
            grads, new_state = step(params, state, batch)
            finite = gs.all_finite(grads)
            params, opt_state = opt.step(params, grads, opt_state, skip=~finite)
            state = {name: torch.where(finite, new_state[name], old) for name, old in state.items()}
            scale = scale.update(finite)
            scales.append(float(scale.value))
        return (params, opt_state, state), scales

    results = ranks(2, lambda world: (train(world, [0, 1, 2, 3]), train(world, [0, 1, 3])))
    for (skipped, scales), (clean, _) in results:
        assert scales == [1024, 1024, 512, 512]
        assert_same_bits([skipped, clean, results[0][0][0]])


def test_a_rank_that_abstains_under_torchs_debugging_wrapper(monkeypatch):
    def job():
        step = gs.grad(lambda w, x: {"a": (w * x).sum()}, group=dist.new_group(timeout=timedelta(seconds=20)))
        w, is_idle = torch.ones(()), gs.init().rank == 1
        return [step(w, gs.Microbatches([] if is_idle and n == 3 else [w])).item() for n in range(5)]

    monkeypatch.setenv("TORCH_DISTRIBUTED_DEBUG", "DETAIL")
    assert gs.launch(job) == [[1] * 5] * 2
