"""A rank that exits, is killed or never arrives is named, and the others end.

Unless a test sets it, the group's timeout is far beyond the job's deadline.
"""

import os
import signal
import sys
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import gradsync as gs
from gradsync._guard import rendezvous
from gradsync._guard.channels import channel_of
from tests.guard.common import assert_all_raise, caught, loss, make_batch, make_params, two_losses


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def crash():
    raise ValueError("the disk is full")


def hang():
    time.sleep(3600)


def warmed_up(**options):
    """A step that the group has learned to expect, and one that is new and so needs a handshake."""
    world = gs.init(**options)
    arguments = make_params(), make_batch(world.rank)
    for _ in range(3):
        gs.grad(loss)(*arguments)
    return {
        "all-reduce": lambda: gs.grad(loss)(*arguments),
        "handshake": lambda: gs.grad(two_losses)(*arguments),
    }


def errors_of(endings, lost):
    survivors = [ending for rank, ending in enumerate(endings) if rank not in lost]
    assert [ending.code for ending in survivors] == [1] * len(survivors), endings
    return [ending.result for ending in survivors]


@pytest.mark.parametrize("during", ["all-reduce", "handshake"])
@pytest.mark.parametrize(("size", "lost", "end"), [(2, 1, sys.exit), (3, 1, crash), (4, 2, kill)])
def test_a_rank_that_ends_is_named(jobs, during, size, lost, end):
    def job(rank):
        step = warmed_up()[during]
        if rank == lost:
            time.sleep(0.3)
            end()
        step()

    errors = errors_of(jobs(size, job), [lost])
    assert_all_raise(errors, gs.RankLostError, f"Rank {lost} exited or was killed", "gs.lockstep")


@pytest.mark.parametrize(
    ("during", "end"), [("all-reduce", kill), ("handshake", kill), ("all-reduce", crash)]
)
def test_rank_0_is_named_though_the_store_ends_with_it(jobs, during, end):
    def job(rank):
        step = warmed_up()[during]
        if rank == 0:
            time.sleep(0.3)
            end()
        step()

    for error in errors_of(jobs(3, job), [0]):  # Its store may or may not last through the roll call.
        assert_all_raise([error], gs.RankLostError, "Rank 0 ", "exited or was killed")


@pytest.mark.parametrize(("during", "end"), [("all-reduce", kill), ("handshake", crash)])
def test_a_rank_on_another_host_is_named_too(jobs, during, end):
    def job(rank):
        rendezvous.this_process = lambda: (f"host {rank}", os.getpid())
        step = warmed_up()[during]
        if rank == 1:
            end()
        step()

    assert_all_raise(errors_of(jobs(3, job), [1]), gs.RankLostError, "Rank 1 exited or was killed")


@pytest.mark.parametrize("during", ["all-reduce", "handshake"])
def test_the_others_do_not_wait_for_a_busy_rank_once_one_is_lost(jobs, during):
    def job(rank):
        {2: kill, 3: hang}.get(rank, warmed_up()[during])()

    errors = errors_of(jobs(4, job, stuck=[3]), [2, 3])
    assert_all_raise(errors, gs.RankLostError, "Rank 2 exited or was killed")


@pytest.mark.parametrize("during", ["all-reduce", "handshake"])
def test_a_rank_that_never_arrives_at_a_step_is_named_after_the_timeout(jobs, during):
    def job(rank):
        step = warmed_up(timeout=timedelta(seconds=4))[during]
        hang() if rank == 1 else step()

    errors = errors_of(jobs(3, job, stuck=[1]), [1])
    assert_all_raise(errors, gs.RankLostError, "Rank 1 did not arrive at synced call 4 within 4 seconds")


def test_a_rank_that_arrives_too_late_is_told_so_and_the_group_stays_lost(jobs, tmp_path):
    def wait_for(name):
        while not (tmp_path / name).exists():
            time.sleep(0.05)

    def job(rank):
        step = warmed_up(timeout=3)["all-reduce"]
        if rank == 1:
            wait_for("0")
        errors = [caught(step), caught(gs.all_sum, 1)]
        (tmp_path / str(rank)).touch()
        wait_for("1")
        return errors

    errors = [error for ending in jobs(2, job) for error in ending.result]
    assert_all_raise(errors, gs.RankLostError, "Rank 1 did not arrive")


def test_a_rank_that_never_arrives_at_init_is_named_even_to_one_that_came_later(jobs):
    def job(rank):
        if rank != 2:
            gs.init(timeout=4 if rank == 0 else 600)

    errors = errors_of(jobs(4, job), [2])
    assert_all_raise(errors, gs.RankLostError, "Rank 2 did not arrive within 4 seconds", "timeout=")


def test_rank_0_never_arrives_at_init(jobs):
    errors = errors_of(jobs(2, lambda rank: rank and gs.init(timeout=1)), [0])
    assert_all_raise(errors, gs.RankLostError, "Rank 0 did not arrive at 127.0.0.1:", "MASTER_ADDR")


def test_a_rank_that_exits_before_the_first_call_of_a_subgroup(jobs):
    def job(rank):
        gs.init()
        group = dist.new_group([0, 2])
        if rank == 0:
            gs.all_sum(1, group=group)

    assert_all_raise(errors_of(jobs(3, job), [1, 2]), gs.RankLostError, "Rank 2 exited or was killed")


def test_an_adopted_group_keeps_its_timeout(jobs):
    def job(rank):
        dist.init_process_group("gloo", timeout=timedelta(seconds=3))
        gs.init(timeout=600)
        hang() if rank == 1 else gs.all_sum(torch.ones(1))

    errors = errors_of(jobs(2, job, stuck=[1]), [1])
    assert_all_raise(errors, gs.RankLostError, "Rank 1 did not arrive within 3 seconds")


def test_an_interrupt_ends_a_rank_that_is_waiting(jobs):
    def job(rank):
        step = warmed_up()["all-reduce"]
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        if rank == 1:
            hang()
        signal.alarm(1)
        step()

    assert jobs(2, job, stuck=[1])[0].code == -signal.SIGINT


@pytest.mark.parametrize("during", ["all-reduce", "handshake"])
def test_the_host_of_the_store_freezes(jobs, during):
    def job(rank):
        step = warmed_up(timeout=4)[during]
        if rank == 0:
            time.sleep(0.3)
            os.kill(os.getpid(), signal.SIGSTOP)
        time.sleep(1)
        step()

    errors = errors_of(jobs(2, job, stuck=[0]), [0])
    assert_all_raise(errors, gs.RankLostError, "Rank 0 ", "did not answer within 4 seconds", "frozen")


@pytest.mark.parametrize(("end", "code"), [(crash, 1), (lambda: sys.exit(3), 3), (None, 0)])
def test_a_rank_that_exits_alone_does_not_wait_to_destroy_an_nccl_group(jobs, tmp_path, end, code):
    """The stand-in for NCCL's destruction returns once both ranks have called it."""

    def destroy():
        (tmp_path / str(dist.get_rank())).touch()
        while len(list(tmp_path.iterdir())) < 2:
            time.sleep(0.05)

    def job(rank):
        warmed_up()
        channel_of(None)._transport.destroying_waits = True
        dist.destroy_process_group, really = lambda: (destroy(), really()), dist.destroy_process_group
        if end is not None:
            end() if rank == 1 else hang()

    assert jobs(2, job, stuck=[0] if end else [])[1].code == code
    assert len(list(tmp_path.iterdir())) == (0 if end else 2)
