"""Several counts in one gradient, and what a backward pass starts from."""

import pytest
import torch
import torch.distributed as dist

import gradsync as gs
from tests.reference import (
    F64,
    SideLoss,
    assert_exact,
    assert_same_bits,
    counting,
    plain_grad,
    randn,
    refused,
    without_inductor,
)

TASKS = 12


def tasks(p, x, labelled, mean=gs.Mean):
    errors = ((x @ p["trunk"]).tanh() @ p["heads"] - 1).square() * labelled
    return [mean(errors[:, task].sum(), labelled[:, task].sum()) for task in range(TASKS)]


@pytest.fixture
def problem():
    labelled = torch.rand(9, TASKS) > 0.5
    labelled[:, 0], labelled[:5, 1] = False, False  # No rank has task 0, and rank 0 lacks task 1.
    params, x = {"trunk": randn(3, 400), "heads": randn(400, TASKS) / 20}, randn(9, 3)

    def plain(p):
        return tasks(p, x, labelled, lambda total, count: total / count.clamp(min=1))

    return params, (x, labelled), (plain(params), plain_grad(lambda p: sum(plain(p)), params))


@pytest.mark.parametrize("size", [2, 3])
def test_twelve_counts_take_one_backward_pass_and_one_gradient_on_the_wire(ranks, engine, problem, size):
    params, batch, expected = problem

    def work(world):
        step = gs.value_and_grad(tasks, engine=engine)
        step(params, *gs.shard(batch))
        with counting() as ops:
            result = step(params, *gs.shard(batch))
        assert (ops["tanh_backward"], ops["allreduce_"]) == (1, 2)
        assert ops["bytes"] < 1.1 * sum(x.nbytes for x in params.values())
        return result

    results = ranks(size, work)
    assert_same_bits(results)
    assert_exact(results[0], expected)


def test_under_micro_batches_each_count_has_a_pass_but_one_gradient_is_sent(ranks, engine, problem):
    params, batch, expected = problem

    def work(world):
        step = gs.value_and_grad(lambda p, batch: tasks(p, *batch), engine=engine)
        mine = gs.shard(batch)
        with counting() as ops:
            result = step(params, gs.Microbatches.split(mine, 2) if world.rank else mine)
        assert ops["allreduce_"] == 2
        assert ops["bytes"] < 1.1 * sum(x.nbytes for x in params.values())
        return result

    assert_exact(ranks(2, work), [expected] * 2)


@pytest.mark.parametrize("sync", [True, False])
def test_a_loss_that_counts_nothing_keeps_its_nan_out_of_a_shared_pass(engine, sync):
    def fn(w, keep):
        h = w.tanh()
        return h.sum(), gs.Mean.of((h * keep).sum() / keep.sum(), keep.sum())

    w = randn(3)
    values, grad = gs.value_and_grad(fn, engine=engine, sync=sync)(w, torch.zeros(3, dtype=F64))
    assert_exact((values[1].item(), grad), (0.0, 1 - w.tanh().square()))


@pytest.mark.parametrize(("second_count", "pieces"), [(False, None), (False, 2), (True, None)])
def test_a_pass_starts_from_a_mean_however_the_loss_is_written(ranks, engine, second_count, pieces):
    params, x = {"w": randn(3), "router": randn(3)}, randn(100, 3)
    seeds = []

    def errors(p, x):
        y = SideLoss.apply(x @ p["w"], p["router"].square().sum())
        y.register_hook(seeds.append) if y.requires_grad else None
        return y

    def work(world):
        results = []
        for mean in (
            lambda y: y.mean(),
            lambda y: gs.Mean(y.sum(), len(y)),
            lambda y: gs.Mean.of(y.mean(), len(y)),
        ):

            def fn(p, x, mean=mean):
                return mean(errors(p, x)), gs.Mean(0 * p["w"].sum(), 3) if second_count else None

            mine = gs.Microbatches.split(gs.shard(x), pieces) if pieces else gs.shard(x)
            results.append(gs.grad(fn, engine=engine)(params, mine))
            assert_exact(seeds[-1].clone(), torch.full_like(seeds[-1], 1 / len(seeds[-1])))
        return results

    assert_exact(ranks(2, work), [[plain_grad(lambda p: errors(p, x).mean(), params)] * 3] * 2)


def test_a_running_count_that_goes_on_leaves_an_earlier_mean_alone(engine):
    def fn(w):
        count = torch.tensor(2)
        first = gs.Mean(2 * w[0], count)
        count += 3
        return first, gs.Mean(5 * w[1], count)

    values, grad = gs.value_and_grad(fn, engine=engine)(torch.tensor([1.0, 2.0]))
    assert (values, grad.tolist()) == ((1, 2), [1, 1])


class Gather(torch.autograd.Function):
    """The differentiable all-gather that contrastive code often brings."""

    @staticmethod
    def forward(ctx, x):
        parts = [torch.empty_like(x) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, x)
        return torch.stack(parts)

    @staticmethod
    def backward(ctx, grad):
        grad = grad.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(grad)
        return grad[dist.get_rank()]


def torchs_gather(x):
    import warnings

    from torch.distributed.nn.functional import all_gather

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        return torch.stack(all_gather(x))


