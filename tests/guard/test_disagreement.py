"""Ranks that disagree all raise one error, which names the thing and the ranks.

A guard that waited for the group's timeout would give a RankLostError, so the type shows that it was prompt.
"""

import contextlib
from unittest import mock

import pytest
import torch

import gradsync as gs
from tests.guard.common import assert_all_raise, caught, descend, loss, make_batch, make_params, two_losses
from tests.reference import F64, assert_exact, assert_same_bits, counting, plain_grad, randn

AFTER_THE_EXCHANGE = "gradsync._wire.grad_buffer.GradBuffer.gradients"
ODD_RANKS = [(2, 1, "on rank 0"), (3, 0, "on ranks 1-2"), (4, 2, "on ranks 0-1, 3")]
odd_ranks = pytest.mark.parametrize(("size", "odd", "on_the_others"), ODD_RANKS, ids=["2", "3", "4"])
first_or_later = pytest.mark.parametrize("steps", [0, 3], ids=["first", "later"])


def diverge(ranks, size, odd, steps, usual, unusual):
    """All ranks do the `usual` thing for some steps, and then the `odd` one does not."""

    def job(world):
        for _ in range(steps):
            usual()
        return caught(unusual if world.rank == odd else usual)

    return ranks(size, job)


def step(fn=two_losses, params=None, transform=gs.grad, **options):
    return lambda: transform(fn, **options)(make_params() | (params or {}), make_batch(0))


def with_mask_loss(make):
    return step(lambda params, batch: {"box": loss(params, batch)} | make(loss(params, batch)))


def spare(x):
    return step(params={"spare": x})


def weighed(**weights):
    return step(weights={name: torch.tensor(weight) for name, weight in weights.items()})


def masked(*bits):
    return step(masks={"box": {"trunk": True, "bias": True, "head": torch.tensor(bits, dtype=torch.bool)}})


def with_state(state):
    transform = gs.grad(lambda params, state, batch: (loss(params, batch), state), has_state=True)
    return lambda: transform(make_params(), state, make_batch(0))


def sync_grads_of(*shape):
    return lambda: gs.sync_grads({"w": torch.zeros(shape, requires_grad=True)})


CASES = {
    "shape": (spare(torch.ones(3, 2)), spare(torch.ones(2, 3)), "'spare'", "float32[3, 2]", "float32[2, 3]"),
    "size": (spare(torch.ones(2)), spare(torch.ones(2000)), "'spare'", "float32[2000]", "one model"),
    "dtype": (spare(torch.ones(2)), spare(torch.ones(2).half()), "'spare'", "float32[2]", "float16[2]"),
    "strides": (spare(torch.ones(2, 2)), spare(torch.ones(2, 2).T), "'spare'", "stored in the order [1, 0]"),
    "extra leaf": (step(), spare(torch.ones(2)), "'spare'", "absent"),
    "loss left out": (step(), with_mask_loss(lambda x: {}), "the loss 'mask'", "absent", "with None"),
    "loss renamed": (step(), with_mask_loss(lambda x: {"masks": x}), "the loss 'mask'", "the loss 'masks'"),
    "kind": (step(), with_mask_loss(lambda x: {"mask": gs.Mean(x, 1)}), "'mask'", "plain loss", "gs.Mean"),
    "state": (with_state({"n": torch.ones(2)}), with_state({"n": torch.ones(3)}), "the state's 'n'"),
    "weights": (step(weights={"mask": 0.5}), step(weights={"mask": 0.25}), "weights['mask']", "0.5", "0.25"),
    "metric": (step(), step(weights={"mask": 0}), "weights['mask']", "absent"),
    "tensor weights": (weighed(mask=0.5), weighed(mask=2.0), "weights['mask']", "tensor(0.5)", "tensor(2.0)"),
    "weights that offset": (weighed(box=8.0, mask=1.0), weighed(box=1.0, mask=2.0), "weights['box']"),
    "weight of another loss": (weighed(mask=2.0), weighed(box=2.0), "weights['mask']", "weights['box']"),
    "number and tensor": (step(weights={"mask": 2}), weighed(mask=2.0), "weights['mask']", "tensor(2.0)"),
    "masks": (step(masks={"box": True}), step(masks={"box": False}), "masks['box']", "keeping 0 of 3"),
    "mask tensors": (masked(1, 1, 0), masked(1, 0, 0), "masks['box'] for 'head'", "Options must be the same"),
    "stop": (step(), step(stop={"mask": "hidden"}), "stop['mask']", "'hidden'", "absent"),
    "loss scale": (step(loss_scale=8), step(loss_scale=4), "loss_scale", "8.0", "4.0"),
    "LossScale": (step(loss_scale=gs.LossScale(8)), step(loss_scale=gs.LossScale(4)), "loss_scale", "4.0"),
    "unused": (step(unused="zeros"), step(unused="none"), "unused", "zeros", "none"),
    "wire dtype": (step(), step(wire_dtype=torch.bfloat16), "the buffer", "bfloat16"),
    "two buffers": (step(wire_dtype=torch.bfloat16), step(), "the buffer", "bfloat16"),
    "transform": (step(), step(transform=gs.value_and_jacobian), "gs.grad", "gs.value_and_jacobian"),
    "extra call": (step(), lambda: gs.all_mean(1.0), "which call comes next", "gs.all_mean", "same order"),
    "extra check": (step(), lambda: gs.check_replicas({}), "gs.check_replicas", "gs.grad"),
    "all_mean": (lambda: gs.all_mean({"a": torch.ones(2)}), lambda: gs.all_mean({"a": torch.ones(3)}), "'a'"),
    "mean and sum": (lambda: gs.all_mean(1.0), lambda: gs.all_sum(1.0), "gs.all_mean", "gs.all_sum"),
    "all_gather": (lambda: gs.all_gather(torch.ones(1, 2)), lambda: gs.all_gather(torch.ones(1, 3)), "a row"),
    "broadcast": (
        lambda: gs.broadcast(torch.nn.Linear(2, 3)),
        lambda: gs.broadcast(torch.nn.Linear(3, 2)),
        "'bias'",
        "'weight'",
    ),
    "source": (lambda: gs.broadcast(1), lambda: gs.broadcast(1, src=1), "src=0", "src=1"),
    "sync_grads": (sync_grads_of(2, 3), sync_grads_of(3, 2), "'w'", "float32[2, 3]", "float32[3, 2]"),
    "fill": (lambda: next(gs.lockstep([1])), lambda: next(gs.lockstep([1], fill=0)), "gs.lockstep(fill=...)"),
}


