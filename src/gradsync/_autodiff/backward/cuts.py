"""Keeping a backward pass out of the parts of a graph that lie behind closed gates, or get only zeros.

A gate that returns `None` cuts its path for torch's own operators. But autograd still visits what lies behind
it, and hands zeros to an `autograd.Function` there, and `None` to a hook.
"""

import collections
import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from gradsync._autodiff.engines import Grads, grad_of
from gradsync._autodiff.graph import leaves_among, reachable
from gradsync._autodiff.scope import active_scopes
from gradsync._autodiff.tags import Tags, passes_no_gradient
from gradsync._errors import UsageError
from gradsync._torch.autograd import silenced
from gradsync._torch.compiler import has_zero_second_derivative


def grad_through_gates(
    roots: Sequence[Tensor],
    seeds: Sequence[Tensor],
    targets: Sequence[Any],
    *,
    retain: bool,
    create_graph: bool,
) -> Grads:
    """`grad_of`, which does not walk what can be reached only through a closed gate."""
    with through_gates(roots, targets) as wanted:
        grads = grad_of(roots, seeds, list(wanted.values()), retain=retain, create_graph=create_graph)
    if len(wanted) == len(targets):
        return grads
    return list(map(dict(zip(wanted, grads, strict=True)).get, range(len(targets))))


@contextlib.contextmanager
def through_gates(roots: Sequence[Tensor], targets: Sequence[Any]) -> Iterator[dict[int, Any]]:
    """Enclose a pass from `roots`. It yields, by position, the targets that no closed gate cuts off."""
    states = [scope.state(Tags) for scope in active_scopes()]
    if not any(tags.closed or any(x is None for x in tags.substitutes.values()) for tags in states):
        yield dict(enumerate(targets))
        return
    starts = [root.grad_fn for root in roots]
    everything = reachable(starts)
    behind = everything - reachable(starts, set(filter(passes_no_gradient, everything)))
    cut = set(map(id, leaves_among(behind))) - set(map(id, roots))
    try:
        with silenced(list(behind)):
            yield {index: x for index, x in enumerate(targets) if id(x) not in cut}
    except (TypeError, AttributeError) as error:
        if behind and "NoneType" in str(error):
            raise UsageError(
                "A tensor hook behind a stopped tag was called with None, since its tensor has no gradient. "
                "Have the hook return at once in that case."
            ) from error
        raise


def drop_zero_second_derivatives(roots: Sequence[Tensor]) -> None:
    """In a graph that is being traced, cut the edges along which a gradient penalty sends only zeros.

    The second derivative of a piecewise linear function such as ReLU is 0. Autograd makes those zeros, and a
    compiler would multiply them by every earlier layer. A leaf that only they reach then counts as unused.
    """
    for node in filter(has_zero_second_derivative, reachable(root.grad_fn for root in roots)):
        node.register_hook(lambda grads, _: (grads[0], None))


def cut_where_uncounted(groups: Sequence[tuple[Sequence[Tensor], Tensor]], others: Sequence[Tensor]) -> None:
    """In a graph that is being traced, keep each group of losses out of the passes while its flag is false.

    A loss that counts nothing may be NaN, so an eager pass does not start from it. A compiled pass must. So
    wherever a gradient leaves the part of the graph that only some groups reach, it becomes zero unless one
    of their flags is true. A pass always starts from the `others`.
    """
    reaching: dict[Node, list[int]] = collections.defaultdict(list)
    for number, (roots, _) in enumerate(groups):
        for node in reachable(root.grad_fn for root in roots):
            reaching[node].append(number)
    for node in reachable(root.grad_fn for root in others):
        reaching.pop(node, None)
    for node, numbers in reaching.items():
        exits = {
            place: functools.reduce(torch.logical_or, [groups[number][1] for number in numbers])
            for place, (parent, _) in enumerate(node.next_functions)
            if parent is not None and (reaching.get(parent) != numbers or not parent.next_functions)
        }
        if exits:
            node.register_hook(functools.partial(_zero_unless, exits))


def _zero_unless(flags: Mapping[int, Tensor], grads: Sequence[Tensor | None], _: Any) -> tuple[Any, ...]:
    return tuple(
        grad if grad is None or place not in flags else torch.where(flags[place].to(grad.device), grad, 0)
        for place, grad in enumerate(grads)
    )
