"""The function that dynamo traces for a transform: `fn`, and a marker of its losses."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from gradsync._autodiff import inner, tags
from gradsync._autodiff.recompute import regions
from gradsync._collectives import in_graph
from gradsync._collectives.averaging import divisor
from gradsync._step.compiled import backend, nested
from gradsync._torch.modules import flagged_aliases
from gradsync._tree.structure import Tree
from gradsync._tree.traced import mapped
from gradsync._values.mean import Mean, as_given


def traced(
    fn: Any,
    args: list[Any],
    kwargs: dict[str, Any],
    constants: list[Tensor],
    is_tuple: bool,
    makes_leaves: bool,
) -> Any:
    """`makes_leaves` says that `fn` calls `requires_grad_()`.

    Dynamo allows that only for a tensor that the graph has made, and only if no output then requires grad.
    """
    backend.check_traced()
    if makes_leaves:
        args, kwargs = mapped(made_in_graph, (args, kwargs))
    result = fn(*args, **kwargs)
    losses = _losses(result[0] if is_tuple else result, 1)
    marker = mark_losses(constants, [mean for mean, _ in losses], [count for _, count in losses])
    return mapped(detached, result) if makes_leaves else result, marker


def mark_losses(constants: list[Tensor], means: list[Tensor | None], counts: list[Any]) -> Tensor:
    """A call that stays in the FX graph, so that the backend can find the seeds and the losses."""
    return constants[0].sum()


NODES: list[Any] = [mark_losses, tags.tag_in_graph, regions.begin_region, regions.end_region, flagged_aliases]
NODES += [*inner.NODES, *in_graph.NODES, *nested.NODES]
"""The calls in a loss that dynamo keeps as nodes."""


def _losses(losses: Tree, count: Any) -> list[tuple[Tensor | None, Any]]:
    """Each loss's mean and count in this piece, in the order of `flatten`, which dynamo cannot trace."""
    if isinstance(losses, Mean):
        given, is_total = as_given(losses)
        by = divisor(losses.count) if is_total else 1
        return [(x if x is None or not is_total else x / by, n) for x, n in _losses(given, losses.count)]
    if isinstance(losses, Mapping):
        return _losses(list(losses.values()), count)
    if isinstance(losses, (list, tuple)):
        return [loss for part in losses for loss in _losses(part, count)]
    return [(losses if isinstance(losses, Tensor) else None, count)]


def made_in_graph(leaf: Any) -> Any:
    """An alias that the graph makes, on which dynamo allows `requires_grad_()`."""
    return leaf.detach() if isinstance(leaf, Tensor) and not leaf.requires_grad else leaf


def detached(leaf: Any) -> Any:
    if type(leaf) is Mean:
        given, is_total = as_given(leaf)
        return (Mean if is_total else Mean.of)(mapped(detached, given), leaf.count)
    return leaf.detach() if isinstance(leaf, Tensor) else leaf
