"""Plain values as bytes. Reading them runs no code from the file."""

import argparse
import io
import pathlib
import pickle
import re
import sys
from typing import IO, Any

import torch

from gradsync._errors import UsageError


def encode(value: Any, name: str) -> bytes:
    """The bytes of `value`. It raises now for one that could not be loaded later."""
    file = io.BytesIO()
    try:
        torch.save(value, file)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise UsageError(f"gs.save cannot store {name}: {error}. Save plain values in its place.") from error
    decode(io.BytesIO(file.getvalue()), name)
    return file.getvalue()


def decode(file: IO[bytes] | pathlib.Path, name: str) -> Any:
    """What `torch.save` wrote, if it is made of classes that are known to be harmless."""
    allowed = torch.serialization.get_safe_globals()
    try:
        with torch.serialization.safe_globals([x for x in _harmless() if x not in allowed]):
            return torch.load(file, "cpu", weights_only=True, mmap=isinstance(file, pathlib.Path))
    except pickle.UnpicklingError as error:
        found = re.search(r"GLOBAL (\S+)", str(error))
        raise UsageError(
            f"{name} holds {f'a {found[1]}' if found else 'an object'}, and unpickling that could run any "
            "code. Save tensors, numbers, strings, lists and dicts, or allow the class with "
            "`torch.serialization.add_safe_globals`."
        ) from error


def _harmless() -> list[Any]:
    classes: list[Any] = [argparse.Namespace, type(pathlib.Path())]
    if numpy := sys.modules.get("numpy"):  # torch imports it if it is installed.
        makers = [x.__reduce__()[0] for x in (numpy.zeros(1), numpy.float64())]
        classes += [
            numpy.ndarray,
            numpy.dtype,
            *makers,
            *{type(numpy.dtype(code)) for code in "?bhilqBHILQefdFD"},
        ]
    return classes
