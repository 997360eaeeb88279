"""`gs.broadcast`, `gs.check_replicas` and `gs.sync_grads`."""

import copy
import threading
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import gradsync as gs
from gradsync._wire import copies
from tests.guard.common import assert_all_raise, caught
from tests.reference import assert_exact, assert_same_bits, counting, randn, refused

DTYPES = [
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.uint16, torch.uint64),
    *(torch.float8_e4m3fn, torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.complex64, torch.complex128),
]


def random_bits(seed):
    """Every dtype, with NaN payloads and all else that arithmetic would not preserve."""
    data = torch.randint(256, (3, 1024), dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))
    return {str(dtype): (data % 2 if dtype == torch.bool else data).view(dtype) for dtype in DTYPES}


def as_bytes(tree):
    return {name: x.view(torch.uint8).tolist() for name, x in tree.items()}


def make_model(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Embedding(5, 3), nn.BatchNorm1d(3), nn.Linear(3, 3), nn.Linear(3, 5)).double()
    model[3].weight = model[0].weight
    model[2].requires_grad_(False)
    model.register_buffer("table", torch.randn(4), persistent=False)
    model.register_buffer("repeated", torch.randn(3, 1).expand(3, 2))
    for _ in range(1 + seed):
        model(torch.arange(5))
    return model


def contents(model):
    return {name: x.detach() for name, x in [*model.named_parameters(), *model.named_buffers()]}


@pytest.mark.parametrize("src", [0, 2])
def test_broadcast_copies_every_dtype_bit_for_bit_and_leaves_its_argument(ranks, src):
    def job(world):
        tree = random_bits(world.rank)
        result = gs.broadcast(tree, src)
        gs.check_replicas(result)
        assert all(
            result[name].dtype == x.dtype and result[name].data_ptr() != x.data_ptr()
            for name, x in tree.items()
        )
        return as_bytes(result), as_bytes(tree)

    assert ranks(3, job) == [(as_bytes(random_bits(src)), as_bytes(random_bits(rank))) for rank in range(3)]


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")  # torch 2.11, on unpickling the results.
def test_broadcast_takes_any_shape_and_layout_in_several_buckets(ranks):
    def make(seed):
        x = randn(4, 6, seed=seed)
        return [
            x[0, 0],
            x[:0],
            x.T,
            x[:, ::2],
            x[:1].expand(3, 6),
            (x * 1j).conj(),
            x.relu().to_sparse(),
            x.T.contiguous().T if seed else x,
        ]

    def job(world):
        with mock.patch.object(copies, "_BUCKET_BYTES", 100):
            return gs.broadcast(make(world.rank))

    results = ranks(2, job)
    assert_same_bits([make(0), *results])
    assert [result[-1].stride() for result in results] == [(6, 1), (1, 4)]


def test_broadcast_pickles_other_leaves(ranks):
    def job(world):
        rank = world.rank
        tree = {
            "run": "x" * 100**rank,
            "seed": 2**70 + rank,
            "path": rank or None,
            "ids": np.arange(1 + rank),
        }
        return gs.broadcast(tree | {"w": torch.tensor(rank)}, src=1), gs.broadcast(rank + 7), gs.broadcast({})

    for tree, seven, empty in ranks(2, job):
        assert tree.pop("ids").tolist() == [0, 1]
        assert (tree, seven, empty) == ({"run": "x" * 100, "seed": 2**70 + 1, "path": 1, "w": 1}, 7, {})


def test_broadcast_fills_a_module_in_place(ranks):
    def job(world):
        model = make_model(world.rank)
        params, _ = gs.functional(model)
        assert gs.broadcast(model) is model
        assert model[3].weight is model[0].weight
        assert [p.requires_grad for p in model.parameters()] == [True] * 3 + [False] * 2 + [True]
        assert torch.equal(params["0.weight"], model[0].weight)
        return contents(model)

    assert_same_bits([contents(make_model(0)), *ranks(2, job)])


def test_broadcast_counts_src_within_its_group(ranks):
    def job(world):
        group = dist.new_group([1, 2])
        return world.rank and gs.broadcast((world.rank, torch.tensor(world.rank)), 1, group=group)

    assert ranks(3, job) == [0, (2, 2), (2, 2)]


def test_a_tie_on_one_rank_alone_is_a_mismatch(ranks):
    def job(world):
        model = make_model(0)
        if world.rank:
            model[3].weight = nn.Parameter(model[0].weight.clone())
        return caught(gs.broadcast, model)

    assert_all_raise(ranks(2, job), gs.MismatchError, "'3.weight'", "absent on rank 0")


def test_bad_input():
    with refused("src is 1", "0 to 0"):
        gs.broadcast(torch.ones(1), src=1)
    with refused("cannot pickle", "lock"):
        gs.broadcast({"lock": threading.Lock()})
    with refused("dotted path 'a.b'"):
        gs.check_replicas({"a.b": 1, "a": {"b": 2}})
    with refused("no parameter that requires grad", "gs.all_mean"):
        gs.sync_grads({"w": torch.ones(2)})


