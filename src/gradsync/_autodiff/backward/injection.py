"""Catching an `autograd.Function` that adds a gradient of its own.

Mixture-of-experts code does so for its balancing loss. Such a gradient does not depend on the one that comes
in. So it is counted once for each backward pass that crosses the Function, and no loss scale multiplies it.
"""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from gradsync._autodiff.collective_log import CollectiveLog
from gradsync._autodiff.generators import keeping_generators
from gradsync._errors import UsageError
from gradsync._torch.interception import WithoutCollectives


@contextlib.contextmanager
def refusing_injections(functions: Mapping[Node, str], is_scaled: bool, tested: set[str]) -> Iterator[None]:
    """Enclose the backward passes, and raise if they get one of `functions` wrong.

    Each class is tried once, and then joins those that have been `tested`.
    """
    injecting: list[str] = []

    def watch(node: Node, name: str) -> Any:
        crossings = itertools.count(1)

        def after(_: object, grads: Sequence[Tensor | None]) -> None:
            if name in tested or injecting or all(grad is None for grad in grads):
                return
            if next(crossings) > 1 or is_scaled:
                if _injects(node, grads):
                    injecting.append(name)
                else:
                    tested.add(name)

        return node.register_hook(after)

    handles = [watch(node, name) for node, name in functions.items() if name not in tested]
    try:
        yield
    finally:
        for handle in handles:
            handle.remove()
    if injecting:
        fault = (
            "the loss scale does not multiply it" if is_scaled else "each of the backward passes counts it"
        )
        raise UsageError(
            f"The backward of the autograd.Function {injecting[0]} adds a gradient of its own, and {fault}. "
            "Return the side loss from fn as a loss of its own, in place of that Function."
        )


def _injects(node: Any, grads: Sequence[Tensor | None]) -> bool:
    """Whether the backward of `node` makes something of zeros. The trial leaves no trace."""
    zeros = [None if grad is None else torch.zeros_like(grad) for grad in grads]
    device, attributes = next(x.device for x in zeros if x is not None), dict(vars(node))
    try:
        with keeping_generators(device), CollectiveLog().replaying(), WithoutCollectives():
            outputs = node.apply(*zeros)
    except Exception:  # It cannot run twice, as under a checkpoint.
        return False
    finally:
        vars(node).update(attributes)
    tensors = [x for x in (outputs if isinstance(outputs, tuple) else [outputs]) if isinstance(x, Tensor)]
    return any(not x.is_meta and bool(x.to_dense().nan_to_num(0, 0, 0).any()) for x in tensors)
