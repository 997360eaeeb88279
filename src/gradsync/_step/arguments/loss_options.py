"""`weights`, `masks` and `stop`: checked when a transform is built, and matched to its losses later."""

import numbers
import zlib
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor

from gradsync._collectives.shards import holds_distributed
from gradsync._errors import UsageError, did_you_mean, listing
from gradsync._step.losses.parse import ALL_ABSENT, LONE, UNKNOWN, Kinds
from gradsync._tree.masks import MaskLeaf, spread
from gradsync._tree.scalars import Scalar, is_known_zero
from gradsync._tree.signature import Signature
from gradsync._tree.structure import Tree, prefixes

Weights: TypeAlias = Mapping[Any, Scalar] | Sequence[Scalar] | Tensor
Masks: TypeAlias = Mapping[Any, Tree]
Stop: TypeAlias = Mapping[Any, str | Iterable[str]]


class Mask(NamedTuple):
    """A mask with an entry for each input."""

    leaves: Sequence[MaskLeaf]
    key: Hashable
    """The same entries, with each tensor replaced by its number. Masks with equal keys share a pass."""


class LossOptions:
    """The options that are given by loss. A name covers all the losses under it.

    For weights and masks the longest name wins. Stops add up.
    """

    def __init__(self, weights: Weights | None = None, masks: Masks | None = None, stop: Stop | None = None):
        self._positions = None
        if isinstance(weights, list | tuple) or getattr(weights, "ndim", 0) == 1:
            weights = dict(enumerate(weights))  # type: ignore[arg-type]
            self._positions = len(weights)
        named = _by_name(weights, "weights")
        self.weights = {name: checked_constant(w, f"weights[{name!r}]") for name, w in named.items()}
        self.masks = _by_name(masks, "masks")
        self.stop = {name: _tags(tags, name) for name, tags in _by_name(stop, "stop").items()}
        self.stopped = frozenset([tag for tags in self.stop.values() for tag in tags])
        self._bound: BoundOptions | None = None

    def weight(self, name: str) -> Scalar:
        if not self.weights:
            return 1.0
        if self._positions == 1 and name == LONE:
            name = "0"
        return next((self.weights[above] for above in prefixes(name) if above in self.weights), 1.0)

    def as_given_weights(self) -> Weights:
        return self.weights if self._positions is None else list(self.weights.values())

    def is_metric(self, name: str) -> bool:
        weight = self.weight(name)
        return is_known_zero(weight)

    def stops(self, name: str) -> frozenset[str]:
        return frozenset[str]().union(*(self.stop.get(above, ()) for above in prefixes(name)))

    def stopped_by(self, names: Iterable[str]) -> frozenset[str]:
        return frozenset[str]().union(*map(self.stops, names)) if self.stop else frozenset()

    def bound_to(self, params: Signature) -> "BoundOptions":
        if self._bound is None or self._bound.params is not params:
            self._bound = BoundOptions(self, params)
        return self._bound

    def check(self, kinds: Kinds) -> None:
        """Raise if an option names no loss. A name under a `None` may yet turn out to exist."""
        if not (self.weights or self.masks or self.stop):
            return
        known = {above for name in kinds for above in prefixes(name)} - {""}
        vacant = {name for name, kind in kinds.items() if kind == UNKNOWN}
        if self._positions is not None and ALL_ABSENT not in vacant:
            tops = {"0"} if kinds.keys() == {LONE} else {name.split(".")[0] for name in kinds}
            if tops != self.weights.keys():
                raise UsageError(
                    f"weights is a sequence of {self._positions}, but fn returned {listing(kinds)}. Give one "
                    "weight for each item of a tuple or list of losses, or a dict of weights by name."
                )
        named = {
            "weights": self.weights if self._positions is None else {},
            "masks": self.masks,
            "stop": self.stop,
        }
        for option, names in named.items():
            for name in names:
                if name not in known and not vacant.intersection(prefixes(name)):
                    raise UsageError(
                        f"{option} names the loss {name!r}, but fn returned {listing(kinds)}."
                        + (did_you_mean(name, known) or f" The keys of {option} are names of losses.")
                    )


