"""All that a transform keeps from one call to the next.

A plan depends on the code of `fn`, the structure of the options, the signature of the parameters and the
kinds of loss. The first three are known before `fn` runs, and find a `StepCache`. The last finds a plan in
it. A transform that is rebuilt in a loop finds the same cache, so it behaves as one that is kept.
"""

import functools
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

    def __init__(self, params: Signature, engine: str) -> None:
        self.dtype = widest_real([spec.dtype for spec in params.input_specs] or [torch.float64])
        """The dtype of the losses' values."""
        self.plans: dict[Hashable, Plan] = {}
        self.history = EngineHistory(engine)
        self.warnings = self.history.warnings
        self.last_shape: ResultShape | None = None
        """The losses of the latest call, for a transform that has had no call of its own."""
        self.program: Any = None
        """The compiled graphs, with `compile=True`."""


def cache_of(config: StepConfig, bound: BoundOptions) -> StepCache:
    options = config.options
    return _cache(bound.params, options.engine, (_code_of(config.fn), options.cache_key, bound.cache_key))


@functools.lru_cache(maxsize=256)
def _cache(params: Signature, engine: str, rest_of_key: Hashable) -> StepCache:
    return StepCache(params, engine)


def _code_of(fn: Any) -> Hashable:
    """What stays the same when a function is made again, with another closure or other arguments."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    code: Any = getattr(fn, "__code__", type(fn))
    wrapped = getattr(fn, "__wrapped__", None)  # A decorator gives one code to all that it wraps.
    return code, None if wrapped is None else _code_of(wrapped)
