"""The collectives, on their own and inside a loss."""

import traceback

import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.utils._python_dispatch import TorchDispatchMode

import gradsync as gs
from tests.reference import F64, assert_exact, assert_same_bits, counting, plain_grad, randn, refused


def test_all_sum_is_one_all_reduce_and_exact_for_integers(ranks):
    def tree(rank):
        return {
            "big": torch.tensor([2**61 + rank, -(2**40) - 1]),
            "small": torch.tensor([-100, 100], dtype=torch.int8),
            "bool": torch.tensor([True, rank == 0]),
            "half": torch.tensor([256.0 if rank == 0 else 1], dtype=torch.bfloat16),
            "strided": torch.arange(12.0).view(3, 4)[:, ::2] + rank,
            "complex": torch.tensor(1j * rank).conj(),
        }

    def work(world):
        with counting() as ops:
            result = gs.all_sum({**tree(world.rank), "number": 2, "text": "kept"})
        assert (ops["allreduce_"], result.pop("number"), result.pop("text")) == (1, 6, "kept")
        return result

    parts = [tree(rank) for rank in range(3)]
    expected = {name: torch.stack([part[name] for part in parts]).sum(0) for name in parts[0]}
    assert expected["half"] == 258
    assert_same_bits([expected, *ranks(3, work)])


def test_all_mean(ranks):
    def work(world):
        idle = world.rank == 0
        return gs.all_mean(
            {
                "half": torch.tensor([60000], dtype=torch.float16),
                "int": world.rank,
                "tokens": gs.Mean(0, 0) if idle else gs.Mean(torch.tensor(6.0), torch.tensor(4)),
                "nan": gs.Mean.of(
                    [torch.full((1,), torch.nan if idle else 5.0)], torch.tensor(0.5 * world.rank)
                ),
                "nobody": gs.Mean(torch.tensor(1.0), 0),
            }
        )

    assert ranks(2, work) == [{"half": 60000, "int": 0.5, "tokens": 1.5, "nan": [5], "nobody": 0}] * 2


def test_all_gather_of_uneven_rows(ranks):
    batch = {
        "x": torch.randn(2, 3).bfloat16(),
        "labels": torch.tensor([2**40, -1]),
        "keep": torch.ones(2) > 0,
    }
    assert_same_bits([batch, *ranks(3, lambda world: gs.all_gather(gs.shard(batch)))])


def test_bad_trees():
    with refused("scalar", "x[None]"):
        gs.all_gather(torch.tensor(1.0))
    with refused("gs.all_mean"):
        gs.all_sum(gs.Mean(1, 1))
    with refused("'b' is on meta"):
        gs.all_mean({"a": torch.ones(2), "b": torch.ones(2, device="meta")})
    with refused("ndarray", "'c'", "torch.as_tensor"):
        gs.all_sum({"c": torch.ones(2).numpy()})
    with refused("'name'", "takes tensors", "[x]"):
        gs.all_gather({"x": torch.ones(1), "name": "a"})
    with refused("gs.all_sum", "torch.vmap"):
        torch.vmap(gs.all_sum)(torch.ones(2))


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("form", ["whole", "own rows", "tensor count"])
def test_contrastive(ranks, engine, size, form):
    params, x, y = {"w": randn(3, 4), "temperature": randn()}, randn(7, 3), randn(7, 3)

    def info_nce(p, queries, keys, labels):
        return cross_entropy(queries @ keys.T * p["temperature"].exp(), labels)

    def work(world):
        def fn(p, x, y, labels):
            keys = gs.all_gather(y @ p["w"])
            if form == "whole":
                return info_nce(p, gs.all_gather(x @ p["w"]), keys, gs.all_gather(labels))
            count = len(x) if form == "own rows" else torch.tensor(len(x))
            return gs.Mean.of(info_nce(p, x @ p["w"], keys, labels), count)

        return gs.value_and_grad(fn, engine=engine)(params, *gs.shard((x, y, torch.arange(7))))

    def whole(p):
        return info_nce(p, x @ p["w"], y @ p["w"], torch.arange(7))

    results = ranks(size, work)
    assert_same_bits(results)
    assert_exact(results[0], (whole(params), plain_grad(whole, params)))


@pytest.mark.parametrize("transform", [gs.value_and_grad, gs.value_and_jacobian])
def test_every_pass_crosses_on_every_rank_even_where_the_loss_is_none(ranks, engine, transform):
    params, x = {"w": randn(3), "v": randn(3)}, randn(2, 3)

    def work(world):
        def fn(p):
            mean = gs.all_mean((x[world.rank] * p["w"]).tanh())
            total = gs.all_sum(gs.tag(mean * p["v"], "t") if world.rank else torch.ones(3, dtype=F64))
            a = gs.Mean((mean + total).sin().sum(), 2) if world.rank else None
            return {"a": a, "b": None if world.rank else (mean * total).sum()}

        step = transform(fn, stop={"b": "t"}, engine=engine)
        result = [step(params)[1] for _ in range(2)][-1]
        return result.combine([1, 1]) if transform is gs.value_and_jacobian else result

    def whole(p):
        mean = (x * p["w"]).tanh().mean(0)
        tagged = mean * p["v"]
        return (mean + tagged + 1).sin().sum() / 2 + (mean * (tagged.detach() + 1)).sum() / 2

    assert_exact(ranks(2, work), [plain_grad(whole, params)] * 2)


