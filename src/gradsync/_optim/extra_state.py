"""Finding what an optimizer remembers outside `self.state[param]`, by comparing snapshots of an instance.

A snapshot covers three kinds of *place*: the instance's attributes, its `state`, and each parameter group.
Values are compared by their pickles, which show a change inside any object, such as a queue or a generator.
"""

import io
import pickle
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from gradsync._errors import UsageError
from gradsync._optim.recipe import Recipe

Key: TypeAlias = tuple[str, Any]
"""A place, and a name in it."""
Entries: TypeAlias = dict[str, dict[Any, Any]]
"""Values by place and name."""

_SCALARS = (type(None), bool, float, str)


class _Summary(NamedTuple):
    """A value at one moment, without the contents of its tensors."""

    content: object
    has_tensor: bool = False
    has_param: bool = False
    """Whether it refers to a parameter, which the next instance will not share."""


class Snapshot:
    """Everything that an instance holds, other than its parameters."""

    def __init__(
        self, recipe: Recipe, places: Mapping[str, Mapping[Any, Any]], params: Sequence[Tensor]
    ) -> None:
        self._cls, self._places, self._params = recipe.cls, places, params
        given = [recipe.hyper, recipe.step_hyper, *recipe.overrides]
        self._hyper_ids = {id(value) for hyper in given for value in hyper.values()}
        self._param_ids = {id(param): index for index, param in enumerate(params)}
        self._addresses = {param.data_ptr(): index for index, param in enumerate(params) if param.numel()}
        self._summaries = {
            (place, name): self._summary((name, value) if place == "state" else value)
            for place, values in places.items()
            for name, value in values.items()
            if not (isinstance(name, Tensor) or _is_structure(place, name))
        }

    def keys(self) -> set[Key]:
        return set(self._summaries)

    def differences(self, other: "Snapshot") -> set[Key]:
        """The entries that `other` lacks, or has with another value."""
        return {key for key, summary in self._summaries.items() if other._summaries.get(key) != summary}

    def export(self, keys: set[Key], stored: Entries) -> Entries:
        """The extra state: the entries with these keys, and those that hold a tensor, which may be written.

        The places in `stored` that the instance lacks, which are the groups of frozen leaves, are kept.
        """
        entries = {place: values for place, values in stored.items() if place not in self._places}
        for (place, name), summary in self._summaries.items():
            # A tensor `lr_scale` makes the rate a tensor too, but no state.
            if (place, name) in keys or (summary.has_tensor and not is_learning_rate((place, name))):
                if summary.has_param:
                    raise not_portable(self._cls, f"refers to the parameters themselves in {name!r}")
                entries.setdefault(place, {})[name] = self._places[place][name]
        states = self._places["state"]
        if self._summary([states.get(param) for param in self._params]).has_param:
            raise not_portable(self._cls, "refers to the parameters themselves in their state")
        return entries

    def _summary(self, value: object) -> _Summary:
        if isinstance(value, _SCALARS):
            return _Summary(repr(value))
        file = io.BytesIO()
        pickler = _Summarizer(file, self)
        try:
            pickler.dump(value)
        except (TypeError, pickle.PicklingError) as error:
            if isinstance(value, Iterator):
                raise not_portable(self._cls, f"holds a {type(value).__name__}") from error
            # A lock, a file or a process group is a resource, and the constructor provides it again.
        return _Summary(file.getvalue(), pickler.has_tensor, pickler.has_param)

    def param_index(self, value: object) -> int | None:
        """The parameter that `value` is, shares memory with, or is the id or address of."""
        if type(value) is int and value:
            return self._param_ids.get(value, self._addresses.get(value))
        if isinstance(value, Tensor) and value.layout == torch.strided:
            return self._param_ids.get(id(value), self._addresses.get(value.data_ptr() or -1))
        return None

    def is_hyperparameter(self, value: object) -> bool:
        return id(value) in self._hyper_ids


class _Summarizer(pickle.Pickler):
    """Pickles a value with markers in the place of its tensors, functions and classes. It is never loaded."""

    def __init__(self, file: io.BytesIO, snapshot: Snapshot) -> None:
        super().__init__(file)
        self._snapshot = snapshot
        self.has_tensor = self.has_param = False

    def persistent_id(self, value: object) -> str | None:
        if (index := self._snapshot.param_index(value)) is not None:
            self.has_param = True
            return f"parameter {index}"
        if isinstance(value, Tensor):
            self.has_tensor |= not self._snapshot.is_hyperparameter(value)
            return "tensor"
        if isinstance(value, type | types.FunctionType | types.MethodType):
            return getattr(value, "__qualname__", "function")
        return None


def is_learning_rate(key: Key) -> bool:
    return key[0].startswith("group") and key[1] == "lr"


def may_be_positional(value: object) -> bool:
    """Whether `value` could hold something for each parameter, in their order."""
    if isinstance(value, dict):
        return any(not isinstance(name, str) or may_be_positional(item) for name, item in value.items())
    return value.numel() > 1 if isinstance(value, Tensor) else not isinstance(value, (int, *_SCALARS))


def not_portable(cls: type, reason: str) -> UsageError:
    return UsageError(
        f"{cls.__name__} {reason}, so gs.optimizer cannot carry it from one step to the next. Build it as "
        "torch does, and give it the gradients with `gs.assign_grads`."
    )


def _is_structure(place: str, name: object) -> bool:
    """Whether this entry holds the other places, or the parameters."""
    return name in ("state", "param_groups") if place == "attributes" else name == "params"
