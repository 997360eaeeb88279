"""Undoing what a trial run writes, with a dispatch mode."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import optree
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

_UNDECLARED = ("running_mean", "running_var")  # BatchNorm writes these, though its schema does not say so.


class _WriteLog(TorchDispatchMode):
    """Keeps a copy of each tensor from outside before an operator writes to it."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.saved: list[tuple[Tensor, Tensor]] = []
        self._made: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        schema = getattr(func, "_schema", None)
        arguments = schema.arguments if schema else ()
        given = dict(zip((argument.name for argument in arguments), args, strict=False)) | (kwargs or {})
        for argument in arguments:
            if argument.name in _UNDECLARED or (argument.alias_info and argument.alias_info.is_write):
                outside = [
                    x for x in _plain(given.get(argument.name)) if x.untyped_storage() not in self._made
                ]
                self.saved += [(x, x.clone()) for x in outside]
        result = func(*args, **(kwargs or {}))
        if schema and not any(output.alias_info for output in schema.returns):
            self._made.update(x.untyped_storage() for x in _plain(result))
        return result


def _plain(value: Any) -> list[Tensor]:
    tensors = [x for x in optree.tree_leaves(value) if type(x) in (Tensor, torch.nn.Parameter)]
    return [x for x in tensors if x.layout is torch.strided and not x.is_nested]


@contextlib.contextmanager
def undoing_writes() -> Iterator[None]:
    """Give every tensor that existed before, and is written in place inside, its old values back."""
    log = _WriteLog()
    try:
        with log:
            yield
    finally:
        for tensor, before in reversed(log.saved):
            if tensor.shape == before.shape:
                tensor.data.copy_(before.detach())
