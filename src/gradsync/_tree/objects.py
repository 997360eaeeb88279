"""Reaching the tensors inside plain objects, which flattening takes for leaves."""

import collections
import copy
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from gradsync._tree.structure import Tree, flatten

_OPAQUE = (type, types.ModuleType, types.FunctionType, types.MethodType, nn.Module, torch.Size)


def map_deep(fn: Callable[[Tensor], Any], tree: Tree) -> Tree:
    """`tree` with `fn` applied to every tensor. Objects that hold one are copied; all else is kept."""
    return _map_tree(fn, tree, {})


def holds_tensors(leaf: Any) -> bool:
    return map_deep(lambda tensor: None, leaf) is not leaf


def leaves_within(leaf: Any, depth: int) -> list[Any]:
    """The leaves among an object's attributes, and those of the objects there, down to `depth` objects."""
    if not depth or leaf is None or isinstance(leaf, (str, int, float, *_OPAQUE)) or hasattr(leaf, "ndim"):
        return [leaf]
    return [x for inner in flatten(_attributes(leaf))[0] for x in leaves_within(inner, depth - 1)]


def _map_tree(fn: Callable[[Tensor], Any], tree: Tree, seen: dict[int, Any]) -> Tree:
    leaves, structure = flatten(tree, lambda node: isinstance(node, torch.Size))
    mapped = [fn(leaf) if isinstance(leaf, Tensor) else _map_object(fn, leaf, seen) for leaf in leaves]
    is_same = all(new is old for new, old in zip(mapped, leaves, strict=True))
    return tree if is_same else structure.unflatten(mapped)


def _map_object(fn: Callable[[Tensor], Any], leaf: Any, seen: dict[int, Any]) -> Any:
    if leaf is None or isinstance(leaf, (str, int, float, *_OPAQUE)) or id(leaf) in seen:
        return seen.get(id(leaf), leaf)
    if isinstance(leaf, set | frozenset | list | tuple):  # Their subclasses, which optree leaves whole.
        items = list(leaf)
        mapped = _map_tree(fn, items, seen)
        return leaf if mapped is items else type(leaf)(mapped)
    seen[id(leaf)] = leaf
    attributes = _attributes(leaf)
    mapped = _map_tree(fn, attributes, seen)
    if mapped is not attributes:
        seen[id(leaf)] = copy.copy(leaf)
        for name, value in mapped.items():
            object.__setattr__(seen[id(leaf)], name, value)
    return seen[id(leaf)]


def _attributes(leaf: Any) -> dict[str, Any]:
    slots = [
        name
        for cls in type(leaf).__mro__
        if "__slots__" in vars(cls)
        for name, member in vars(cls).items()
        if isinstance(member, types.MemberDescriptorType) and hasattr(leaf, name)
    ]
    return {**getattr(leaf, "__dict__", {}), **{name: getattr(leaf, name) for name in slots}}


def copy_batch(tree: Tree) -> Tree:
    """A batch that a function may change, as in `batch.pop("labels")`, with no effect on the original."""
    return copy_containers(tree, lambda x: x if x.requires_grad else x.clone())


def copy_containers(tree: Tree, fn: Callable[[Tensor], Any], seen: dict[int, Any] | None = None) -> Tree:
    """`tree` with new lists, tuples and dicts, and `fn` applied to the tensors in them."""
    seen = {} if seen is None else seen
    if isinstance(tree, Tensor):
        return fn(tree)
    if type(tree) is tuple:
        return tuple(copy_containers(item, fn, seen) for item in tree)
    if type(tree) is not list and not isinstance(tree, dict | collections.UserDict):
        return tree
    if id(tree) not in seen:
        duplicate = seen[id(tree)] = copy.copy(tree)
        for key, item in enumerate(tree) if isinstance(tree, list) else tree.items():
            if (new := copy_containers(item, fn, seen)) is not item:
                duplicate[key] = new
    return seen[id(tree)]
