"""Catching an `autograd.Function` that adds a gradient of its own.

Mixture-of-experts code does so for its balancing loss. Such a gradient does not depend on the one that comes
in. So it is counted once for each backward pass that crosses the Function, and no loss scale multiplies it.
"""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from gradsync._autodiff.collective_log import CollectiveLog
from gradsync._autodiff.generators import keeping_generators
from gradsync._autodiff.graph import user_function_name
from gradsync._torch.interception import WithoutCollectives


@contextlib.contextmanager
def finding_injections(nodes: Iterable[Node], is_scaled: bool, warnings: list[str]) -> Iterator[None]:
    """Enclose the backward passes. For each Function among `nodes` that they get wrong, add to `warnings`."""
    tested: set[str] = set()

    def watch(node: Node, name: str) -> Any:
        crossings = itertools.count(1)

        def after(results: Sequence[Tensor | None], grads: Sequence[Tensor | None]) -> None:
            if name in tested or all(grad is None for grad in grads):
                return
            if next(crossings) > 1 or is_scaled:
                tested.add(name)
                if _injects(node, results, grads):
                    warnings.append(_message(name, is_scaled))

        return node.register_hook(after)

    handles = [watch(node, name) for node in nodes if (name := user_function_name(node))]
    try:
        yield
    finally:
        for handle in handles:
            handle.remove()


def _injects(node: Any, results: Sequence[Tensor | None], grads: Sequence[Tensor | None]) -> bool:
    """Whether the backward of `node` makes something of zeros. The trial leaves no trace."""
    zeros = [None if grad is None else torch.zeros_like(grad) for grad in grads]
    device, attributes = next(x.device for x in zeros if x is not None), dict(vars(node))
    try:
        with keeping_generators(device), CollectiveLog().replaying(), WithoutCollectives():
            outputs = node.apply(*zeros)
    except Exception:
        # It cannot run twice, as under a checkpoint. A side loss still shows, as a scalar among its inputs.
        shapes = {grad.shape for grad in grads if grad is not None}
        has_scalar = any(x is not None and x.shape == () for x in results)
        return has_scalar and () not in shapes and _has_computed_input(node)
    finally:
        vars(node).update(attributes)
    tensors = [x for x in (outputs if isinstance(outputs, tuple) else [outputs]) if isinstance(x, Tensor)]
    return any(not x.is_meta and bool(x.to_dense().nan_to_num(0, 0, 0).any()) for x in tensors)


def _has_computed_input(node: Node) -> bool:
    """Whether `node` has a computed input, rather than only parameters, beside its first."""
    return any(parent is not None and parent.next_functions for parent, _ in node.next_functions[1:])


def _message(name: str, is_scaled: bool) -> str:
    fault = "the loss scale does not multiply it" if is_scaled else "each of the backward passes counts it"
    return (
        f"The backward of the autograd.Function {name} adds a gradient of its own, and {fault}. Return the "
        "side loss from fn as a loss of its own, in place of that Function."
    )
