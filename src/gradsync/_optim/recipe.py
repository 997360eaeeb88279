"""What one optimizer step works on: a recipe for the optimizer, and the leaves."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from gradsync._errors import UsageError


@dataclasses.dataclass(slots=True)
class Leaf:
    """One parameter. A step points `param` and `state` at its results, and writes no dict of the caller's."""

    path: str
    param: Tensor
    grad: Any
    """A tensor, or `None` for a parameter that is not to move."""
    state: dict[str, Any]
    group: int
    is_owned: bool = False
    """Whether `param` is a module's own, which is updated in place even if nothing is donated."""


class Recipe(NamedTuple):
    """How to build the optimizer for one step."""

    cls: type[Optimizer]
    hyper: Mapping[str, Any]
    """The arguments of `gs.optimizer`."""
    step_hyper: Mapping[str, Any]
    """What `opt.step` puts in their place."""
    overrides: list[dict[str, Any]]
    """Each group's own values, which come before both."""
    lr_scale: float | Tensor

    def setting(self, group: int, name: str) -> Any:
        """What the user chose for the hyperparameter `name` in `group`; `None` if nothing."""
        return self.overrides[group].get(name, self.step_hyper.get(name, self.hyper.get(name)))

    def scale_rate(self, group: dict[str, Any]) -> None:
        """Multiply the learning rate of one of torch's parameter groups by `lr_scale`."""
        if isinstance(self.lr_scale, Tensor) or self.lr_scale != 1:
            group["lr"] = group["lr"] * self.lr_scale


def build(cls: type[Optimizer], groups: list[dict[str, Any]], hyper: Mapping[str, Any]) -> Optimizer:
    """An instance of `cls`."""
    try:
        return cls(groups, **hyper)
    except (ValueError, RuntimeError, TypeError, AttributeError) as error:
        raise UsageError(f"{cls.__name__} refused its arguments: {error}") from error