@pytest.mark.parametrize("gather", [Gather.apply, torchs_gather], ids=["by hand", "torch's"])
@pytest.mark.parametrize("counts", [(1, 3), (4, 0)])
def test_a_collective_that_is_not_gradsyncs_with_uneven_counts(ranks, gather, counts):
    params, x = {"w": randn(3, 3)}, randn(2, 3)

    def loss(p, own, everyone):
        return (everyone @ (own @ p["w"])).logsumexp(0)

    def work(world):
        def fn(p):
            own = x[world.rank] * gs.all_mean(torch.tensor(1.0))
            return gs.Mean.of(loss(p, own, gather(own @ p["w"])), counts[world.rank])

        return gs.grad(fn)(params)

    expected = plain_grad(
        lambda p: sum(n * loss(p, own, x @ p["w"]) for n, own in zip(counts, x, strict=True)) / 4, params
    )
    assert_exact(ranks(2, work), [expected] * 2)


@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
def test_a_compiled_collective_of_torchs_needs_equal_counts(ranks):
    def work(world):
        from torch.distributed._functional_collectives import all_reduce

        def fn(w, x):
            return all_reduce((w * x).mean()[None], "sum", dist.group.WORLD).sum() * x.mean() ** 3

        def pieces(rows):
            return gs.Microbatches.split(torch.full((rows,), 1.0 + world.rank), 2)

        def counted(w, x, count):
            return {"a": gs.Mean.of(fn(w, x), count), "b": gs.Mean(5 * w, 10)}

        w, step = torch.tensor(1.0), gs.grad(fn, compile=True)
        with without_inductor():
            assert step(w, pieces(4)) == step(w, pieces(6)) == 3 * (1 + 8) / 2
            with refused("different counts or numbers of rows", "compile=False"):
                step(w, pieces(4 + 8 * world.rank))
            step, x = gs.grad(counted, compile=True), torch.full((2,), 1.0 + world.rank)
            assert step(w, x, torch.tensor(2)) == 3 * (1 + 8) / 2 + 0.5
            assert step(w, x, torch.tensor(0)) == 0.5
            with refused("different counts or numbers of rows"):
                step(w, x, torch.tensor(1 + 2 * world.rank))
        assert gs.grad(fn)(w, pieces(4 + 8 * world.rank)) == 3 * (1 + 3 * 8) / 4

    ranks(2, work)


@pytest.mark.parametrize(("overlap", "by_rows"), [(False, False), (True, False), (False, True)])
def test_a_collective_that_runs_only_in_the_backward_pass_needs_equal_counts(ranks, overlap, by_rows):
    data = randn(2, 2, 2)

    def work(world):
        def fn(w, x):
            h = w * 2
            h.register_hook(lambda grad: dist.all_reduce(grad := grad.clone()) or grad / 2)
            return (h * x).mean() if by_rows else gs.Mean.of((h * x).mean(), len(x))

        def grad(x):
            return gs.grad(fn, overlap=overlap)(
                torch.ones(2, dtype=F64), gs.Microbatches([x]) if by_rows else x
            )

        with pytest.raises(gs.MismatchError, match="in the backward pass alone"):
            grad(data[world.rank, : 1 + world.rank])
        return grad(data[world.rank])

    expected = plain_grad(lambda p: (2 * p["w"] * data).mean(), {"w": torch.ones(2, dtype=F64)})["w"]
    assert_exact(ranks(2, work), [expected] * 2)


def functional_gather(x):
    from torch.distributed._functional_collectives import all_reduce

    return all_reduce(x, "sum", dist.group.WORLD)[None]


@pytest.mark.parametrize("gather", [Gather.apply, torchs_gather, functional_gather])
@pytest.mark.parametrize("pieces", [0, 2])
def test_a_rank_that_skips_the_backward_of_torchs_collective_is_told_at_once(ranks, gather, pieces):
    def work(world):
        def fn(w, x, instead):
            loss = gather(gs.all_sum(w * x) if pieces else 2 * w).square().sum()
            return {"a": instead(loss, w) if world.rank == 1 else loss, "b": w.sum()}

        w, x = torch.ones(2), torch.ones(2)
        step, batch = gs.grad(fn), gs.Microbatches([x] * pieces) if pieces else x
        for instead in (lambda loss, w: None, lambda loss, w: w.sum()) * 2:  # At first, and in steady state.
            with pytest.raises(gs.MismatchError, match=r"gs\.Mean\(loss, 0\).*None\) on rank 0"):
                step(w, batch, instead)
            grads = [step(w, batch, lambda loss, w: 0 * loss) for _ in range(3)]
        return grads[-1]

    def whole(p):
        everyone = 4 * p["w"] if gather is functional_gather else (2 * p["w"]).expand(2, 2)
        return everyone.square().sum() / 2 + p["w"].sum()

    assert_exact(ranks(2, work), [plain_grad(whole, {"w": torch.ones(2)})["w"]] * 2)


def test_none_beside_torchs_collectives_is_right_if_no_rank_skips_one(ranks):
    params, x = {"w": randn(3)}, randn(2, 3)

    def work(world):
        def fn(p, x):
            dist.all_reduce(count := torch.ones(()))
            local = SideLoss.apply(p["w"] @ x, 0 * p["w"].sum()).sin() / count
            shared = Gather.apply(gs.all_sum(p["w"] * x)).cos().sum()
            return {"local": None if world.rank else local, "shared": shared}

        return [gs.grad(fn)(params, x[world.rank]) for _ in range(3)]

    expected = plain_grad(lambda p: (p["w"] @ x[0]).sin() / 4 + 2 * (p["w"] * x.sum(0)).cos().sum(), params)
    assert_exact(ranks(2, work), [[expected] * 3] * 2)
