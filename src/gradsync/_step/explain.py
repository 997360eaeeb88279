"""Telling what a step will do."""

import dataclasses
import html
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from gradsync._autodiff.generators import keeping_generators
from gradsync._guard.channels import alone
from gradsync._step.call import Call
from gradsync._step.differentiate import Differentiator
from gradsync._step.losses import LONE
from gradsync._step.options import LossOptions, Options
from gradsync._step.route import route_of
from gradsync._step.state import StateTransfer
from gradsync._step.tally import Tally
from gradsync._transport.world import default_device
from gradsync._tree.structure import prefixes
from gradsync._values.table import Table


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """What `step.explain` found. It prints as a table, in HTML in a notebook.

    Attributes:
        reached: For each loss, the paths of the parameters that it trains, after its stops and its mask.
        unreached: The parameters that no loss trains.
        passes: The number of backward passes to the parameters, over all pieces.
        wire_bytes: The size of the all-reduce; 0 with `sync=False`.
    """

    reached: dict[str, tuple[str, ...]]
    unreached: tuple[str, ...]
    passes: int
    wire_bytes: int
    _table: Table
    _notes: list[str]

    def __repr__(self) -> str:
        return "\n".join([self._table.text(), *self._notes])

    def _repr_html_(self) -> str:
        return f"{self._table.html()}<p>{'<br>'.join(map(html.escape, self._notes))}</p>"


def explain(
    fn: Callable[..., Any], options: Options, mix: LossOptions, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Explanation:
    call = Call(options, args, kwargs)
    apart = dataclasses.replace(options, per_loss=True, unused="none")
    as_asked, by_loss = Differentiator(fn, options, mix), Differentiator(fn, apart, mix)
    tally, passes, short_passes = Tally(apart, call.state, in_place=True), 0, 0
    device = call.params.device or default_device()
    with alone():
        for piece in call.pieces():
            with keeping_generators(device):
                full, short = as_asked(*call.rehearsal(piece), tally.state, None).walks
            with keeping_generators(device):
                tally.add(by_loss(*call.rehearsal(piece), tally.state, None))
            passes, short_passes = passes + full, short_passes + short

    paths = [call.params.paths[index] for index in call.params.inexact]
    reached, rows = {}, []
    for key, kind in tally.kinds.items():
        name, mask, weight = key or LONE, mix.mask(key, call.params), mix.weight(key)
        used = tally.blocks[key].used if key in tally.blocks else [False] * len(paths)
        reached[name] = tuple(path for path, is_used in zip(paths, used, strict=True) if is_used)
        kept = mask and [path for path, leaf in zip(paths, mask.leaves, strict=True) if leaf is not False]
        stops = [tag + " (not produced)" * (tag not in tally.tags) for tag in sorted(mix.stops(key))]
        rows.append(
            [
                name,
                kind.removeprefix("a ").split(" ")[0],
                "metric" if mix.is_metric(key) or not options.differentiates else _number(weight),
                ", ".join(stops) or "-",
                "-" if kept is None else _summary(kept, paths),
                _summary(reached[name], paths),
            ]
        )

    unreached = tuple(sorted(set(paths).difference(*reached.values())))
    state = StateTransfer(call.state, tally.state, device).signature if options.has_state else None
    buffers = route_of(tally.kinds, call, state, options, mix, device).packet.manifest.buffers * options.sync
    size = sum(length * dtype.itemsize for length, dtype in buffers)
    notes = [
        f"Reached by no loss: {_summary(unreached, paths)}",
        f"Backward passes: {passes}"
        + f", and {short_passes} more as far as a stopped tag" * (short_passes > 0),
        f"On the wire: {size:,} bytes in {len(buffers)} all-reduce{'s' * (len(buffers) != 1)}",
    ]
    title = f"{options.call}({getattr(fn, '__name__', 'fn')})"
    table = Table(title, ["loss", "kind", "weight", "stops", "mask keeps", "reaches"], rows, labels=6)
    return Explanation(reached, unreached, passes, size, table, notes)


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
    return ", ".join(names[:12]) + f" and {len(names) - 12} more" * (len(names) > 12)
