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


def plain_parts(tensor: Tensor) -> dict[str, Tensor]:
    """The dense tensors that hold the values of `tensor`, which may be quantized, by their suffixes."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return {"": tensor.int_repr() if tensor.is_quantized else tensor.detach().to_dense()}
    inner = {name: getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]}
    parts = {name: plain_parts(x) for name, x in inner.items() if isinstance(x, Tensor)}
    return {f".{name}{suffix}": x for name, found in parts.items() for suffix, x in found.items()}
