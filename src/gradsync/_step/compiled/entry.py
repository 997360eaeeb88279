"""The function that dynamo traces for a transform: `fn`, and a marker of its losses."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from gradsync._collectives.averaging import divisor
from gradsync._tree.structure import Tree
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
    if makes_leaves:
        args, kwargs = _mapped(lambda x: x if x.requires_grad else x.detach(), (args, kwargs))
    result = fn(*args, **kwargs)
    losses = _losses(result[0] if is_tuple else result, 1)
    marker = mark_losses(constants, [mean for mean, _ in losses], [count for _, count in losses])
    return _mapped(lambda x: x.detach(), result) if makes_leaves else result, marker


def mark_losses(constants: list[Tensor], means: list[Tensor | None], counts: list[Any]) -> Tensor:
    """A call that stays in the FX graph, so that the backend can find the seeds and the losses."""
    return constants[0].sum()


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


def _mapped(change: Callable[[Tensor], Tensor], tree: Tree) -> Tree:
    kind: Any = type(tree)
    if isinstance(tree, Tensor):
        return change(tree)
    if kind is Mean:
        given, is_total = as_given(tree)
        return (Mean if is_total else Mean.of)(_mapped(change, given), tree.count)
    if kind is dict:
        return {key: _mapped(change, x) for key, x in tree.items()}
    if kind in (list, tuple):
        return kind([_mapped(change, x) for x in tree])
    if isinstance(tree, tuple) and hasattr(tree, "_fields"):
        return kind(*[_mapped(change, x) for x in tree])
    return tree
