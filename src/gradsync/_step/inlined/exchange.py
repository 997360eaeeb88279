"""The exchange of an inlined transform: all that the host does for it while the graph runs.

It is the exchange of an eager call, in the same layout and behind the same guards, so ranks that run either
can meet.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from gradsync._guard.channel import Channel
from gradsync._guard.checksum import ReplicatedValues
from gradsync._step.gradients.synced import take_means, total_counts
from gradsync._step.planning.plan import TOTAL, Plan
from gradsync._step.planning.tail import Sums
from gradsync._step.state.applied import Applied
from gradsync._step.state.replicated import with_constants
from gradsync._step.state.rules import Rules
from gradsync._step.state.transfer import StateChange, StateTransfer
from gradsync._torch.host_calls import call_on_host
from gradsync._tree.scalars import Scalar, on_host, vector
from gradsync._tree.signature import Signature
from gradsync._tree.structure import flatten
from gradsync._wire.grad_buffer import GradBuffer
from gradsync._wire.reduction import Reduction


class Run(Protocol):
    """One run of the graph."""

    channel: Channel
    applied: Sequence[Sequence[Applied]]
    """For each transform, the modules that it runs through `apply`."""


class Outgoing(NamedTuple):
    """What the graph hands to the host."""

    grads: Tensor
    """The row of the buffer."""
    factor: Scalar
    own: Sums
    scale: Scalar
    floats: dict[str, Scalar]
    """The options that the user gave as Python numbers, by the names that the checksum gives them."""
    replicated: ReplicatedValues
    change: StateChange | None


class StepExchange(NamedTuple):
    """What stays the same from run to run. It holds no tensor."""

    number: int
    plan: Plan
    params: Signature
    rules: Rules
    dtype: torch.dtype
    tags: Sequence[Scalar]
    """The flags of the stopped tags."""

    def trace(
        self, outgoing: Outgoing, written: Sequence[Tensor]
    ) -> tuple[Tensor, Sequence[Tensor], dict[str, Tensor]]:
        """Put the exchange into the graph. Returns the global row, values, and leaves of the state.

        `written` has the inputs that the graph writes. The call takes them too, so that the compiler moves no
        later write ahead of it, and an exchange that raises leaves the optimizer's state as it was.
        """
        change, span = outgoing.change, self.plan.layout.row_spans[TOTAL][0]
        combined = {} if change is None else change.combined()
        like = [outgoing.grads, outgoing.grads.new_empty(len(self.plan.kinds), dtype=self.dtype)]
        leaves, structure = flatten(outgoing)
        places = [place for place, x in enumerate(leaves) if isinstance(x, Tensor)]
        constants, labels = [None if isinstance(x, Tensor) else x for x in leaves], list(combined)

        def on_host(run: Run, tensors: list[Tensor]) -> list[Tensor]:
            filled = constants.copy()
            for place, x in zip(places, tensors, strict=False):
                filled[place] = x
            buffer, values, state = self._run(run, structure.unflatten(filled))
            return [buffer[span], torch.stack(list(values.values())), *map(state.__getitem__, labels)]

        tensors = [*(leaves[place] for place in places), *written]
        grads, values, *state = call_on_host(on_host, tensors, [*like, *combined.values()], are_new=True)
        return grads, values.unbind(), dict(zip(labels, state, strict=True))

    def _run(self, run: Run, outgoing: Outgoing) -> tuple[Tensor, dict[str, Tensor], dict[str, Tensor]]:
        plan, channel, replicated = self.plan, run.channel, outgoing.replicated
        buffer = GradBuffer(plan.layout)
        buffer.fill(TOTAL, outgoing.grads, on_host(outgoing.factor))
        state = outgoing.change and StateTransfer(outgoing.change, channel)
        if state is not None:
            state.write(buffer.flat[plan.layout.state_span], has_data=True)
        texts = {name: str(on_host(x)) for name, x in outgoing.floats.items()}
        held = with_constants(replicated.held, run.applied[self.number], self.params, self.rules)
        reduction = Reduction(
            buffer, channel, replicated._replace(options={**replicated.options, **texts}, held=held)
        )
        own = Sums(_read(outgoing.own.totals), _read(outgoing.own.counts), senders=1)
        used = {TOTAL: range(len(self.params.inexact))}
        summed = reduction.finish([*plan.scalars.pack(own, rowless=1, used=used), *self.tags])
        values, _, senders = take_means(plan, buffer, summed, channel, on_host(outgoing.scale), self.dtype)
        return buffer.flat, values, state.read(buffer.flat[plan.layout.state_span], senders) if state else {}


def trace_counts(plan: Plan, counts: Mapping[str, Scalar], like: Tensor) -> dict[str, Tensor]:
    """Put the exchange of the counts into the graph. Returns the global ones, as scalars `like` that."""
    kinds, dtype, device = sorted({*plan.kinds.values()}), like.dtype, like.device
    fixed = {kind: count for kind, count in counts.items() if not isinstance(count, Tensor)}
    varying = [kind for kind in counts if kind not in fixed]

    def on_host(run: Run, tensors: list[Tensor]) -> list[Tensor]:
        totals = total_counts(plan, run.channel, fixed | _read(dict(zip(varying, tensors, strict=True))))
        return [vector([totals[kind] for kind in kinds], dtype, device)]

    given: Any = [counts[kind] for kind in varying]
    [totals] = call_on_host(on_host, given, [like.new_empty(len(kinds))], are_new=True)
    return dict(zip(kinds, totals.unbind(), strict=True))


def _read(scalars: Mapping[str, Scalar]) -> dict[str, Scalar]:
    return {name: on_host(x) for name, x in scalars.items()}
