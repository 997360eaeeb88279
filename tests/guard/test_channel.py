"""Exchanges of several collectives, driven through a channel by hand."""

import time
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

import gradsync as gs
from gradsync._guard import checksum as checksums
from gradsync._guard.channels import channel_of
from gradsync._guard.manifest import Manifest
from gradsync._transport.transport import Transport
from tests.guard.common import assert_all_raise, caught


def exchange(channel, length=6, fails_after=None):
    """A reduce-scatter, an all-gather and the all-reduce of the checksum, all in flight at once."""
    collectives = (
        ("reduce_scatter", length, torch.float32),
        ("all_gather", 2, torch.int16),
        ("all_reduce", checksums.CHECKSUM_SIZE, torch.float32),
    )
    manifest = Manifest("a step", {}, device=torch.device("cpu"), collectives=collectives)
    checksum = channel.begin(manifest, checksums.ReplicatedValues(), None)
    inputs = [torch.ones(length), torch.ones(2, dtype=torch.int16), torch.tensor(checksum.numbers).float()]
    pending = [
        getattr(channel, f"start_{operation}")(flat)
        for (operation, _, _), flat in zip(collectives[:fails_after], inputs, strict=False)
    ]
    if fails_after is not None:
        try:
            raise MemoryError("no room")
        except MemoryError as error:
            channel.abandon()
            return error
    shard, _, summed = [each.wait() for each in pending]
    channel.finish(checksum, manifest, summed)
    return shard.tolist()


@pytest.mark.parametrize("size", [1, 2, 3])
@pytest.mark.parametrize("native", [False, True], ids=["gloo's way", "NCCL's way"])
def test_collectives_in_flight_together(ranks, size, native):
    def job(world):
        channel = channel_of(None)
        flat = torch.arange(2.0 * size) * (world.rank + 1)
        with mock.patch.object(Transport, "_uses_gloo", return_value=not native):
            pending = [
                channel.start_reduce_scatter(flat.clone()),
                channel.start_all_gather(torch.tensor([world.rank == 0, True])),
                channel.start_all_gather(torch.ones(0)),
                channel.start_all_reduce(flat),
            ]
        results = [each.wait() for each in reversed(pending)]
        assert results[0] is flat
        return [result.tolist() for result in results]

    total = [index * size * (size + 1) / 2 for index in range(2 * size)]
    gathered = [[rank == 0, True] for rank in range(size)]
    expected = [[total, [[]] * size, gathered, total[2 * rank : 2 * rank + 2]] for rank in range(size)]
    assert ranks(size, job) == expected


def test_a_reduce_scatter_does_not_block_and_lets_go_of_its_input(ranks):
    def job(world):
        channel, store, flat = channel_of(None), dist.group.WORLD.get_group_store(), torch.ones(4)
        if world.rank:
            store.wait(["looked"])
        pending, memory = channel.start_reduce_scatter(flat), weakref.ref(flat.untyped_storage())
        store.set("looked", "")  # Rank 1 starts only now, so a start that blocks never gets here.
        del flat
        pending.wait()
        deadline = time.monotonic() + 10
        while memory() is not None and time.monotonic() < deadline:  # gloo's thread lets go a moment later.
            time.sleep(0.01)
        return memory() is None

    assert ranks(2, job) == [True, True]


def test_collectives_on_meta_tensors():
    dist.init_process_group("fake", rank=1, world_size=8, store=FakeStore())
    try:
        channel, flat = channel_of(None), torch.ones(16, device="meta")
        assert channel.start_all_reduce(flat).wait() is flat
        assert channel.start_reduce_scatter(flat).wait().shape == (2,)
        assert channel.start_all_gather(flat).wait().shape == (8, 16)
    finally:
        dist.destroy_process_group()


def test_a_rank_that_disagrees_releases_its_peers_from_every_collective(ranks):
    def job(world):
        channel = channel_of(None)
        for _ in range(3):
            exchange(channel)
        return caught(exchange, channel, 9 if world.rank == 1 else 6), exchange(channel)

    errors, shards = zip(*ranks(3, job), strict=True)
    assert_all_raise(errors, gs.MismatchError, "reduce_scatter of 9", "on rank 1")
    assert shards == ([3, 3],) * 3


@pytest.mark.parametrize("started", [0, 1, 2])
def test_the_peers_of_a_rank_that_raised_in_mid_exchange_are_told_and_all_can_go_on(ranks, started):
    def job(world):
        channel = channel_of(None)
        exchange(channel)
        error = exchange(channel, fails_after=started) if world.rank == 1 else caught(exchange, channel)
        return error, exchange(channel)

    (first, own, last), shards = zip(*ranks(3, job), strict=True)
    assert isinstance(own, MemoryError)
    assert_all_raise([first, last], gs.MismatchError, "Rank 1 raised MemoryError('no room') in the middle")
    assert shards == ([3, 3],) * 3


def test_a_rank_that_raised_after_its_last_collective_is_out_of_step(ranks):
    def job(world):
        channel = channel_of(None)
        exchange(channel, fails_after=3 if world.rank else None)
        return caught(exchange, channel)

    assert_all_raise(ranks(2, job), gs.MismatchError, "out of step", "rank 1")
