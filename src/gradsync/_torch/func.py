"""The levels and tensor wrappers of `torch.func`."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_C: Any = torch._C


def func_level() -> int:
    """How many `torch.func` transforms enclose the caller."""
    return int(_C._functorch.maybe_current_level() or 0)


def is_batching() -> bool:
    """Whether `torch.vmap` encloses the caller."""
    layers = _C._functorch.get_interpreter_stack() or ()
    return any(layer.key() == _C._functorch.TransformType.Vmap for layer in layers)


def is_wrapper(tensor: Tensor) -> bool:
    """Whether `tensor` belongs, or belonged, to a `torch.func` transform."""
    return bool(_C._functorch.is_functorch_wrapped_tensor(tensor))


def without_dead_wrappers(tensor: Tensor) -> Tensor:
    """`tensor`, less the wrappers of the `torch.func` transforms that have ended."""
    while _C._functorch.is_dead_tensor_wrapper(tensor):
        tensor = _C._functorch.get_unwrapped(tensor)
    return tensor


def unwrapped(tensors: Iterable[Tensor]) -> list[Tensor]:
    """The plain tensors that hold the values of `tensors`."""
    has_wrapper, unwrap = _C._functorch.is_functorch_wrapped_tensor, _C._functorch.get_unwrapped
    plain = [unwrap(x) if has_wrapper(x) else x for x in tensors]
    return unwrapped(plain) if any(map(has_wrapper, plain)) else plain


def is_tracked(tensor: Tensor) -> bool:
    """Whether `tensor` requires grad for plain autograd or for any enclosing `torch.func` transform."""
    while not tensor.requires_grad and is_wrapper(tensor):
        tensor = _C._functorch.get_unwrapped(tensor)
    return tensor.requires_grad


def level_of(tensor: Tensor) -> int:
    """The `func_level` at which `tensor` was made."""
    return max(0, int(_C._functorch.maybe_get_level(without_dead_wrappers(tensor))))


def at_level(tensor: Tensor, level: int) -> Tensor:
    """`tensor`, less the wrappers of the transforms above `level`."""
    while level_of(tensor) > level:
        tensor = _C._functorch.get_unwrapped(tensor)
    return tensor


def is_function_call(func: Any) -> bool:
    """Whether a `TorchFunctionMode` is seeing `Function.apply` under torch.func. Argument 0 is the class."""
    return getattr(func, "__name__", None) == "custom_function_call"
