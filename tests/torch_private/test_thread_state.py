"""The private torch names behind interrupts, profiler ranges, trial runs and foreign collectives."""

import torch
import torch.distributed as dist
import torch.utils.checkpoint

from gradsync._torch.func import func_level
from gradsync._torch.sequence import sequence_number
from gradsync._torch.thread_state import thread_state_restorer
from gradsync._torch.writes import undoing_writes


def test_modes_that_were_entered_and_never_left_are_undone():
    restore = thread_state_restorer()
    torch._C._functorch._grad_increment_nesting()
    torch._C._functorch._vmap_increment_nesting(2, "error")
    torch._C._functorch._jvp_increment_nesting()
    torch._C._functorch._func_increment_nesting(True)
    torch._C._autograd._saved_tensors_hooks_disable("not here", False)
    torch.set_grad_enabled(False)
    torch.autograd.set_multithreading_enabled(False)
    torch.overrides.BaseTorchFunctionMode().__enter__()
    restore()
    x = torch.ones((), requires_grad=True)
    assert (func_level(), torch._C._is_multithreading_enabled(), torch._C._len_torch_function_stack()) == (
        0,
        True,
        0,
    )
    assert torch.utils.checkpoint.checkpoint(torch.sin, x, use_reentrant=False).requires_grad


def test_writes_to_older_tensors_are_undone():
    older, other = torch.zeros(3), torch.zeros(1)
    with undoing_writes():
        made = torch.ones(1).add_(1)
        older[1:].add_(made).mul_(2)
        torch.neg(made, out=other)
    assert (older.tolist(), other.tolist(), made.tolist()) == ([0, 0, 0], [0], [2])


def test_a_group_counts_its_collectives(ranks):
    def work(world):
        before = sequence_number(dist.group.WORLD)
        dist.all_reduce(torch.ones(1))
        return sequence_number(dist.group.WORLD) - before

    assert (ranks(2, work), sequence_number(None)) == ([1, 1], 0)
