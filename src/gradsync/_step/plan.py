"""The plan of a step: its backward passes and the layout of its buffer. All plans are cached here.

A plan depends on the code of `fn`, the structure of the options, the signature of the parameters and the
kinds of loss. The first three are known before `fn` runs, and find a `Planner`. The last finds its plan.
"""

import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch

from gradsync._autodiff.history import EngineHistory
from gradsync._errors import warn
from gradsync._guard.manifest import Manifest
from gradsync._recent import keep_recent
from gradsync._step.loss_options import BoundOptions, LossOptions, Mask
from gradsync._step.losses import UNKNOWN, Kinds, ResultShape
from gradsync._step.options import Options, StepConfig
from gradsync._step.state import StateLayout
from gradsync._step.tail import TailScalars
from gradsync._tree.leaves import widest_real
from gradsync._tree.signature import Signature
from gradsync._wire.buffer_layout import BufferLayout, Tail, WireOptions
from gradsync._wire.exchange import scalars_manifest

TOTAL = "the total"
"""The name of the only row of a gradient that is not a Jacobian."""
EVERY_KIND = "every kind"
"""The kind of a pass in which the seeds have already accounted for each loss's count."""


class PassPlan(NamedTuple):
    """Losses that share a backward pass, unless their stops split it."""

    row: str
    kind: str
    """The kind whose count weighs the gradient."""
    stops: dict[str, frozenset[str]]
    """The losses, each with the tags that it stops."""
    inputs: Sequence[int]
    """The inputs that their mask keeps."""


class Plan(NamedTuple):
    """What a step does for one set of losses. It holds no tensor, and is never changed."""

    kinds: Kinds
    trained: frozenset[str]
    """The kinds of the losses that are differentiated."""
    combines_counts: bool
    """Whether losses with different counts go into one gradient."""
    passes: tuple[PassPlan, ...]
    """The passes, for when every count is known beforehand."""
    passes_by_count: tuple[PassPlan, ...]
    """The passes, for when each kind's gradient must stay apart until its count is known."""
    divisors: dict[str, str]
    """For each row, the kind by whose count its sum over the ranks is divided."""
    scalars: TailScalars
    layout: BufferLayout
    counts_manifest: Manifest
    """The exchange in which the ranks add up their counts."""


class Planner:
    """The plans of one function under one structure of options, and what its calls have shown so far.

    A transform that is rebuilt in a loop finds the same planner, so it behaves as one that is kept.
    """

    def __init__(self, params: Signature, engine: str) -> None:
        self.dtype = widest_real([spec.dtype for spec in params.input_specs] or [torch.float64])
        """The dtype of the losses' values."""
        self.engines = EngineHistory(engine)
        self.last_shape: ResultShape | None = None
        self.program: Any = None
        """The compiled graphs, with `compile=True`."""
        self._warnings: set[Hashable] = set()
        self._plans: dict[Hashable, Plan] = {}

    def plan(
        self,
        config: StepConfig,
        bound: BoundOptions,
        kinds: Kinds,
        state: StateLayout | None,
        wire: WireOptions,
    ) -> Plan:
        key = tuple(kinds.items()), state, wire
        plan = self._plans.get(key)
        if plan is None:
            plan = _make_plan(config.options, config.loss_options, bound, kinds, state, wire, self.dtype)
            keep_recent(self._plans, key, plan, 32)
        return plan

    def warn_once(self, subject: Hashable, message: str) -> None:
        if subject not in self._warnings:
            self._warnings.add(subject)
            warn(message)


def planner_of(config: StepConfig, bound: BoundOptions) -> Planner:
    options = config.options
    return _planner(bound.params, options.engine, (_code_of(config.fn), options.cache_key, bound.cache_key))


@functools.lru_cache(maxsize=256)
def _planner(params: Signature, engine: str, rest_of_key: Hashable) -> Planner:
    return Planner(params, engine)


def _code_of(fn: Any) -> Hashable:
    """What stays the same when a function is made again, with another closure or other arguments."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    code: Any = getattr(fn, "__code__", type(fn))
    wrapped = getattr(fn, "__wrapped__", None)  # A decorator gives one code to all that it wraps.
    return code, None if wrapped is None else _code_of(wrapped)


def _make_plan(
    options: Options,
    loss_options: LossOptions,
    bound: BoundOptions,
    kinds: Kinds,
    state: StateLayout | None,
    wire: WireOptions,
    dtype: torch.dtype,
) -> Plan:
    names = [name for name in kinds if options.differentiates and not loss_options.is_metric(name)]
    known = [name for name in names if kinds[name] != UNKNOWN]
    trained = frozenset(kinds[name] for name in known)
    combines_counts = len(trained) > 1 and not options.per_loss

    def kept(names: Sequence[str]) -> Sequence[int]:
        return _kept([bound.mask(name) for name in names], len(bound.params.inexact))

    def passes(are_merged: bool) -> tuple[PassPlan, ...]:
        groups: dict[tuple[str, str, Hashable], list[str]] = {}
        for name in known:
            row, kind = name if options.per_loss else TOTAL, EVERY_KIND if are_merged else kinds[name]
            groups.setdefault((row, kind, (mask := bound.mask(name)) and mask.key), []).append(name)
        return tuple(
            PassPlan(row, kind, {name: loss_options.stops(name) for name in group}, kept(group))
            for (row, kind, _), group in groups.items()
        )

    rows = {name: kept([name]) for name in known} if options.per_loss else {}
    if known and not options.per_loss:
        rows[TOTAL] = kept(names)
    scalars = TailScalars(kinds, rows if options.unused == "none" else {})
    tail = Tail(scalars.size, dtype=dtype, notes=dict(kinds))
    if state is not None:
        tail = tail._replace(state=state.size, dtype=widest_real([dtype, state.dtype]), leaves=state.leaves)
    merged = passes(combines_counts)
    return Plan(
        dict(kinds),
        trained,
        combines_counts,
        merged,
        passes(False),
        {planned.row: planned.kind for planned in merged},
        scalars,
        BufferLayout(bound.params, rows, tail, wire),
        scalars_manifest(wire.call, {}, tail.notes, scalars.counts_size, dtype, wire.device),
    )


def _kept(masks: Sequence[Mask | None], count: int) -> Sequence[int]:
    """The inputs that at least one of `masks` keeps. The others stay off the wire."""
    given = [mask.leaves for mask in masks if mask is not None]
    if len(given) < len(masks):
        return range(count)
    return tuple(index for index in range(count) if any(leaves[index] is not False for leaves in given))
