"""Checks on an optimizer class and its hyperparameters."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch.optim import Optimizer, SparseAdam

from gradsync._errors import UsageError, did_you_mean, listing
from gradsync._optim.recipe import build
from gradsync._optim.torch_state import is_builtin


def check_class(cls: object) -> None:
    """Raise unless `cls` is an optimizer class that can step on given, dense gradients."""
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
    names = argument_names(cls)
    if names is not None and (unknown := [name for name in hyper if name not in names]):
        raise UsageError(
            f"{cls.__name__} has no hyperparameter {unknown[0]!r}. It has {listing(names, 16)}."
            + did_you_mean(unknown[0], names)
        )
    if hyper.get("differentiable"):
        raise UsageError("The results of opt.step hold no graph, so leave out differentiable=True.")
    if is_builtin(cls):
        build(cls, [{"params": [torch.empty(1, 1)]}], hyper)


@functools.lru_cache(maxsize=64)
def argument_names(cls: type) -> list[str] | None:
    """The hyperparameters of `cls`; `None` if it takes any."""
    _, *arguments = inspect.signature(cls).parameters.values()
    takes_any = any(argument.kind is argument.VAR_KEYWORD for argument in arguments)
    return None if takes_any else [argument.name for argument in arguments]
