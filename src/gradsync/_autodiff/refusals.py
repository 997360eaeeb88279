"""The code that torch.func refuses, or would get wrong, and the advice for torch's other errors."""

import contextlib
import functools
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from gradsync._context import Setting
from gradsync._errors import GradSyncError, UsageError
from gradsync._torch.func import is_wrapper
from gradsync._torch.interception import DATA_ASSIGNMENT, check_under_func, collective_operators


class Refusal(UsageError):
    """Code that needs plain autograd. Under `engine="auto"` the user never sees it."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(reason, detail)
        self.reason, self._detail = reason, detail

    def __str__(self) -> str:
        advice = 'Pass `engine="autograd"` to every transform around it; that runs the same function.'
        return f"{self.reason}. {advice}{self._detail}"


REENTRANT = (
    "Reentrant checkpointing hides part of the graph from `torch.autograd.grad`. Pass `use_reentrant=False` "
    "to torch.utils.checkpoint, use `gs.checkpoint`, or pass the module itself in place of its tree."
)
_ASSIGNS_DATA = "torch.func refuses assigning to `.data`"
_REFUSALS = {
    "must override the setup_context": "torch.func refuses an old-style autograd.Function",
    "saved tensor hooks": "torch.func refuses torch.utils.checkpoint, though not `gs.checkpoint`",
    "inside of a function being transformed": "torch.func refuses `requires_grad_()`",
    "inside a functorch transform": "torch.func refuses `backward()` and `retain_grad()`",
    "under functorch transforms": "torch.func refuses one of the calls in fn",
    "Tensor that doesn't have storage": "Under torch.func a tensor has no memory to read",
    "mutate a captured Tensor": (
        "torch.func refuses a write to a tensor that fn did not make (a module's buffers belong in "
        "`gs.functional_with_state`)"
    ),
    "mutating directly with `.data`": _ASSIGNS_DATA,
}
_ADVICE = {
    "use_reentrant=True": REENTRANT,
    "None of the inputs have requires_grad=True": REENTRANT,
    "derivative for aten::_scaled_dot_product": (
        "Fused attention has no second derivative. Run the forward pass under "
        "`torch.nn.attention.sdpa_kernel(SDPBackend.MATH)`, as `gs.penalties` does."
    ),
    "the derivative for '_cudnn_rnn_backward'": (
        "cuDNN's recurrent layers have no second derivative. Run the forward pass under "
        "`torch.backends.cudnn.flags(enabled=False)`."
    ),
}
_ADVICE_WITHOUT_GRAD = {
    "does not require grad and does not have a grad_fn": (
        "gs.evaluate runs fn under `torch.no_grad()`, so there is no graph for its `torch.autograd.grad`. "
        "Put that part of fn under `torch.enable_grad()`, or use `gs.penalties.input_grad`."
    )
}


@contextlib.contextmanager
def advising(is_evaluating: bool = False) -> Iterator[None]:
    """Re-raise torch's errors with the way around them."""
    try:
        yield
    except GradSyncError:
        raise
    except (RuntimeError, UserWarning) as error:
        detail = f"\ntorch said: {error}"
        # Ctrl-C just as torch.func starts makes its clean-up fail, which must not pass for a refusal.
        if "dynamicLayerStack" in detail and isinstance(error.__context__, KeyboardInterrupt):
            raise error.__context__ from None
        for symptom, reason in _REFUSALS.items():
            if symptom in detail:
                raise Refusal(reason, detail) from error
        for symptom, advice in (_ADVICE | _ADVICE_WITHOUT_GRAD if is_evaluating else _ADVICE).items():
            if symptom in detail:
                raise UsageError(advice + detail) from error
        raise


def reason_to_leave_func(error: RuntimeError) -> str | None:
    """Why plain autograd might run what failed under torch.func, or `None` if it would fail alike.

    No list has all that torch.func lacks, so any plain RuntimeError counts. If it is fn's own, the second
    run raises it again.
    """
    if isinstance(error, Refusal):
        return error.reason
    if type(error) not in (RuntimeError, NotImplementedError):  # Such as running out of memory.
        return None
    first_line, _, _ = str(error).partition("\n")
    return f"torch.func failed with: {first_line}"


@functools.cache
def guard_data_assignment() -> None:
    """Make an error of `plain.data = wrapped` inside torch.func, which otherwise crashes the process."""

    def check(target: Tensor, value: Tensor) -> None:
        if is_wrapper(value) and not is_wrapper(target):
            raise Refusal(_ASSIGNS_DATA)

    check_under_func(DATA_ASSIGNMENT, check)


_refuses_collectives = ContextVar("refuses_collectives", default=False)


def refusing_torch_collectives() -> contextlib.AbstractContextManager[None]:
    """Refuse the user's own `torch.distributed` calls under torch.func, before they send anything.

    Only gradsync's differentiable collectives are logged, so a second run of fn would send these twice. The
    logged ones run beneath torch.func, where this does not see them.
    """
    _guard_collectives()
    return Setting(_refuses_collectives, True)


def refuse_unlogged(*_: Any) -> None:
    """Call this before a collective that is not logged."""
    if _refuses_collectives.get():
        raise Refusal("fn calls a collective that could not be repeated")


@functools.cache
def _guard_collectives() -> None:
    for name in collective_operators() if torch.distributed.is_available() else ():
        check_under_func(name, refuse_unlogged)
