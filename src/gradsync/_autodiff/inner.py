"""A derivative taken inside a loss, in whichever way the surroundings allow."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradsync._autodiff.engines import grad_of, record
from gradsync._autodiff.refusals import advising
from gradsync._autodiff.tracing import tracing
from gradsync._torch.compiler import is_under_func
from gradsync._torch.func import without_dead_wrappers
from gradsync._tree.structure import map_tensors


def inner_grad(fn: Callable[[Tensor], tuple[Tensor, Any]], x: Tensor) -> tuple[Tensor, Any]:
    """The gradient at `x` of a function that returns `(scalar, aux)`, and its aux. Both keep their graphs."""
    if tracing.is_active and not is_under_func():
        keep = torch.is_grad_enabled()
        with torch.enable_grad():
            tracked = track_in_graph(x, keep)
            value, aux = fn(tracked.clone())
        return slope_in_graph(value, tracked, keep), aux
    if tracing.is_active:
        held = []

        def scalar(x: Tensor) -> Tensor:
            value, aux = fn(x.clone())
            held.append(aux)
            return value

        return torch.func.grad(scalar)(x), held[0]
    keep = torch.is_grad_enabled()
    with advising():
        # A clone, since a critic may start by changing its input in place.
        inputs, (value, aux) = record(lambda xs: (xs, fn(xs[0].clone())), [x], "autograd", keep)
        roots = [value] if value.requires_grad else []
        [grad] = grad_of(roots, [torch.ones_like(value)], inputs, create_graph=keep)
    return torch.zeros_like(x) if grad is None else grad, map_tensors(without_dead_wrappers, aux)


def track_in_graph(x: Tensor, keep: bool) -> Tensor:
    """A stand-in for `x`. It is one node of a compiled graph, since dynamo cannot follow all of autograd."""
    return x.view_as(x) if x.requires_grad and keep else x.detach().requires_grad_()


def slope_in_graph(value: Tensor, x: Tensor, keep: bool) -> Tensor:
    roots = [value] if value.requires_grad else []
    [grad] = grad_of(roots, [torch.ones_like(value)], [x], create_graph=keep)
    return torch.zeros_like(x) if grad is None else grad


NODES = [track_in_graph, slope_in_graph]
