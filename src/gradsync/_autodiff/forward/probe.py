"""Refusing the calls that torch.func allows, but might get wrong. See `fallback.py`."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gradsync._autodiff.graph import is_own_function
from gradsync._autodiff.refusals import Refusal
from gradsync._torch.func import is_function_call, is_wrapper

_GET_DATA = Tensor.data.__get__  # type: ignore[attr-defined]


class Probe(TorchFunctionMode):
    """Sees every torch call in one run of fn.

    torch.func records nothing of what a worker thread computes from its inputs. In a probed run the plain
    tensors beneath those require grad, so such a result shows, as a tensor from outside that requires grad.
    """

    def __init__(self) -> None:
        super().__init__()
        self._reason = ""
        """Why this run was refused, in case fn caught the error."""

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with self:
            yield
        if self._reason:
            raise Refusal(self._reason)

    def check_inside(self, tensors: Iterable[Tensor]) -> None:
        if torch.is_grad_enabled() and any(not is_wrapper(x) and x.requires_grad for x in tensors):
            self._refuse("fn uses a tensor that requires grad, and comes from outside or from another thread")

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not torch.compiler.is_compiling():
            if getattr(func, "__name__", "") != "__get__":
                self.check_inside(_tensors_in((*args, *kwargs.values())))
            if reason := _needs_autograd(func, args, kwargs):
                self._refuse(reason)
        return func(*args, **kwargs)

    def _refuse(self, reason: str) -> None:
        self._reason = reason
        raise Refusal(reason)


def _tensors_in(items: Iterable[Any]) -> list[Tensor]:
    """The tensors among `items`, and in the lists and tuples among them."""
    flat = (x for item in items for x in (item if isinstance(item, list | tuple) else [item]))
    return [x for x in flat if isinstance(x, Tensor)]


def _needs_autograd(func: Any, args: Any, kwargs: dict[str, Any]) -> str | None:
    if func == _GET_DATA:
        return "fn uses `.data`, whose writes torch.func does not follow"
    if func is Tensor.register_hook:
        return "fn puts a hook on a tensor, which would run after torch.func has ended"
    if is_function_call(func) and not is_own_function(args[0]):
        return function_reason(args[0].__name__)
    if func is torch.autograd.grad and not all(map(is_wrapper, _tensors_in(args[1:2]))):
        return "fn differentiates by a tensor from outside, which torch.func does not track"
    name = getattr(func, "__name__", "")
    targets = args[:1] if name.startswith("_foreach_") and name.endswith("_") else [kwargs.get("out")]
    if not all(map(is_wrapper, _tensors_in(targets))):
        return "fn writes to a tensor that it did not make"
    return None


def function_reason(name: str) -> str:
    return f"fn uses the autograd.Function {name}, whose backward would run after torch.func has ended"
