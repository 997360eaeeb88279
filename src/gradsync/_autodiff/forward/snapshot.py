"""All that a run of fn could change, so that a change can be seen and undone. See `fallback.py`.

That is what fn reaches through its arguments, its closure and its globals: containers, the attributes of
modules and of the user's own objects, classes and files, random generators, and the write counts of tensors.
"""

import collections
import contextlib
import enum
import functools
import inspect
import logging
import numbers
import operator
import pathlib
import pickle
import random
import sys
import sysconfig
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from gradsync._torch.autograd import bypassing_modes, write_count

_MOST_OBJECTS = 200_000
_CONSTANTS = (
    *(str, bytes, numbers.Number, type(None), range, slice, frozenset, enum.Enum, pathlib.PurePath),
    *(type, types.ModuleType, types.BuiltinFunctionType, types.EllipsisType, weakref.ref),
)
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_RECORDS = ("SimpleNamespace", "UserDict", "Namespace")


class Snapshot:
    """What `fn` and `batch` can reach, as it is now.

    One that `precedes_compiling` is for a trial that may write tensors, and that dynamo can follow.
    """

    def __init__(self, fn: Any, batch: Any, precedes_compiling: bool = False) -> None:
        self._precedes_compiling = precedes_compiling
        self.obstacle = ""
        """Why a run could not be undone, if something was found that cannot be saved."""
        self._saved: list[tuple[str, Callable[[], bool], Callable[[], object]]] = []
        """For each thing: what messages call it, whether it is unchanged, and how to restore it."""
        self._seen: dict[int, Any] = {}
        self._packages: set[str] = set()
        """The packages of fn, its batch and its modules. Other packages' objects may be in use elsewhere."""
        self._save_state("Python's generator", random.getstate, random.setstate)
        if (numpy := sys.modules.get("numpy.random")) is not None:
            self._save_state("NumPy's generator", lambda: numpy.get_state(legacy=False), numpy.set_state)
        self.add(fn)
        self._packages.update(_package(type(argument)) for argument in batch)
        self.add(batch)

    def add(self, root: Any) -> None:
        """Save what `root` can reach as well."""
        self._packages.add(_package(root.func if isinstance(root, functools.partial) else root))
        found = [root]
        for item in found:  # It grows, so this search is breadth first.
            if len(found) > _MOST_OBJECTS:
                self.obstacle = "fn can reach too many objects to save"
                return
            if id(item) not in self._seen and (not isinstance(item, _CONSTANTS) or _is_users_class(item)):
                self._seen[id(item)] = item
                found += self._enter(item)

    def change(self) -> str:
        """What messages call one of the things that have changed; empty if none has."""
        return next((what for what, is_unchanged, _ in self._saved if not is_unchanged()), "")

    def restore(self) -> None:
        for _, is_unchanged, undo in reversed(self._saved):
            if not is_unchanged():
                undo()

    def _enter(self, item: Any) -> Iterable[Any]:
        """Save `item` itself, and return what it holds."""
        kind, package = type(item).__name__, _package(type(item))
        if self._precedes_compiling and isinstance(item, logging.Logger):  # Dynamo follows no call of one.
            return ()
        if self._precedes_compiling and isinstance(item, Tensor):
            self._save_tensor(item)
        elif isinstance(item, Tensor):  # A trial refuses every write, so there is nothing to restore.
            count = _unobserved_write_count(item)
            self._saved.append(("a tensor", lambda: _unobserved_write_count(item) == count, lambda: None))
        elif isinstance(item, type):
            names = [name for name in vars(item) if not name.startswith("_abc")]
            return [*item.__bases__, *self._attributes(item, names)]
        elif isinstance(item, staticmethod | classmethod):
            return (item.__func__,)
        elif isinstance(item, tuple):
            return item
        elif isinstance(item, dict | list | set | collections.deque):
            attributes = (
                self._save_contents(f"a {kind}'s attributes", vars(item)) if hasattr(item, "__dict__") else ()
            )
            return [*self._save_contents(f"a {kind}", item), *attributes]
        elif isinstance(item, types.FunctionType):
            return self._variables(item)
        elif isinstance(item, types.MethodType):
            self._packages.add(_package(type(item.__self__)))
            return item.__func__, item.__self__
        elif isinstance(item, functools.partial):
            return item.func, item.args, item.keywords
        elif isinstance(item, torch.Generator):
            self._save_state("a generator", lambda: item.get_state().tolist(), _setter_of(item))
        elif isinstance(item, random.Random) and not isinstance(item, random.SystemRandom):
            self._save_state("a generator", item.getstate, item.setstate)
        elif package == "numpy" and hasattr(item, "bit_generator"):
            bits = item.bit_generator
            self._save_state("a generator", lambda: bits.state, functools.partial(setattr, bits, "state"))
        elif isinstance(item, Iterator):
            self.obstacle = f"fn can reach a {kind}, which is an iterator"
        elif isinstance(item, nn.Module) or kind in _RECORDS or self._may_restore(type(item)):
            self._packages.add(package)
            attributes = self._save_contents(f"a {kind}'s attributes", getattr(item, "__dict__", {}))
            if hasattr(item, "__dict__"):
                return [*attributes, type(item)]
            self.obstacle = f"fn can reach a {kind}, which has no `__dict__`"
        elif package in ("torch", "gradsync"):
            applied = getattr(item, "_module", None) if self._precedes_compiling else None
            return getattr(item, "__wrapped__", None), applied
        else:
            self.obstacle = f"fn can reach a {kind}, which may have state of its own"
        return ()

    def _may_restore(self, kind: type) -> bool:
        package = _package(kind)
        is_library = package in ("torch", "gradsync", "numpy") or package in sys.stdlib_module_names
        return (package in self._packages and not is_library) or _is_users_code(kind)

    def _save_tensor(self, tensor: Tensor) -> None:
        """Save what an assignment replaces. `_torch/writes.py` undoes the writes into its memory."""
        self._save_contents("a tensor's attributes", vars(tensor))
        if type(tensor) in (Tensor, nn.Parameter) and tensor.is_leaf and tensor.layout is torch.strided:
            data = tensor.data

            def has_its_data() -> bool:
                return tensor.untyped_storage() is data.untyped_storage() and tensor.shape == data.shape

            self._saved.append(("a tensor", has_its_data, functools.partial(setattr, tensor, "data", data)))
            self._save_variable("grad", lambda: tensor.grad, functools.partial(setattr, tensor, "grad"))

    def _save_state(self, what: str, read: Callable[[], Any], write: Callable[[Any], object]) -> None:
        state = read()
        self._saved.append((what, lambda: pickle.dumps(read()) == pickle.dumps(state), lambda: write(state)))

    def _save_contents(self, what: str, container: Any) -> Iterable[Any]:
        before = _contents(container)

        def is_unchanged() -> bool:
            now = _contents(container)
            return len(now) == len(before) and all(map(operator.is_, now, before))

        self._saved.append((what, is_unchanged, functools.partial(_refill, container, before)))
        return before

    def _variables(self, fn: types.FunctionType) -> list[Any]:
        package = _package(fn)
        if (package in ("torch", "gradsync") or package in sys.stdlib_module_names) and not vars(fn):
            return []
        found = [fn.__defaults__, fn.__kwdefaults__, vars(fn)]
        for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                read = functools.partial(getattr, cell, "cell_contents")
                found.append(
                    self._save_variable(name, read, functools.partial(setattr, cell, "cell_contents"))
                )
        names = _names_in(fn.__code__)
        for name in names & fn.__globals__.keys():
            read, write = (
                functools.partial(way, name) for way in (fn.__globals__.get, fn.__globals__.__setitem__)
            )
            value = self._save_variable(name, read, write)
            # A library's function may use anything of that library's, so it is not followed.
            if (
                not isinstance(value, types.FunctionType)
                or _package(value) == package
                or _is_users_code(value)
            ):
                found.append(value)
        visited = set[int]()
        for value in found:  # It grows, which follows `package.module.name`.
            if isinstance(value, types.ModuleType) and _is_users_code(value) and id(value) not in visited:
                visited.add(id(value))
                found += self._attributes(value, names & vars(value).keys())
        return found

    def _attributes(self, owner: type | types.ModuleType, names: Iterable[str]) -> list[Any]:
        """Save these attributes of a class or a Python module, and return those that can change or run."""
        values = [
            self._save_variable(
                name, functools.partial(vars(owner).get, name), functools.partial(setattr, owner, name)
            )
            for name in names
            if not name.startswith("__") or isinstance(vars(owner)[name], types.FunctionType)
        ]
        values = [x.fget if isinstance(x, property) else x for x in values]
        return [x for x in values if not inspect.isdatadescriptor(x)]

    def _save_variable(self, name: str, read: Callable[[], Any], write: Callable[[Any], object]) -> Any:
        value = read()
        self._saved.append((f"the variable {name!r}", lambda: read() is value, lambda: write(value)))
        return value


