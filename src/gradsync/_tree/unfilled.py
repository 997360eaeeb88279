"""What a tensor from the meta device is until something gives it values."""

from typing import Any

import torch
from torch import Tensor

from gradsync._errors import UsageError
from gradsync._torch.subclasses import NO_TORCH_FUNCTION, without_memory
from gradsync._tree.distributed import local_of

_COPIES = {"detach", "alias", "view", "clone", "_to_copy"}


class Unfilled(Tensor):
    """A tensor with a shape, a dtype and a device, but no memory. Any operator that reads it raises.

    It may be the local shard of a `DTensor`. `path` is its name in the module.
    """

    _path: str
    __torch_function__ = NO_TORCH_FUNCTION

    def __new__(cls, path: str, like: Tensor, device: torch.device) -> "Unfilled":
        tensor = without_memory(cls, like.shape, like.dtype, device)
        tensor._path = path
        return tensor

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Unfilled({self._path!r}, shape={list(self.shape)}, dtype={self.dtype})"

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        name, first, kwargs = op.__name__.partition(".")[0], args[0], kwargs or {}
        if isinstance(first, Unfilled):
            twin, device = torch.empty(first.shape, dtype=first.dtype, device="meta"), kwargs.get("device")
            if name in _COPIES:
                result = op(twin, *args[1:], **{key: x for key, x in kwargs.items() if key != "device"})
                return Unfilled(first._path, result, device or first.device)
            if name.endswith("_like") or name.startswith("new_"):  # `opt.init` may come before `gs.load`.
                return op(twin, *args[1:], **kwargs | {"device": device or first.device})
        given = [x for arg in (*args, *kwargs.values()) for x in (arg if isinstance(arg, list) else [arg])]
        raise next(x for x in given if isinstance(x, Unfilled)).error()

    def error(self) -> UsageError:
        return UsageError(
            f"{self._path!r} was built on the meta device, and nothing has filled it. Fill the module with "
            "`gs.load(path, module)`, or with `gs.distribute(module, init=...)`. No checkpoint has a "
            "non-persistent buffer, so fill that with `init`, or build its submodule on a real device."
        )


def is_unfilled(leaf: Tensor) -> bool:
    """Whether `leaf`, distributed or not, has no values yet."""
    return isinstance(local_of(leaf), Unfilled)


def check_filled(leaf: Tensor) -> None:
    """Raise if `leaf`, distributed or not, has no values yet."""
    if isinstance(local := local_of(leaf), Unfilled):
        raise local.error()
