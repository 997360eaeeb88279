"""A transform's options, checked when it is built."""

import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

import torch

from gradsync._errors import UsageError, listing
from gradsync._step.arguments.local import checked_globs
from gradsync._step.arguments.loss_options import LossOptions, checked_constant
from gradsync._step.state.rules import Rules, checked_rules
from gradsync._transport.world import Group
from gradsync._tree.scalars import Scalar
from gradsync._values.loss_scale import LossScale

Unused: TypeAlias = Literal["zeros", "none"] | None
EngineChoice: TypeAlias = Literal["auto", "func", "autograd"]
_CHOICES = {
    "unused": (None, "zeros", "none"),
    "engine": ("auto", "func", "autograd"),
    "wire_dtype": (None, torch.bfloat16, torch.float32, torch.float64),
    "overlap": (False, True),
}


@dataclass(frozen=True, eq=False)
class Options:
    """How to run `fn`, and what to do with its results. `gs.value_and_grad` documents them."""

    call: str
    """The public function, as messages name it."""
    argnums: int | tuple[int, ...]
    has_aux: bool = False
    has_state: bool = False
    reduce_state: Mapping[str, str] | None = None
    loss_scale: LossScale | Scalar | None = None
    unused: Unused = None
    sync: bool = True
    group: Group = None
    wire_dtype: torch.dtype | None = None
    overlap: bool = False
    engine: EngineChoice = "auto"
    compile: bool = False
    local: str | Sequence[str] | None = None
    per_loss: bool = False
    """Whether each loss's gradient is a row of its own, as in a Jacobian."""
    scale: Scalar = field(init=False)
    has_scale: bool = field(init=False)
    """Dynamo can read this without making a constant of the scale."""
    state_rules: Rules = field(init=False)
    local_globs: tuple[str, ...] = field(init=False)

    def __post_init__(self) -> None:
        for name, allowed in _CHOICES.items():
            if getattr(self, name) not in allowed:
                raise UsageError(f"{name} is {getattr(self, name)!r}. Choose from {listing(allowed)}.")
        given = self.loss_scale.value if isinstance(self.loss_scale, LossScale) else self.loss_scale
        scale = checked_constant(1 if given is None else given, "loss_scale")
        if not isinstance(scale, torch.Tensor) and not 0 < scale < math.inf:
            raise UsageError(f"loss_scale is {scale}. Give a positive number or a gs.LossScale.")
        object.__setattr__(self, "scale", scale)
        object.__setattr__(self, "has_scale", given is not None)
        object.__setattr__(self, "state_rules", checked_rules(self.reduce_state))
        object.__setattr__(self, "local_globs", checked_globs(self.local))

    @property
    def differentiates(self) -> bool:
        return self.argnums != ()

    @functools.cached_property
    def cache_key(self) -> Hashable:
        """All that a plan depends on. The loss scale and the group are inputs of each call."""
        flags = self.has_aux, self.has_state, self.sync, self.overlap, self.compile, self.per_loss
        return self.call, self.argnums, flags, self.unused, self.wire_dtype, self.engine, self.local_globs


class StepConfig(NamedTuple):
    """A function, with all that was said about how to differentiate it."""

    fn: Callable[..., Any]
    options: Options
    loss_options: LossOptions
