"""Calling a function again, on what it had the first time."""

import contextlib
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gradsync._tree.objects import copy_containers

_PLACEHOLDER = torch.empty(0, device="cpu")


class Replay:
    """A function and its arguments. Every later run sees them, and the closure, as the first one did.

    Otherwise `lambda x: layer(x)`, made in a loop, would be recomputed with the last layer, and a list of
    features with the ones appended since. The tensors among them are moved to `tensors`, for the caller to
    keep: an enclosing checkpoint may free them meanwhile.
    """

    def __init__(self, fn: Callable[..., Any], args: tuple[Any, ...], tensors: list[Tensor]) -> None:
        self._fn, self._first = fn, [(fn, args)]
        variables = {}
        for index, cell in enumerate(_closure(fn)):
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                variables[index] = cell.cell_contents

        def take(tensor: Tensor) -> Tensor:
            tensors.append(tensor)
            return _PLACEHOLDER

        self._snapshot = copy_containers((args, variables), take)

    @property
    def has_run(self) -> bool:
        return not self._first

    def next(self, tensors: Sequence[Tensor]) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        """The function and the arguments for the next run."""
        if self._first:
            return self._first.pop()
        fn, given = self._fn, iter(tensors)
        args, variables = copy_containers(self._snapshot, lambda _: next(given))
        if not isinstance(fn, types.FunctionType) or not variables:
            return fn, args
        cells = [
            types.CellType(variables[n]) if n in variables else old for n, old in enumerate(_closure(fn))
        ]
        again = types.FunctionType(fn.__code__, fn.__globals__, None, fn.__defaults__, tuple(cells))
        again.__kwdefaults__ = fn.__kwdefaults__
        return again, args


def _closure(fn: Callable[..., Any]) -> tuple[types.CellType, ...]:
    return (fn.__closure__ or ()) if isinstance(fn, types.FunctionType) else ()
