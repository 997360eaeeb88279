"""Repeating the random numbers of some code while it is traced, when no generator's state can be saved."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only


class Draws:
    """The results of the random operators in one stretch of code. Of a dropout it keeps only the mask."""

    def __init__(self) -> None:
        self._results: list[Any] = []

    def recording(self) -> contextlib.AbstractContextManager[Any]:
        def record(func: Any, args: Any, kwargs: Any) -> Any:
            result = func(*args, **kwargs)
            self._results.append(_copied(result[1] if _is_dropout(func, args) else result))
            return result

        return _OnRandomOperators(record)

    def replaying(self) -> contextlib.AbstractContextManager[Any]:
        results = iter(self._results)

        def replay(func: Any, args: Any, kwargs: Any) -> Any:
            result = _copied(next(results))
            if _is_dropout(func, args):
                return args[0] * result * (1 / (1 - args[1])), result
            return args[0].copy_(result) if func._schema.is_mutable else result

        return _OnRandomOperators(replay)


def _is_dropout(func: Any, args: Any) -> bool:
    return func is torch.ops.aten.native_dropout.default and args[1] < 1 and args[2] is not False


def _copied(result: Any) -> Any:
    return tree_map_only(Tensor, lambda x: x.detach().clone(), result)


class _OnRandomOperators(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, handle: Callable[[Any, Any, Any], Any]) -> None:
        super().__init__()
        self._handle = handle

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded in getattr(func, "tags", ()):
            return self._handle(func, args, kwargs or {})
        return func(*args, **(kwargs or {}))
