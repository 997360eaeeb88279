"""Following every operator in one run of fn, to find the faults that leave no trace in its graph.

That slows each operator down, so a transform watches only some runs: see `EngineHistory.begin_run`.
"""

import contextlib
import inspect
import re
import sys
import threading
import traceback
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gradsync._autodiff.graph import is_own_function
from gradsync._autodiff.refusals import Refusal
from gradsync._torch.autograd import bypassing_modes, is_in_function_forward, write_counts
from gradsync._torch.func import is_function_call, is_wrapper, unwrapped

Storage: TypeAlias = torch.UntypedStorage
Sources: TypeAlias = frozenset[Storage | None]
"""The outside memory that a value was computed from, other than parameters and scalars. `None` is chance."""

_GET_DATA, _SET_DATA = Tensor.data.__get__, Tensor.data.__set__  # type: ignore[attr-defined]
_SET_REQUIRES_GRAD = Tensor.requires_grad.__set__  # type: ignore[attr-defined]
_METADATA = {"__get__", "__len__", "size", "dim", "numel", "stride", "data_ptr", "is_floating_point"}
_FACTORY = re.compile(r"new_|(empty|zeros|ones|full)_like")
_RANDOM = re.compile(r"rand|bernoulli|multinomial|dropout|^(normal|uniform|exponential)_?$")
_SYNCING = {"all_reduce", "broadcast", "all_gather", "all_gather_into_tensor"}


class Watch(TorchFunctionMode):
    """Notes which outside tensors a run uses and writes. With `may_refuse`, it stops what needs autograd."""

    def __init__(self, may_refuse: bool, toggled: set[int]) -> None:
        super().__init__()
        self._may_refuse, self._toggled = may_refuse, toggled
        self._reason = ""
        """Why this run was refused, in case fn caught the error."""
        self.parameters_used: dict[int, bool] = {}
        """The ids of the `nn.Parameter`s that were computed with, and whether grad mode was ever on."""
        self.used_in_functions: set[int] = set()
        """The ids of the tensors that the forward of an `autograd.Function` used, and was not given."""
        self.has_unrecorded_function = False
        """Whether an `autograd.Function` under torch.func took a layer, and its results have no gradient."""
        self.has_started_thread = False
        self.writes: weakref.WeakKeyDictionary[Storage, Sources] = weakref.WeakKeyDictionary()
        """The outside memory that was written, with the sources of its new values."""
        self._made: weakref.WeakKeyDictionary[Storage, Sources] = weakref.WeakKeyDictionary()
        self.parameter_memory: weakref.WeakSet[Storage] = weakref.WeakSet()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        profiler = threading.getprofile()

        def on_new_thread(*_: Any) -> None:
            self.has_started_thread |= not threading.current_thread().name.startswith("gradsync")
            sys.setprofile(profiler)

        threading.setprofile(on_new_thread)
        try:
            with self:
                yield
        finally:
            threading.setprofile(profiler)
        if self._reason or self.has_started_thread:
            self._refuse(self._reason or "torch.func records nothing on the thread that fn starts")

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if torch.compiler.is_compiling() or (name in _METADATA and func != _GET_DATA):
            return func(*args, **kwargs)
        tensors = _tensors_in((*args, *kwargs.values()))
        if self._may_refuse and (reason := _needs_autograd(func, name, args, kwargs)):
            self._refuse(reason)
        with bypassing_modes():
            plain = unwrapped(tensors)
            self._note_uses(func, tensors, plain)
            storages, counts = list(map(storage_of, plain)), write_counts(plain)
            sources = self._sources(name, plain, storages)
        result = func(*args, **kwargs)
        with bypassing_modes():
            outputs = _tensors_in([result])
            if is_function_call(func) and not is_own_function(args[0]) and torch.is_grad_enabled():
                is_recorded = any(x.requires_grad for x in outputs)
                self.has_unrecorded_function |= not is_recorded and any(map(callable, args[1:]))
            for storage in map(storage_of, unwrapped(outputs)):
                if storage is not None and storage not in storages:
                    self._made[storage] = sources
            for storage, before, after in zip(storages, counts, write_counts(plain), strict=True):
                if storage is not None and (before != after or name in _SYNCING):
                    table = self._made if storage in self._made else self.writes
                    table[storage] = frozenset() if name in _SYNCING else sources - {storage}
            if func == _SET_DATA and storages[0] not in self._made and storages[1] is not None:
                self._made.pop(storages[1], None)  # An outside tensor has taken this memory over.
                self.writes[storages[1]] = sources - {storages[0]}
        return result

    def _refuse(self, reason: str) -> None:
        if self._may_refuse:
            self._reason = reason
            raise Refusal(reason)

    def _note_uses(self, func: Any, tensors: list[Tensor], plain: list[Tensor]) -> None:
        if is_in_function_forward() and (arguments := _function_arguments()) is not None:
            self.used_in_functions |= set(map(id, tensors)) - set(map(id, arguments))
        for x in plain:
            if isinstance(x, nn.Parameter):
                if (storage := storage_of(x)) is not None:
                    self.parameter_memory.add(storage)
                if func in (Tensor.requires_grad_, _SET_REQUIRES_GRAD):
                    self._toggled.add(id(x))
                elif func != _SET_DATA and not _FACTORY.match(getattr(func, "__name__", "")):
                    self.parameters_used[id(x)] = self.parameters_used.get(id(x)) or torch.is_grad_enabled()

    def _sources(self, name: str, tensors: list[Tensor], storages: list[Storage | None]) -> Sources:
        sources: set[Storage | None] = {None} if _RANDOM.search(name) else set()
        for x, storage in zip(tensors, storages, strict=True):
            if storage is None or _FACTORY.match(name):
                continue
            if storage in self._made:
                sources |= self._made[storage]
            elif storage in self.writes:
                sources |= self.writes[storage]
            elif x.ndim and storage not in self.parameter_memory:
                sources.add(storage)
        return frozenset(sources)


