"""Many ranks, many steps and many leaves."""

import gc
import sys

import pytest
import torch
import torch.distributed as dist

import gradsync as gs
from tests.guard.common import descend, loss, make_batch, make_params, row_losses
from tests.jobs import results_of
from tests.reference import assert_exact, assert_same_bits, plain_grad


def test_eight_ranks_agree_with_one_process(jobs):
    """Uneven shards, and at the last step empty ones."""
    batches = [make_batch(number, rows) for number, rows in enumerate([16, 21, 5])]

    def job(rank):
        gs.init()
        step = gs.grad(lambda params, batch: gs.Mean(row_losses(params, batch).sum(), len(batch)))
        params = gs.broadcast(descend(make_params(), make_params(), rank / 10))
        for batch in gs.lockstep(batches):
            params = descend(params, step(params, gs.shard(batch)))
        gs.check_replicas(params)
        return params

    expected = make_params()
    for batch in batches:
        expected = descend(expected, plain_grad(lambda params, batch=batch: loss(params, batch), expected))
    results = results_of(jobs(8, job))
    assert_same_bits(results)
    assert_exact(results[0], expected)


def footprint():
    """Python's blocks of memory, the process's resident pages in bytes, and the keys in the store."""
    gc.collect()
    gs.all_sum(0)
    keys = dist.group.WORLD.get_group_store().num_keys()
    gs.all_sum(0)  # A peer that had finished would add the key that says so.
    sys._clear_type_cache()  # It keeps up to 4,096 of the attribute names that C code has looked up.
    with open("/proc/self/statm") as file:
        return sys.getallocatedblocks(), int(file.read().split()[1]) * 4096, keys


@pytest.mark.timeout(900)
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_10_000_steps_leave_memory_caches_and_the_store_flat(jobs):
    """The transform is built anew on each step, with a new weight, and other calls break the pattern."""

    def job(rank):
        gs.init()
        w, marks = torch.ones(2), []
        for number in range(10_001):
            step = gs.grad(lambda w: (w - rank).square().sum(), weights={"loss": 1 / (1 + number)})
            w = w - 0.1 * step(w)
            if number % 50 == 0:
                gs.all_mean(w)
            if number in (500, 1000, 10_000):
                marks.append(footprint())
        return marks

    for _, (blocks, resident, keys), end in results_of(jobs(2, job, deadline=840)):
        assert end[0] - blocks < 900  # One object left behind every ten steps would be more.
        assert end[1] - resident < 2**21
        assert end[2] == keys


def test_ever_new_layouts_fill_the_caches_and_then_add_nothing(ranks):
    def job(world):
        marks = []
        for size in range(1, 901):
            gs.grad(torch.sum)(torch.ones(size))
            if size in (600, 900):
                gc.collect()
                marks.append((sys.getallocatedblocks(), dist.group.WORLD.get_group_store().num_keys()))
        return marks

    for (blocks, keys), end in ranks(2, job):
        assert end[0] - blocks < 300
        assert end[1] == keys


def calls_made_by(fn):
    count = 0

    def profile(frame, event, argument):
        nonlocal count
        count += event in ("call", "c_call")

    sys.setprofile(profile)
    try:
        fn()
    finally:
        sys.setprofile(None)
    return count


def test_10_000_leaves_take_no_more_than_ten_times_the_calls_of_1000(ranks):
    def job(world, leaves):
        params = {f"w{index}": torch.ones(2, requires_grad=True) for index in range(leaves)}
        step = gs.grad(lambda params: torch.stack(list(params.values())).sum())
        work = {
            "first step": lambda: step(params),
            "steady step": lambda: step(params),
            "broadcast": lambda: gs.broadcast(params),
            "check_replicas": lambda: gs.check_replicas(params),
            "sync_grads": lambda: gs.sync_grads(params),
        }
        gs.grad(torch.sum)(torch.ones(1))
        return {name: calls_made_by(fn) for name, fn in work.items()}

    few, many = ranks(2, job, 1000), ranks(2, job, 10_000)
    for name in few[0]:  # The rank that waits less polls the store less.
        assert min(counts[name] for counts in many) <= 10 * min(counts[name] for counts in few), name
