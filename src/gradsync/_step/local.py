"""Finishing a call with `sync=False`: this rank's own values and gradients, differentiably."""

from typing import NamedTuple

import torch
from torch import Tensor

from gradsync._autodiff.engines import Grads
from gradsync._collectives.averaging import divisor
from gradsync._step.call import Call
from gradsync._step.losses import Kinds
from gradsync._step.options import Options
from gradsync._step.tally import Tally
from gradsync._tree.leaves import Spec, memory_order, widened, widest_real
from gradsync._tree.structure import Tree

TOTAL = ""
"""The name of the only row of a result that is not a Jacobian."""


class Result(NamedTuple):
    """A finished call. A row has `None` for an input that got no gradient."""

    kinds: Kinds
    values: dict[str, Tensor]
    rows: dict[str, Grads]
    state: Tree


def finish_locally(tally: Tally, call: Call, options: Options) -> Result:
    specs = [call.params.specs[index] for index in call.params.inexact]
    dtype = widest_real(spec.dtype for spec in specs)
    values = {}
    for name, kind in tally.kinds.items():
        value = tally.totals.get(name, 0.0) / divisor(tally.counts.get(kind, 0))
        values[name] = (
            value.to(dtype)
            if isinstance(value, Tensor)
            else torch.full((), value, dtype=dtype, device=specs[0].device)
        )

    rows: dict[str, Grads] = {}
    for block, total in tally.blocks.items():
        kind = options.kind_of(block, tally.kinds)
        over = divisor(tally.counts.get(kind, 0)) * options.scale / total.scale
        row = rows.setdefault(block if options.per_loss else TOTAL, [None] * len(specs))
        for index, (leaf, earlier) in enumerate(zip(total.leaves, row, strict=True)):
            if leaf is not None:
                part = widened(leaf) / over
                row[index] = part if earlier is None else earlier + part
    rows = {name: list(map(_conform, row, specs)) for name, row in rows.items()}
    return Result(tally.kinds, values, rows, tally.state)


def _conform(grad: Tensor | None, spec: Spec) -> Tensor | None:
    """`grad` in its parameter's dtype and memory order."""
    if grad is None:
        return None
    grad = grad.to(spec.dtype)
    if grad.stride() == spec.strides:
        return grad
    order = memory_order(spec.strides)
    stored = grad.permute(order).clone(memory_format=torch.contiguous_format)
    return stored.permute([order.index(dim) for dim in range(grad.ndim)])
