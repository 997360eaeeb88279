"""Seeing that a peer on the same host has died, which it cannot say itself. This needs Linux's /proc."""

import os
from pathlib import Path


def this_process() -> tuple[str, int]:
    """A name for all processes that share this one's ids (empty where that is unknown), and its id."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        visible = os.readlink("/proc/self") == str(os.getpid())
        return (boot + os.readlink("/proc/self/ns/pid") if visible else ""), os.getpid()
    except OSError:
        return "", os.getpid()


def has_ended(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except (FileNotFoundError, ProcessLookupError):
        return True
