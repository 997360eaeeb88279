"""Taking a tree apart, one level at a time, into the entries that a save holds.

An entry is a dense tensor or a plain value. A module, or any object with `state_dict` and `load_state_dict`,
stands for its `state_dict()`. An entry is known by its dotted path, however that is divided among containers,
so a module and the dict of `gs.functional` have the same entries.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias, TypeGuard

import optree
import torch
from torch import Tensor, nn

from gradsync._errors import UsageError
from gradsync._tree.structure import NAMESPACE, Structure

Path: TypeAlias = tuple[Any, ...]
"""The keys that lead from the root of a tree to a node."""


class Parts(NamedTuple):
    """The children of a container by key, and the function that makes such a container of other children."""

    children: dict[Any, Any]
    rebuild: Callable[[Iterable[Any]], Any]


def dotted(path: Path) -> str:
    """The name of an entry, as `torch.distributed.checkpoint` spells it."""
    return ".".join(map(str, path))


def name_entry(path: Path) -> str:
    return repr(dotted(path)) if path else "the whole tree"


def is_dense(node: Any) -> TypeGuard[Tensor]:
    """Whether `node` is a tensor that can be stored in chunks. Any other is stored as a plain value."""
    return isinstance(node, Tensor) and node.layout == torch.strided and not node.is_quantized


def is_stateful(node: Any) -> bool:
    return not isinstance(node, type) and hasattr(node, "state_dict") and hasattr(node, "load_state_dict")


def state_of(node: Any, path: Path) -> Mapping[Any, Any]:
    """The `state_dict()` of a stateful node. That of a module holds the module's very tensors."""
    if not isinstance(node, nn.Module):
        state: Mapping[Any, Any] = node.state_dict()
        return state
    state = node.state_dict(keep_vars=True)
    if lazy := [name for name, x in state.items() if nn.parameter.is_lazy(x)]:
        raise UsageError(
            f"{name_entry((*path, lazy[0]))} is lazy and has no shape yet. Call the model first."
        )
    return state


def parts_of(node: Any) -> Parts | None:
    """`None` if `node` is one entry, as a list of numbers is."""
    if isinstance(node, Tensor | torch.Size) or _is_plain(node):
        return None
    children, spec = optree.tree_flatten(
        node, lambda x: x is not node, none_is_leaf=True, namespace=NAMESPACE
    )
    if not spec.is_leaf():
        keys = [getattr(step, "field", step.entry) for [step] in spec.accessors()]
        return Parts(dict(zip(keys, children, strict=True)), spec.unflatten)
    if not isinstance(node, Mapping):
        return None
    items = Structure(optree.tree_structure(dict.fromkeys(node, 0), namespace=NAMESPACE))  # type: ignore[arg-type]
    return Parts(dict(node), Structure(spec, ((0, type(node), items),)).unflatten)


def _is_plain(node: Any) -> bool:
    if type(node) in (list, tuple):
        return all(map(_is_plain, node))
    return node is None or isinstance(node, int | float | str)
