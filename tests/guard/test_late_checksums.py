"""On a GPU a checksum reaches the host after its call has returned. Here CPU ranks are made to act alike."""

import contextlib
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import gradsync as gs
from gradsync._guard import checksum
from gradsync._transport.transport import Transport
from tests.guard.common import assert_all_raise, caught, loss, make_batch, make_params
from tests.reference import assert_exact, plain_grad


@contextlib.contextmanager
def arriving_late(looks=1):
    """Each copy is not there the first few times that it is looked for."""

    class LateCopy(checksum.HostCopy):
        def __init__(self, tensor):
            super().__init__(tensor)
            self.misses, self.was_ready = looks, False

        def is_ready(self):
            self.misses -= 1
            self.was_ready = self.misses < 0
            return self.was_ready

        def read(self):
            waits.append(not self.was_ready)
            return super().read()

    waits = LateCopy.waits = []
    with mock.patch.multiple(checksum, HostCopy=LateCopy, is_free_to_read=lambda tensor: False):
        yield LateCopy


def step(params=None, **options):
    return gs.grad(loss, **options)(make_params() | (params or {}), make_batch(0))


@pytest.mark.parametrize("looks", [1, 3])
def test_late_checksums_are_all_read_and_never_waited_for(ranks, looks):
    def job(world):
        with arriving_late(looks) as copies:
            grads = [step() for _ in range(10)]
        return grads[-1], copies.waits

    for grads, waits in ranks(2, job):
        assert_exact(grads, plain_grad(lambda params: loss(params, make_batch(0)), make_params()))
        assert not any(waits)
        assert len(waits) == 9 if looks == 1 else waits


@pytest.mark.parametrize(
    ("wrong", "kind", "name"),
    [
        ({"weights": {"loss": 2}}, gs.MismatchError, "weights['loss']"),
        ({"params": {"head": torch.ones(3).double()}}, gs.ReplicaError, "'head'"),
    ],
)
def test_a_bad_checksum_raises_in_the_next_call_and_in_all_after(ranks, wrong, kind, name):
    def job(world):
        with arriving_late():
            return [caught(step, **wrong if world.rank == 1 and n == 2 else {}) for n in range(5)]

    by_step = list(zip(*ranks(3, job), strict=True))
    assert by_step[:3] == [(None,) * 3] * 3
    assert_all_raise(by_step[3] + by_step[4], kind, name, "rank 1")


def test_a_rank_whose_layout_changed_raises_at_once_and_its_peer_a_call_later(ranks):
    def job(world):
        with arriving_late():
            for _ in range(3):
                step()
            return caught(step, {"spare": torch.ones(2)}) if world.rank else caught(step) or [caught(step)]

    [late], prompt = ranks(2, job)
    assert_all_raise([late, prompt], gs.MismatchError, "'spare'", "absent on rank 0")


@pytest.mark.parametrize("then", [step, lambda: gs.all_sum(1)], ids=["all-reduce", "handshake"])
def test_a_rank_reads_a_checksum_that_arrives_while_it_waits_in_the_next_call(ranks, then):
    def job(world):
        with arriving_late(looks=1):
            step()
        with arriving_late(looks=1 + 2 * world.rank):
            step(weights={"loss": 1 + world.rank})
            return caught(then)

    assert_all_raise(ranks(2, job), gs.MismatchError, "weights['loss']")


def test_a_call_on_the_host_does_not_wait_in_line_behind_a_late_checksum(ranks):
    """Its result is read at once, so it may not be returned unchecked."""

    def job(world):
        with arriving_late(looks=1000):
            step()
        gs.grad(torch.sum)(torch.ones(2))
        return caught(gs.grad(torch.sum), torch.ones(2) + world.rank)

    assert_all_raise(ranks(2, job), gs.ReplicaError, "the parameters")


def test_a_rank_that_queues_its_collectives_says_where_it_is_without_being_kept_waiting(ranks):
    def job(world):
        with mock.patch.object(Transport, "is_queued", return_value=True):
            for _ in range(3):
                step()
            return caught(step, {"spare": torch.ones(2)} if world.rank else None)

    assert_all_raise(ranks(2, job), gs.MismatchError, "'spare'", "absent on rank 0")


def test_the_report_of_a_late_checksum_reads_nothing_from_the_device():
    """By then the device may be stuck in a later collective. Meta tensors raise if they are read."""
    on_device = torch.ones(3, device="meta")
    constants = {"weight": on_device[0], "scale": torch.tensor(2.0)}
    replicated = checksum.ReplicatedValues({}, constants, ["w"], [on_device])
    late = checksum.StepChecksum(1, 0, replicated, 0, on_device.device)
    late.receive(torch.ones(checksum.CHECKSUM_SIZE, device="meta"), 2)
    arrived = [0] * checksum.CHECKSUM_SIZE + [7] + [0] * 15 + [0.5, 0.0, 2.0, 0.0]
    with mock.patch.object(checksum.HostCopy, "read", return_value=arrived):
        assert not late.holds()
    assert late.report()["options"] == {"weight": "tensor(0.5)", "scale": "tensor(2.0)"}
    assert late.report()["replicas"] == {"w": "7"}


@pytest.mark.parametrize("constants_on", ["cpu", "meta"])
def test_a_checksum_puts_no_float64_on_the_device_and_makes_no_blocking_copy(constants_on):
    class Strict(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and result.is_meta:
                assert result.dtype != torch.float64, op
                if any(isinstance(x, torch.Tensor) and x.is_cpu for x in args):
                    assert (kwargs or {}).get("non_blocking"), op
            return result

    leaf, slot = torch.ones(3, device="meta"), torch.ones(checksum.CHECKSUM_SIZE, device="meta")
    constants = {"weight": torch.ones((), device=constants_on), "scale": torch.ones((), dtype=torch.float64)}
    with Strict():
        made = checksum.StepChecksum(
            1, 0, checksum.ReplicatedValues({}, constants, ["w"], [leaf]), 0, leaf.device
        )
        made.write(slot)
        made.receive(slot, 2)


def test_a_constant_counts_the_same_wherever_it_lives_and_with_more_than_float32s_digits(ranks):
    def job(world):
        weight = torch.tensor(0.1, dtype=torch.float64)
        with mock.patch.object(checksum, "is_free_to_read", return_value=world.is_main):
            step(weights={"loss": weight})
            return caught(step, weights={"loss": weight + 1e-12 * world.rank})

    assert_all_raise(ranks(2, job), gs.MismatchError, "weights['loss']")