@first_or_later
@pytest.mark.parametrize("case", CASES)
def test_every_rank_names_what_differs(ranks, case, steps):
    usual, unusual, *words = CASES[case]
    assert_all_raise(diverge(ranks, 2, 1, steps, usual, unusual), gs.MismatchError, "on rank 1", *words)


@odd_ranks
@first_or_later
@pytest.mark.parametrize("case", ["size", "loss left out", "weights", "tensor weights", "mask tensors"])
def test_the_odd_rank_is_named(ranks, case, steps, size, odd, on_the_others):
    usual, unusual, *words = CASES[case]
    errors = diverge(ranks, size, odd, steps, usual, unusual)
    assert_all_raise(errors, gs.MismatchError, f"on rank {odd}", on_the_others, *words)


@pytest.mark.parametrize("how", ["new", "in place", "uncounted"])
def test_a_mask_that_differs_in_the_order_of_two_elements(ranks, how):
    """It is noticed at once, or within a round over the masks if torch has not counted the write."""

    def job(world):
        params = {name: torch.ones(20_000) for name in "abc"}
        masks = {name: torch.arange(20_000) % 2 == 0 for name in "abc"}

        def grad():
            return gs.grad(lambda p: sum(p.values()).sum(), masks={"loss": masks})(params)

        assert all(torch.equal(grad()["c"], masks["c"].float()) for _ in range(3))
        if how == "new":  # An equal mask in another tensor is no alarm.
            masks["c"] = masks["c"].clone() if world.rank else masks["c"]
            grad()
            masks["c"] = masks["c"].clone()
        if world.rank:
            (masks["c"].data if how == "uncounted" else masks["c"])[-2:] = torch.tensor([False, True])
        return caught(lambda: [grad() for _ in range(3 if how == "uncounted" else 1)])

    assert_all_raise(ranks(2, job), gs.MismatchError, "masks['loss'] for 'c'", "on rank 1")


def test_one_rank_changes_at_step_1000(ranks):
    usual, unusual, *words = CASES["size"]
    assert_all_raise(diverge(ranks, 2, 0, 1000, usual, unusual), gs.MismatchError, *words)


def test_two_ranks_change_in_different_ways_while_a_third_goes_on(ranks):
    def job(world):
        for _ in range(3):
            spare(torch.ones(1))()
        return caught(spare(torch.ones(1 + world.rank)))

    words = "float32[1] on rank 0, float32[2] on rank 1, float32[3] on rank 2"
    assert_all_raise(ranks(3, job), gs.MismatchError, words)


