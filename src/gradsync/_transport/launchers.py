"""Reading a process's place in a job from the variables that torchrun, mpirun and srun set."""

import re
import zlib
from collections.abc import Mapping
from typing import NamedTuple

from gradsync._errors import UsageError


class Launcher(NamedTuple):
    """The names of one launcher's variables."""

    name: str
    rank: str
    size: str
    local_rank: str
    local_size: str
    job: str


# Inner launchers come first: torchrun may run under mpirun, and either under srun. A batch script has
# SLURM_PROCID and SLURM_NTASKS even without srun, so only a step's own size shows that srun was used.
_LAUNCHERS = [
    Launcher("torchrun", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "TORCHELASTIC_RUN_ID"),
    Launcher(
        "mpirun",
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_RANK",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
        "PMIX_NAMESPACE",
    ),
    Launcher("mpirun", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS", "PMI_KVSNAME"),
    Launcher("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "", "SLURM_STEP_ID"),
]


class Place(NamedTuple):
    """Where a launcher put this process."""

    launcher: Launcher
    rank: int
    size: int
    local_rank: int


def find_place(env: Mapping[str, str]) -> Place | None:
    """This process's place, or `None` under plain `python`."""
    for launcher in _LAUNCHERS:
        if launcher.rank not in env or launcher.size not in env:
            continue
        if launcher.rank == "PMI_RANK" and launcher.local_rank not in env and "SLURM_STEP_NUM_TASKS" in env:
            continue  # srun --mpi=pmi2 sets these two as well.
        rank, size = _number(env, launcher.rank), _number(env, launcher.size)
        if rank >= size:
            raise UsageError(f"{launcher.rank} is {rank}, but {launcher.size} is {size}. Ranks start at 0.")
        local = next((name for name in (launcher.local_rank, "SLURM_LOCALID") if name in env), launcher.rank)
        return Place(launcher, rank, size, _number(env, local))
    return None


def find_store(place: Place, env: Mapping[str, str]) -> tuple[str, int]:
    """The host and port at which the ranks meet."""
    launcher = place.launcher
    if "MASTER_ADDR" in env:
        host = env["MASTER_ADDR"]
    elif launcher.name == "srun":
        one_node = env.get("SLURM_STEP_NUM_NODES") == "1"
        host = "127.0.0.1" if one_node else first_host(env.get("SLURM_STEP_NODELIST", ""))
    else:
        host = "127.0.0.1" if env.get(launcher.local_size) == str(place.size) else ""
    if not host:
        raise UsageError(
            f"This is rank {place.rank} of {place.size} under {launcher.name}, but MASTER_ADDR is not set. "
            "Set it to the name of rank 0's host on every rank."
        )
    if "MASTER_PORT" in env:
        return host, _number(env, "MASTER_PORT")
    job = f"{env.get('SLURM_JOB_ID')}.{env.get(launcher.job)}"  # Jobs that share a host get different ports.
    return host, 20000 + zlib.crc32(job.encode()) % 10000


def first_host(nodes: str) -> str:
    """The first host of a Slurm node list: `gpu03` for `gpu[03-05,09],cpu1`."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", nodes).split(",")[0]


def _number(env: Mapping[str, str], name: str) -> int:
    if not env[name].isdecimal():
        raise UsageError(f"The variable {name} is {env[name]!r}. Set it to a whole number, or unset it.")
    return int(env[name])
