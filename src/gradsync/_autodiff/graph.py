"""Walking an autograd graph."""

from collections.abc import Container, Iterable
from typing import Any

from torch import Tensor
from torch.autograd import Function
from torch.autograd.graph import Node

from gradsync._torch.autograd import is_function, number_of


def reachable(roots: Iterable[Node | None], barriers: Container[Node] = ()) -> set[Node]:
    """The nodes that a backward pass from `roots` can reach without going beyond a barrier."""
    found = {root for root in roots if root is not None}
    todo = list(found)
    while todo:
        node = todo.pop()
        if node in barriers:
            continue
        for parent, _ in node.next_functions:
            if parent is not None and parent not in found:
                found.add(parent)
                todo.append(parent)
    return found


def nodes_since(first: int, outputs: Iterable[Tensor]) -> list[Node]:
    """The nodes under `outputs` from the number `first` on. What is older is not walked."""
    older = _Older(first)
    return [node for node in reachable((x.grad_fn for x in outputs), older) if node not in older]


class _Older:
    def __init__(self, first: int) -> None:
        self._first = first

    def __contains__(self, node: Any) -> bool:
        return number_of(node) < self._first


def leaves_among(nodes: Iterable[Node]) -> list[Tensor]:
    """The leaf tensors at which `nodes` end."""
    return [node.variable for node in nodes if not node.next_functions and hasattr(node, "variable")]


def is_foreign_function(node: Node) -> bool:
    """Whether `node` stands for an `autograd.Function` other than a tag's gate."""
    return is_function(node) and not node.name().startswith("_Gated")


def user_function_name(node: Node) -> str | None:
    """The class of `node`, if it stands for an `autograd.Function` that is not gradsync's own."""
    if not is_function(node):
        return None
    name = node.name().removesuffix("Backward").removesuffix("Generated")  # torch.func adds the second.
    is_ours = any(kind.__name__ == name and is_own_function(kind) for kind in Function.__subclasses__())
    return None if is_ours else name


def is_own_function(kind: type) -> bool:
    return kind.__module__.startswith("gradsync.")
