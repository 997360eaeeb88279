"""Walking an autograd graph."""

import functools
from collections.abc import Container, Iterable, Sequence
from typing import Any

from torch import Tensor
from torch.autograd import Function
from torch.autograd.graph import Node

from gradsync._torch.autograd import is_error_node, is_function, is_reentrant_checkpoint, number_of


class Graph:
    """The graph under `outputs`. Nodes from the number `first` on were recorded by the run that made them."""

    def __init__(self, outputs: Sequence[Tensor], first: int) -> None:
        self._outputs, self._first = outputs, first
        self.nodes = reachable(x.grad_fn for x in outputs)
        kinds = dict(zip(map(type, self.nodes), self.nodes, strict=True))
        self.has_error_node = any(map(is_error_node, kinds.values()))
        """Whether it has the node that `once_differentiable` leaves in place of a second derivative."""
        self.functions: dict[Node, str] = {}
        """The run's nodes that stand for `autograd.Function`s other than gradsync's, with their classes."""
        if any(map(user_function_name, kinds.values())):
            recent = (node for node in self.nodes if is_function(node) and number_of(node) >= first)
            self.functions = {node: name for node in recent if (name := user_function_name(node))}
        self.has_reentrant_checkpoint = any(map(is_reentrant_checkpoint, self.functions))

    def leaf_nodes(self) -> dict[Node, Tensor]:
        return {node: node.variable for node in self.nodes if hasattr(node, "variable")}

    def leaves(self) -> list[Tensor]:
        """The leaves that the outputs depend on, or are."""
        return [*self.leaf_nodes().values(), *(x for x in self._outputs if x.is_leaf and x.requires_grad)]

    def has_older_nodes(self) -> bool:
        return any(number_of(node) < self._first for node in self.nodes)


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


def user_function_name(node: Node) -> str | None:
    """The class of `node`, if it stands for an `autograd.Function` that is not gradsync's own."""
    return _user_function_name(node.name()) if is_function(node) else None


@functools.lru_cache(maxsize=256)
def _user_function_name(node_name: str) -> str | None:
    name = node_name.removesuffix("Backward").removesuffix("Generated")  # torch.func adds the second.
    is_ours = any(kind.__name__ == name and is_own_function(kind) for kind in Function.__subclasses__())
    return None if is_ours else name


def is_own_function(kind: type) -> bool:
    return kind.__module__.startswith("gradsync.")