def test_a_collective_that_only_a_metric_uses_sends_nothing_back(ranks, engine):
    def work(world):
        def fn(p):
            return {"loss": p["w"] * 2, "metric": gs.all_sum(p["v"].sqrt())}

        step = gs.grad(fn, weights={"metric": 0}, unused="none", engine=engine)
        return step({"w": torch.ones(()), "v": torch.zeros(())})

    assert ranks(2, work) == [{"w": 2, "v": None}] * 2


def test_a_penalty_through_batch_statistics(ranks, engine):
    params, x = {"w": randn(3, 3)}, randn(4, 3)

    def critic(p, x, mean):
        h = x @ p["w"]
        return (h - mean(h.mean(0))).tanh().sum(1)

    def work(world):
        step = gs.grad(lambda p, x: gs.penalties.r1(lambda x: critic(p, x, gs.all_mean), x), engine=engine)
        return step(params, gs.shard(x))

    def whole(p):
        rows = x.clone().requires_grad_()
        [slope] = torch.autograd.grad(critic(p, rows, lambda m: m).sum(), rows, create_graph=True)
        return slope.square().sum(1).mean() / 2

    assert_exact(ranks(2, work), [plain_grad(whole, params)] * 2)


def test_gathering_under_plain_backward(ranks):
    w, x = randn(3), randn(5, 3)

    def work(world):
        own = w.clone().requires_grad_()
        gs.all_gather(gs.shard(x) @ own).logsumexp(0).backward()
        gs.sync_grads([own])
        return own.grad

    assert_exact(ranks(2, work)[0], plain_grad(lambda p: (x @ p["w"]).logsumexp(0), {"w": w})["w"])


@pytest.mark.parametrize("collective", [gs.all_sum, gs.all_gather])
def test_plain_backward_through_different_collectives_of_one_shape_is_an_error(ranks, collective):
    def work(world):
        w = torch.ones(2, requires_grad=True)
        results = [collective(w.sin()), collective(w.cos())]
        with pytest.raises(gs.MismatchError, match="each one's result on every rank"):
            results[world.rank].sum().backward()

    ranks(2, work)


def test_a_collective_of_constants_is_a_constant(ranks, engine):
    params, x, labels = {"w": randn(3, 2)}, randn(6, 3), torch.tensor([0, 0, 0, 0, 1, 1])

    def fn(p, x, labels, total):
        weight = 1 / total(torch.nn.functional.one_hot(labels, 2).double().sum(0))
        return gs.Mean(cross_entropy(x @ p["w"], labels, weight, reduction="sum"), weight[labels].sum())

    def work(world):
        with counting() as ops:
            grads = gs.grad(fn, engine=engine)(params, *gs.shard((x, labels)), gs.all_sum)
        assert ops["allreduce_"] == 2
        return grads

    assert_exact(ranks(2, work)[0], plain_grad(lambda p: fn(p, x, labels, lambda n: n).total / 2, params))


def test_a_slice_that_one_rank_owns_gets_the_world_size_times_its_gradient(ranks, engine):
    params, x = {"centres": randn(5, 3)}, randn(4, 3)

    def loss(p, total):
        return total((x @ p["centres"].T).exp().sum(1)).log().mean()

    def work(world):
        grads = gs.grad(loss, sync=False, engine=engine)(gs.shard(params), gs.all_sum)
        return gs.all_gather({"centres": grads["centres"] / world.size})

    assert_exact(ranks(3, work)[0], plain_grad(lambda p: loss(p, lambda sums: sums), params))


def test_a_steady_collective_reads_no_flag_on_the_host(ranks, engine):
    def work(world):
        def fn(w):
            mean = gs.all_mean({"h": gs.Mean(w.sin(), 3), "rows": 3})["h"]
            with torch.no_grad():
                scale = gs.all_sum(torch.ones(2))
            return gs.checkpoint(gs.all_sum, mean * scale).sum()

        readers, read = [], torch.Tensor.tolist
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(
                torch.Tensor, "tolist", lambda x: (readers.append(traceback.extract_stack()[-2]), read(x))[1]
            )
            gs.grad(fn, engine=engine)(torch.ones(2))
            steady = [frame for frame in readers if "_collectives/differentiable" in frame.filename]
            gs.grad(lambda w: gs.all_sum(torch.ones(2)) @ w, engine=engine)(torch.ones(2))
        return len(steady), sum("_collectives/differentiable" in frame.filename for frame in readers)

    assert ranks(2, work) == [(0, 1)] * 2  # Only a constant makes a rank ask about the others' inputs.


@pytest.mark.usefixtures("fake_world")
def test_float32_input_makes_no_float64_and_no_blocking_copy_on_a_device():
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and result.is_meta:
                assert result.dtype != torch.float64, func
                from_host = any(isinstance(x, torch.Tensor) and x.is_cpu for x in args)
                assert not from_host or kwargs.get("non_blocking"), func
            return result

    loss, on_host = torch.ones((), device="meta"), torch.tensor(2.0)
    tree = {"a": gs.Mean(loss, loss.long()), "b": gs.Mean.of(loss, on_host), "c": on_host, "d": 0.5, "e": 1}
    with Watch():
        means, sums = gs.all_mean(tree), gs.all_sum([loss, on_host, 0.5])
    assert {(x.device.type, x.dtype) for x in (*means.values(), *sums)} == {("meta", torch.float32)}
