"""What a save holds, whatever its format: containers, plain values, and tensors that are not read yet."""

import collections
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from gradsync._errors import UsageError
from gradsync._saving.parts import Path, is_dense, name_entry, parts_of
from gradsync._tree.distributed import is_distributed


@dataclass(eq=False)
class StoredTensor:
    shape: torch.Size
    dtype: torch.dtype
    read: Callable[[Tensor, int], None]
    """Fills a tensor with as many rows as it has, from this first row on."""
    was_distributed: bool = False
    was_on_cpu: bool = False
    strides: tuple[int, ...] | None = None
    """A kernel's rounding may depend on them."""


@dataclass(eq=False)
class StoredValue:
    value: Any
    error: UsageError | None = None
    """Why it could not be read. That matters only if it is asked for."""


@dataclass(eq=False)
class StoredContainer:
    kind: tuple[Any, ...]
    """From `kind_of`."""
    children: dict[Any, "Stored"]


Stored: TypeAlias = StoredTensor | StoredValue | StoredContainer


class Source(NamedTuple):
    """A save that is open for reading."""

    tree: Stored
    identity: str
    """The same on ranks that have opened the same save."""


_FACTORIES = {cls.__name__: cls for cls in (dict, list, set, int, float)}
_BUILDERS: dict[str, Callable[..., Any]] = {
    "dict": dict,
    "OrderedDict": collections.OrderedDict,
    "defaultdict": lambda items, factory: collections.defaultdict(_FACTORIES.get(factory), items),
    "list": lambda items: list(items.values()),
    "tuple": lambda items: tuple(items.values()),
    "deque": lambda items, maxlen: collections.deque(items.values(), maxlen),
}


def kind_of(container: Any) -> tuple[Any, ...]:
    """The name of the class of `container`, and its settings, as plain values."""
    if type(container) is collections.deque:
        return "deque", container.maxlen
    if type(container) is collections.defaultdict:
        return "defaultdict", getattr(container.default_factory, "__name__", None)
    return (type(container).__name__,)


def builder_of(kind: tuple[Any, ...], path: Path) -> Callable[[dict[Any, Any]], Any]:
    """The function that makes a container of this kind from its children."""
    name, *settings = kind
    if name not in _BUILDERS:
        raise UsageError(f"The save has a {name} for {name_entry(path)}. Put one in that place in `like`.")
    return lambda children: _BUILDERS[name](children, *settings)


def from_memory(node: Any) -> Stored:
    """A tree that was pickled whole."""
    if is_distributed(node):
        advice = "so it has only one rank's rows. Load the rest with `strict=False`."
        return StoredValue(None, UsageError(f"The save holds a DTensor that was pickled, {advice}"))
    if is_dense(node):

        def read(out: Tensor, start: int) -> None:
            out.copy_(node[start : start + len(out)] if node.ndim else node)

        return StoredTensor(node.shape, node.dtype, read, was_on_cpu=not node.ndim)
    if parts := parts_of(node):
        return StoredContainer(kind_of(node), {key: from_memory(x) for key, x in parts.children.items()})
    return StoredValue(node)


def walk(node: Stored, path: Path = ()) -> Iterator[tuple[Path, Stored]]:
    """`node` and all beneath it."""
    yield path, node
    if isinstance(node, StoredContainer):
        for key, child in node.children.items():
            yield from walk(child, (*path, key))
