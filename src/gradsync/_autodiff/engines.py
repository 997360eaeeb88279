"""The two ways to record a function's graph, and the one way to walk it back."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Literal, TypeAlias, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from gradsync._autodiff.refusals import guard_data_assignment
from gradsync._torch.func import func_level, is_wrapper, without_dead_wrappers

Engine: TypeAlias = Literal["func", "autograd"]
Grads: TypeAlias = list[Tensor | None]
_T = TypeVar("_T")


def record(
    body: Callable[[list[Tensor]], _T],
    inputs: Sequence[Tensor],
    engine: Engine,
    is_differentiated: bool,
    kept: Collection[int] = (),
) -> _T:
    """Call `body` on tracked stand-ins for `inputs`. If `is_differentiated`, they join the outer graph.

    The inputs at the positions `kept` are leaves that require grad, and are tracked as they are.
    """
    is_plain = engine == "autograd" and not func_level()
    if is_differentiated:
        inputs = [without_dead_wrappers(x) for x in inputs]
    elif is_plain:
        with torch.enable_grad():
            return body([x if n in kept else x.detach().requires_grad_() for n, x in enumerate(inputs)])
    else:
        inputs = [x.detach() if x.requires_grad and n not in kept else x for n, x in enumerate(inputs)]
    if is_plain:
        with torch.enable_grad():
            return body([x.view_as(x) if x.requires_grad else x.detach().requires_grad_() for x in inputs])

    results = []

    def run(*primals: Tensor) -> Tensor:
        results.append(body(list(primals)))
        return primals[0] if primals else torch.empty(())

    guard_data_assignment()
    # vjp's own pullback is `torch.autograd.grad` over all inputs, with zeros for the unused. `grad_of` is the
    # same call, but can choose its inputs and can tell unused from zero.
    with contextlib.nullcontext() if is_differentiated else torch.enable_grad():
        torch.func.vjp(run, *inputs)
    return results.pop()


def grad_of(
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
    with backward_settings(roots[0]):
        grads: Sequence[Tensor | None] = torch.autograd.grad(
            roots, targets, seeds, retain or create_graph, create_graph, allow_unused=True
        )
    if is_wrapper(roots[0]):
        grads = [None if grad is None else without_dead_wrappers(grad) for grad in grads]
    return [grad if grad is None or grad.layout is torch.strided else grad.to_dense() for grad in grads]


@contextlib.contextmanager
def backward_settings(root: Tensor) -> Iterator[None]:
    """Enclose a backward pass.

    On an accelerator it would run on another thread, which has its own node numbers and no scope. And
    autocast is for the forward pass: a backward pass under it would round its float32 parts.
    """
    kind = root.device.type
    plain = torch.autocast(kind, enabled=False) if is_autocasting(kind) else contextlib.nullcontext()
    with plain, torch.autograd.set_multithreading_enabled(False):
        yield


def is_autocasting(device_type: str) -> bool:
    return torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)
