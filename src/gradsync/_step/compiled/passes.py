"""The backward passes over a loss that the compiler is tracing. They are the eager ones, on fake tensors."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor, fx

from gradsync._autodiff import inner
from gradsync._autodiff.backward.cuts import cut_where_uncounted, drop_zero_second_derivatives
from gradsync._autodiff.chain import CollectiveChain
from gradsync._autodiff.scope import Scope
from gradsync._autodiff.tags import Tags
from gradsync._errors import UsageError
from gradsync._step.arguments.call import Call
from gradsync._step.arguments.loss_options import Mask
from gradsync._step.compiled import nested
from gradsync._step.gradients.backward import run_passes, split_passes
from gradsync._step.gradients.local import LeafSums
from gradsync._step.losses.parse import Kinds
from gradsync._step.planning.plan import PassPlan
from gradsync._torch.compiler import calls_function, calls_transform
from gradsync._tree.scalars import Scalar

_DERIVATIVES = (torch.autograd.grad, inner.slope_in_graph, nested.differentiate)


def check_derivatives(graph: fx.Graph, has_functions: bool) -> None:
    """Raise for a second derivative that would be wrong. `has_functions` is what the trial has seen."""
    takes_derivative = calls_transform(graph) or any(node.target in _DERIVATIVES for node in graph.nodes)
    if takes_derivative and (has_functions or calls_function(graph)):
        raise UsageError(
            "fn uses an autograd.Function and takes a derivative. Together, the compiler would ignore "
            "or misread that function's backward."
        )


@contextlib.contextmanager
def loss_scope(call: Call) -> Iterator[Scope]:
    """Enclose the forward pass and the backward passes."""
    with Scope() as scope:
        scope.state(Tags).stopped, chain = call.loss_options.stopped, scope.state(CollectiveChain)
        chain.anchor = chain.token = torch.zeros((), device=call.inputs[0].device).requires_grad_()
        yield scope


def trace_passes(
    call: Call,
    scope: Scope,
    plans: Sequence[PassPlan],
    starts: Mapping[str, tuple[Tensor, Scalar]],
    kinds: Kinds,
    shares: Mapping[str, Tensor],
    leaves: Sequence[Tensor],
    mask_of: Callable[[str], Mask | None],
) -> dict[tuple[str, str], dict[int, Tensor]]:
    """The gradients of `leaves`, by row and kind. `starts` has each loss's mean, and its seed.

    If the seeds need `shares`, a loss whose share is 0 is kept out. See [Note: counts] in `weighting.py`.
    """
    chain, sink = scope.state(CollectiveChain), LeafSums(len(leaves), in_place=False)
    assert chain.token is not None
    chain.notes = kinds
    if shares:
        starts = {name: (root, seed * shares[kinds[name]]) for name, (root, seed) in starts.items()}
        groups = [([root], shares[kinds[name]] != 0) for name, (root, _) in starts.items()]
        cut_where_uncounted(groups, [chain.token])
    if not call.optional:
        drop_zero_second_derivatives([root for root, _ in starts.values()])
    run_passes(split_passes(plans, starts, scope), leaves, mask_of, sink)
    return sink.sums
