"""This process's place in the job, and its device."""

import os
import weakref
from typing import NamedTuple, TypeAlias

import torch
import torch.distributed as dist

from gradsync._errors import UsageError

Group: TypeAlias = dist.ProcessGroup | None
_WITHOUT_INDEX = ("cpu", "meta", "mps")


class World(NamedTuple):
    """This process's place in the job, as `gs.init()` returns it.

    Attributes:
        rank: This process's number, from 0.
        size: The number of processes.
        local_rank: This process's number on its host.
        device: Where this process keeps its tensors.
        is_main: Whether this is rank 0, the one that logs and saves.
    """

    rank: int
    size: int
    local_rank: int
    device: torch.device
    is_main: bool


worlds: weakref.WeakKeyDictionary[dist.ProcessGroup, World] = weakref.WeakKeyDictionary()
groups_of_one: weakref.WeakSet[dist.ProcessGroup] = weakref.WeakSet()
"""Those that `ensure_group` made. They say nothing of the device that the user wants."""
lone_world = [World(0, 1, 0, torch.device("cpu"), True)]
"""What `gs.init` last returned in a world of one, which has no group to keep it by."""


def default_group() -> Group:
    return dist.group.WORLD if dist.is_available() and dist.is_initialized() else None


def job_size() -> int:
    group = default_group()
    return 1 if group is None else group.size()


def ensure_group() -> dist.ProcessGroup:
    """The default group. A world of one gets one too, since a `DTensor` needs it."""
    is_missing = default_group() is None
    if is_missing:
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)  # type: ignore[attr-defined]
    group = dist.group.WORLD
    assert group is not None
    if is_missing:
        groups_of_one.add(group)
    return group


def default_device() -> torch.device:
    """Where to reduce what has no tensor to go by, so that every rank chooses alike."""
    group = default_group()
    return worlds[group].device if group is not None and group in worlds else torch.device("cpu")


def own_device() -> torch.device:
    """This rank's `world.device`."""
    group = default_group()
    if group is None or group in groups_of_one:
        return lone_world[0].device
    return worlds[group].device if group in worlds else device_of(group) or torch.device("cpu")


def device_of(group: dist.ProcessGroup) -> torch.device | None:
    """The device that whoever made `group` has chosen for this rank, as far as that shows."""
    if group.bound_device_id is not None:
        return group.bound_device_id
    index = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    return torch.device("cuda", index) if index else None


def choose_device(wanted: torch.device | str | None, backend: str | None, local_rank: int) -> torch.device:
    """This rank's device, with an index if it is a GPU, which then becomes the current one."""
    # NCCL and Intel's XCCL need a GPU for each rank.
    can_share = backend is not None and "ccl" not in backend
    if wanted is None:
        wanted = "cuda" if torch.cuda.is_available() and not can_share else "cpu"
    device = torch.device(wanted)
    if device.type in _WITHOUT_INDEX:
        return device
    module = torch.get_device_module(device.type)
    count = module.device_count()
    if device.index is None:
        # srun and mpirun may show each rank its own GPU alone. If it is not, the ranks notice when they meet.
        is_private = count == 1 and ("SLURM_STEP_GPUS" in os.environ or "LOCAL_WORLD_SIZE" not in os.environ)
        wraps = count and (is_private or can_share)
        device = torch.device(device.type, local_rank % count if wraps else local_rank)
    if device.index >= count:
        raise UsageError(
            f"Local rank {local_rank} needs {device}, but this host shows {count} GPUs. Start one rank for "
            'each GPU, use `gs.init(device="cpu")`, or share with '
            f'`gs.init(backend="gloo", device="{device.type}")`.'
        )
    module.set_device(device)
    return device


def choose_backend(wanted: str | None, device: torch.device) -> str:
    """By default gloo for CPU tensors, and the device's own back end for the others."""
    if wanted is None and device.type in _WITHOUT_INDEX:
        return "gloo"
    backend = wanted or f"cpu:gloo,{device.type}:{dist.get_default_backend_for_device(device)}"
    for name, is_built in (("nccl", dist.is_nccl_available), ("xccl", dist.is_xccl_available)):
        if name in backend and not is_built():
            raise UsageError(
                f"This build of torch has no {name.upper()}. Sync over gloo with "
                f'`gs.init(backend="gloo", device="{device.type}")`, or install a build that has it.'
            )
    return backend
