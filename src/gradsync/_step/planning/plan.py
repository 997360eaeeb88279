"""The plan of a step: its backward passes and the layout of its buffer. `cache.py` keeps the plans."""

from collections.abc import Container, Hashable, Sequence
from typing import NamedTuple

import torch

from gradsync._guard.manifest import Manifest
from gradsync._step.arguments.loss_options import BoundOptions, Mask
from gradsync._step.arguments.options import Options
from gradsync._step.losses.parse import UNKNOWN, Kinds
from gradsync._step.planning.tail import TailScalars
from gradsync._step.state.transfer import StateLayout
from gradsync._tree.leaves import widest_real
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
    unbuffered: dict[str, list[int]]
    """For each row, its inputs that stay out of the buffer."""
    scalars: TailScalars
    layout: BufferLayout
    counts_manifest: Manifest
    """The exchange in which the ranks add up their counts."""


def make_plan(
    options: Options,
    bound: BoundOptions,
    kinds: Kinds,
    state: StateLayout | None,
    wire: WireOptions,
    dtype: torch.dtype,
    optional: Container[int],
    function: str,
    unbuffered: Container[int] = (),
) -> Plan:
    """`optional` has the inputs whose gradient is `None` if no rank used them."""
    loss_options = bound.options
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
    flagged = {row: [index for index in inputs if index in optional] for row, inputs in rows.items()}
    scalars = TailScalars(kinds, flagged, sorted(loss_options.stopped))
    tail = Tail(
        scalars.size, dtype=dtype, fields={"which function is called": function}, loss_kinds=dict(kinds)
    )
    if state is not None:
        tail = tail._replace(
            state=state.size, dtype=widest_real([dtype, state.dtype]), fields={**tail.fields, **state.leaves}
        )
    buffered = {row: [i for i in inputs if i not in unbuffered] for row, inputs in rows.items()}
    merged = passes(are_merged=combines_counts)
    return Plan(
        kinds=dict(kinds),
        trained=trained,
        combines_counts=combines_counts,
        passes=merged,
        passes_by_count=passes(are_merged=False),
        divisors={planned.row: planned.kind for planned in merged},
        unbuffered={row: [i for i in inputs if i in unbuffered] for row, inputs in rows.items()},
        scalars=scalars,
        layout=BufferLayout(bound.params, buffered, tail, wire),
        counts_manifest=scalars_manifest(
            wire.call, {}, tail.loss_kinds, scalars.counts_size, dtype, wire.device
        ),
    )


def _kept(masks: Sequence[Mask | None], count: int) -> Sequence[int]:
    """The inputs that at least one of `masks` keeps. The others stay off the wire."""
    given = [mask.leaves for mask in masks if mask is not None]
    if len(given) < len(masks):
        return range(count)
    return tuple(index for index in range(count) if any(leaves[index] is not False for leaves in given))
