"""The entry point of a rank that `gs.launch` started."""

import contextlib
import faulthandler
import gc
import io
import os
import shutil
import signal
import sys
import threading
from pathlib import Path

import torch

from gradsync._launch.init import init
from gradsync._launch.job_files import JobFiles


def main(folder: str, parent_pipe: int) -> None:
    """Join the other ranks, run the job in `folder`, and leave the outcome there."""
    threading.Thread(target=_end_with_the_launcher, args=(folder, parent_pipe), daemon=True).start()
    faulthandler.enable()
    gc.freeze()  # Looking for garbage among torch's own objects would slow the job, and most of all its exit.
    streams = [stream for stream in (sys.stdout, sys.stderr) if isinstance(stream, io.TextIOWrapper)]
    for stream in streams:  # Whole lines at a time, so that those of two ranks do not mix.
        stream.reconfigure(encoding="utf-8", errors="replace", line_buffering=True, write_through=False)

    rank, size, files = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), JobFiles(Path(folder))
    try:
        # NCCL refuses two ranks on one GPU; gloo takes them.
        too_few = torch.cuda.is_available() and torch.cuda.device_count() < size
        world = init(backend="gloo", device="cuda") if too_few else init()
        fn, args = files.receive_job(world.device)
        files.send_result(rank, fn(*args))
    except BaseException as error:
        files.send_failure(rank, error)
        for stream in streams:
            with contextlib.suppress(ValueError):
                stream.flush()
        os._exit(1)  # An orderly exit could wait for ever on a thread or a collective.


def _end_with_the_launcher(folder: str, parent_pipe: int) -> None:
    os.read(parent_pipe, 1)
    shutil.rmtree(folder, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)