def _package(thing: Any) -> str:
    return str(getattr(thing, "__module__", "")).partition(".")[0]


def _is_users_code(thing: Any) -> bool:
    """Whether a class, a function or a Python module comes from outside the installed libraries."""
    module = thing if isinstance(thing, types.ModuleType) else sys.modules.get(thing.__module__)
    name, path = getattr(module, "__name__", ""), vars(module).get("__file__") if module else None
    if name.partition(".")[0] in ("torch", "gradsync"):
        return False
    return name == "__main__" or (path is not None and not path.startswith(_LIBRARIES))


def _is_users_class(item: Any) -> bool:
    return isinstance(item, type) and not issubclass(item, enum.Enum) and _is_users_code(item)


def _names_in(code: types.CodeType) -> set[str]:
    """The global names and attributes that `code`, or a function defined in it, mentions."""
    return set(code.co_names).union(*(_names_in(x) for x in code.co_consts if isinstance(x, types.CodeType)))


def _unobserved_write_count(tensor: Tensor) -> int:
    with bypassing_modes():
        return write_count(tensor)


def _setter_of(generator: torch.Generator) -> Callable[[list[int]], object]:
    return lambda state: generator.set_state(torch.tensor(state, dtype=torch.uint8, device="cpu"))


def _contents(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _refill(container: Any, contents: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(contents, contents[len(contents) // 2 :], strict=False):
            container[key] = value
    elif isinstance(container, set):
        container.update(contents)
    else:
        container.extend(contents)
