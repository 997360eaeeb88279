"""Holding code to operations that treat each element of a tensor alone."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import optree
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

_UNTAGGED = {"alias", "copy", "detach", "fill", "to_copy", "zero", "masked_fill"}
_UNTAGGED |= {f"{kind}_like" for kind in ("empty", "full", "ones", "zeros")}
_UNTAGGED |= {f"fused_{name}" for name in ("adagrad", "adam", "adamw", "sgd")}
"""Operators that treat each element alone, and lack torch's `pointwise` tag."""

_SIZES = {"shape", "size", "numel", "nelement", "nbytes", "stride", "__len__"}
_MEMORY = {"data_ptr", "storage", "untyped_storage", "numpy", "tolist", "__array__", "__dlpack__"}
"""Methods and properties that reach no operator, and tell of more than one element."""


class NotElementwise(Exception):
    """The argument names the operation."""


@contextlib.contextmanager
def only_elementwise() -> Iterator[None]:
    """Raise at an operation whose result on some rows of a tensor may not be those rows of its result.

    Anything may be done with 0-d tensors.
    """
    refused: list[str] = []
    with _Reads(refused), _Operators(refused):
        yield
    if refused:  # The code has caught the error.
        raise NotElementwise(refused[0])


class _Reads(TorchFunctionMode):
    def __init__(self, refused: list[str]) -> None:
        self._refused = refused

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name == "__get__":
            name = getattr(func.__self__, "__name__", "")
        if name in _SIZES or name in _MEMORY:
            _refuse_unless_scalars(name, args, self._refused)
        return func(*args, **(kwargs or {}))


class _Operators(TorchDispatchMode):
    def __init__(self, refused: list[str]) -> None:
        super().__init__()
        self._refused = refused

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _is_elementwise(func):
            return func(*args, **(kwargs or {}))
        _refuse_unless_scalars(str(func), (args, kwargs), self._refused)
        result = func(*args, **(kwargs or {}))
        _refuse_unless_scalars(str(func), result, self._refused)
        return result


def _refuse_unless_scalars(name: str, values: Any, refused: list[str]) -> None:
    if any(isinstance(x, Tensor) and x.ndim for x in optree.tree_leaves(values)):
        refused.append(name)
        raise NotElementwise(name)


@functools.cache
def _is_elementwise(func: Any) -> bool:
    name = func.overloadpacket.__name__.strip("_")
    if name.startswith("foreach_"):
        return name.removeprefix("foreach_") not in ("norm", "max", "powsum")
    out_of_place = getattr(getattr(torch.ops.aten, name, None), func._overloadname, func)
    is_tagged = any(torch.Tag.pointwise in op.tags for op in (func, out_of_place))
    return func.namespace == "aten" and (is_tagged or name in _UNTAGGED)
