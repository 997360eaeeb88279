"""The gradients of a synced call some of whose inputs stay out of the buffer.

Those of blocks are reduce-scattered during the passes; see [Note: gathered blocks] in `_blocks/gatherer.py`.
Those of `local` leaves are not sent: the collectives of the loss have brought every rank's part to the rank
that holds the rows. Both are added up by row and kind, and divided by the kind's count at the end.
"""

from collections.abc import Iterator, Mapping, Sequence

from torch import Tensor

from gradsync._autodiff.backward.accumulation import ONE_BY_ONE
from gradsync._autodiff.graph import leaves_among, reachable
from gradsync._collectives.averaging import average
from gradsync._collectives.shards import is_shared_by, sum_over_replicas
from gradsync._errors import UsageError
from gradsync._guard.channel import Channel
from gradsync._guard.checksum import ReplicatedValues
from gradsync._step.arguments.call import Call, Piece
from gradsync._step.forward import Forward
from gradsync._step.gradients.backward import eager_passes
from gradsync._step.gradients.local import LeafSums
from gradsync._step.gradients.synced import SyncedGradients
from gradsync._step.losses.accumulator import Accumulator
from gradsync._step.losses.parse import UNKNOWN, Kinds
from gradsync._step.planning.weighting import Weighting
from gradsync._tree.leaves import widened
from gradsync._tree.scalars import Scalar, is_known_zero
from gradsync._wire.grad_buffer import GradBuffer


