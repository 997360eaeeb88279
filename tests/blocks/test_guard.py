"""Ranks that run different blocks raise, and a steady step keeps to a GPU's rules."""

import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import gradsync as gs
from gradsync._guard.checksum import HostCopy
from gradsync._guard.handshake import Handshake
from gradsync._transport.transport import Transport
from tests.blocks.common import Net, build, check, data, distributed, plain, small_units
from tests.reference import counting


def chosen(model, x, layers):
    x = model.stem(x)
    for number in layers:
        x = model.layers[number](x)
    return x.square().mean()


EVERY = (0, 1, 2, 3)


@pytest.mark.parametrize("shape", [(2,), (2, 2)], ids=["1-D", "2-D"])
def test_ranks_that_run_different_blocks_raise_and_can_go_on(by_block, shape):
    def job(world):
        whole, x = build(), data()
        model, step = distributed(whole, mesh=init_device_mesh("cpu", shape)), gs.grad(chosen)
        expected = plain(whole, lambda m: chosen(m, x, EVERY))
        for odd in [(0, 2, 3), (0, 1), (), (0, 1, 2, 3, 0)][: 4 // len(shape)]:
            with pytest.raises(gs.MismatchError, match="blocks="):
                step(model, x, odd if world.rank == 1 else EVERY)
            for _ in range(3):  # The next mismatch then meets ranks that follow their prediction.
                grads = step(model, x, EVERY)
            torch.testing.assert_close(gs.replicate(grads), expected)
        with pytest.raises(gs.MismatchError, match="blocks="):
            gs.evaluate(chosen)(model, x, (world.rank,))

    by_block(torch.Size(shape).numel(), job)


def test_small_blocks_that_travel_together_must_agree_too(ranks):
    def job(world):
        with pytest.raises(gs.MismatchError, match=r"Rank 1 ran other blocks.*blocks="):
            gs.grad(chosen)(distributed(build()), data(), (world.rank,))

    ranks(2, job)


def test_a_mismatch_is_found_when_checksums_arrive_late_as_on_a_gpu(by_block):
    def job(world):
        model, step, x = distributed(build()), gs.grad(chosen), data()
        for _ in range(3):
            step(model, x, EVERY)
        with (
            mock.patch.object(HostCopy, "is_ready", side_effect=itertools.cycle([False, False, True])),
            mock.patch.object(Transport, "hides_waiting", return_value=True),
            pytest.raises(gs.MismatchError, match="blocks="),
        ):
            step(model, x, (0, 2, 3) if world.rank else EVERY)

    by_block(2, job)


def test_a_collective_on_another_group_in_place_of_a_block(by_block):
    def job(world):
        model, other = distributed(build()), dist.new_group()

        def loss(model, x, layers):
            return gs.all_mean(chosen(model, x, layers), group=other)

        check(gs.grad(loss), model, plain(build(), lambda m: chosen(m, data(), EVERY)), data(), EVERY)
        with pytest.raises(gs.MismatchError, match="blocks="):
            gs.grad(loss)(model, data(), EVERY[: 2 + world.rank])

    by_block(2, job)


def test_an_error_in_fn_leaves_the_module_and_the_group_usable(by_block):
    def job(world):
        whole, x = build(), data()
        model, step = distributed(whole), gs.grad(chosen)
        before = list(model.parameters())
        with pytest.raises(IndexError):
            step(model, x, (0, 1, 9))
        assert all(a is b for a, b in zip(before, model.parameters(), strict=True))
        check(step, model, plain(whole, lambda m: chosen(m, x, EVERY)), x, EVERY)

    by_block(2, job)


def test_replicas_of_a_block_that_drift_on_a_mesh_are_found(by_block):
    def job(world):
        mesh = init_device_mesh("cpu", (2, 2))
        model = distributed(build(lambda: nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2))), mesh=mesh)
        with torch.no_grad():
            model[1].weight.to_local().add_(world.rank // 2)
        with pytest.raises(gs.ReplicaError, match="'1'"):
            gs.grad(lambda m, x: m(x).mean())(model, data())

    by_block(4, job)


def test_a_steady_step_shakes_no_hands_and_sends_each_block_once(by_block):
    def job(world):
        model, step, x = distributed(build()), gs.grad(chosen), data()
        for _ in range(3):
            step(model, x, EVERY)
        spies = [
            mock.patch.object(Transport, name, autospec=True, side_effect=getattr(Transport, name))
            for name in ("all_gather", "reduce_scatter")
        ]
        with mock.patch.object(Handshake, "offer", side_effect=AssertionError), spies[0] as a, spies[1] as b:
            step(model, x, EVERY)
        # The stem, four layers forward, and three backward. The idle heads are neither fetched nor sent.
        assert (a.call_count, b.call_count) == (1 + 4 + 3, 1 + 4)

    by_block(2, job)


def test_a_step_reads_nothing_from_the_device(fake_world):
    with torch.device("meta"):
        model = Net()
    gs.distribute(model, mesh=init_device_mesh("meta", (8,), mesh_dim_names=(f"of {dist.get_rank()}",)))

    def loss(model, x):
        return sum(head(model(x)).mean() for head in model.heads)

    with small_units(), counting() as counts:
        grads = gs.grad(loss)(model, torch.ones(4, 3, device="meta"))
    assert grads["layers.0.up.weight"].to_local().shape == (1, 5)
    assert not counts["_local_scalar_dense"]


def test_one_operator_on_several_blocks_gathers_them_in_one_order(by_block):
    def loss(model, x):
        return model(x).mean() + torch.stack([layer.up.weight for layer in model.layers]).var(0).sum()

    def job(world):
        whole, x = build(), data()
        check(gs.grad(loss), distributed(whole), plain(whole, lambda m: loss(m, x)), x)

    by_block(2, job)


def test_assigning_to_a_blocks_data_is_an_error(by_block):
    def loss(model, x):
        model.layers[0].up.weight.data = model.layers[0].up.weight.data.tril()
        return model(x).mean()

    def job(world):
        with pytest.raises(gs.UsageError, match=r"layers\.0\.up\.weight"):
            gs.grad(loss)(distributed(build()), data())

    by_block(2, job)
