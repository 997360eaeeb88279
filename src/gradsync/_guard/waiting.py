"""Waiting on the host for one of gloo's collectives."""

import sys
import time
from datetime import timedelta
from typing import Literal

import torch.distributed as dist

from gradsync._guard.handshake import PATIENCE

_SECONDS_TO_POLL = 0.01 if sys.platform == "linux" else 0


def ends_promptly(work: dist.Work) -> bool:
    """Poll `work` for a short while, between naps.

    gloo's socket thread spins on a lock whose holder it may have pushed off its core. With no core to spare
    that lasts until the scheduler next runs, which a timer brings forward by milliseconds.
    """
    deadline = time.monotonic() + _SECONDS_TO_POLL
    while not work.is_completed():
        if time.monotonic() >= deadline:
            return False
        time.sleep(1e-4)
    return True


def outcome_of(work: dist.Work) -> Literal[True] | RuntimeError | None:
    """Whether `work` succeeded, failed or goes on, after a moment: a blocked rank must hear a roll call."""
    try:
        work.wait(timedelta(seconds=PATIENCE))
    except RuntimeError:
        if not work.is_completed():
            return None
        try:
            work.wait()  # It may have finished just after the wait ran out.
        except RuntimeError as error:
            return error
    return True
