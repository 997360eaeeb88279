"""Applying an `autograd.Function` without the Python work that `Function.apply` repeats on every call.

That binds the arguments to a signature and, for each `torch.func` level, makes a new class and walks three
pytrees. For a collective in every norm layer it costs more than all the rest.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from torch._functorch.pyfunctorch import retrieve_current_functorch_interpreter
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import Function
from torch.autograd.forward_ad import _set_fwd_grad_enabled
from torch.autograd.function import _SingleLevelFunction
from torch.overrides import handle_torch_function, has_torch_function

_functorch: Any = torch._C._functorch


def apply(function: type[Function], *args: Any) -> Any:
    """`function.apply(*args)`. No tensor may be nested in `args`, and `forward` must return new tensors."""
    interpreter = _functorch.peek_interpreter_stack()
    if interpreter is not None and has_torch_function(args):  # Function modes see the call, as in torch.
        return handle_torch_function(apply, args, function, *args)
    args = tuple([_functorch.unwrap_if_dead(x) if isinstance(x, Tensor) else x for x in args])
    if interpreter is None:
        return super(Function, function).apply(*args)  # type: ignore[misc]
    if interpreter.key() != _functorch.TransformType.Grad:
        return function.apply(*args)
    level = interpreter.level()
    with enable_single_level_autograd_function():
        return _at_one_level(function).apply(*[_wrapped(x, level) for x in args])


def _wrapped(x: Any, level: int) -> Any:
    is_below = isinstance(x, Tensor) and _functorch.maybe_get_level(x) != level
    return _functorch._wrap_for_grad(x, level) if is_below else x


@functools.cache
def _at_one_level(function: type[Function]) -> Any:
    """A function that records `function` at the innermost level, and applies it again at those beneath."""

    def forward(*args: Any) -> Any:
        interpreter = retrieve_current_functorch_interpreter()
        level = interpreter.level()
        lower = [_functorch._unwrap_for_grad(x, level) if isinstance(x, Tensor) else x for x in args]
        with torch.enable_grad(), _set_fwd_grad_enabled(True), interpreter.lower():
            result = apply(function, *lower)
        return (
            tuple([_wrapped(x, level) for x in result])
            if isinstance(result, tuple)
            else _wrapped(result, level)
        )

    methods = {"forward": forward, "setup_context": function.setup_context, "backward": function.backward}
    return type(function.__name__, (_SingleLevelFunction,), {n: staticmethod(f) for n, f in methods.items()})