class BoundOptions:
    """`LossOptions`, with the masks spread over the inputs of one tree of parameters."""

    def __init__(self, options: LossOptions, params: Signature) -> None:
        self.options, self.params = options, params
        self.mask_tensors: dict[str, Tensor] = {}
        """The mask leaves that are tensors, by the names that messages give them."""
        self._masks: dict[str, Mask] = {}
        numbers: dict[int, int] = {}
        for name, tree in sorted(options.masks.items()):
            if holds_distributed(tree):  # Gradients are masked while they are still whole.
                raise UsageError(f"masks[{name!r}] holds a DTensor. Pass the mask through `gs.replicate`.")
            every = spread(tree, params.paths, params.grad_specs, f"masks[{name!r}]")
            leaves = [every[index] for index in params.inexact]
            key: list[Hashable] = list(leaves)
            for index, leaf in enumerate(leaves):
                if isinstance(leaf, Tensor):
                    self.mask_tensors[f"masks[{name!r}] for {params.names[index]}"] = leaf
                    key[index] = "tensor", numbers.setdefault(id(leaf), len(numbers))
            self._masks[name] = Mask(leaves, tuple(key))

        # A weight other than 0 changes the plan only where it overrides a 0 above it.
        zeros = tuple(name for name in options.weights if options.is_metric(name))
        overrides = tuple(n for n in options.weights if n.startswith(tuple(f"{zero}." for zero in zeros)))
        masks = tuple((name, mask.key) for name, mask in self._masks.items())
        self.cache_key = masks, zeros, overrides, tuple(options.stop.items()), options.is_metric(LONE)
        """All that a plan depends on. It holds no tensor, and no weight."""

        weights = {f"weights[{name!r}]": weight for name, weight in sorted(options.weights.items())}
        self.weight_tensors = {name: w for name, w in weights.items() if isinstance(w, Tensor)}
        self.texts = {name: str(w) for name, w in weights.items() if not isinstance(w, Tensor)}
        """The options that are not tensors, as the ranks compare them."""
        self.texts |= {f"stop[{name!r}]": listing(sorted(tags), 64) for name, tags in options.stop.items()}
        self.texts |= {f"masks[{name!r}]": _describe(mask, params) for name, mask in self._masks.items()}

    def mask(self, name: str) -> Mask | None:
        """The mask of the loss called `name`."""
        return next((self._masks[above] for above in prefixes(name) if above in self._masks), None)


def _describe(mask: Mask, params: Signature) -> str:
    kept = [name for name, leaf in zip(params.names, mask.leaves, strict=True) if leaf is not False]
    code = zlib.crc32(repr([None if isinstance(leaf, Tensor) else leaf for leaf in mask.leaves]).encode())
    shown = ", ".join(kept if len(kept) <= 3 else [*kept[:3], "..."])
    return f"mask {code:08x}, keeping {len(kept)} of {len(mask.leaves)} leaves ({shown})"


def _by_name(option: Any, what: str) -> dict[str, Any]:
    if option is None:
        return {}
    if not isinstance(option, Mapping):
        raise UsageError(
            f"{what} is a {type(option).__name__}. Give a dict by loss: `{what}={{'loss': ...}}`."
        )
    return {str(name): value for name, value in option.items()}


def checked_constant(value: Any, what: str) -> Scalar:
    if isinstance(value, numbers.Real):
        return float(value)
    if not isinstance(value, Tensor) or value.ndim or value.is_complex():
        found = f"{value.dtype} of shape {list(value.shape)}" if isinstance(value, Tensor) else repr(value)
        raise UsageError(f"{what} is {found}. Give a real number or a 0-d tensor.")
    if value.requires_grad:
        raise UsageError(
            f"{what} requires grad, but it is a constant and would get none. Detach it, or make it a "
            "parameter and multiply by it inside fn."
        )
    return value


def _tags(tags: Any, name: str) -> frozenset[str]:
    given = list(tags) if isinstance(tags, list | tuple | set | frozenset) else [tags]
    if not all(isinstance(tag, str) for tag in given):
        raise UsageError(
            f"stop[{name!r}] is {tags!r}. Give the name from `gs.tag(x, name)`, or a list of them."
        )
    return frozenset(given)
