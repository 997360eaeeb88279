"""The gradients of a call with `sync=False`: this rank's own, leaf by leaf.

An enclosing transform may differentiate or batch them, which rules out writing into a buffer.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from gradsync._autodiff.scope import is_nested
from gradsync._collectives.averaging import average
from gradsync._step.arguments.call import Call, Piece
from gradsync._step.forward import Forward
from gradsync._step.losses.accumulator import Accumulator, Result, mean_values
from gradsync._step.planning.weighting import Weighting, by_local_counts, read_on_host
from gradsync._tree.leaves import Spec, memory_order, widened
from gradsync._tree.scalars import Scalar, is_known_zero


class LeafSums:
    """A sink that keeps a running sum for each row, kind and input."""

    is_sending = False

    def __init__(self, inputs: int, in_place: bool) -> None:
        self.sums: dict[tuple[str, str], dict[int, Tensor]] = {}
        self.factors: Mapping[str, Scalar] = {}
        """What the current piece's gradients are multiplied by; 1 for a kind that is left out."""
        self._inputs, self._in_place = range(inputs), in_place
        self._owned: set[tuple[str, str, int]] = set()

    def buckets(self, row: str) -> Mapping[int, Sequence[int]]:
        return {0: self._inputs}

    def add(self, row: str, kind: str, is_final: bool, bucket: int, grads: Mapping[int, Tensor]) -> None:
        sums, factor = self.sums.setdefault((row, kind), {}), self.factors.get(kind, 1)
        if is_known_zero(factor):
            return
        for index, grad in grads.items():
            if isinstance(factor, Tensor):  # A piece that counts nothing adds nothing, even if it has a NaN.
                grad = torch.where(factor != 0, widened(grad) * factor, 0)
            elif factor != 1:
                grad = widened(grad) * factor
            if index not in sums:
                sums[index] = grad
            elif self._in_place and (row, kind, index) in self._owned:
                sums[index] += grad
            else:  # Autograd may have given the first gradient to another input too.
                sums[index] = widened(sums[index]) + grad
                self._owned.add((row, kind, index))


class LocalGradients(LeafSums):
    """Weighs and finishes a call on this rank alone. See [Note: counts] in `weighting.py`."""

    def __init__(self, call: Call, accumulator: Accumulator) -> None:
        super().__init__(len(call.inputs), in_place=not is_nested())
        self._call, self._accumulator = call, accumulator
        self._are_means = False

    def weigh(self, forward: Forward, piece: Piece) -> Weighting:
        plan = self._call.plan(self._accumulator.kinds)
        counts = self._call.as_scalars(forward.losses.counts)
        if forward.has_own_collectives or self._call.options.unused == "none":
            counts = read_on_host(counts)
        weighting = by_local_counts(plan, forward, piece, counts)
        self._are_means = not (weighting.shares or weighting.factors)
        self.factors = weighting.factors
        return weighting

    def finish(self) -> Result:
        call, accumulator, specs = self._call, self._accumulator, self._call.params.input_specs
        accumulator.check_rows()
        counts = call.as_scalars(accumulator.counts)
        values = mean_values(accumulator.kinds, accumulator.totals, counts, call.dtype, specs[0].device)
        rows: dict[str, dict[int, Tensor]] = {}
        for (name, kind), sums in self.sums.items():
            row, count = rows.setdefault(name, {}), 1 if self._are_means else counts.get(kind, 0)
            for index, total in sums.items():
                part = average(widened(total), count, call.scale)
                row[index] = row[index] + part if index in row else part
        rows = {name: {i: conform(grad, specs[i]) for i, grad in row.items()} for name, row in rows.items()}
        call.cache.tags |= accumulator.tags
        missing = sorted(call.loss_options.stopped_by(accumulator.totals) - call.cache.tags)
        return Result(accumulator.kinds, values, rows, accumulator.state, accumulator.pieces, missing)


def conform(grad: Tensor, spec: Spec) -> Tensor:
    """`grad` in its parameter's dtype and memory order."""
    grad = grad.to(spec.dtype)
    if grad.stride() == spec.strides:
        return grad
    order = memory_order(spec.strides)
    stored = grad.permute(order).clone(memory_format=torch.contiguous_format)
    return stored.permute([order.index(dim) for dim in range(grad.ndim)])
