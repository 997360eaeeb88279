"""What travels between `gs.launch` and its ranks, as files in a private folder: job, results, exceptions."""

import contextlib
import linecache
import marshal
import re
import sys
import time
import traceback
import types
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import torch

from gradsync._errors import GradSyncError, RankLostError, UsageError

_PEER_IS_GONE = re.compile("Connection (closed|reset) by peer|Broken pipe|remote process exited")

_sent_classes: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()


class Failure(NamedTuple):
    """How a rank failed. A secondary failure says only that another rank is gone."""

    error: BaseException
    is_secondary: bool
    time: float


class RankTraceback(Exception):
    """The traceback of an exception in another process, shown as its cause."""


class JobFiles:
    """The launcher and each rank open the same folder. The ranks call `receive_job` first."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._classes: dict[type, int] = {}

    def send_job(self, fn: Callable[..., Any], args: tuple[Any, ...]) -> None:
        # Cells have no file. Their text, which tracebacks quote, is in linecache with no modification time.
        cells = {name: entry for name, entry in linecache.cache.copy().items() if entry[1:2] == (None,)}
        try:  # The classes come last, since they are noted while the rest is written.
            self._write("job", (fn, args, cells, self._classes), _JobPickler)
        except Exception as error:
            raise UsageError(
                f"gs.launch cannot send fn, its arguments, or a global that it uses: {error}. "
                "Create that object inside fn."
            ) from error

    def receive_job(self, device: torch.device) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        gpus = {f"cuda:{index}": str(device) for index in range(torch.cuda.device_count())}
        fn, args, cells, self._classes = torch.load(self._folder / "job", gpus, weights_only=False)
        linecache.cache.update(cells)
        return fn, args

    def send_result(self, rank: int, result: object) -> None:
        try:
            self._write(f"result-{rank}", result)
        except Exception as error:
            raise UsageError(
                f"Rank {rank} cannot send back what fn returned: {error}. Return tensors and plain data."
            ) from error

    def has_result(self, rank: int) -> bool:
        return (self._folder / f"result-{rank}").exists()

    def receive_result(self, rank: int) -> Any:
        return self._read(f"result-{rank}")

    def send_failure(self, rank: int, error: BaseException) -> None:
        is_secondary = isinstance(error, RankLostError) or bool(_PEER_IS_GONE.search(str(error)))
        lines = traceback.format_exception(error)
        summary = "".join(traceback.format_exception_only(error)).strip()
        self._write(f"failure-{rank}", (is_secondary, time.monotonic(), summary, "".join(lines).rstrip()))
        if isinstance(error, Exception):  # A rank's SystemExit is not to end the launcher.
            with contextlib.suppress(Exception):
                self._write(f"exception-{rank}", error)

    def receive_failure(self, rank: int) -> Failure | None:
        if not (self._folder / f"failure-{rank}").exists():
            return None
        is_secondary, when, summary, trace = self._read(f"failure-{rank}")
        try:
            error = self._read(f"exception-{rank}")
        except Exception:  # Not every exception survives pickling.
            error = GradSyncError(f"Rank {rank} raised {summary}")
        else:
            error.__notes__ = [*getattr(error, "__notes__", ()), f"Raised on rank {rank}."]
        error.__cause__ = RankTraceback(f"on rank {rank}\n{trace}")
        return Failure(error, is_secondary, when)

    def _write(self, name: str, value: object, pickler: type["_Pickler"] | None = None) -> None:
        """Write the file whole or not at all. torch.save stores a buffer once, however many views it has."""
        # torch.save takes a module, and makes the pickler itself.
        bound = type("Pickler", (pickler or _ReplyPickler,), {"classes": self._classes})
        module = types.SimpleNamespace(__name__="cloudpickle", Pickler=bound)
        partial = self._folder / f"{name}.partial"
        torch.save(value, partial, pickle_module=module, pickle_protocol=4)
        partial.rename(self._folder / name)

    def _read(self, name: str) -> Any:
        return torch.load(self._folder / name, "cpu", weights_only=False)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    classes: dict[type, int]
    """The classes that the job sends by value, each with the id of its original in the launcher."""

    def reducer_override(self, item: object) -> Any:
        if isinstance(item, types.CodeType):  # cloudpickle drops the file name that tracebacks need.
            return marshal.loads, (marshal.dumps(item),)
        return super().reducer_override(item)


class _JobPickler(_Pickler):
    """From the launcher to the ranks. It notes the classes that cells and functions define."""

    def dump(self, item: object) -> None:
        self.globals_ref[id(_main_globals())] = _MainGlobals()
        super().dump(item)

    def reducer_override(self, item: object) -> Any:
        if isinstance(item, type) and (item.__module__ == "__main__" or "<locals>" in item.__qualname__):
            self.classes[item], _sent_classes[id(item)] = id(item), item
        return super().reducer_override(item)


class _ReplyPickler(_Pickler):
    """From a rank to the launcher. A copy of a noted class would overwrite the methods of its original."""

    def reducer_override(self, item: object) -> Any:
        if isinstance(item, type) and item in self.classes:
            return _original_class, (self.classes[item],)
        return super().reducer_override(item)


class _MainGlobals(dict[str, Any]):
    """Gives a cell's functions the rank's own `__main__`, where `torch.compile` looks for globals."""

    def __reduce__(self) -> tuple[Callable[[], dict[str, Any]], tuple[()]]:
        return _main_globals, ()


def _main_globals() -> dict[str, Any]:
    return vars(sys.modules["__main__"])


def _original_class(key: int) -> type:
    return _sent_classes[key]