def test_check_replicas_names_the_leaves_and_the_ranks(ranks):
    def job(world):
        model = make_model(0)
        errors = [caught(gs.check_replicas, {"model": model, "step": 5}) for _ in range(2)]
        model[1].num_batches_tracked += world.rank == 2
        model[2].bias[0] *= -1 if world.rank == 2 else 1
        return *errors, caught(gs.check_replicas, model)

    *before, errors = zip(*ranks(4, job), strict=True)
    assert before == [(None,) * 4] * 2
    leaves = "in '1.num_batches_tracked' and '2.bias':"
    assert_all_raise(errors, gs.ReplicaError, leaves, "one value on ranks 0-1, 3, another on rank 2")


@pytest.mark.parametrize(
    "make",
    [
        lambda rank: rank,
        lambda rank: f"saved at 0x{rank}",
        lambda rank: (np.arange(10_000) == 5000) * rank,
        lambda rank: torch.tensor([0.0, -0.0][rank]),
        lambda rank: torch.tensor([1, 2]).roll(rank),
    ],
    ids=["number", "text", "middle of an array", "sign of zero", "order"],
)
def test_check_replicas_sees(ranks, make):
    errors = ranks(2, lambda world: caught(gs.check_replicas, {"same": 1, "x": make(world.rank)}))
    assert_all_raise(errors, gs.ReplicaError, "in 'x':")


def test_check_replicas_ignores_what_differs_between_any_two_processes(ranks):
    def job(world):
        x = torch.tensor([[1, torch.nan], [3, 4]])
        gs.check_replicas([x.T.contiguous().T if world.rank else x, set("abcdefgh"), object(), lambda: 0])

    ranks(2, job)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(4, 2, sparse=True)
        self.shared, self.rare, self.idle, self.frozen = (nn.Linear(2, 2) for _ in range(4))
        self.frozen.requires_grad_(False)

    def forward(self, rank):
        hidden = self.frozen(self.shared(self.words(torch.tensor([rank, 3]))))
        return (self.rare(hidden) if rank == 1 else hidden).square().sum()


def test_sync_grads_after_several_backward_passes_equals_one_process(ranks):
    model = Branches().double()

    def job(world):
        history = []
        for given in (model, model.parameters(), {"all": [model]}):
            model.zero_grad()
            model(world.rank).backward()
            (2 * model(world.rank)).backward()
            with counting() as counts:
                gs.sync_grads(given)
            assert counts["allreduce_"] == 1
            history.append({name: p.grad for name, p in model.named_parameters()})
        return history

    results = [grads for history in ranks(3, job) for grads in history]
    sum(map(model, range(3))).backward()
    assert_same_bits(results)
    assert_exact(
        results[0], {n: None if p.grad is None else p.grad.to_dense() for n, p in model.named_parameters()}
    )
    assert results[0]["idle.weight"] is None


def test_sync_grads_keeps_dtypes_and_strides(ranks):
    def job(world):
        image = torch.zeros(2, 3, 2, 2).to(memory_format=torch.channels_last)
        params = [torch.zeros(3).half(), torch.zeros(2, dtype=torch.complex64), image]
        for x, grad in zip(params, [60000, 1 + 2j * world.rank, world.rank], strict=True):
            x.requires_grad_().grad = torch.full_like(x, grad)
        gs.sync_grads(params)
        assert [(x.grad.dtype, x.grad.stride()) for x in params] == [(x.dtype, x.stride()) for x in params]
        return [set(x.grad.flatten().tolist()) for x in params]

    assert ranks(2, job) == [[{60000}, {1 + 1j}, {0.5}]] * 2


def test_an_ordinary_training_loop_with_sync_grads_equals_one_process(ranks):
    model, data = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)).double(), randn(5, 8, 3)

    def train(model, cut, sync):
        opt = torch.optim.AdamW(model.parameters(), lr=0.1)
        for batch in data:
            opt.zero_grad(set_to_none=False)
            model(cut(batch)).square().mean().backward()
            sync(model)
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            opt.step()
        return contents(model)

    results = ranks(2, lambda world: train(model, gs.shard, gs.sync_grads))
    assert_same_bits(results)
    assert_exact(results[0], train(copy.deepcopy(model), lambda batch: batch, lambda model: None))


def test_a_buffer_from_inference_mode_is_filled_and_a_lazy_module_refused(ranks):
    def work(world):
        with pytest.raises(gs.UsageError, match="'bias', which is lazy"):
            gs.broadcast(torch.nn.LazyLinear(2))
        module = torch.nn.Module()
        with torch.inference_mode():
            module.register_buffer("cache", torch.full((1,), 5 + world.rank))
        return gs.broadcast(module).cache.tolist()

    assert ranks(2, work) == [[5], [5]]
