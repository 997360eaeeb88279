"""The modes that torch keeps for each thread, and that a transform changes while it runs."""

from collections.abc import Callable
from typing import Any

import torch

_C: Any = torch._C
_ENDS_OF_TRANSFORMS = {
    "Grad": "_grad_decrement_nesting",
    "Jvp": "_jvp_decrement_nesting",
    "Vmap": "_vmap_decrement_nesting",
    "Functionalize": "_func_decrement_nesting",
}


def thread_state_restorer() -> Callable[[], None]:
    """A function that puts this thread's modes back to what they are now."""
    depth, modes = _C._functorch.get_dynamic_layer_stack_depth(), _C._len_torch_function_stack()
    grad, forward_grad = _C.is_grad_enabled(), _C._is_fwd_grad_enabled()
    multithreading, inplace = (
        _C._is_multithreading_enabled(),
        _C._functorch.get_inplace_requires_grad_allowed(),
    )
    torch_function = _C._get_torch_function_state()
    refusal = _C._autograd._saved_tensors_hooks_get_disabled_error_message()

    def restore() -> None:
        while _C._functorch.get_dynamic_layer_stack_depth() > depth:
            transform = _C._functorch.peek_interpreter_stack().key().name
            getattr(_C._functorch, _ENDS_OF_TRANSFORMS[transform])()
        while _C._len_torch_function_stack() > modes:
            _C._pop_torch_function_stack()
        _C._set_torch_function_state(torch_function)
        _C._set_grad_enabled(grad)
        _C._set_fwd_grad_enabled(forward_grad)
        _C._set_multithreading_enabled(multithreading)
        _C._functorch.set_inplace_requires_grad_allowed(inplace)
        if refusal is None:
            _C._autograd._saved_tensors_hooks_enable()
        else:
            _C._autograd._saved_tensors_hooks_disable(refusal, False)

    return restore
