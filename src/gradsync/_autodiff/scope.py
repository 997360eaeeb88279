"""What a running transform shares with the tags, collectives and modules that its function calls."""

import contextlib
import enum
from contextvars import ContextVar
from typing import Any, TypeVar

import torch

from gradsync._autodiff.interrupts import repair_if_interrupted
from gradsync._context import Setting
from gradsync._torch.autograd import next_node_number
from gradsync._torch.func import func_level

_T = TypeVar("_T")


class Phase(enum.Enum):
    FORWARD = enum.auto()
    BACKWARD = enum.auto()
    ENDED = enum.auto()


class Scope:
    """One call of a transform's function, and the backward passes over it.

    Tags, collectives and modules each keep their own state for the call, which `state` hands to them.
    """

    def __init__(self, piece: int | None = None) -> None:
        self.piece = piece
        """The number of the micro-batch, or `None` if the batch is whole."""
        self.phase = Phase.FORWARD
        self.level = 0
        """How many `torch.func` transforms enclose the function, this one's included."""
        self.first_node = next_node_number()
        self.exits = contextlib.ExitStack()
        """What to undo when the call ends."""
        self._states: dict[type, Any] = {}

    def state(self, cls: type[_T]) -> _T:
        """This call's instance of `cls`, made at the first request."""
        if cls not in self._states:
            self._states[cls] = cls()
        found: _T = self._states[cls]
        return found

    def __enter__(self) -> "Scope":
        repair_if_interrupted(self.exits.close)
        self.exits.enter_context(within((*active_scopes(), self)))
        return self

    def __exit__(self, *error: Any) -> None:
        # The graph and the states point to each other. Dropping the states frees both without a collection.
        self.phase, self._states = Phase.ENDED, {}
        self.exits.__exit__(*error)


_scopes: ContextVar[tuple[Scope, ...]] = ContextVar("scopes", default=())


def active_scopes() -> tuple[Scope, ...]:
    """The transforms that enclose the caller, outermost first."""
    return _scopes.get()


def within(scopes: tuple[Scope, ...]) -> contextlib.AbstractContextManager[None]:
    """Make `scopes` the active ones; a backward pass may run on a thread that has not seen them."""
    return Setting(_scopes, scopes)


def is_nested() -> bool:
    """Whether a gradsync or `torch.func` transform encloses the caller."""
    return bool(active_scopes()) or func_level() > 0


def is_differentiated() -> bool:
    """Whether an enclosing transform may differentiate what the caller computes."""
    return func_level() > 0 or (bool(active_scopes()) and torch.is_grad_enabled())
