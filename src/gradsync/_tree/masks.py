"""Masks: which leaves of a parameter tree something applies to, and how much."""

import bisect
import fnmatch
import inspect
import numbers
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from gradsync._errors import UsageError, did_you_mean, listing
from gradsync._tree.leaves import Spec, reject_hidden_tensors
from gradsync._tree.modules import flatten_parameters
from gradsync._tree.structure import Tree, flatten, prefixes

MaskLeaf: TypeAlias = bool | float | Tensor
Predicate: TypeAlias = Callable[[str, Any], object]
Selector: TypeAlias = str | Predicate | Iterable[str | Predicate]


def mask(params: Tree, *, only: Selector | None = None, without: Selector | None = None) -> Tree:
    """Build a mask from globs on the dotted paths of `params`, or from predicates.

    Args:
        params: The tree that the mask is for. A module stands for the dict of its trainable parameters.
        only: An `fnmatch` glob, in which `*` crosses dots; a function of a leaf's path and the leaf; or a
            list of those. A leaf must match one. By default all leaves do.
        without: The same, for leaves to leave out even where `only` matches.

    Returns:
        A tree like `params`, with a bool for each leaf.

    Example:
        ```python
        params = {"encoder": {"w": torch.ones(2), "b": torch.ones(2)}, "head": torch.ones(2)}
        picked = gs.mask(params, only="encoder.*", without="*.b")
        assert picked == {"encoder": {"w": True, "b": False}, "head": False}
        assert gs.mask(params, only=lambda path, leaf: leaf.ndim < 2)["head"]
        ```
    """
    leaves, structure, *_ = flatten_parameters(params)
    reject_hidden_tensors(leaves, structure, "the parameters")
    paths = structure.paths
    kept = set(paths) if only is None else paths_picked_by(only, paths, leaves, "only")
    kept -= paths_picked_by(without or (), paths, leaves, "without")
    return structure.unflatten([path in kept for path in paths])


def paths_picked_by(selector: Selector, paths: Sequence[str], leaves: Sequence[Any], option: str) -> set[str]:
    found: set[str] = set()
    index = _PathIndex(paths)
    is_one = isinstance(selector, str) or not isinstance(selector, Iterable)
    for item in [selector] if is_one else selector:  # type: ignore[union-attr]
        if not isinstance(item, str):
            predicate = _checked_predicate(item, option)
            found.update(path for path, leaf in zip(paths, leaves, strict=True) if predicate(path, leaf))
        elif matches := index.matches(item):
            found.update(matches)
        else:
            subtrees = {f"{above}.*" for path in paths for above in prefixes(path)[1:-1]}
            raise UsageError(
                f"{option}={item!r} matches no leaf. The leaves are {listing(paths)}."
                + did_you_mean(item, subtrees & {f"{item}.*"} or [*paths, *subtrees])
            )
    return found


def _checked_predicate(predicate: Any, option: str) -> Predicate:
    try:
        inspect.signature(predicate).bind("path", "leaf")
    except TypeError:
        raise UsageError(
            f"{option} has {predicate!r}. Use a glob, or a function of two arguments, such as "
            "`lambda path, leaf: leaf.ndim < 2`."
        ) from None
    return predicate  # type: ignore[no-any-return]


class _PathIndex:
    """Paths, sorted from either end, so that a glob is tried only on those that start or end as it does."""

    def __init__(self, paths: Sequence[str]) -> None:
        self._forwards = sorted(paths)
        self._backwards = sorted(path[::-1] for path in paths)

    def matches(self, glob: str) -> list[str]:
        start, *others = re.split(r"[*?\[\]]", glob)
        if not others:
            position = bisect.bisect_left(self._forwards, glob)
            return [path for path in self._forwards[position : position + 1] if path == glob]
        by_start, by_end = (
            _starting_with(self._forwards, start),
            _starting_with(self._backwards, others[-1][::-1]),
        )
        if len(by_start) <= len(by_end):
            candidates = [self._forwards[position] for position in by_start]
        else:
            candidates = [self._backwards[position][::-1] for position in by_end]
        return [path for path in candidates if fnmatch.fnmatchcase(path, glob)]


def _starting_with(ordered: Sequence[str], start: str) -> range:
    """The positions of the strings that begin with `start`."""
    end = bisect.bisect_right(ordered, start, key=lambda text: text[: len(start)])
    return range(bisect.bisect_left(ordered, start), end)


def spread(mask: Tree, paths: Sequence[str], specs: Sequence[Spec | None], what: str) -> list[MaskLeaf]:
    """One entry for each of `paths`, from a mask that is a prefix of their tree.

    A leaf whose spec is `None` has no gradient and gets `False`. The numbers 0 and 1 become bools.
    """
    leaves, structure = flatten(mask)
    given = dict(zip(structure.paths, leaves, strict=True))
    owners = [
        path if path in given else next((above for above in prefixes(path) if above in given), None)
        for path in paths
    ]
    fix = "A mask is a prefix of the parameter tree; `gs.mask(params, only=...)` builds one."
    if strays := sorted(given.keys() - set(owners)):
        raise UsageError(
            f"{what} has {listing(strays)}, but the parameters are {listing(paths)}. {fix}"
            + did_you_mean(strays[0], paths)
        )
    missing = [path for path, spec, owner in zip(paths, specs, owners, strict=True) if spec and owner is None]
    if missing:
        raise UsageError(f"{what} says nothing about {listing(missing)}. {fix}")
    return [
        False if spec is None or owner is None else _checked(given[owner], spec, path, what)
        for path, spec, owner in zip(paths, specs, owners, strict=True)
    ]


def _checked(leaf: object, spec: Spec, path: str, what: str) -> MaskLeaf:
    if isinstance(leaf, bool):
        return leaf
    if isinstance(leaf, numbers.Real):
        return bool(leaf) if float(leaf) in (0, 1) else float(leaf)
    if not isinstance(leaf, Tensor):
        raise UsageError(f"{what} has {leaf!r} for {path!r}. Use a bool, a number or a tensor.")
    if leaf.requires_grad:
        raise UsageError(f"{what} for {path!r} requires grad, but masks are constants. Detach it.")
    sizes = zip(reversed(leaf.shape), reversed(spec.shape), strict=False)
    if leaf.ndim > len(spec.shape) or any(size not in (1, full) for size, full in sizes):
        raise UsageError(
            f"{what} has shape {list(leaf.shape)} for {path!r}, which is {spec}. "
            "Give it a shape that broadcasts to the parameter's."
        )
    if leaf.ndim and leaf.device != spec.device:
        raise UsageError(f"{what} for {path!r} is on {leaf.device}. Move it to {spec.device}.")
    return leaf


def masked(grad: Tensor, leaf: MaskLeaf) -> Tensor:
    """`grad` under a mask leaf other than `False`. Bools select, so no NaN crosses them."""
    if leaf is True:
        return grad
    if isinstance(leaf, Tensor) and leaf.dtype == torch.bool:
        return torch.where(leaf, grad, 0)
    return grad * leaf
