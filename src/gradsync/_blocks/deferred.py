"""The tensor that stands in a module for a block's parameter.

It has the parameter's shape and no memory, and fetches its values whenever an operator reads them. That
happens beneath autograd, so a graph saves only the stand-in, and each backward pass fetches the values again.
Views and casts are deferred too, since a graph saves those in place of the weight, as for `nn.Linear` or
under autocast. None is complex, since it could not be the lazy conjugate that a complex derivative makes.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradsync._errors import UsageError
from gradsync._torch.modules import flag_as_parameter
from gradsync._torch.subclasses import (
    CAST,
    NO_TORCH_FUNCTION,
    is_view,
    strided_without_memory,
    written_arguments,
)
from gradsync._tree.objects import map_deep
from gradsync._tree.structure import Tree


class _Memory:
    """What a deferred tensor shares with its views."""

    def __init__(self, name: str, fetch: Callable[[], Tensor], source: "_Memory | None" = None) -> None:
        self.name, self._fetch = name, fetch
        self._kept: Tensor | None = None
        self.source = source
        """For a cast, the memory of the parameter."""
        self.may_have_hooks = False

    def read(self) -> Tensor:
        return self._fetch() if self._kept is None else self._kept

    def keep(self) -> None:
        """Hold the values for as long as the tensor lives."""
        self._kept = self.read()


class Deferred(Tensor):
    """A tensor like the meta tensor `like`, whose values `read` returns."""

    _like: Tensor
    _memory: _Memory
    _read: Callable[[], Tensor]
    __torch_function__ = NO_TORCH_FUNCTION

    def __new__(
        cls, like: Tensor, device: torch.device, memory: _Memory, read: Callable[[], Tensor]
    ) -> "Deferred":
        tensor = strided_without_memory(cls, like, device)
        tensor._like, tensor._memory, tensor._read = like, memory, read
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if is_view(op):
            return args[0]._view(lambda x: op(x, *args[1:], **kwargs))
        if op is CAST:
            is_plain = kwargs.keys() == {"dtype"} and not kwargs["dtype"].is_complex
            if is_plain and args[0]._memory.source is None:  # A cast may yet be written.
                return args[0]._cast(kwargs["dtype"])
            args[0]._allow_hooks()  # The result is an ordinary tensor, on which a hook would not be seen.
        for x in written_arguments(op, args, kwargs):
            if isinstance(x, Deferred):
                if x._memory.source is None or torch.Tag.inplace_view in op.tags:
                    raise write_error(x._memory.name)
                x._memory.keep()
        return op(*map(_values, args), **{key: _values(x) for key, x in kwargs.items()})

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        raise write_error(self._memory.name)

    def data_ptr(self) -> int:
        """A kernel that takes an address, as Triton's do, may use it at any later time."""
        self._memory.keep()
        return self._read().data_ptr()

    def register_hook(self, hook: Callable[[Tensor], Tensor | None]) -> Any:
        self._allow_hooks()
        return super().register_hook(hook)

    def tolist(self) -> Any:
        return self._read().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.clone().numpy(force=force)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.detach().clone().requires_grad_(self.requires_grad)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Deferred({self._memory.name!r}, shape={list(self.shape)}, dtype={self.dtype})"

    def _allow_hooks(self) -> None:
        (self._memory.source or self._memory).may_have_hooks = True

    def _view(self, view: Callable[[Tensor], Any]) -> Any:
        like, device, memory, read = view(self._like), self.device, self._memory, self._read
        if isinstance(like, Tensor):
            if like.is_complex():
                self._allow_hooks()
                return view(read())
            return Deferred(like, device, memory, lambda: view(read()))

        def part(index: int) -> Deferred:
            return Deferred(like[index], device, memory, lambda: view(read())[index])

        return list(map(part, range(len(like))))

    def _cast(self, dtype: torch.dtype) -> Tensor:
        read = self._read
        memory = _Memory(self._memory.name, lambda: read().to(dtype, copy=True), self._memory)
        return Deferred(torch.empty_like(self._like, dtype=dtype), self.device, memory, memory.read)


def deferred(name: str, like: Tensor, device: torch.device, fetch: Callable[[], Tensor]) -> Tensor:
    """The stand-in for the parameter called `name`."""
    memory = _Memory(name, fetch)
    return flag_as_parameter(Deferred(like, device, memory, memory.read))


def is_unhooked(x: Tensor) -> bool:
    """Whether `x` is a stand-in with no hook on it, or on a view or a cast of it."""
    return isinstance(x, Deferred) and not x._memory.may_have_hooks


def with_values(tree: Tree) -> Tree:
    """`tree` with an ordinary tensor for each deferred one, so that it can outlive the call."""
    return map_deep(lambda x: x.clone() if isinstance(x, Deferred) else x, tree)


def write_error(name: str) -> UsageError:
    return UsageError(
        f"fn changed {name!r} of a distributed module in place, as an Embedding with max_norm does, but that "
        "is a gathered copy, so the write would be lost. Compute a changed copy in fn, or change the "
        "parameters after the optimizer's step."
    )


def _values(argument: Any) -> Any:
    if type(argument) is Deferred:
        return argument._read()
    return list(map(_values, argument)) if type(argument) is list else argument
