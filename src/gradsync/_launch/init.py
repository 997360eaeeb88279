"""Joining the job, and leaving it."""

import atexit
import contextlib
import math
import os
import socket
import sys
import weakref
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed import PrefixStore  # type: ignore[attr-defined]

from gradsync._errors import UsageError
from gradsync._guard.channel import Channel
from gradsync._guard.channels import channels
from gradsync._guard.rendezvous import meet, refuse_shared_gpu
from gradsync._transport.launchers import Place, find_place
from gradsync._transport.store import open_store
from gradsync._transport.transport import starting_threads_of
from gradsync._transport.world import (
    World,
    choose_backend,
    choose_device,
    default_group,
    device_of,
    groups_of_one,
    lone_world,
    worlds,
)

_made_here: weakref.WeakSet[dist.ProcessGroup] = weakref.WeakSet()


def init(
    *, backend: str | None = None, device: torch.device | str | None = None, timeout: float | timedelta = 600
) -> World:
    """Join the job that torchrun, srun or mpirun started. Under plain `python`, a world of one.

    A process group that already exists is adopted, with its own timeout. Calling this twice is safe, and a
    group that it made is destroyed at exit.

    Args:
        backend: As for `torch.distributed`. By default NCCL for CUDA tensors and gloo for CPU tensors.
        device: By default this rank's GPU, or the CPU where there is none.
        timeout: How long to wait for a rank, in seconds or as a `timedelta`.

    Returns:
        This process's `World`.

    Example:
        ```python
        world = gs.init()
        model = gs.broadcast(torch.nn.Linear(3, 1).to(world.device))
        ```
    """
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if not isinstance(seconds, int | float) or not 0 < seconds < math.inf:
        raise UsageError(f"timeout is {timeout!r}. Give a positive number of seconds, or a timedelta.")
    group, place = default_group(), find_place(os.environ)
    if group is not None and group in worlds and device is None:
        return worlds[group]
    if group is None or group in groups_of_one:
        local_rank = place.local_rank if place else 0
        chosen = choose_device(device, backend, local_rank)
        if place is None or place.size == 1:
            lone_world[0] = World(0, 1, 0, chosen, True)
            return lone_world[0]
        group = _make_group(place, choose_backend(backend, chosen), chosen, seconds)
    else:
        # Lightning sets LOCAL_RANK, but not RANK.
        local_rank = place.local_rank if place else int(os.environ.get("LOCAL_RANK", group.rank()))
        chosen = choose_device(device or device_of(group), dist.get_backend_config(group), local_rank)
    worlds[group] = World(group.rank(), group.size(), local_rank, chosen, group.rank() == 0)
    return worlds[group]


def _make_group(place: Place, backend: str, device: torch.device, seconds: float) -> dist.ProcessGroup:
    # Meeting first names a rank that is missing, and hides the keys of the run before a restart.
    timed = open_store(place, seconds)
    store = meet(timed, place.rank, range(place.size))
    on_nccl = device.type == "cuda" and "nccl" in backend
    if on_nccl:
        refuse_shared_gpu(store, f"{socket.gethostname()}/{torch.cuda.get_device_properties(device).uuid}")
    if "gloo" in backend and "ccl" in backend:  # gloo carries little here, so it need not connect every pair.
        os.environ.setdefault("TORCH_GLOO_LAZY_INIT", "1")
    prefixed = timed.request(lambda whole: PrefixStore(store.prefix, whole))
    with starting_threads_of(backend):
        dist.init_process_group(
            backend,
            store=prefixed,
            rank=place.rank,
            world_size=place.size,
            timeout=timedelta(seconds=seconds),
            device_id=device if on_nccl else None,
        )
    group = dist.group.WORLD
    assert group is not None
    _made_here.add(group)
    channels[group] = Channel(group, store)
    return group


@atexit.register
def _leave() -> None:
    """Tell the peers, and destroy the group if it is ours and that cannot keep this process alive."""
    group = default_group()
    if group is None:
        return
    opened = list(channels.values())
    has_crashed = hasattr(sys, "last_value")  # Python sets it for an exception that nothing caught.

    def is_intact() -> bool:
        return not any(channel.peers.is_disconnected for channel in opened)

    def destroy() -> None:
        if is_intact() and channels[group].peers.may_destroy_group(has_crashed):
            dist.destroy_process_group()

    if torch.cuda.is_initialized() and is_intact() and not has_crashed:
        torch.cuda.synchronize()  # The peers need the collectives that are still queued here.
    with contextlib.ExitStack() as later:
        if group in _made_here:
            later.callback(destroy)
        for channel in opened:
            later.callback(channel.close)
