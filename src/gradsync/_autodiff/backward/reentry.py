"""Catching an `autograd.Function` that runs a backward pass of its own to the leaves of a tree.

Reversible layers do so. Those gradients land in `.grad`, which is read only for a module that is passed in.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence

from torch import Tensor
from torch.autograd.graph import GradientEdge, Node

from gradsync._autodiff.backward.accumulation import keeping_grads
from gradsync._autodiff.module_calls import ModuleCalls
from gradsync._autodiff.scope import Scope
from gradsync._errors import UsageError
from gradsync._tree.signature import Signature


@contextlib.contextmanager
def refusing_reentry(
    scope: Scope, functions: Iterable[Node], tracked: Sequence[Tensor], params: Signature
) -> Iterator[list[GradientEdge]]:
    """Raise if one of `functions` does so. It yields the extra targets that force a pass to run each."""
    edges = [edge for node in functions for edge in node.next_functions]
    named = [(repr(name), x) for name, x in scope.state(ModuleCalls).replaced()]
    named += zip(params.names, tracked, strict=True)
    with keeping_grads([x for _, x in named]):
        yield [GradientEdge(parent, number) for parent, number in edges if parent is not None]
        names = [name for name, x in named if x.grad is not None]
    if names:
        others = f" and {len(names) - 1} more" if len(names) > 1 else ""
        raise UsageError(
            f"`backward()` was called during the backward pass, and reached {names[0]}{others}, where that "
            "gradient would be lost. Pass the module itself as the parameters, or use `gs.checkpoint` for a "
            "layer that recomputes itself."
        )
