"""Telling what a step will do."""

import collections
import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from gradsync._autodiff.backward.accumulation import ONE_BY_ONE
from gradsync._guard.channels import channel_of
from gradsync._step.arguments.call import Call
from gradsync._step.arguments.distributed import describe_gathering
from gradsync._step.arguments.options import StepConfig
from gradsync._step.compiled.gradient_graph import as_compiled
from gradsync._step.forward import dry_run
from gradsync._step.gradients.backward import eager_passes, run_backward
from gradsync._step.losses.accumulator import Accumulator
from gradsync._step.losses.parse import LONE
from gradsync._step.planning.weighting import (
    Weighting,
    by_local_counts,
    needs_global_counts,
    overlap_obstacle,
    passes_of,
    read_on_host,
)
from gradsync._tree.scalars import is_known_zero
from gradsync._tree.structure import prefixes
from gradsync._values.table import Table


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """What `step.explain` found. It prints as a table, in HTML in a notebook.

    Attributes:
        reached: For each loss, the paths of the parameters that it trains, after its stops and its mask.
        unreached: The parameters that no loss trains.
        passes: The number of backward passes to the parameters, over all pieces.
        wire_bytes: The size of what the step sums over the ranks; 0 with `sync=False`.
    """

    reached: dict[str, tuple[str, ...]]
    unreached: tuple[str, ...]
    passes: int
    wire_bytes: int
    _table: Table

    def __repr__(self) -> str:
        return self._table.text()

    def _repr_html_(self) -> str:
        return self._table.html()


class _Reached:
    """A sink that notes which inputs each row has a gradient for, and keeps no gradient."""

    is_sending = False

    def __init__(self, call: Call) -> None:
        self.inputs: dict[str, set[int]] = collections.defaultdict(set)
        others = [index for index in range(len(call.inputs)) if index not in call.unbuffered]
        self._buckets = {0: others, ONE_BY_ONE: sorted(call.unbuffered)} if call.unbuffered else {0: others}

    def buckets(self, row: str) -> Mapping[int, Sequence[int]]:
        return self._buckets

    def add(self, row: str, kind: str, is_final: bool, bucket: int, grads: Mapping[int, Tensor]) -> None:
        self.inputs[row].update(grads)