@odd_ranks
@pytest.mark.parametrize("turn", [0, 1, 2])
def test_a_generator_step_against_a_critic_step(ranks, turn, size, odd, on_the_others):
    """Both layouts are known to every rank, and have the same size."""

    def job(world):
        total = gs.grad(lambda params: sum(params.values()).sum())
        critic, generator = {"critic": torch.ones(4)}, {"generator": torch.ones(4)}
        for params in ([critic, critic, generator] * 4)[: 9 + turn]:
            total(params)
        due, other = (generator, critic) if turn == 2 else (critic, generator)
        return caught(total, other if world.rank == odd else due)

    errors = ranks(size, job)
    assert_all_raise(errors, gs.MismatchError, "'critic'", "'generator'", on_the_others, "the same order")


@first_or_later
@pytest.mark.parametrize("case", ["size", "weights"])
def test_ranks_that_all_catch_the_error_can_go_on(ranks, case, steps):
    usual, unusual, *_ = CASES[case]

    def job(world):
        for _ in range(steps):
            usual()
        errors = [caught(unusual if world.rank else usual) for _ in range(2)]
        return errors, [gs.grad(loss)(make_params(), make_batch(world.rank)) for _ in range(3)]

    expected = plain_grad(lambda p: loss(p, torch.cat([make_batch(0), make_batch(1)])), make_params())
    for errors, grads in ranks(2, job):
        assert_all_raise(errors, gs.MismatchError)
        assert_exact(grads, [expected] * 3)


def test_no_buffer_is_reduced_before_a_new_layout_is_agreed(ranks):
    def job(world):
        with counting() as counts:
            assert caught(spare(torch.ones(1 + world.rank)))
        return counts["allreduce_"]

    assert ranks(2, job) == [0, 0]


def test_loss_names_differ_from_step_3(ranks):
    def job(world):
        def losses(params, batch, number):
            both = two_losses(params, batch)
            return {"box": both["box"]} if world.rank == 1 and number >= 3 else both

        return [caught(gs.grad(losses), make_params(), make_batch(0), number) for number in range(4)]

    *before, errors = zip(*ranks(2, job), strict=True)
    assert before == [(None, None)] * 3
    assert_all_raise(errors, gs.MismatchError, "the loss 'mask'", "absent on rank 1", "None")


@odd_ranks
def test_a_forgotten_broadcast(ranks, size, odd, on_the_others):
    """One bit differs, in a leaf and at a place that the first step's sample would miss."""

    def job(world):
        params = {f"layer{index}": torch.ones(10_000) for index in range(8)}
        params["layer7"][-1] += 2**-23 * (world.rank == odd)
        return caught(gs.grad(lambda params: params["layer0"].sum()), params)

    words = "in 'layer7':", f"on rank {odd}", on_the_others, "first call", "gs.broadcast(model)"
    errors = ranks(size, job)
    assert_all_raise(errors, gs.ReplicaError, *words)
    assert not any(word in str(errors[0]) for word in ("rate", "checkpoint", "L-BFGS", "sync=False"))


def test_a_forgotten_broadcast_under_sync_grads(ranks):
    def job(world):
        torch.manual_seed(world.rank)
        model = torch.nn.Linear(2, 2)
        model(torch.ones(2)).sum().backward()
        return caught(gs.sync_grads, model)

    assert_all_raise(ranks(2, job), gs.ReplicaError, "'bias' and 'weight'", "gs.broadcast(model)")


def train_until_it_raises(world, update, params=None, steps=20):
    params = make_params() | (params or {})
    for number in range(steps):
        try:
            grads = gs.grad(loss)(params, make_batch(world.rank))
        except gs.GradSyncError as error:
            return number, error
        params = update(number, params, grads)
    return None, None


@odd_ranks
def test_a_different_learning_rate(ranks, size, odd, on_the_others):
    def job(world):
        lr = 0.1 + 1e-6 * (world.rank == odd)
        return train_until_it_raises(world, lambda _, params, grads: descend(params, grads, lr))

    numbers, errors = zip(*ranks(size, job), strict=True)
    assert numbers == (1,) * size
    assert_all_raise(errors, gs.ReplicaError, "'trunk'", f"rank {odd}", "first update", "learning rate")
    assert "broadcast" not in str(errors[0])


def test_an_lbfgs_closure_that_returns_this_ranks_loss(ranks):
    def job(world):
        model = gs.broadcast(torch.nn.Linear(3, 1).double())
        optimizer = torch.optim.LBFGS(model.parameters(), line_search_fn="strong_wolfe")

        def closure():
            optimizer.zero_grad()
            value = (model(make_batch(world.rank)) - 1).square().mean()
            value.backward()
            gs.sync_grads(model)
            return value

        return caught(lambda: [optimizer.step(closure) for _ in range(3)])

    assert_all_raise(ranks(2, job), gs.ReplicaError, "L-BFGS", "global loss")


