"""Taking a parameter's gradient in parts, one for each of its uses.

Autograd adds up the gradients of all uses before it goes on. If the model runs twice, or under a gradient
penalty, the whole model's gradient would then wait for its last part. So each part is taken from the node
that computes it, and is brought back through the parameter's views and casts by hand.
"""

import collections
import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.autograd.graph import Node

from gradsync._blocks.deferred import is_unhooked
from gradsync._torch.autograd import is_view_or_cast


class _Path(NamedTuple):
    """The views and casts between a use and the input at `position`."""

    position: int
    nodes: tuple[Any, ...]


@contextlib.contextmanager
def taking_parts(
    inputs: Mapping[int, Tensor], nodes: Collection[Node], deliver: Callable[[dict[int, Tensor]], None]
) -> Iterator[None]:
    """Enclose a pass over `nodes`. Those of `inputs` that have several uses go to `deliver`, part by part."""

    def take(paths: Mapping[int, _Path], grads: Sequence[Tensor | None], _: object) -> tuple[Any, ...]:
        for number, path in sorted(paths.items()):  # Every rank must gather in one order.
            if (grad := grads[number]) is not None:
                deliver(
                    {path.position: functools.reduce(lambda x, node: node(x), path.nodes, grad).to_dense()}
                )
        return tuple(None if number in paths else grad for number, grad in enumerate(grads))

    with contextlib.ExitStack() as stack:
        for node, paths in _repeated_uses(inputs, nodes).items():
            stack.callback(node.register_hook(functools.partial(take, paths)).remove)
        yield


def _repeated_uses(inputs: Mapping[int, Tensor], nodes: Collection[Node]) -> dict[Node, dict[int, _Path]]:
    """For each node that is one of several uses of an input, the path from each of those edges."""
    positions = {id(x): index for index, x in inputs.items() if is_unhooked(x)}
    users: dict[Node | None, list[tuple[Node, int]]] = collections.defaultdict(list)
    for node in nodes:
        for number, (parent, _) in enumerate(node.next_functions):
            users[parent].append((node, number))
    found: dict[Node, dict[int, _Path]] = collections.defaultdict(dict)
    for leaf in nodes:
        if (position := positions.get(id(getattr(leaf, "variable", None)))) is None:
            continue
        uses, todo = [], [(leaf, _Path(position, ()))]
        while todo:
            parent, path = todo.pop()
            for node, number in users[parent]:
                if is_view_or_cast(node):
                    todo.append((node, _Path(position, (node, *path.nodes))))
                else:
                    uses.append((node, number, path))
        for node, number, path in uses if len(uses) > 1 else ():
            found[node][number] = path
    return found
