"""Working beneath `torch.func` and torch's function modes, and telling which transforms are active."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

_C: Any = torch._C


class OutsideTransforms:
    """Inside it, operators on plain tensors run as if no transform or function mode were active."""

    __slots__ = ("_func", "_modes")

    def __enter__(self) -> None:
        self._func, self._modes = _C._DisableFuncTorch(), _C.DisableTorchFunction()
        self._func.__enter__()
        self._modes.__enter__()

    def __exit__(self, *error: Any) -> None:
        self._modes.__exit__(*error)
        self._func.__exit__(*error)


def plain_value(tensor: Tensor) -> Tensor | None:
    """The detached tensor beneath every wrapper, or `None` under `vmap`. Call it in `OutsideTransforms`."""
    while _C._functorch.is_functorch_wrapped_tensor(tensor):
        if _C._functorch.is_batchedtensor(tensor):
            return None
        tensor = _C._functorch.get_unwrapped(tensor)
    return tensor.detach()


def is_forward_mode() -> bool:
    """Whether `torch.func.jvp` or `forward_ad.dual_level` encloses the caller."""
    return forward_ad._current_level >= 0