def explain(config: StepConfig, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Explanation:
    call = Call(config, args, kwargs, by_block=True)
    per_loss = config._replace(options=dataclasses.replace(config.options, per_loss=True))
    by_loss = Call(per_loss, args, kwargs, by_block=True)
    with call.blocks.running(None) if call.blocks else contextlib.nullcontext():
        return _explain(call, by_loss)


def _explain(call: Call, by_loss: Call) -> Explanation:
    options = call.options
    accumulator, sink = Accumulator(call.state, call.dtype), _Reached(call)
    passes, short_passes, count_exchanges, obstacle = 0, 0, 0, None
    is_late = bool(call.batches)  # Whether several counts are added up only at the end.
    has_peers = options.sync and channel_of(options.group).size > 1
    for piece in call.pieces():
        with dry_run(call, piece, accumulator.state, keep_collectives=has_peers) as forward:
            accumulator.add(forward, piece)
            if not options.differentiates:
                continue
            plan, counts = call.plan(forward.losses.kinds), read_on_host(forward.losses.counts)
            as_run = as_compiled(call, forward) if options.compile else forward
            is_late = is_late or not as_run.can_pause
            count_exchanges += needs_global_counts(plan, as_run, piece)
            if options.sync:
                planned = Weighting(passes_of(plan, as_run, piece), counts)
            else:
                planned = by_local_counts(plan, as_run, piece, counts)
            for _, backward in eager_passes(call, forward, planned):
                passes, short_passes = passes + 1, short_passes + len(backward.short_passes)
            obstacle = overlap_obstacle(plan, as_run, piece)
            run_backward(by_loss, forward, Weighting(by_loss.plan(plan.kinds).passes, counts), sink)

    call.replicated.check_rules(accumulator.state)
    paths = [call.params.paths[index] for index in call.params.inexact]
    reached = {name or LONE: tuple(paths[i] for i in sorted(sink.inputs[name])) for name in accumulator.kinds}
    unreached = tuple(sorted(set(paths).difference(*reached.values())))
    notes = [f"Reached by no loss: {_summary(unreached, paths)}", f"Backward passes: {passes}"]
    if short_passes:
        notes[-1] += f", and {short_passes} more as far as a stopped tag"
    if options.differentiates:
        if empty := ", ".join(_empty_losses(accumulator)):
            notes.insert(0, f"None or of count 0 in this batch, and may reach more in another: {empty}")
        history = call.cache.history
        notes.append(f"Engine: {history.engine}" + (f", since {history.reason}" if history.reason else ""))
    size, traffic = (
        _traffic(call, accumulator, count_exchanges, is_late) if options.sync else (0, "0 all-reduces")
    )
    notes.append(f"On the wire: {size:,} bytes in {traffic}")
    if call.modules.is_distributed:
        notes.append(f"Distributed modules: {describe_gathering(call.modules, options, call.blocks)}")
    if options.overlap and options.sync:
        notes.append(
            f"Overlap: none, since {obstacle}" if obstacle else "Overlap: during the last backward pass"
        )
    title = f"{options.call}({getattr(call.fn, '__name__', 'fn')})"
    rows = [
        _row(call, name, kind, accumulator.tags, reached, paths) for name, kind in accumulator.kinds.items()
    ]
    header = ["loss", "kind", "weight", "stops", "mask keeps", "reaches"]
    table = Table(title, header, rows, labels=len(header), notes=notes)
    return Explanation(reached, unreached, passes, size, table)


def _empty_losses(accumulator: Accumulator) -> list[str]:
    """The losses that were `None`, or had a count of 0, in every piece."""
    counts = read_on_host(accumulator.counts)
    return [name or LONE for name, kind in accumulator.kinds.items() if is_known_zero(counts.get(kind, 0))]


def _row(
    call: Call, name: str, kind: str, tags: set[str], reached: Mapping[str, Sequence[str]], paths: list[str]
) -> list[str]:
    options, mask = call.loss_options, call.bound.mask(name)
    kept = mask and [path for path, leaf in zip(paths, mask.leaves, strict=True) if leaf is not False]
    stops = [tag if tag in tags else f"{tag} (not produced)" for tag in sorted(options.stops(name))]
    return [
        name or LONE,
        kind.removeprefix("a ").split(" ")[0],
        "metric"
        if options.is_metric(name) or not call.options.differentiates
        else _number(options.weight(name)),
        ", ".join(stops) or "-",
        "-" if kept is None else _summary(kept, paths),
        _summary(reached[name or LONE], paths),
    ]


def _traffic(call: Call, accumulator: Accumulator, count_exchanges: int, is_late: bool) -> tuple[int, str]:
    """The bytes that the step sums over the ranks, and the collectives that carry them."""
    channel = channel_of(call.options.group)
    wire = call.wire_options(channel)
    state = call.replicated.transfer(accumulator.state, call.dtype, channel, wire.device)
    plan = call.plan(accumulator.kinds, None if state is None else state.layout, wire)
    collectives = plan.layout.schedule(plan.layout.default_order)[1].collectives
    if plan.combines_counts and is_late:
        count_exchanges += 1
    collectives += plan.counts_manifest.collectives * count_exchanges
    if call.blocks is not None:
        sent = [{call.blocks.units.unit_of.get(index) for index in row} for row in plan.unbuffered.values()]
        sizes = [call.blocks.units.all[n].scatter.size for row in sent for n in row if n is not None]
        dtype = wire.wire_dtype or call.dtype
        collectives += tuple(("reduce_scatter", size, dtype) for size in sizes) * accumulator.pieces
    tally = collections.Counter(operation.replace("_", "-") for operation, _, _ in collectives)
    words = [f"{count} {name}" if count == 1 else f"{count} {name}s" for name, count in sorted(tally.items())]
    return sum(size * dtype.itemsize for _, size, dtype in collectives), " and ".join(words)


def _number(weight: float | Tensor) -> str:
    return "a tensor" if isinstance(weight, Tensor) and weight.is_meta else f"{float(weight):g}"


def _summary(chosen: Sequence[str], paths: Sequence[str]) -> str:
    """`chosen`, with a glob for each subtree of `paths` that it covers."""
    if len(chosen) in (0, len(paths)):
        return "everything" if chosen else "nothing"
    broken = {above for path in set(paths).difference(chosen) for above in prefixes(path)}
    tops = [
        (next(p for p in reversed(prefixes(path)) if p == path or p not in broken), path) for path in chosen
    ]
    names = list(dict.fromkeys(top if top == path else f"{top}.*" for top, path in tops))
    return ", ".join(names) if len(names) <= 12 else f"{', '.join(names[:12])} and {len(names) - 12} more"
