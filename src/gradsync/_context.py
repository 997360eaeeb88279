"""Setting a context variable for the length of a `with` block."""

from contextvars import ContextVar
from typing import Generic, TypeVar

_T = TypeVar("_T")


class Setting(Generic[_T]):
    """Inside `with Setting(variable, value):` the variable has that value."""

    def __init__(self, variable: ContextVar[_T], value: _T) -> None:
        self._variable, self._value = variable, value

    def __enter__(self) -> None:
        self._token = self._variable.set(self._value)

    def __exit__(self, *error: object) -> None:
        self._variable.reset(self._token)
