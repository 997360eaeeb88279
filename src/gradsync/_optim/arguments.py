"""Checks on an optimizer class and its hyperparameters."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer, SparseAdam

from gradsync._errors import UsageError, did_you_mean, listing
from gradsync._optim.recipe import build
from gradsync._optim.torch_state import is_builtin
from gradsync._torch.compiler import is_compiling
from gradsync._torch.func import func_level


def check_class(cls: object) -> None:
    """Raise unless `cls` is an optimizer class that can step on given, dense gradients."""
    if torch.compiler.is_dynamo_compiling():  # Dynamo cannot read signatures, and an eager run comes first.
        return
    if isinstance(cls, Optimizer):
        name = type(cls).__name__
        raise UsageError(
            f"gs.optimizer takes a class, not an instance of {name}. Write `gs.optimizer({name}, lr=...)`, "
            "or keep the instance and give it the gradients with `gs.assign_grads`."
        )
    if not (isinstance(cls, type) and issubclass(cls, Optimizer)):
        raise UsageError(f"gs.optimizer takes a class such as `torch.optim.AdamW`, not {cls!r}.")
    if issubclass(cls, SparseAdam):
        raise UsageError("SparseAdam needs sparse gradients, and gradsync's are dense. Use torch.optim.Adam.")
    closure = inspect.signature(cls.step).parameters.get("closure")
    if closure and closure.default is closure.empty:
        raise UsageError(
            f"{cls.__name__} needs a closure, since it evaluates the loss itself. Use it as torch does, "
            "with a closure that calls your transform and then `gs.assign_grads`."
        )


def check_hyper(cls: type, hyper: Mapping[str, Any]) -> None:
    """Raise on a hyperparameter that `cls` lacks, or on a wrong value. torch checks neither in a group."""
    if torch.compiler.is_dynamo_compiling():
        return
    names = argument_names(cls)
    if names is not None and (unknown := [name for name in hyper if name not in names]):
        raise UsageError(
            f"{cls.__name__} has no hyperparameter {unknown[0]!r}. It has {listing(names, 16)}."
            + did_you_mean(unknown[0], names)
        )
    if hyper.get("differentiable"):
        raise UsageError(
            "Leave out differentiable=True. opt.step is differentiable inside a transform, and elsewhere its "
            "results hold no graph."
        )
    if is_builtin(cls):
        build(cls, [{"params": [torch.empty(1, 1)]}], {name: _unread(x) for name, x in hyper.items()})


def _unread(value: Any) -> Any:
    """`value`, with a valid number for each tensor that the host cannot read, or not without waiting."""
    if isinstance(value, tuple | list) and any(isinstance(item, Tensor) for item in value):
        return tuple(map(_unread, value))
    if isinstance(value, Tensor) and value.numel() == 1:
        is_plain = type(value) is Tensor and not (func_level() or is_compiling())
        return float(value.detach()) if is_plain and value.is_cpu else 0.5
    return value


@functools.lru_cache(maxsize=64)
def argument_names(cls: type) -> list[str] | None:
    """The hyperparameters of `cls`; `None` if it takes any."""
    _, *arguments = inspect.signature(cls).parameters.values()
    takes_any = any(argument.kind is argument.VAR_KEYWORD for argument in arguments)
    return None if takes_any else [argument.name for argument in arguments]
