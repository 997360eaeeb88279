"""The losses that `fn` returns: their names, their kinds, and the counts that they are divided by.

A loss's *kind* says which count it is a mean over. All plain losses are of one kind, and so are all the
losses inside one `gs.Mean`.
"""

import numbers
from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor

from gradsync._errors import UsageError
from gradsync._tree.scalars import Scalar, is_known_zero
from gradsync._tree.structure import Structure, Tree, flatten, join, path_order, prefixes
from gradsync._values.mean import Mean, as_given, checked_count

Kinds: TypeAlias = Mapping[str, str]
"""Each loss's kind, by name. The texts appear in errors."""
PLAIN = "a plain loss"
UNKNOWN = "None"
"""A `None` stands for whatever the other pieces and ranks have in its place, even a whole nest of losses."""
LONE = "loss"
"""The name of a loss that `fn` returns by itself."""
ALL_ABSENT = ""
"""The name of a `None` that `fn` returns by itself. It is the empty path, which is above every name."""


class Losses(NamedTuple):
    """What one call of `fn` returned."""

    structure: Structure
    values: dict[str, Scalar | None]
    kinds: Kinds
    counts: dict[str, Scalar]
    """How many things this piece has of each kind."""
    summed: frozenset[str]
    """The kinds whose values are totals. The others' are means already."""

    def map(self, fn: Callable[[Tensor], Scalar]) -> "Losses":
        """With `fn` applied to each tensor among the values and the counts."""
        values = {name: fn(x) if isinstance(x, Tensor) else x for name, x in self.values.items()}
        counts = {kind: fn(x) if isinstance(x, Tensor) else x for kind, x in self.counts.items()}
        return Losses(self.structure, values, self.kinds, counts, self.summed)

    def counts_nothing(self, kind: str) -> bool:
        """Whether the host knows that this piece has nothing of `kind`."""
        return is_known_zero(self.counts.get(kind, 0))


class ResultShape(NamedTuple):
    """The losses of a finished call, which a later one falls back on where it has none."""

    kinds: Kinds
    structure: Structure | None


def parse(losses: Tree, weight: int) -> Losses:
    """Read a nest of losses from a piece of this `weight`."""
    leaves, structure = flatten(losses)
    counts: dict[str, Scalar] = {PLAIN: weight}
    kinds, summed, inner = [], set(), list(leaves)
    for index, (path, leaf) in enumerate(zip(structure.paths, leaves, strict=True)):
        if isinstance(leaf, Mean):
            kind, amount = _counted_at(path or LONE), checked_count(leaf, path or LONE)
            inner[index], is_total = as_given(leaf)
            counts[kind] = amount
            if is_total:
                summed.add(kind)
            if isinstance(inner[index], numbers.Real) and is_known_zero(amount):
                inner[index], kind = None, UNKNOWN  # gs.Mean(0, 0) may stand for a nest too.
            size = 1 if isinstance(inner[index], Tensor) else flatten(inner[index])[1].size
            kinds += [kind] * size
        else:
            kinds.append(UNKNOWN if leaf is None else PLAIN)
    leaves = inner
    if len(counts) > 1 and not all(isinstance(leaf, Tensor) for leaf in inner):  # A gs.Mean may hold a nest.
        leaves, structure = flatten(structure.unflatten(inner))
    names = [
        path or (ALL_ABSENT if kind == UNKNOWN else LONE)
        for path, kind in zip(structure.paths, kinds, strict=True)
    ]
    values = {name: _scalar(leaf, name) for name, leaf in zip(names, leaves, strict=True)}
    if len(values) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise UsageError(f"fn returned two losses named {twice!r}. Rename one of them.")
    if not values:
        raise UsageError(
            f"fn returned {losses!r}, which holds no loss. Return None for a loss that is absent."
        )
    return Losses(structure, values, _sorted(dict(zip(names, kinds, strict=True))), counts, frozenset(summed))


def _counted_at(name: str) -> str:
    return f"a gs.Mean with the count at {name!r}"


def with_empty_means(kinds: Kinds, counted: Container[str]) -> Kinds:
    """Mark a `gs.Mean(0, 0)` as a Mean again where a peer has a plain loss, so that the ranks raise."""
    return {n: _counted_at(n) if k == PLAIN and _counted_at(n) in counted else k for n, k in kinds.items()}


def _scalar(leaf: Any, name: str) -> Scalar | None:
    if isinstance(leaf, Tensor):
        if leaf.numel() != 1:
            raise UsageError(
                f"The loss {name!r} has shape {list(leaf.shape)}, but a loss is a scalar. Reduce it with "
                "`.mean()`, or return it beside the losses with `has_aux=True`."
            )
        if leaf.is_complex():
            raise UsageError(
                f"The loss {name!r} is {leaf.dtype}, but a loss is real. Take `.real` or `.abs()`."
            )
        return leaf.reshape(()) if leaf.ndim else leaf
    if leaf is None:
        return None
    if isinstance(leaf, numbers.Real):
        return float(leaf)
    if isinstance(leaf, Mean):
        raise UsageError(f"The loss {name!r} is a gs.Mean inside a gs.Mean. Put them side by side.")
    raise UsageError(
        f"The loss {name!r} is a {type(leaf).__name__}, but a loss is a scalar, a gs.Mean or None. "
        "Return anything else beside the losses, with `has_aux=True`."
    )


def _sorted(kinds: Kinds) -> Kinds:
    return {name: kinds[name] for name in sorted(kinds, key=path_order)} if len(kinds) > 1 else kinds


def resolve(mine: Kinds, others: Iterable[Kinds]) -> Kinds:
    """`mine`, with each `None` replaced by what the first of `others` that knows has at or under its name."""
    vacant = {name for name, kind in mine.items() if kind == UNKNOWN}
    found = dict(mine)
    for kinds in others:
        for name, kind in kinds.items():
            if found.get(name, UNKNOWN) == UNKNOWN and vacant.intersection(prefixes(name)):
                found[name] = kind
    nests = {above for name in found for above in prefixes(name)[1:]}
    return _sorted({name: kind for name, kind in found.items() if kind != UNKNOWN or name not in nests})


def structure_for(names: Iterable[str], candidates: Iterable[Structure | None]) -> Structure | None:
    """The first of `candidates` that has exactly these losses."""
    wanted = {name or LONE for name in names}
    return next((s for s in candidates if s is not None and {p or LONE for p in s.paths} == wanted), None)


def rebuild(structure: Structure | None, values: Mapping[str, Tensor]) -> Tree:
    """`values` in the shape of `fn`'s result, or in dicts and tuples if this rank has never seen that."""
    if structure is None:
        return _nest(values, "")
    return structure.unflatten([values[path if path in values else LONE] for path in structure.paths])


def _nest(values: Mapping[str, Tensor], path: str) -> Tree:
    """Dicts and tuples, from dotted names alone."""
    if path in values or values.keys() == {LONE}:
        return values[path if path in values else LONE]
    depth = len(prefixes(path)) - 1
    keys = dict.fromkeys(name.split(".")[depth] for name in values if path in prefixes(name))
    items = {key: _nest(values, join(path, key)) for key in keys}
    return tuple(items.values()) if list(items) == list(map(str, range(len(items)))) else items
