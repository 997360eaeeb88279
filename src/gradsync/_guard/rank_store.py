"""A group's notice board: a few keys for each rank in its store, outside the order of collectives."""

import contextlib
import json
import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch.distributed import PrefixStore, Store  # type: ignore[attr-defined]

from gradsync._errors import RankLostError

_SECONDS_TO_LINGER = 3


def polling(seconds: float) -> Iterator[float]:
    """Yield the time waited so far, ever more slowly, until `seconds` have passed."""
    start = time.monotonic()
    while True:
        waited = time.monotonic() - start
        yield waited
        if waited > seconds:
            return
        time.sleep(min(0.1, 5e-5 + waited / 20))


class RankStore:
    """Each rank overwrites its own key for a topic, so the store does not grow with the steps.

    `ranks` are the members' global ranks, and `rank` is one of them.
    """

    def __init__(self, store: Store, prefix: str, rank: int, ranks: Sequence[int], timeout: float):
        self.store = PrefixStore(prefix, store)
        self.rank, self.ranks, self.timeout = rank, tuple(ranks), timeout
        self.peers = [other for other in ranks if other != rank]
        self.processes: Mapping[int, tuple[str, int]] = {}
        """What `this_process` gave on each rank."""

    def post(self, topic: str, notice: Any) -> None:
        """Overwrite this rank's notice, without waiting for a reply."""
        self.store.set(f"{topic}/{self.rank}", json.dumps(notice))

    def read(self, topic: str, ranks: Iterable[int]) -> dict[int, Any]:
        """The notices of those of `ranks` that have posted one."""
        keys = {rank: f"{topic}/{rank}" for rank in ranks}
        if keys and not self.store.check(list(keys.values())):
            keys = {rank: key for rank, key in keys.items() if self.store.check([key])}
        notices = self.store.multi_get(list(keys.values())) if keys else []
        return {rank: json.loads(notice) for rank, notice in zip(keys, notices, strict=True)}

    def confer(self, call: int, report: dict[str, Any], seconds: float) -> dict[int, Any]:
        """Trade reports on a failed call: all ranks', or those that are there after `seconds`."""
        self.post("report", (call, report))
        found: dict[int, Any] = {}
        for _ in polling(seconds):
            notices = self.read("report", [rank for rank in self.ranks if rank not in found])
            found |= {rank: theirs for rank, (number, theirs) in notices.items() if number == call}
            if len(found) == len(self.ranks):
                break
        self._linger("has the reports", call, list(found))
        return found

    def give_up(self, reason: str, present: Sequence[int]) -> RankLostError:
        """The error that ends this group. The first reason given holds for all ranks, even late ones."""
        verdict = self.store.compare_set("verdict", "", reason).decode()
        self._linger("has the verdict", 0, present)
        return RankLostError(verdict)

    def has_given_up(self) -> bool:
        return self.store.check(["verdict"])

    def gone(self, ranks: Sequence[int]) -> list[int]:
        """Those of `ranks` that are known to have ended: they said so, or they ran on this machine."""
        left, machine = self.read("left", ranks), this_process()[0]
        local = {rank: pid for rank, (where, pid) in self.processes.items() if machine and where == machine}
        return [rank for rank in ranks if rank in left or (rank in local and _has_ended(local[rank]))]

    def _linger(self, topic: str, call: int, ranks: Sequence[int]) -> None:
        """Give `ranks` time to learn what this rank knows: it may host the store, and is about to exit."""
        with contextlib.suppress(dist.DistError):
            self.post(topic, call)
            for _ in polling(_SECONDS_TO_LINGER):
                if self.read(topic, ranks) == dict.fromkeys(ranks, call):
                    break


def this_process() -> tuple[str, int]:
    """What process ids are relative to on this machine (empty where that is unknown), and this one's id."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        visible = os.readlink("/proc/self") == str(os.getpid())
        return (boot + os.readlink("/proc/self/ns/pid") if visible else ""), os.getpid()
    except OSError:
        return "", os.getpid()


def _has_ended(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except (FileNotFoundError, ProcessLookupError):
        return True
