"""Flattening and rebuilding pytrees: optree's `"torch"` namespace, plus any `Mapping`. `None` is a leaf."""

import collections
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

import optree
import torch
from torch import Tensor

from gradsync import _torch  # noqa: F401  (brings torch's registered classes into the namespace)
from gradsync._errors import UsageError

Tree: TypeAlias = Any
NAMESPACE = "torch"


class Structure(NamedTuple):
    """A tree without its leaves. Hashable, and holds no tensor."""

    spec: optree.PyTreeSpec
    mappings: tuple[tuple[int, type, "Structure"], ...] = ()
    """The mappings that optree took for leaves: position, type, and the structure of their items."""

    @property
    def size(self) -> int:
        """The number of leaves."""
        return self.spec.num_leaves + sum(inner.size - 1 for _, _, inner in self.mappings)

    @property
    def paths(self) -> tuple[str, ...]:
        """Each leaf's dotted path. A tree that is one leaf has the path `""`."""
        # Dynamo warns of each cached function that it traces.
        return _paths.__wrapped__(self) if torch.compiler.is_dynamo_compiling() else _paths(self)

    def unflatten(self, leaves: Iterable[Any]) -> Tree:
        """The tree of this structure that holds `leaves`."""
        if not self.mappings:
            return self.spec.unflatten(leaves)
        rest, outer = iter(leaves), list[Any]()
        for position, cls, inner in self.mappings:
            outer.extend(itertools.islice(rest, position - len(outer)))
            outer.append(_rebuild(cls, inner.unflatten(itertools.islice(rest, inner.size))))
        return self.spec.unflatten([*outer, *rest])


def flatten(tree: Tree, is_leaf: Callable[[Any], bool] | None = None) -> tuple[list[Any], Structure]:
    """The leaves of `tree`, and its structure."""
    try:
        return _flatten(tree, is_leaf)
    except RecursionError:
        raise UsageError(
            f"Found a {type(tree).__name__} that contains itself, or is nested hundreds of levels deep, "
            "where a pytree belongs. Remove the reference that leads back to it."
        ) from None


def _flatten(tree: Tree, is_leaf: Callable[[Any], bool] | None) -> tuple[list[Any], Structure]:
    outer, spec = optree.tree_flatten(tree, is_leaf, none_is_leaf=True, namespace=NAMESPACE)
    if not any(cls is not Tensor and issubclass(cls, Mapping) for cls in set(map(type, outer))):
        return outer, Structure(spec)
    leaves, mappings = [], []
    for position, leaf in enumerate(outer):
        if isinstance(leaf, Mapping):
            items, inner = _flatten(dict(leaf), is_leaf)
            leaves.extend(items)
            mappings.append((position, type(leaf), inner))
        else:
            leaves.append(leaf)
    return leaves, Structure(spec, tuple(mappings))


def map_leaves(fn: Callable[[Any], Any], tree: Tree) -> Tree:
    """`tree` with `fn` applied to each leaf."""
    leaves, structure = flatten(tree)
    return structure.unflatten([fn(leaf) for leaf in leaves])


def map_tensors(fn: Callable[[Tensor], Any], tree: Tree) -> Tree:
    """`tree` with `fn` applied to each tensor; other leaves pass through."""
    return map_leaves(lambda leaf: fn(leaf) if isinstance(leaf, Tensor) else leaf, tree)


def distinct_paths(structure: Structure, what: str) -> tuple[str, ...]:
    """The paths of the tree that messages call `what`, whose leaves are to be known by them."""
    paths = structure.paths
    if len(set(paths)) < len(paths):
        [(twice, _)] = collections.Counter(paths).most_common(1)
        raise UsageError(f"Two leaves of {what} have the dotted path {twice!r}. Rename one of them.")
    return paths


def join(*parts: object) -> str:
    """A dotted path from its parts."""
    return ".".join(text for text in map(str, parts) if text)


@functools.lru_cache(maxsize=1024)
def prefixes(path: str) -> tuple[str, ...]:
    """`path` and every path above it, longest first and `""` last."""
    parts = path.split(".") if path else []
    return tuple(".".join(parts[:end]) for end in range(len(parts), -1, -1))


def path_order(path: str) -> list[tuple[int, str]]:
    """A sort key: alphabetical, except that positions sort as numbers, so `"2"` comes before `"10"`."""
    return [(len(part), part) if part.isdecimal() else (2**31, part) for part in path.split(".")]


@functools.lru_cache(maxsize=256)
def sorted_positions(paths: tuple[str, ...]) -> tuple[int, ...]:
    """The positions of `paths` in `path_order`, which does not depend on the order of a dict's keys."""
    return tuple(sorted(range(len(paths)), key=lambda index: path_order(paths[index])))


def _rebuild(cls: type, items: dict[Any, Any]) -> Any:
    """A mapping of type `cls`, or the plain dict where `cls` cannot be made from its items."""
    for args, kwargs in (((items,), {}), ((), items)):
        try:
            mapping = cls(*args, **kwargs)
        except TypeError:
            continue
        if mapping.keys() == items.keys() and all(mapping[key] is item for key, item in items.items()):
            return mapping
    return items


@functools.lru_cache(maxsize=256)
def _paths(structure: Structure) -> tuple[str, ...]:
    inner = {position: items.paths for position, _, items in structure.mappings}
    return tuple(
        join(*(getattr(step, "field", step.entry) for step in accessor), tail)
        for position, accessor in enumerate(structure.spec.accessors())
        for tail in inner.get(position, ("",))
    )
