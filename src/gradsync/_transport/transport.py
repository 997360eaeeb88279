"""Starting a collective and waiting for it. All that differs between gloo and NCCL is in this file.

The host waits for gloo's collectives. NCCL's are *queued*: a device runs them in order while the host goes
on, and waiting for one only makes the current stream wait.

[Note: gloo on busy cores]
A thread that writes to one of gloo's sockets holds a lock, on which gloo's socket thread spins. If the socket
thread has just pushed that thread off its core, and no core is spare, it spins until the scheduler next runs.
So the threads of a group that `gs.init` makes never preempt another, and every wait begins with short naps,
whose timers run the scheduler.
"""

import contextlib
import ctypes
import functools
import os
import sys
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import DebugLevel, get_debug_level  # type: ignore[attr-defined]

from gradsync._transport.memory import allocate

_SECONDS_TO_POLL = 0.01 if sys.platform == "linux" else 0
# Later versions of torch have renamed these two, and warn of the old names.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


@contextlib.contextmanager
def starting_threads_of(backend: str) -> Iterator[None]:
    """Enclose the making of a group. See [Note: gloo on busy cores].

    A new thread inherits its maker's policy, and one under Linux's SCHED_BATCH preempts none when it wakes.
    """
    with contextlib.ExitStack() as afterwards:
        if sys.platform == "linux" and backend in ("gloo", "cpu:gloo"):
            with contextlib.suppress(OSError):  # A sandbox may forbid it, which only costs time.
                if os.sched_getscheduler(0) == os.SCHED_OTHER:
                    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                    afterwards.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


class Transfer:
    """A collective that has started. `result` may be called once it has ended."""

    def __init__(self, works: Sequence[dist.Work], result: Callable[[], Tensor], is_queued: bool) -> None:
        self._works, self.result, self._is_queued = works, result, is_queued
        self.started_at = time.monotonic()

    def succeeds_promptly(self) -> bool:
        """Poll for a short while, between naps. After a failure it is false, and `ends_within` raises."""
        deadline = time.monotonic() + _SECONDS_TO_POLL
        for work in self._works:
            while not self._is_queued and not work.is_completed():
                if time.monotonic() >= deadline:
                    return False
                time.sleep(1e-4)
            try:
                work.wait()
            except RuntimeError:
                return False
        return True

    def ends_within(self, seconds: float) -> bool:
        """Block for about `seconds` at most. Raises the back end's `RuntimeError` if it failed."""
        for work in self._works:
            if not self._is_queued:
                try:
                    work.wait(timedelta(seconds=seconds))
                except RuntimeError:  # gloo raises alike for a wait that ran out and for a failure.
                    if not work.is_completed():
                        return False
            work.wait()
        return True


