"""What the modules that ran in one call of a transform leave for its checks and its backward passes."""

import contextlib
from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor

from gradsync._autodiff.scope import Scope


class ModuleCalls:
    """The calls of `apply` within one scope."""

    def __init__(self) -> None:
        self.replaced: list[Callable[[], list[tuple[str, Tensor]]]] = []
        """For each module that ran on tracked parameters: a way to list its own, which must go unused."""
        self.seals: list[Callable[[], contextlib.AbstractContextManager[None]]] = []
        """Under torch.func, for each such module: a way to make reading its own parameters an error."""
        self.recomputable: list[Any] = []
        """What a module needs in order to be recomputed during a backward pass."""
        self.registered: set[Hashable] = set()


def at_exit_once(scope: Scope, key: Hashable, callback: Callable[..., Any], *args: Any) -> bool:
    """Call `callback` when `scope` ends, unless `key` was given before. Returns whether it is new."""
    registered = scope.state(ModuleCalls).registered
    if key in registered:
        return False
    registered.add(key)
    scope.exits.callback(callback, *args)
    return True
