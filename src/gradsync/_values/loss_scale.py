"""A dynamic loss scale for float16 training, as a value."""

import dataclasses
import math
import numbers
from typing import Any

import optree
import torch
from torch import Tensor

from gradsync._errors import UsageError
from gradsync._tree.structure import NAMESPACE

_FLOAT32 = torch.finfo(torch.float32)


@dataclasses.dataclass(frozen=True, init=False, eq=False)
class LossScale:
    """A factor for the losses that keeps float16 gradients from underflowing, and adapts as they change.

    Pass it to a transform as `loss_scale=`. It is immutable, it is a pytree, and it loads with
    `torch.load(weights_only=True)`. It moves as `torch.amp.GradScaler` does,

        value * backoff_factor    after a step whose gradients are not all finite
        value * growth_factor     after `growth_interval` finite steps in a row

    except that it stays where it is rather than become zero or infinite.

    Args:
        value: The first scale: a number, or a 0-d tensor whose device the scale then starts on.
        growth_interval: How many finite steps in a row make it grow.
        growth_factor: More than 1.
        backoff_factor: Between 0 and 1.

    Attributes:
        value: The scale, a 0-d float32 tensor.
        streak: The finite steps since the last overflow or growth, a 0-d int32 tensor.

    Example:
        ```python
        scale = gs.LossScale(1024.0)
        grads = {"w": torch.tensor([1.0, float("inf")])}
        scale = scale.update(gs.all_finite(grads))
        assert scale.value == 512
        ```

    Micikevicius et al., "Mixed Precision Training", 2018, arXiv:1710.03740.
    """

    value: Tensor
    streak: Tensor
    growth_interval: int
    growth_factor: float
    backoff_factor: float

    def __init__(
        self,
        value: float | Tensor = 2.0**16,
        *,
        growth_interval: int = 2000,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
    ) -> None:
        if isinstance(value, Tensor) and value.ndim == 0:
            value = value.detach().to(torch.float32, copy=True)
        elif isinstance(value, numbers.Real) and _FLOAT32.tiny <= float(value) <= _FLOAT32.max:
            value = torch.full((), float(value), dtype=torch.float32)
        else:
            raise UsageError(f"The loss scale is {value!r}. Use a positive float32 number, such as 2.0**16.")
        if not isinstance(growth_interval, int) or growth_interval < 1:
            raise UsageError(f"growth_interval is {growth_interval!r}. Use a number of steps, 1 or more.")
        if not 1 < growth_factor < math.inf:
            raise UsageError(f"growth_factor is {growth_factor!r}. Use a number above 1.")
        if not 0 < backoff_factor < 1:
            raise UsageError(f"backoff_factor is {backoff_factor!r}. Use a number between 0 and 1.")
        vars(self).update(
            value=value,
            streak=torch.zeros_like(value, dtype=torch.int32),
            growth_interval=growth_interval,
            growth_factor=float(growth_factor),
            backoff_factor=float(backoff_factor),
        )

    def update(self, finite: bool | Tensor) -> "LossScale":
        """The scale for the next step. Nothing is read on the host.

        Args:
            finite: Whether this step's gradients were all finite: `gs.all_finite(grads)`.

        Returns:
            A new scale, on the accelerator if `finite` or this scale is on one.
        """
        if isinstance(finite, bool):
            finite = torch.full_like(self.value, finite, dtype=torch.bool)
        if not isinstance(finite, Tensor) or finite.ndim or finite.dtype != torch.bool:
            raise UsageError(f"LossScale.update takes one bool, not {finite!r}. Pass `gs.all_finite(grads)`.")
        device = self.value.device if finite.is_cpu else finite.device
        finite, value, streak = (x.to(device, non_blocking=True) for x in (finite, self.value, self.streak))

        streak = torch.where(finite, streak + 1, 0)
        grows = streak >= self.growth_interval
        moved = torch.where(finite, value * self.growth_factor, value * self.backoff_factor)
        moves = (grows | ~finite) & (moved >= _FLOAT32.tiny) & moved.isfinite()
        _, settings = _flatten(self)
        return _unflatten(settings, (torch.where(moves, moved, value), torch.where(grows, 0, streak)))


_LEAVES = ("value", "streak")
_SETTINGS = ("growth_interval", "growth_factor", "backoff_factor")


def _flatten(scale: Any) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    return (scale.value, scale.streak), tuple(getattr(scale, name) for name in _SETTINGS)


def _unflatten(settings: Any, leaves: Any) -> LossScale:
    scale = object.__new__(LossScale)
    for name, value in zip(_LEAVES + _SETTINGS, (*leaves, *settings), strict=True):
        object.__setattr__(scale, name, value)
    return scale


optree.register_pytree_node(
    LossScale,  # type: ignore[arg-type]
    lambda scale: (*_flatten(scale), _LEAVES),
    _unflatten,  # type: ignore[arg-type]
    path_entry_type=optree.GetAttrEntry,
    namespace=NAMESPACE,
)
# Checkpoints name the class and its fields, so they hold its public name, and no field may be renamed.
LossScale.__module__ = "gradsync"
torch.serialization.add_safe_globals([LossScale])
