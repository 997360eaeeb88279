"""Catching an `autograd.Function` whose backward goes around the graph, to the module or its parameters.

Reversible layers run a backward pass of their own, whose gradients land in `.grad`, where no transform looks.
And under torch.func a module has its own parameters back by the time of the backward pass.
"""

import contextlib
from collections.abc import Hashable, Iterator, Sequence

from torch import Tensor
from torch.autograd.graph import GradientEdge

from gradsync._autodiff.graph import is_foreign_function, nodes_since
from gradsync._autodiff.module_calls import ModuleCalls
from gradsync._autodiff.scope import Scope
from gradsync._errors import UsageError
from gradsync._recent import keep_recent
from gradsync._tree.signature import Signature

_passed: dict[Hashable, None] = {}


def has_passed(graph: Hashable) -> bool:
    """Whether `refusing_reentry` has found no fault in this graph, even for a transform since rebuilt."""
    return graph in _passed


@contextlib.contextmanager
def refusing_reentry(
    graph: Hashable, scope: Scope, losses: Sequence[Tensor], tracked: Sequence[Tensor], params: Signature
) -> Iterator[list[GradientEdge]]:
    """Raise if such a function goes around the graph. It yields the targets that make a pass run each one."""
    functions = list(filter(is_foreign_function, nodes_since(scope.first_node, losses)))
    edges = [edge for node in functions for edge in node.next_functions]
    probes = [GradientEdge(parent, number) for parent, number in edges if parent is not None]
    named = [(repr(name), x) for name, x in scope.state(ModuleCalls).replaced()]
    with _refusing_grads([*named, *zip(params.names, tracked, strict=True)]):
        yield probes
    keep_recent(_passed, graph, None)


@contextlib.contextmanager
def _refusing_grads(named: Sequence[tuple[str, Tensor]]) -> Iterator[None]:
    """Raise if one of these leaves is given a `.grad`. They end with the ones that they had."""
    watched = {id(x): (name, x, x.grad) for name, x in named}.values()
    try:
        for _, x, _ in watched:
            x.grad = None
        yield
        names = [name for name, x, _ in watched if x.grad is not None]
    finally:
        for _, x, grad in watched:
            x.grad = grad
    if names:
        raise UsageError(
            f"`backward()` was called during the backward pass, and reached {names[0]}"
            + f" and {len(names) - 1} more" * (len(names) > 1)
            + ", where that gradient would be lost. Use `gs.checkpoint` for a layer that recomputes itself, "
            "and `torch.autograd.grad` inside a checkpoint; or keep an ordinary loop, with `gs.sync_grads`."
        )
