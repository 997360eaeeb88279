"""Undoing what a failed run of fn did, so that the next run does not do it twice.

torch.func refuses writes to the tensors that fn did not make. That leaves random generators and Python
objects: `batch.pop("labels")`, a counter on a module, a list of side losses.
"""

import collections
import contextlib
import functools
import itertools
import operator
import pickle
import random
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

_MOST_ITEMS = 10_000  # A longer container is taken for a data set, and is not copied.
_FEW_OBJECTS, _MANY_OBJECTS = 256, 200_000  # How many a search looks at, on every step and on a watched one.
_PLAIN = (str, bytes, int, float, type(None), type, types.ModuleType)


class Rollback:
    """The generators and objects that it has been asked to save, as they were then."""

    def __init__(self) -> None:
        self._undo: list[Callable[[], Any]] = []
        self._seen: dict[int, Any] = {}
        self.tensors: list[Tensor] = []
        """The tensors that were found in those objects."""
        self._iterators: list[Iterator[Any]] = []
        self._names: set[str] = set()
        """The attributes that the functions which were found name."""
        self._attributes: list[dict[str, Any]] = []

    def save_torch_generators(self, device: torch.device) -> None:
        self._undo.append(functools.partial(torch.set_rng_state, torch.get_rng_state()))
        if device.type not in ("cpu", "meta"):
            module = torch.get_device_module(device)
            self._undo.append(functools.partial(module.set_rng_state, module.get_rng_state(device), device))

    def save_other_generators(self) -> bytes:
        """Remember Python's generator and NumPy's. The result changes whenever either is used."""
        states = [random.getstate()]
        self._undo.append(functools.partial(random.setstate, states[0]))
        if (numpy := sys.modules.get("numpy.random")) is not None:
            states.append(numpy.get_state(legacy=False))
            self._undo.append(functools.partial(numpy.set_state, states[1]))
        return pickle.dumps(states)

    def save_batch(self, batch: Any, is_thorough: bool) -> None:
        """Remember the containers and objects in `batch`. Unless `is_thorough`, only the outermost ones."""
        self._save(
            [batch], lambda kind: not _is_library(kind), _MANY_OBJECTS if is_thorough else _FEW_OBJECTS
        )

    def save_code(self, fn: Any) -> None:
        """Remember what a function or module can reach: closures, globals, and the user's own objects.

        Other packages' objects, such as a logger, may be in use on their own threads, and are left alone.
        """
        package = _package(fn.func if isinstance(fn, functools.partial) else fn)

        def is_users(kind: type) -> bool:
            return _is_record(kind) or (_package(kind) == package and not _is_library(kind))

        self._save([fn], is_users, _MANY_OBJECTS)

    def _save(self, found: list[Any], enters: Callable[[type], bool], limit: int) -> None:
        for item in itertools.islice(found, limit):  # It grows, so this search is breadth first.
            if isinstance(item, Tensor):
                self.tensors.append(item)
            elif not isinstance(item, _PLAIN) and id(item) not in self._seen:
                self._seen[id(item)] = item
                contents = self._enter(item, enters)
                if len(found) < limit:
                    found += contents

    def save_attributes(self, tables: list[dict[str, Any]]) -> None:
        """Remember these dicts, but nothing that they hold. It is cheap enough for every step."""
        self._undo.append(functools.partial(_refill_each, tables, list(map(dict.copy, tables))))

    def restore(self) -> None:
        for undo in reversed(self._undo):
            undo()

    def has_iterator(self) -> bool:
        """Whether the code may read an iterator, which cannot be rewound."""
        unread = {id(x) for table in self._attributes for name, x in table.items() if name not in self._names}
        return not unread.issuperset(map(id, self._iterators))

    def _attributes_of(self, thing: Any) -> dict[str, Any]:
        self._attributes.append(getattr(thing, "__dict__", {}))
        return self._attributes[-1]

    def _enter(self, item: Any, enters: Callable[[type], bool]) -> Iterable[Any]:
        """Remember `item` itself, and return what it holds."""
        if isinstance(item, dict | list | set | collections.deque | tuple):
            if len(item) > _MOST_ITEMS:
                return ()
            saved = dict(item) if isinstance(item, dict) else list(item)
            if not isinstance(item, tuple):
                self._undo.append(functools.partial(_refill, item, saved))
            return saved.values() if isinstance(saved, dict) else saved
        if isinstance(item, types.FunctionType):
            return self._variables(item)
        if isinstance(item, types.MethodType):
            return item.__func__, self._attributes_of(item.__self__)
        if isinstance(item, functools.partial):
            return item.func, item.args, item.keywords
        if isinstance(item, torch.Generator):
            self._undo.append(functools.partial(item.set_state, item.get_state()))
        elif isinstance(item, random.Random) and not isinstance(item, random.SystemRandom):
            self._undo.append(functools.partial(item.setstate, item.getstate()))
        elif type(item).__module__.startswith("numpy.random") and hasattr(item, "bit_generator"):
            self._undo.append(
                functools.partial(setattr, item.bit_generator, "state", item.bit_generator.state)
            )
        elif isinstance(item, Iterator):
            self._iterators.append(item)
        elif isinstance(item, nn.Module) or enters(type(item)):
            return (self._attributes_of(item),)
        return ()

    def _variables(self, fn: types.FunctionType) -> list[Any]:
        if _is_library(fn) and not hasattr(fn, "__wrapped__"):
            return []
        self._names.update(fn.__code__.co_names)
        found = []
        for cell in fn.__closure__ or ():
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                found.append(cell.cell_contents)
                self._undo.append(functools.partial(setattr, cell, "cell_contents", found[-1]))
        named = {name: fn.__globals__[name] for name in fn.__code__.co_names if name in fn.__globals__}
        self._undo.append(functools.partial(fn.__globals__.update, named))
        # A global function may be any library's, so only those beside `fn` are followed.
        others = (x for x in named.values() if getattr(x, "__globals__", fn.__globals__) is fn.__globals__)
        return [*found, *others]


def _package(thing: Any) -> str:
    return str(getattr(thing, "__module__", "")).partition(".")[0]


def _is_library(thing: Any) -> bool:
    """Whether a class or function belongs to gradsync, torch or Python, and is more than a record."""
    package = _package(thing)
    return (package in ("gradsync", "torch") or package in sys.stdlib_module_names) and not _is_record(thing)


def _is_record(kind: Any) -> bool:
    return kind is types.SimpleNamespace or kind is collections.UserDict


def _refill_each(containers: list[Any], saved: list[Any]) -> None:
    for container, contents in zip(containers, saved, strict=True):
        _refill(container, contents)


def _refill(container: Any, saved: Any) -> None:
    def contents(x: Any) -> list[Any]:
        return [*x, *x.values()] if isinstance(x, dict) else list(x)

    if len(container) == len(saved) and all(map(operator.is_, contents(container), contents(saved))):
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in saved.items():
            container[key] = value
    elif isinstance(container, set):
        container.update(saved)
    else:
        container.extend(saved)