class Transport:
    """The collectives of one process group, on contiguous 1-D tensors. Without a group, a world of one."""

    skips_group_of_one = True
    """`make gpu-check` turns this off, so that one GPU is enough to run every call to NCCL."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self.group = (lambda: None) if group is None else weakref.ref(group)
        self.rank, self.size = (0, 1) if group is None else (group.rank(), group.size())
        self._sends = group is not None and (self.size > 1 or not self.skips_group_of_one)
        config = "" if group is None else dist.get_backend_config(group)
        self._backends = dict(pair.partition(":")[::2] for pair in config.split(","))
        # torch's fake group runs a program for its shapes alone, so no peer will ever answer.
        self.has_peers = self._sends and "fake" not in config
        self.destroying_waits = any(name != "gloo" for name in self._backends.values())
        """Whether destroying the group waits for other ranks to do the same, as NCCL's does."""
        # torch's debugging wrapper waits for the peers before it even starts a collective.
        self._start_blocks = group is not None and get_debug_level() == DebugLevel.DETAIL

    def wire_device(self, device: torch.device) -> torch.device:
        """`device`, or this rank's GPU if the group serves nothing else, as NCCL alone does."""
        if self.has_peers and device.type == "cpu" and "cpu" not in self._backends:
            return torch.device(next(iter(self._backends)), torch.accelerator.current_device_index())
        return device

    def is_queued(self, flat: Tensor) -> bool:
        return not self._uses_gloo(flat)

    def hides_waiting(self, flat: Tensor) -> bool:
        """Whether a collective on `flat` could wait for a peer somewhere else than in its `Transfer`."""
        return self._start_blocks or self.is_queued(flat)

    def all_reduce(self, flat: Tensor) -> Transfer:
        """Sum `flat` over the ranks, in place."""
        works = [dist.all_reduce(flat, group=self.group(), async_op=True)] if self._sends else []
        return Transfer(works, lambda: flat, self.is_queued(flat))

    def broadcast(self, flat: Tensor, src: int) -> Transfer:
        """Overwrite `flat` with that of the group's rank `src`."""
        works = [self._broadcast(flat, src)] if self._sends else []
        return Transfer(works, lambda: flat, self.is_queued(flat))

    def reduce_scatter(self, flat: Tensor) -> Transfer:
        """Cut `flat` into a part for each rank. The result is the sum of all the parts for this one."""
        if not self._sends or not flat.numel():
            return Transfer([], flat.clone, self.is_queued(flat))
        if self._uses_gloo(flat):  # Its own reduce-scatter takes more than twice as long.
            parts = allocate(flat.numel(), flat.dtype, flat.device)
            work = dist.all_to_all_single(parts, flat, group=self.group(), async_op=True)
            rows = parts.view(self.size, -1).unbind()
            return Transfer([work], lambda: functools.reduce(Tensor.add_, rows), self.is_queued(flat))
        shard = flat.new_empty(flat.numel() // self.size)
        work = _reduce_scatter(shard, flat, group=self.group(), async_op=True)
        return Transfer([work], lambda: shard, self.is_queued(flat))

    def all_gather(self, flat: Tensor) -> Transfer:
        """The result has every rank's `flat` as a row. It travels as bytes, so any dtype will do."""
        rows = allocate(self.size * flat.numel(), flat.dtype, flat.device).view(self.size, flat.numel())
        rows[self.rank] = flat
        if not self._sends or not flat.numel():
            works = []
        elif self._uses_gloo(flat):  # Its own all-gather takes three times as long.
            works = [self._broadcast(row, src) for src, row in enumerate(rows.view(torch.uint8))]
        else:
            everyone, mine = rows.view(-1).view(torch.uint8), rows[self.rank].view(torch.uint8)
            works = [_all_gather(everyone, mine, group=self.group(), async_op=True)]
        return Transfer(works, lambda: rows, self.is_queued(flat))

    def all_to_all(self, flat: Tensor, sent: list[int], received: list[int]) -> Transfer:
        """Send `sent[r]` elements to each rank `r`, and get `received[r]`. They travel as bytes."""
        if not self._sends:
            return Transfer([], flat.clone, self.is_queued(flat))
        result = flat.new_empty(sum(received))
        into, out_of = [x.as_strided([x.numel()], [1]).view(torch.uint8) for x in (result, flat)]
        bytes_in, bytes_out = [[n * flat.element_size() for n in counts] for counts in (received, sent)]
        work = dist.all_to_all_single(into, out_of, bytes_in, bytes_out, group=self.group(), async_op=True)
        return Transfer([work], lambda: result, self.is_queued(flat))

    def never_free(self) -> None:
        """Leak the group. gloo cannot cancel a collective, and freeing the group would wait for it."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self.group()))

    def _broadcast(self, flat: Tensor, src: int) -> dist.Work:
        work: dist.Work = dist.broadcast(flat, group=self.group(), group_src=src, async_op=True)
        return work

    def _uses_gloo(self, flat: Tensor) -> bool:
        return self._backends.get(flat.device.type) == "gloo"
