"""All that a transform keeps from one call to the next.

A plan depends on the code of `fn`, the structure of the options, the signature of the parameters and the
kinds of loss. The first three are known before `fn` runs, and find a `StepCache`. The last finds a plan in
it. A transform that is rebuilt in a loop finds the same cache, so it behaves as one that is kept.
"""

import contextlib
import functools
import types
import weakref
import zlib
from collections.abc import Hashable
from typing import Any

import torch

from gradsync._autodiff.forward.history import EngineHistory
from gradsync._step.arguments.loss_options import BoundOptions
from gradsync._step.arguments.options import StepConfig
from gradsync._step.losses.parse import ResultShape
from gradsync._step.planning.plan import Plan
from gradsync._tree.leaves import widest_real
from gradsync._tree.signature import Signature


class StepCache:
    """The plans of one function under one structure of options, and what its calls have shown so far."""

    def __init__(self, params: Signature, engine: str, has_modules: bool, code: Any) -> None:
        self.dtype = widest_real([spec.dtype for spec in params.input_specs] or [torch.float64])
        """The dtype of the losses' values."""
        self.plans: dict[Hashable, Plan] = {}
        self.history = EngineHistory(engine, has_modules)
        self.function = _describe(code)
        """How the ranks know `fn`, so that they notice if one calls another transform."""
        self.tags: set[str] = set()
        """The stopped tags that some rank has produced, in any call."""
        self.last_shape: ResultShape | None = None
        """The losses of the latest call, for a transform that has had no call of its own."""
        self._last_bound: list[Any] = []
        self.programs: dict[Hashable, Any] = {}
        """The compiled graphs."""
        self.obstacle: str | None = None
        """Why `fn` could not be compiled, so that it runs eagerly under `gs.jit`."""

    def note_result(self, fn: Any, shape: ResultShape) -> None:
        self.last_shape, self._last_bound = shape, _bound_values(fn)

    def last_shape_of(self, fn: Any) -> ResultShape | None:
        """`last_shape`, unless that call was of another closure, which may have other losses."""
        found = _bound_values(fn)
        is_same = len(found) == len(self._last_bound) and all(map(_is_same, found, self._last_bound))
        return self.last_shape if is_same else None


def cache_of(config: StepConfig, bound: BoundOptions, has_modules: bool, owned: frozenset[int]) -> StepCache:
    options = config.options
    rest = options.cache_key, bound.cache_key, owned
    return _cache(bound.params, options.engine, has_modules, code_of(config.fn), rest)


@functools.lru_cache(maxsize=256)
def _cache(
    params: Signature, engine: str, has_modules: bool, code: Hashable, rest_of_key: Hashable
) -> StepCache:
    return StepCache(params, engine, has_modules, code)


def _bound_values(fn: Any) -> list[Any]:
    """What, beside its code, decides the result of `fn`. It keeps no object alive."""
    if isinstance(fn, functools.partial):
        return [*_bound_values(fn.func), *map(_reference, (*fn.args, *fn.keywords.values()))]
    if not isinstance(fn, types.FunctionType):
        return [_reference(getattr(fn, "__self__", fn))]
    values = [*(fn.__defaults__ or ()), *(fn.__kwdefaults__ or {}).values()]
    for cell in fn.__closure__ or ():
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            values.append(cell.cell_contents)
    return [_reference(value, fn) for value in values]


def _reference(value: Any, holder: Any = None) -> Any:
    """A plain value itself, or else a weak reference. A list or dict has none, so its `holder` serves."""
    if isinstance(value, str | int | float | None):
        return value
    return weakref.ref(value if type(value).__weakrefoffset__ else holder or set())


def _is_same(new: Any, old: Any) -> bool:
    if isinstance(new, weakref.ref) and isinstance(old, weakref.ref):
        return new() is old() is not None
    return type(new) is type(old) and bool(new == old)


def _describe(code: Any) -> str:
    """The result of `code_of` in words that are the same in every process."""
    own, wrapped = code
    if wrapped is not None:
        return _describe(wrapped)
    if not isinstance(own, types.CodeType):
        return str(own.__name__)
    constants = [x for x in own.co_consts if isinstance(x, str | int | float)]
    return f"{own.co_name} (code {zlib.crc32(own.co_code + repr((own.co_names, constants)).encode()):08x})"


def code_of(fn: Any) -> Hashable:
    """What stays the same when a function is made again, with another closure or other arguments."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    code: Any = getattr(fn, "__code__", type(fn))
    wrapped = getattr(fn, "__wrapped__", None)  # A decorator gives one code to all that it wraps.
    return code, None if wrapped is None else code_of(wrapped)
