"""Seeing an operator before it runs."""

from collections.abc import Callable
from typing import Any

import torch
from torch.distributed import ProcessGroup
from torch.utils._python_dispatch import TorchDispatchMode

_UNDER_FUNC = "FuncTorchDynamicLayerFrontMode"  # This dispatch key is active only inside torch.func.
_COLLECTIVE_NAMESPACES = ("c10d", "_c10d_functional", "_c10d_functional_autograd")
_libraries: dict[str, torch.library.Library] = {}  # A registration lasts as long as its library.


def check_under_func(name: str, check: Callable[..., None]) -> None:
    """Inside torch.func, call `check` with the operator's arguments first. No other operator pays for it."""
    namespace, _, overload = name.partition("::")
    if namespace not in _libraries:
        _libraries[namespace] = torch.library.Library(namespace, "IMPL")
    original = torch.library.get_kernel(name, _UNDER_FUNC)

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        check(*args)
        return original.call_boxed(keys, *args, **kwargs)

    _libraries[namespace].impl(overload, kernel, _UNDER_FUNC, with_keyset=True)


DATA_ASSIGNMENT = "aten::_has_compatible_shallow_copy_type"
"""The operator that `a.data = b` runs on `a` and `b` before it changes anything."""


def collective_operators() -> list[str]:
    names: list[str] = torch._C._dispatch_get_all_op_names()
    return [name for name in names if name.partition("::")[0] in _COLLECTIVE_NAMESPACES]


class BeforeCollectives(TorchDispatchMode):
    """Inside it, `callback` gets the name of each collective's group before anything is sent."""

    def __init__(self, callback: Callable[[str], None]) -> None:
        super().__init__()
        self._callback = callback

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace in _COLLECTIVE_NAMESPACES:
            for argument, value in zip(func._schema.arguments, args, strict=False):
                if argument.name in ("process_group", "group_name"):
                    group = ProcessGroup.unbox(value) if isinstance(value, torch.ScriptObject) else value
                    self._callback(group if isinstance(group, str) else group.group_name)
        return func(*args, **(kwargs or {}))


class WithoutCollectives(TorchDispatchMode):
    """Inside it, a collective of `torch.distributed` raises before it sends anything."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace in _COLLECTIVE_NAMESPACES:
            raise RuntimeError(f"{func} may not run here.")
        return func(*args, **(kwargs or {}))
