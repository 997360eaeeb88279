"""The two ways to record a function's graph, and the one way to walk it back."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, TypeAlias, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from gradsync._errors import GradSyncError, UsageError
from gradsync._torch.autograd import write_count
from gradsync._torch.func import as_primals, func_level, is_wrapper, without_dead_wrappers

Engine: TypeAlias = Literal["func", "autograd"]
Grads: TypeAlias = list[Tensor | None]
_T = TypeVar("_T")


def record(body: Callable[[list[Tensor]], _T], inputs: Sequence[Tensor], engine: Engine, keep: bool) -> _T:
    """Call `body` on tracked stand-ins for `inputs`. With `keep` they stay joined to an enclosing graph."""
    if keep:
        inputs = [without_dead_wrappers(x) for x in inputs]
    else:
        inputs = [x.detach() if x.requires_grad else x for x in inputs]
    if engine == "autograd" and not func_level():
        with torch.enable_grad():
            return body([x.view_as(x) if x.requires_grad else x.detach().requires_grad_() for x in inputs])

    results = []

    def run(spare: Tensor) -> Tensor:
        results.append(body(as_primals(inputs)))
        return spare

    # vjp's own pullback is `torch.autograd.grad` over all inputs, with zeros for the unused. `pull` is the
    # same call, but can choose its inputs and can tell unused from zero.
    with contextlib.nullcontext() if keep else torch.enable_grad():
        torch.func.vjp(run, torch.empty((), device="cpu"))
    return results.pop()


def pull(
    roots: Sequence[Tensor],
    seeds: Sequence[Tensor],
    targets: Sequence[Tensor] | Sequence[GradientEdge],
    *,
    retain: bool = False,
    create_graph: bool = False,
) -> Grads:
    """The dense gradient of `sum(seeds * roots)` for each target, or `None` for one that is not reached."""
    if not roots or not targets:
        return [None] * len(targets)
    with _without_autocast(roots[0].device.type):
        grads: Sequence[Tensor | None] = torch.autograd.grad(
            roots, targets, seeds, retain or create_graph, create_graph, allow_unused=True
        )
    if is_wrapper(roots[0]):
        grads = [None if grad is None else without_dead_wrappers(grad) for grad in grads]
    return [grad if grad is None or grad.layout is torch.strided else grad.to_dense() for grad in grads]


def pull_into(
    roots: Sequence[Tensor], seeds: Sequence[Tensor], leaves: Sequence[Tensor], slots: Sequence[Tensor]
) -> list[bool]:
    """`pull` for leaves, which adds each gradient to a slot of zeros. Returns which leaves were reached."""
    slots = [slot.data for slot in slots]  # Views of one buffer would share one count of writes.
    try:
        for leaf, slot in zip(leaves, slots, strict=True):
            leaf.grad = slot
        with _without_autocast(roots[0].device.type):
            torch.autograd.backward(roots, seeds, inputs=leaves)
        for leaf, slot in zip(leaves, slots, strict=True):
            if leaf.grad is not slot and leaf.grad is not None:  # Autograd does not promise to add in place.
                slot.copy_(without_dead_wrappers(leaf.grad))
    finally:
        for leaf in leaves:
            leaf.grad = None
    return [write_count(slot) > 0 for slot in slots]


def _without_autocast(device_type: str) -> contextlib.AbstractContextManager[object]:
    """Autocast is for the forward pass: a backward pass under it would round its float32 parts."""
    return (
        torch.autocast(device_type, enabled=False)
        if is_autocasting(device_type)
        else contextlib.nullcontext()
    )


def is_autocasting(device_type: str) -> bool:
    return torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)


_USE_AUTOGRAD = 'Pass `engine="autograd"` to every transform around it; that runs the same function'
REENTRANT = (
    "Reentrant checkpointing hides part of the graph from `torch.autograd.grad`. Pass `use_reentrant=False` "
    "to torch.utils.checkpoint, or use `gs.checkpoint`."
)
_ADVICE = {
    "must override the setup_context": (
        "torch.func refuses an old-style autograd.Function, which reentrant checkpointing is too. "
        f"{_USE_AUTOGRAD} (with `use_reentrant=False` for a checkpoint)."
    ),
    "saved tensor hooks": (
        f"torch.func refuses torch.utils.checkpoint. {_USE_AUTOGRAD}. If torch.func is called inside a "
        "checkpoint, use `gs.penalties.input_grad` there, or `gs.checkpoint` under the default engine."
    ),
    "inside of a function being transformed": f"torch.func refuses `requires_grad_()`. {_USE_AUTOGRAD}.",
    "inside a functorch transform": f"torch.func refuses this call. {_USE_AUTOGRAD}.",
    "under functorch transforms": f"torch.func refuses this call. {_USE_AUTOGRAD}.",
    "Tensor that doesn't have storage": f"Under torch.func a tensor has no memory to read. {_USE_AUTOGRAD}.",
    "mutate a captured Tensor": (
        "fn writes to a tensor that it did not make. For a module's buffers, use `gs.functional_with_state` "
        f"and `has_state=True`. Otherwise: {_USE_AUTOGRAD}."
    ),
    "mutating directly with `.data`": f"torch.func refuses assigning to `.data`. {_USE_AUTOGRAD}.",
    "use_reentrant=True": REENTRANT,
    "None of the inputs have requires_grad=True": REENTRANT,
    "derivative for aten::_scaled_dot_product": (
        "Fused attention has no second derivative. Run the forward pass under "
        "`torch.nn.attention.sdpa_kernel(SDPBackend.MATH)`, as `gs.penalties` does."
    ),
    "_cudnn_rnn_backward is not implemented": (
        "cuDNN's recurrent layers have no second derivative. Run the forward pass under "
        "`torch.backends.cudnn.flags(enabled=False)`."
    ),
}


@contextlib.contextmanager
def advising() -> Iterator[None]:
    """Re-raise torch's refusals with the way around them."""
    try:
        yield
    except GradSyncError:
        raise
    except (RuntimeError, UserWarning) as error:
        for symptom, advice in _ADVICE.items():
            if symptom in str(error):
                raise UsageError(f"{advice}\ntorch said: {error}") from error
        raise
