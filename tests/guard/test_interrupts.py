"""An interrupt or a second thread never makes a call pair with the wrong one."""

import contextlib
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import gradsync as gs
from gradsync._guard import channel as channel_module
from gradsync._guard.channels import channel_of
from tests.guard.common import assert_all_raise, caught, loss, make_batch, make_params, two_losses
from tests.reference import assert_exact, plain_grad


def step(fn=loss):
    return gs.grad(fn)(make_params(), make_batch(0))


@pytest.mark.parametrize(
    ("fn", "kind", "words"),
    [
        (loss, gs.MismatchError, "on rank 0 a call raised or was interrupted"),
        (two_losses, gs.RankLostError, "Rank 0 was interrupted in the middle"),
    ],
    ids=["all-reduce", "handshake"],
)
def test_ctrl_c_is_caught_while_a_rank_waits_and_the_step_is_retried(jobs, tmp_path, fn, kind, words):
    def job(rank):
        gs.init()
        for _ in range(3):
            step()
        if rank == 0:
            signal.signal(signal.SIGALRM, signal.default_int_handler)
            signal.alarm(2)
            with pytest.raises(KeyboardInterrupt):
                step(fn)
            (tmp_path / "interrupted").touch()
            return caught(step, fn)
        while not (tmp_path / "interrupted").exists():
            threading.Event().wait(0.05)
        return caught(step, fn) or caught(step, fn)

    assert_all_raise([ending.result for ending in jobs(2, job)], kind, words)


@contextlib.contextmanager
def interrupting(number):
    """Raise at the `number`th line that runs in the channel before the exchange is complete."""
    lines, file = iter(range(10**6)), Path(channel_module.__file__)

    def trace(frame, event, argument):
        if Path(frame.f_code.co_filename) != file or frame.f_code.co_name == "_close_exchange":
            return None
        if event == "line" and next(lines) == number:
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(None)


def test_after_an_interrupt_at_any_line_of_the_channel_sums_are_right_or_refused(ranks):
    """Rank 0 retries its sum. Rank 1 must never add that to its next one."""

    def job(world):
        outcomes = set()
        for line in range(200):
            group = dist.new_group()
            for _ in range(2):
                gs.all_sum(0, group=group)
            was_interrupted, number = False, 1
            try:
                while number < 4:
                    is_due = world.rank == 0 and number == 1 and not was_interrupted
                    try:
                        with interrupting(line) if is_due else contextlib.nullcontext():
                            total = gs.all_sum(10**number, group=group)
                    except KeyboardInterrupt:
                        was_interrupted = True
                        continue
                    assert total == 2 * 10**number, line
                    number += 1
                outcomes.add("right")
            except gs.GradSyncError as error:
                outcomes.add(type(error).__name__)
            if not gs.all_sum(was_interrupted):
                return outcomes

    assert ranks(2, job)[0] == {"right", "MismatchError", "RankLostError"}


def test_a_rank_that_retries_an_interrupted_gather_sends_nothing_into_its_peers_gather(jobs, tmp_path):
    def job(rank):
        gs.init(timeout=6)
        for _ in range(3):
            gs.all_gather(torch.ones(2))
        if rank == 0:
            signal.signal(signal.SIGALRM, signal.default_int_handler)
            signal.alarm(1)
            with pytest.raises(KeyboardInterrupt):
                gs.all_gather(torch.ones(2))
            (tmp_path / "interrupted").touch()
        while not (tmp_path / "interrupted").exists():
            threading.Event().wait(0.05)
        return caught(gs.all_gather, torch.ones(2))

    assert_all_raise([ending.result for ending in jobs(2, job)], gs.RankLostError)


def sync_grads():
    w = torch.ones(2, requires_grad=True)
    w.sum().backward()
    gs.sync_grads([w])


LATE_INTERRUPTS = {
    "gradsync._wire.tensors._like": lambda: gs.all_sum(1),
    "gradsync._wire.gather._Block.join": lambda: gs.all_gather(torch.ones(2)),
    "gradsync._collectives.broadcast._received": lambda: gs.broadcast(torch.ones(2)),
    "gradsync._collectives.sync_grads.average": sync_grads,
}


@pytest.mark.parametrize("place", LATE_INTERRUPTS)
def test_a_retry_after_the_exchange_is_not_paired_with_the_peers_next_call(ranks, place):
    def job(world):
        call = LATE_INTERRUPTS[place]
        call(), call()
        interrupt = mock.patch(place, side_effect=KeyboardInterrupt)
        with interrupt if world.rank else contextlib.nullcontext(), contextlib.suppress(KeyboardInterrupt):
            call()
        return caught(call)

    assert_all_raise(ranks(2, job), gs.MismatchError, "out of step", "on rank 1")


def test_a_logging_thread_is_refused_while_the_main_thread_syncs(ranks):
    def job(world):
        store, errors = dist.group.WORLD.get_group_store(), []
        for _ in range(3):
            step()
        channel = channel_of(None)

        def log():
            while channel._open is None or channel._unstarted:  # Until the all-reduce has started.
                threading.Event().wait(0.01)
            errors.append(caught(gs.all_mean, 1.0))
            store.set("logged", "")

        if world.rank == 0:
            threading.Thread(target=log, name="logger").start()
        else:
            store.wait(["logged"])
        return [step(), step()], errors

    (grads, errors), _ = ranks(2, job)
    assert_all_raise(errors, gs.UsageError, "'logger'", "one thread", "dist.new_group()")
    assert_exact(grads, [plain_grad(lambda params: loss(params, make_batch(0)), make_params())] * 2)


def test_threads_may_take_turns_or_use_groups_of_their_own(ranks):
    def job(world):
        group = dist.new_group()
        with ThreadPoolExecutor(1) as other:
            turns = [gs.all_sum(1), other.submit(gs.all_sum, 1).result(), gs.all_sum(1)]
            beside = other.submit(lambda: [gs.all_sum(torch.ones(3), group=group)[0] for _ in range(20)])
            return turns + [gs.all_sum(1) for _ in range(20)] + beside.result()

    assert ranks(2, job) == [[2] * 43] * 2