class ShardedGradients(SyncedGradients):
    """`SyncedGradients`, for a call with blocks or with `local` inputs."""

    def __init__(self, call: Call, accumulator: Accumulator, channel: Channel, last: Kinds) -> None:
        super().__init__(call, accumulator, channel, last)
        self._blocks, self._in_blocks = call.blocks, call.blocks.units.unit_of if call.blocks else {}
        self._local = LeafSums(0, in_place=True)
        self._used: dict[str, set[int]] = {}
        self._has_pieces_left = self._blocks is not None
        for index in call.unbuffered.difference(self._in_blocks):
            _check_local(call, index)

    def pieces(self) -> Iterator[Piece]:
        """This rank's pieces. It serves its peers' blocks for as long as they have more."""
        blocks, call = self._blocks, self._call
        if blocks is None:
            yield from call.pieces()
            return
        for piece in call.pieces():
            if call.batches:
                blocks.any_has_piece(True)
            yield piece
            if not call.options.differentiates:
                blocks.settle()
                blocks.compare_work((), (), {})
            blocks.end_piece()
        while call.batches and blocks.any_has_piece(False):
            blocks.settle()
            if call.options.differentiates:
                self._guess_plan()
                self._agree_on_plan()
                self._compare_work(None)
            else:
                blocks.compare_work(None, (), {})
            blocks.end_piece()
        self._has_pieces_left = False

    def weigh(self, forward: Forward, piece: Piece) -> Weighting:
        if self._blocks is not None:
            self._blocks.settle()
        weighting = super().weigh(forward, piece)
        self._local.factors = weighting.factors
        if self._blocks is not None:
            self._is_plan_final = False  # A peer may have more pieces.
            self._compare_work(*self._outline(forward, weighting))
        return weighting

    def buckets(self, row: str) -> Mapping[int, Sequence[int]]:
        return {**super().buckets(row), ONE_BY_ONE: self._plan.unbuffered[row]}

    def add(self, row: str, kind: str, is_final: bool, bucket: int, grads: Mapping[int, Tensor]) -> None:
        if bucket != ONE_BY_ONE:
            super().add(row, kind, is_final, bucket, grads)
            return
        factor = self._weighting.factors.get(kind, 1)
        if is_known_zero(factor):
            return
        self._used.setdefault(row, set()).update(grads)
        for index, grad in grads.items():
            if self._blocks is not None and index in self._in_blocks:
                self._blocks.add((row, kind), index, grad, factor / self._predivisor)
            else:
                self._local.add(row, kind, is_final, bucket, {index: grad})

    def _agree_on_plan(self, sends_counts: bool = False) -> None:
        if not self._has_pieces_left:
            super()._agree_on_plan(sends_counts)
        elif UNKNOWN in (own := self._accumulator.kinds).values():
            self._take_plan(self._accumulator.kinds_with(self._channel.ask(dict(own))))

    def _compare_work(self, outline: object, nodes: int = 0) -> None:
        assert self._blocks is not None
        keys = [(planned.row, planned.kind) for planned in (*self._plan.passes, *self._plan.passes_by_count)]
        self._blocks.compare_work(outline, keys, self._plan.kinds, nodes)

    def _outline(self, forward: Forward, weighting: Weighting) -> tuple[object, int]:
        """The losses that start each backward pass and the units that it reaches; and the passes' size."""
        units = {id(self._call.inputs[index]): unit for index, unit in self._in_blocks.items()}
        outline: list[object] = [sorted(forward.tags & self._call.loss_options.stopped)]
        size = 0
        for _, backward in eager_passes(self._call, forward, weighting):
            roots = {loss.name: loss.value.grad_fn for loss in backward.objectives if loss.value is not None}
            nodes = reachable(roots.values())
            reached, size = {units.get(id(leaf), -1) for leaf in leaves_among(nodes)}, size + len(nodes)
            outline.append((sorted(roots), sorted(reached - {-1})))
        return outline, size

    def _used_inputs(self, buffer: GradBuffer) -> Mapping[str, set[int]]:
        return {row: used | self._used.get(row, set()) for row, used in buffer.used.items()}

    def _replicated_values(self) -> ReplicatedValues:
        values, unbuffered = super()._replicated_values(), self._call.unbuffered
        pairs = enumerate(zip(values.names, values.replicas, strict=True))
        replicas = dict(pair for index, pair in pairs if index not in unbuffered)
        replicas |= self._blocks.rounds.samples if self._blocks else {}
        return values._replace(names=list(replicas), replicas=list(replicas.values()))

    def _rows(self, buffer: GradBuffer, counts: Mapping[str, Scalar]) -> dict[str, dict[int, Tensor]]:
        rows, specs = super()._rows(buffer, counts), self._call.params.input_specs
        of_blocks = self._block_shards(counts)
        for row, found in rows.items():
            inputs = self._plan.unbuffered[row]
            local = [index for index in inputs if index not in self._in_blocks]
            shards = of_blocks.get(row, {}) | {i: self._local_shard(row, i, counts) for i in local}
            for index in inputs:
                spec = specs[index]
                found[index] = spec.wrap(shards[index].to(spec.device)) if index in shards else spec.zeros()
        return rows

    def _block_shards(self, counts: Mapping[str, Scalar]) -> dict[str, dict[int, Tensor]]:
        """This rank's rows of the blocks' gradients, for each row that has had any."""
        if self._blocks is None:
            return {}
        call, units = self._call, self._blocks.units
        totals: dict[str, Tensor] = {}
        for (row, kind), parts in self._blocks.rounds.take_sums().items():
            average(parts, counts[kind] / self._predivisor, call.scale, in_place=True)
            totals[row] = totals[row].add_(parts) if row in totals else parts
        shards: dict[str, dict[int, Tensor]] = {}
        for row in list(totals):
            parts = sum_over_replicas(totals.pop(row), units.placement, call.options.call)
            shards[row] = {}
            for unit in units.all:
                shards[row].update(zip(unit.inputs, unit.scatter.read_part(parts[unit.part]), strict=True))
        return shards

    def _local_shard(self, row: str, index: int, counts: Mapping[str, Scalar]) -> Tensor:
        call, spec = self._call, self._call.params.input_specs[index]
        total = None
        for (name, kind), sums in self._local.sums.items():
            if name == row and index in sums:
                part = average(widened(sums.pop(index)), counts[kind], call.scale)
                total = part if total is None else total + part
        total = widened(spec.empty().zero_()) if total is None else total.contiguous()
        assert spec.placement is not None
        return sum_over_replicas(total, spec.placement, call.options.call).to(spec.dtype)


def _check_local(call: Call, index: int) -> None:
    spec, name = call.params.input_specs[index], call.params.names[index]
    assert spec.placement is not None
    if not is_shared_by(spec.placement, call.options.group):
        raise UsageError(
            f"local names {name}, whose mesh has other ranks than the group of {call.options.call}. "
            "Distribute it over that group, or over a 2-D mesh of its ranks."
        )
    for what, mask in call.bound.mask_tensors.items():
        if what.endswith(f" for {name}") and mask.ndim == len(spec.shape) and len(mask) > 1:
            raise UsageError(
                f"{what} has a row for each of the whole leaf's, but `local` leaves a rank only its own. Use "
                "a mask that is the same for all rows, or apply it inside fn."
            )
