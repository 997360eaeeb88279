"""The scheduling policy of gloo's threads."""

import os
import sys
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import gradsync as gs
from gradsync._transport.transport import starting_threads_of
from tests.jobs import results_of

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has SCHED_BATCH")


def policies_of_gloo():
    threads = [task for task in Path("/proc/self/task").iterdir() if "gloo" in (task / "comm").read_text()]
    return {os.sched_getscheduler(int(task.name)) for task in threads}


def policy_of_a_new_thread():
    found = []
    thread = threading.Thread(target=lambda: found.append(os.sched_getscheduler(0)))
    thread.start(), thread.join()
    return found[0]


@pytest.mark.parametrize(("is_adopted", "policy"), [(False, "SCHED_BATCH"), (True, "SCHED_OTHER")])
def test_only_the_threads_of_a_group_that_init_makes_never_preempt(jobs, is_adopted, policy):
    def fn(rank):
        if is_adopted:
            dist.init_process_group("gloo")
        gs.init()
        assert gs.all_sum(torch.ones(())) == 2
        return policies_of_gloo(), os.sched_getscheduler(0)

    assert results_of(jobs(2, fn)) == [({getattr(os, policy)}, os.SCHED_OTHER)] * 2


def test_the_callers_policy_comes_back_after_an_error():
    def fail():
        with starting_threads_of("gloo"):
            raise ValueError(policy_of_a_new_thread())

    with pytest.raises(ValueError, match=f"^{os.SCHED_BATCH}$"):
        fail()
    assert os.sched_getscheduler(0) == os.SCHED_OTHER


def test_a_group_with_nccl_is_left_alone():
    with starting_threads_of("cpu:gloo,cuda:nccl"):
        assert policy_of_a_new_thread() == os.SCHED_OTHER


def test_a_policy_that_the_user_chose_stays(jobs):
    def fn(rank):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        gs.init()
        return os.sched_getscheduler(0)

    assert results_of(jobs(2, fn)) == [os.SCHED_BATCH] * 2


def test_a_sandbox_that_forbids_the_policy_still_trains(jobs):
    def fn(rank):
        with mock.patch.object(os, "sched_setscheduler", side_effect=PermissionError):
            gs.init()
        return gs.grad(lambda w: w * rank)(torch.ones(())).item(), policies_of_gloo()

    assert results_of(jobs(2, fn)) == [(0.5, {os.SCHED_OTHER})] * 2
