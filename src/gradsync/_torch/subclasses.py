"""What a subclass of `Tensor` needs of torch."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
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


CAST: Any = torch.ops.aten._to_copy.default
"""The operator beneath `Tensor.to` and autocast."""


def strided_without_memory(cls: type[_T], like: Tensor, device: torch.device) -> _T:
    """`without_memory`, with the strides of `like`. It is no inference tensor, so it can be a view of any."""
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False):
            return strided_without_memory(cls, like, device)
    tensor: _T = Tensor._make_wrapper_subclass(
        cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device
    )
    return tensor


@functools.cache
def is_view(op: Any) -> bool:
    """Whether an operator always returns views of its first argument. `reshape`, for one, may copy."""
    is_composite = op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)
    return op.namespace == "aten" and op.is_view and not is_composite


def written_arguments(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """The tensors that a call of an operator writes to."""
    given = [args[index] if index < len(args) else kwargs.get(name) for index, name in _written(op)]
    return [x for value in given for x in (value if isinstance(value, list) else [value])]


@functools.cache
def _written(op: Any) -> list[tuple[int, str]]:
    arguments = enumerate(op._schema.arguments)
    return [(index, x.name) for index, x in arguments if x.alias_info and x.alias_info.is_write]
