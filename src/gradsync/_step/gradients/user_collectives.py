"""Guarding the collectives of `torch.distributed` that a user's own code runs in a backward pass.

A rank that skips one, as it does where its loss is `None`, would leave its peers waiting. So after a forward
pass with such collectives, the ranks compare an outline of their backward passes. Outlines may differ in a
right program. The ranks then meet before each collective of the passes, and raise if some never get to it.

A collective with no counterpart in the forward pass comes too late for the counts to weigh the gradients that
it mixes. The result is then right only if all ranks had the same counts, which they compare at the end.
"""

import contextlib
from collections.abc import Iterator, Sequence

import torch

from gradsync._autodiff.chain import CollectiveChain
from gradsync._autodiff.graph import reachable, user_function_name
from gradsync._errors import MismatchError
from gradsync._guard.manifest import digest
from gradsync._step.arguments.call import Call, Piece
from gradsync._step.forward import Forward
from gradsync._step.gradients.backward import eager_passes
from gradsync._step.losses.parse import PLAIN
from gradsync._step.planning.weighting import Weighting
from gradsync._torch.interception import BeforeCollectives
from gradsync._torch.transforms import OutsideTransforms
from gradsync._tree.scalars import Scalar
from gradsync._wire.tensors import Collective, Pairs, sum_with_flags

# A mismatch quotes each rank's place, so this advice reaches all ranks.
_AT_A_COLLECTIVE = (
    "the backward pass of a collective of torch.distributed (every rank's losses must lead to it, so return "
    "`gs.Mean(loss, 0)` or `0 * loss` in place of None)"
)


class UserCollectives:
    """The guard of one call. It sends nothing unless the user's code runs a collective on its group."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self._counts: list[Scalar] = []
        """The counts of the passes whose gradients a collective has mixed unweighted."""

    @contextlib.contextmanager
    def guarding(self, forward: Forward, piece: Piece, weighting: Weighting) -> Iterator[None]:
        """Enclose the backward passes of one piece."""
        before = self._call.user_collectives()
        if forward.has_user_collectives and not forward.is_compiled and self._differ(forward, weighting):
            with BeforeCollectives(self._before_collective):
                yield
            self._gather("the end of the backward pass")
        else:
            yield
        if self._call.user_collectives() != before and not weighting.shares:
            kinds = sorted({planned.kind for planned in weighting.passes})
            if piece.number is not None or kinds != [PLAIN]:  # A whole batch's plain losses have the count 1.
                self._counts += [weighting.counts.get(kind, 0) for kind in kinds]

    def check_counts(self) -> None:
        """Raise if unweighted gradients were mixed, and should not have been. No exchange may be open."""
        if self._counts and len(set(self._gather("the comparison of the counts", self._counts))) > 1:
            raise MismatchError(
                "A hook or an autograd.Function ran a collective in the backward pass alone, so it mixed the "
                "ranks' gradients before their unequal counts or rows could weigh them. Use `gs.all_sum` or "
                "`gs.all_gather` in the loss, or return `total / gs.all_mean(count)` from a whole batch."
            )

    def _differ(self, forward: Forward, weighting: Weighting) -> bool:
        """Whether the ranks differ in the losses that start a pass, or in the Functions that it reaches."""
        outline = []
        for _, backward in eager_passes(self._call, forward, weighting):
            roots = {loss.name: loss.value.grad_fn for loss in backward.objectives if loss.value is not None}
            functions = filter(None, map(user_function_name, reachable(roots.values())))
            outline.append((sorted(roots), sorted(functions)))
        assert forward.run is not None
        notes = tuple(forward.run.scope.state(CollectiveChain).notes.items())
        return len(set(self._gather("the start of the backward pass", list(digest(outline)), notes))) > 1

    def _before_collective(self, group_name: str) -> None:
        assert self._call.channel is not None
        if self._call.channel.is_user_collective(group_name):
            self._gather(_AT_A_COLLECTIVE)

    def _gather(
        self, place: str, numbers: Sequence[Scalar] = (0,), notes: Pairs = ()
    ) -> list[tuple[float, ...]]:
        """Each rank's `numbers`, on the host. It raises unless all ranks are at the same `place`."""
        channel = self._call.channel
        assert channel is not None
        with OutsideTransforms():
            table = torch.zeros(channel.size, len(numbers), dtype=torch.float64, device="cpu")
            table[channel.rank] = table.new_tensor([float(number) for number in numbers])
            collective = Collective(channel, place, channel.wire_device(), ("the numbers",), notes=notes)
            [summed] = sum_with_flags(collective, [table], []).tensors
            if collective.device.type != "cpu":  # Under NCCL alone, its checksum would be read late.
                channel.check_pending()
            return list(map(tuple, summed.tolist()))