def test_a_checkpoint_loaded_on_rank_0_alone(ranks):
    def job(world):
        def update(number, params, grads):
            return make_params() if number == 5 and world.is_main else descend(params, grads)

        return train_until_it_raises(world, update)

    numbers, errors = zip(*ranks(2, job), strict=True)
    assert numbers == (6, 6)
    assert_all_raise(errors, gs.ReplicaError, "'head'", "loaded a checkpoint alone")
    assert not any(word in str(errors[0]) for word in ("broadcast", "L-BFGS"))


def test_check_replicas_names_its_own_remedies(ranks):
    def job(world):
        layer = torch.nn.BatchNorm1d(3)
        layer(make_batch(world.rank).float())
        return caught(gs.check_replicas, layer), caught(gs.check_replicas, {"seed": world.rank})

    statistics, other = zip(*ranks(2, job), strict=True)
    assert_all_raise(statistics, gs.ReplicaError, "its own running statistics")
    assert_all_raise(other, gs.ReplicaError, "'seed'", "one seed or file")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.complex128])
@pytest.mark.parametrize("place", [(0, 0), (99, 199)])
def test_the_sample_reaches_every_element(ranks, place, dtype):
    """Seven leaves at three a step, and three windows in the largest: seven steps see everything."""

    def job(world):
        def update(number, params, grads):
            params["wide"][place] += number == 0 and world.rank == 1
            return params

        wide = torch.ones(200, 100, dtype=dtype).T
        return train_until_it_raises(world, update, {"wide": wide} | dict.fromkeys("abc", torch.ones(1)), 8)[
            1
        ]

    assert_all_raise(ranks(2, job), gs.ReplicaError, "in 'wide': one value on rank 0, another on rank 1")


def test_a_rank_that_holds_the_average_of_the_others_notices_too(ranks):
    def job(world):
        def update(number, params, grads):
            return params | {"bias": torch.tensor(1 + 2**-52 * world.rank, dtype=F64)}

        return train_until_it_raises(world, update, steps=2)[1]

    assert_all_raise(ranks(3, job), gs.ReplicaError, "'bias'", "another on rank 1, another on rank 2")


@pytest.mark.parametrize("at", [0, 3])
@pytest.mark.parametrize("in_lockstep", [False, True])
@pytest.mark.parametrize(("skips", "named"), [([0, 1], "rank 1"), ([0, 1, 2], "ranks 1-2")])
def test_a_rank_that_caught_its_own_error_and_went_on(ranks, skips, named, in_lockstep, at):
    def job(world):
        def fragile(params, number):
            if at <= number < at + skips[world.rank]:
                raise ValueError("a corrupt image")
            return loss(params, make_batch(number))

        def train():
            for number in gs.lockstep(range(8)) if in_lockstep else range(8):
                with contextlib.suppress(ValueError):
                    done.append(gs.grad(fragile)(make_params(), number))

        done = []
        return caught(train), len(done)

    errors, steps = zip(*ranks(len(skips), job), strict=True)
    assert steps == (at,) * len(skips)
    assert_all_raise(errors, gs.MismatchError, "out of step", f"on {named} a call raised", "return None")


@pytest.mark.parametrize("where", ["forward pass", "after the exchange"])
def test_ranks_that_are_a_call_apart_never_sync_again(ranks, where):
    def job(world):
        step = gs.grad(loss)
        step(make_params(), make_batch(0))
        place = "tests.guard.common.row_losses" if where == "forward pass" else AFTER_THE_EXCHANGE
        interrupt = mock.patch(place, side_effect=KeyboardInterrupt)
        with interrupt if world.rank else contextlib.nullcontext(), contextlib.suppress(KeyboardInterrupt):
            first = caught(step, make_params(), make_batch(0))
            assert (first is None) == (where == "after the exchange")
        if world.rank and where == "forward pass":
            assert caught(step, make_params(), make_batch(0))
        return [caught(step, make_params(), make_batch(0)) for _ in range(3)] + [caught(gs.all_sum, 1)]

    first, second = ranks(2, job)
    assert_all_raise(first + second, gs.MismatchError, "out of step", "on rank 1")


def test_an_error_that_every_rank_catches_is_no_alarm(ranks):
    def job(world):
        with pytest.raises(ZeroDivisionError):
            gs.grad(lambda params: 1 / 0)(make_params())
        return gs.grad(loss)(make_params(), randn(2, 3, seed=world.rank))

    assert_same_bits(ranks(2, job))


def test_errors_name_global_ranks_in_a_subgroup(ranks):
    def job(world):
        group = torch.distributed.new_group([1, 2])
        return caught(gs.all_sum, {"x": torch.ones(world.rank)}, group=group) if world.rank else None

    assert_all_raise(ranks(3, job)[1:], gs.MismatchError, "float32[1] on rank 1, float32[2] on rank 2")
