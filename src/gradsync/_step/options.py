"""A transform's options: checked when it is built, and matched to the losses when it runs."""

import functools
import math
import numbers
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor

from gradsync._autodiff.engines import Engine
from gradsync._autodiff.passes import Mask
from gradsync._errors import UsageError, did_you_mean, listing
from gradsync._step.losses import LONE, UNKNOWN, Kinds
from gradsync._transport.world import Group
from gradsync._tree.masks import spread
from gradsync._tree.scalars import Scalar
from gradsync._tree.signature import Signature
from gradsync._tree.structure import Tree, prefixes
from gradsync._values.loss_scale import LossScale

Weights: TypeAlias = Mapping[Any, Scalar] | Sequence[Scalar] | Tensor
Masks: TypeAlias = Mapping[Any, Tree]
Stop: TypeAlias = Mapping[Any, str | Iterable[str]]
Unused: TypeAlias = Literal["zeros", "none"]
_WIRE_DTYPES = (None, torch.bfloat16, torch.float32, torch.float64)


@dataclass(frozen=True, eq=False)
class Options:
    """How to run `fn`, and what to do with its results."""

    call: str
    argnums: int | tuple[int, ...]
    has_aux: bool = False
    has_state: bool = False
    loss_scale: LossScale | Scalar | None = None
    unused: Unused = "zeros"
    sync: bool = True
    group: Group = None
    wire_dtype: torch.dtype | None = None
    engine: Engine = "func"
    compile: bool = False
    per_loss: bool = False
    scale: Scalar = field(init=False)

    def __post_init__(self) -> None:
        for name, allowed in (
            ("unused", ("zeros", "none")),
            ("engine", ("func", "autograd")),
            ("wire_dtype", _WIRE_DTYPES),
        ):
            if getattr(self, name) not in allowed:
                raise UsageError(f"{name} is {getattr(self, name)!r}. Choose from {listing(allowed)}.")
        given = self.loss_scale
        scale = _constant(
            given.value if isinstance(given, LossScale) else 1 if given is None else given, "loss_scale"
        )
        if not isinstance(scale, Tensor) and not 0 < scale < math.inf:
            raise UsageError(f"loss_scale is {scale}. Give a positive number or a gs.LossScale.")
        object.__setattr__(self, "scale", _doubled(scale))

    @property
    def differentiates(self) -> bool:
        return self.argnums != ()

    def kind_of(self, block: str, kinds: Kinds) -> str:
        """The kind of the losses in a block, which is named after its one loss or else after that kind."""
        return kinds[block] if self.per_loss else block


class LossOptions:
    """`weights`, `masks` and `stop`. A name covers all the losses under it, and the longest one wins."""

    def __init__(self, weights: Weights | None = None, masks: Masks | None = None, stop: Stop | None = None):
        self._positions = None
        if isinstance(weights, list | tuple) or getattr(weights, "ndim", 0) == 1:
            weights = dict(enumerate(weights))  # type: ignore[arg-type]
            self._positions = len(weights)
        self.weights = {n: _constant(w, f"weights[{n!r}]") for n, w in _by_name(weights, "weights").items()}
        self.masks = _by_name(masks, "masks")
        self.stop = {name: _tags(tags, name) for name, tags in _by_name(stop, "stop").items()}
        self.stopped = frozenset[str]().union(*self.stop.values())
        self._spread: tuple[Signature, dict[str, Mask]] | None = None

    def weight(self, name: str) -> Scalar:
        return _doubled(self._given_weight(name))

    def is_metric(self, name: str) -> bool:
        weight = self._given_weight(name)
        return not isinstance(weight, Tensor) and weight == 0

    def _given_weight(self, name: str) -> Scalar:
        if self._positions == 1 and name == LONE:
            name = "0"
        return next((self.weights[above] for above in prefixes(name) if above in self.weights), 1.0)

    def stops(self, name: str) -> frozenset[str]:
        return frozenset[str]().union(*(self.stop.get(above, ()) for above in prefixes(name)))

    def mask(self, name: str, params: Signature) -> Mask | None:
        masks = self.spread_masks(params)
        return next((masks[above] for above in prefixes(name) if above in masks), None)

    def spread_masks(self, params: Signature) -> dict[str, Mask]:
        if self._spread is None or self._spread[0] is not params:
            self._spread = params, {name: _spread(mask, name, params) for name, mask in self.masks.items()}
        return self._spread[1]

    def mask_tensors(self, params: Signature) -> dict[str, Tensor]:
        """The mask leaves that are tensors, by the names that messages give them."""
        return {
            f"masks[{name!r}] for {path}": leaf
            for name, mask in sorted(self.spread_masks(params).items())
            for path, leaf in zip(params.names, mask.leaves, strict=True)
            if type(leaf) is not bool and isinstance(leaf, Tensor)
        }

    def check(self, kinds: Kinds) -> None:
        """Raise if an option names no loss. A name under a `None` may yet turn out to exist."""
        if not (self.weights or self.masks or self.stop):
            return
        known = {above for name in kinds for above in prefixes(name)} - {""}
        vacant = {name for name, kind in kinds.items() if kind == UNKNOWN}
        if self._positions is not None and "" not in vacant:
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

    @functools.cached_property
    def constants(self) -> dict[str, Tensor]:
        """The weights that are tensors."""
        return {f"weights[{name!r}]": w for name, w in sorted(self.weights.items()) if isinstance(w, Tensor)}

    def describe(self, params: Signature) -> dict[str, str]:
        """All else that the ranks must agree on, as text."""
        texts = {
            f"weights[{name!r}]": str(w) for name, w in self.weights.items() if not isinstance(w, Tensor)
        }
        texts |= {f"stop[{name!r}]": listing(sorted(tags), 64) for name, tags in self.stop.items()}
        return texts | {f"masks[{name!r}]": mask.text for name, mask in self.spread_masks(params).items()}


def _by_name(option: Any, what: str) -> dict[str, Any]:
    if option is None:
        return {}
    if not isinstance(option, Mapping):
        raise UsageError(
            f"{what} is a {type(option).__name__}. Give a dict by loss: `{what}={{'loss': ...}}`."
        )
    return {str(name): value for name, value in option.items()}


def _constant(value: Any, what: str) -> Scalar:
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


def _doubled(constant: Scalar) -> Scalar:
    """A float32 tensor would round every Python number that it is multiplied by."""
    return constant.double() if isinstance(constant, Tensor) else constant


def _tags(tags: Any, name: str) -> frozenset[str]:
    given = list(tags) if isinstance(tags, list | tuple | set | frozenset) else [tags]
    if not all(isinstance(tag, str) for tag in given):
        raise UsageError(
            f"stop[{name!r}] is {tags!r}. Give the name from `gs.tag(x, name)`, or a list of them."
        )
    return frozenset(given)


def _spread(mask: Tree, name: str, params: Signature) -> Mask:
    every = spread(mask, params.paths, params.grad_specs, f"masks[{name!r}]")
    leaves = [every[index] for index in params.inexact]
    kept = [leaf_name for leaf_name, leaf in zip(params.names, leaves, strict=True) if leaf is not False]
    code = zlib.crc32(repr([None if isinstance(leaf, Tensor) else leaf for leaf in leaves]).encode())
    key = tuple(("tensor", id(leaf)) if isinstance(leaf, Tensor) else leaf for leaf in leaves)
    shown = ", ".join(kept[:3]) + ", ..." * (len(kept) > 3)
    return Mask(leaves, key, f"mask {code:08x}, keeping {len(kept)} of {len(leaves)} leaves ({shown})")