def storage_of(tensor: Tensor) -> Storage | None:
    """`None` for a tensor with no one block of memory, such as a sparse one."""
    try:
        return tensor.untyped_storage()
    except RuntimeError:
        return None


def _function_arguments() -> list[Any] | None:
    """The arguments of the innermost `forward` of an `autograd.Function` that is in progress, if any."""
    codes = {getattr(inspect.unwrap(cls.forward), "__code__", None) for cls in _function_classes()}
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code in codes:
            names, rest, _, values = inspect.getargvalues(frame)
            return [*map(values.get, names), *(values.get(rest, ()) if rest else ())]
    return None


def _function_classes(base: type[torch.autograd.Function] = torch.autograd.Function) -> Iterator[Any]:
    for cls in base.__subclasses__():
        yield cls
        yield from _function_classes(cls)


def _tensors_in(items: Iterable[Any]) -> list[Tensor]:
    """The tensors among `items`, and in the lists and tuples among them."""
    flat = (x for item in items for x in (item if isinstance(item, list | tuple) else [item]))
    return [x for x in flat if isinstance(x, Tensor)]


def _needs_autograd(func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> str | None:
    """Why torch.func, which allows this call, might get it wrong."""
    if func == _GET_DATA:
        return "fn uses `.data`, whose writes torch.func does not follow"
    if func is Tensor.register_hook:
        return "fn puts a hook on a tensor, which would run after torch.func has ended"
    if is_function_call(func) and not is_own_function(args[0]):
        return function_reason(args[0].__name__)
    if func is torch.autograd.grad and not all(map(is_wrapper, _tensors_in(args[1:2]))):
        return "fn differentiates by a tensor from outside, which torch.func does not track"
    targets = args[:1] if name.startswith("_foreach_") and name.endswith("_") else [kwargs.get("out")]
    if not all(map(is_wrapper, _tensors_in(targets))):
        return "fn writes to a tensor that it did not make"
    return None


def function_reason(name: str) -> str:
    return f"fn uses the autograd.Function {name}, whose backward would run after torch.func has ended"
