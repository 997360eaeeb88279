"""Walking a tree in steps that dynamo can follow, which `flatten` is not.

A node of a graph takes only dicts, lists and tuples, and returns only a list of tensors. So `plain` makes its
arguments, and `refilled` puts its results back into the containers that the caller had.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

from torch import SymFloat, SymInt, Tensor, nn

from gradsync._tree.structure import Tree, flatten, join

MODULE = "<module>"
"""In a plain tree, a module is a dict with this one key, which holds its trainable parameters."""
UNKNOWN = "<unknown>"
"""What a plain tree has in place of anything that cannot go into a node."""
_NUMBERS = (int, float, SymInt, SymFloat)
_LEAVES = (Tensor, nn.Parameter, nn.Buffer, float, int, bool, str, type(None))


def plain(tree: Tree) -> Tree:
    """`tree` with the same paths, in dicts, lists and tuples."""
    kind = type(tree)
    if kind in _LEAVES:
        return tree
    if kind in (dict, OrderedDict):
        return {key: x if type(x) is Tensor else plain(x) for key, x in tree.items()}
    if kind in (list, tuple):
        return kind([plain(x) for x in tree])
    if isinstance(tree, tuple) and hasattr(tree, "_fields"):
        return {name: plain(getattr(tree, name)) for name in tree._fields}
    if isinstance(tree, nn.Module):
        return {MODULE: {name: plain(x) for name, x in tree.named_parameters() if x.requires_grad}}
    return UNKNOWN


def mapped(change: Callable[[Any], Any], tree: Tree) -> Tree:
    """`tree` with `change` applied to all that is not a dict, a list or a tuple."""
    kind: Any = type(tree)
    if kind in (dict, OrderedDict):
        items = {key: mapped(change, x) for key, x in tree.items()}
        return items if kind is dict else OrderedDict(items)
    if kind in (list, tuple):
        return kind([mapped(change, x) for x in tree])
    if isinstance(tree, tuple) and hasattr(tree, "_fields"):
        return kind(*[mapped(change, x) for x in tree])
    return change(tree)


def leaves_by_path(tree: Tree, path: str = "") -> dict[str, Any]:
    """The leaves of a plain tree, in the order of `mapped`. A module stands for its parameters."""
    if isinstance(tree, dict):
        items = tree[MODULE].items() if MODULE in tree else tree.items()
    elif isinstance(tree, list | tuple):
        items = enumerate(tree)
    else:
        return {path: tree}
    return {at: leaf for key, x in items for at, leaf in leaves_by_path(x, join(path, key)).items()}


def thawed(tree: Tree) -> Tree:
    """A plain tree as a node gets it, with ordinary dicts and lists in place of FX's immutable ones."""
    if isinstance(tree, dict):
        return {key: thawed(x) for key, x in tree.items()}
    return [thawed(x) for x in tree] if isinstance(tree, list | tuple) else tree


def is_known(tree: Tree) -> bool:
    """Whether all of a tree went into its plain form."""
    return not any(isinstance(x, str) and x == UNKNOWN for x in flatten(tree)[0])


def tensors_in(tree: Tree, like: Tree, with_numbers: bool = False) -> list[Tensor]:
    """What `tree` has where the plain tree `like` has tensors, in the order that `refilled` needs."""
    if isinstance(like, Tensor) or (with_numbers and isinstance(like, _NUMBERS)):
        return [tree]
    if isinstance(like, dict) and MODULE not in like:
        return [x for key in like for x in tensors_in(tree[key], like[key], with_numbers)]
    if isinstance(like, list | tuple):
        return [x for pair in zip(tree, like, strict=True) for x in tensors_in(*pair, with_numbers)]
    return []


def refilled(tree: Tree, tensors: Iterator[Tensor], with_numbers: bool = False) -> Tree:
    """`tree` with the next of `tensors` in place of each of its own. A module stays as it is."""
    kind: Any = type(tree)
    if isinstance(tree, Tensor) or (with_numbers and isinstance(tree, (int, float))):
        return next(tensors)
    if kind in (dict, OrderedDict):
        items = {
            key: next(tensors) if type(x) is Tensor else refilled(x, tensors, with_numbers)
            for key, x in tree.items()
        }
        return items if kind is dict else OrderedDict(items)
    if kind in (list, tuple):
        return kind([refilled(x, tensors, with_numbers) for x in tree])
    if isinstance(tree, tuple):
        return kind(*[refilled(x, tensors, with_numbers) for x in tree])
    return tree
