"""What one optimizer step works on: a recipe for the optimizer, and the leaves."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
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
    is_aliased: bool = False
    """Whether another parameter of a module shares its memory, so that their updates must come in turn."""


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
    precise: bool
    """Whether 16-bit parameters are stepped in float32."""
    defaults: Mapping[str, Any]
    """Every hyperparameter's default, for one of torch's own classes."""

    def needs_master(self, param: Tensor) -> bool:
        """Whether the state of `param` holds a master weight. See [Note: Master weights]."""
        return self.precise and param.dtype in (torch.bfloat16, torch.float16)

    def state_dtype(self, param: Tensor) -> torch.dtype:
        return torch.float32 if self.needs_master(param) else param.dtype

    def settings(self, group: int) -> dict[str, Any]:
        """All hyperparameters of `group` for this step, for one of torch's own classes."""
        shared = {**self.defaults, **self.hyper, **self.step_hyper}
        settings = {**shared, **self.overrides[group]}
        if "initial_accumulator_value" in shared:  # Adagrad ignores a group's own.
            settings["initial_accumulator_value"] = shared["initial_accumulator_value"]
        self.scale_rate(settings)
        return settings

    def setting(self, group: int, name: str) -> Any:
        """What the user chose for the hyperparameter `name` in `group`; `None` if nothing."""
        return self.overrides[group].get(name, self.step_hyper.get(name, self.hyper.get(name)))

    def scale_rate(self, group: dict[str, Any]) -> None:
        """Multiply the learning rate of one of torch's parameter groups by `lr_scale`."""
        if isinstance(self.lr_scale, Tensor) or self.lr_scale != 1:
            group["lr"] = group["lr"] * self.lr_scale


def is_on(setting: Any) -> bool:
    """Whether a hyperparameter such as `momentum` takes part. A tensor does, and is not read."""
    return isinstance(setting, Tensor) or bool(setting)


def build(cls: type[Optimizer], groups: list[dict[str, Any]], hyper: Mapping[str, Any]) -> Optimizer:
    """An instance of `cls`."""
    try:
        return cls(groups, **hyper)
    except (ValueError, RuntimeError, TypeError, AttributeError) as error:
        raise UsageError(f"{cls.__name__} refused its arguments: {error}") from error
