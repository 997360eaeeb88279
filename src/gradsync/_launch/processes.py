"""Child processes whose output shows as it comes, and that cannot outlive their parent."""

import codecs
import contextlib
import os
import selectors
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence

_POLL_SECONDS = 0.05
_LARGEST_PIPE = 2**20


class Processes:
    """A context that ends its processes, and theirs, on the way out. It installs no signal handler.

    Attributes:
        parent_pipe: A descriptor that each child inherits. Reading it returns once the parent is gone.
    """

    def __init__(self) -> None:
        self._opened = contextlib.ExitStack()
        self._started = 0
        self._running: dict[int, subprocess.Popen[bytes]] = {}
        self._pipes = self._opened.enter_context(selectors.DefaultSelector())
        self.parent_pipe, held = os.pipe()
        self._opened.callback(os.close, self.parent_pipe)
        self._opened.callback(os.close, held)

    def start(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        """Start a child. In a session of its own, it gets no Ctrl-C, and its children can be found."""
        process = subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            pass_fds=[self.parent_pipe],
            start_new_session=True,
        )
        self._running[self._started] = process
        self._started += 1
        for name in ("stdout", "stderr"):
            pipe = self._opened.enter_context(getattr(process, name))
            decoder = codecs.getincrementaldecoder("utf-8")("replace")
            self._pipes.register(pipe, selectors.EVENT_READ, (name, decoder))

    def relay_and_reap(self) -> list[tuple[int, int]]:
        """Pass on output for a moment; then the number and exit code of each child that has newly ended."""
        self._relay(_POLL_SECONDS)
        ended = [number for number, process in self._running.items() if process.poll() is not None]
        for number in ended:
            _kill_session(self._running[number])
        return [(number, self._running.pop(number).returncode) for number in ended]

    def __enter__(self) -> "Processes":
        return self

    def __exit__(self, *details: object) -> None:
        with self._opened:
            for process in self._running.values():
                _kill_session(process)
            for process in self._running.values():
                process.wait()
            self._relay(0)

    def _relay(self, seconds: float) -> None:
        """Write to `sys.stdout` and `sys.stderr`, which is where a notebook cell listens."""
        for key, _ in self._pipes.select(seconds):
            name, decoder = key.data
            if data := os.read(key.fd, _LARGEST_PIPE):
                print(decoder.decode(data), end="", file=getattr(sys, name), flush=True)
            else:
                self._pipes.unregister(key.fileobj)


def _kill_session(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):  # macOS refuses to signal a zombie.
        os.killpg(process.pid, signal.SIGKILL)
