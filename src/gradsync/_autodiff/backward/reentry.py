"""Catching an `autograd.Function` that runs a backward pass of its own, as reversible layers do.

The gradients of that pass land in `.grad`, where no transform looks.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence

from torch import Tensor
from torch.autograd.graph import GradientEdge, Node

from gradsync._autodiff.graph import is_foreign_function
from gradsync._autodiff.module_calls import ModuleCalls
from gradsync._autodiff.scope import Scope
from gradsync._errors import UsageError
from gradsync._tree.signature import Signature


@contextlib.contextmanager
def refusing_reentry(
    scope: Scope, nodes: Iterable[Node], tracked: Sequence[Tensor], params: Signature
) -> Iterator[list[GradientEdge]]:
    """Raise if one of `nodes` does so. It yields the extra targets that force a pass to run each Function."""
    edges = [edge for node in filter(is_foreign_function, nodes) for edge in node.next_functions]
    named = [(repr(name), x) for name, x in scope.state(ModuleCalls).replaced()]
    with _refusing_grads([*named, *zip(params.names, tracked, strict=True)]):
        yield [GradientEdge(parent, number) for parent, number in edges if parent is not None]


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
        others = f" and {len(names) - 1} more" if len(names) > 1 else ""
        raise UsageError(
            f"`backward()` was called during the backward pass, and reached {names[0]}{others}, where that "
            "gradient would be lost. Use `gs.checkpoint` for a layer that recomputes itself, "
            "and `torch.autograd.grad` inside a checkpoint; or keep an ordinary loop, with `gs.sync_grads`."
        )
