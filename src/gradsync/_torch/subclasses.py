"""What a subclass of `Tensor` needs of torch."""

import contextlib
from typing import Any, TypeVar

import torch
from torch import Tensor

_T = TypeVar("_T", bound=Tensor)


def without_memory(cls: type[_T], shape: torch.Size, dtype: torch.dtype, device: torch.device) -> _T:
    """An instance of `cls` that has these traits and no storage. `cls` must define `__torch_dispatch__`."""
    tensor: _T = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
    return tensor


def bypassing_subclasses() -> contextlib.AbstractContextManager[None]:
    """Inside, no subclass's `__torch_function__` is called."""
    context: contextlib.AbstractContextManager[None] = torch._C.DisableTorchFunctionSubclass()
    return context


NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
"""The `__torch_function__` of a subclass that leaves everything to its `__torch_dispatch__`."""
