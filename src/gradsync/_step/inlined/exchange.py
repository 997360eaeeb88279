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
from gradsync._torch.foreach import copy_each
from gradsync._torch.host_calls import call_on_host, update_on_host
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
    """What the graph hands to the host, beside the buffer."""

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
        self, flat: Tensor, outgoing: Outgoing, written: Sequence[Tensor]
    ) -> tuple[Sequence[Tensor], dict[str, Tensor]]:
        """Put the exchange of the buffer `flat` into the graph. Returns the global values and state.

        `written` has the inputs that the graph writes. The call takes them too, so that the compiler moves no
        later write ahead of it, and an exchange that raises leaves the optimizer's state as it was.
        """
        sent = {} if outgoing.change is None else outgoing.change.combined()
        values = [flat.new_empty((), dtype=self.dtype) for _ in self.plan.kinds]
        state = {label: torch.empty_like(x) for label, x in sent.items()}
        leaves, structure = flatten(outgoing)
        places = [place for place, x in enumerate(leaves) if isinstance(x, Tensor)]
        constants, labels = [None if isinstance(x, Tensor) else x for x in leaves], list(state)
        results = 1 + len(values) + len(state)

        def on_host(run: Run, tensors: list[Tensor]) -> list[Tensor]:
            filled = constants.copy()
            for place, x in zip(places, tensors[results:], strict=False):
                filled[place] = x
            means, combined = self._run(run, tensors[0], structure.unflatten(filled))
            copy_each(tensors[1:results], [*means.values(), *map(combined.__getitem__, labels)])
            return []

        update_on_host(
            on_host, [flat, *values, *state.values()], [*(leaves[place] for place in places), *written]
        )
        return values, state

    def _run(self, run: Run, flat: Tensor, outgoing: Outgoing) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        plan, channel, replicated = self.plan, run.channel, outgoing.replicated
        buffer = GradBuffer.of(plan.layout, flat)
        state = outgoing.change and StateTransfer(outgoing.change, channel)
        if state is not None:
            state.write(flat[plan.layout.state_span], has_data=True)
        texts = {name: str(on_host(x)) for name, x in outgoing.floats.items()}
        held = with_constants(replicated.held, run.applied[self.number], self.params, self.rules)
        reduction = Reduction(
            buffer, channel, replicated._replace(options={**replicated.options, **texts}, held=held)
        )
        own = Sums(_read(outgoing.own.totals), _read(outgoing.own.counts), senders=1)
        used = {TOTAL: range(len(self.params.inexact))}
        summed = reduction.finish([*plan.scalars.pack(own, rowless=1, used=used), *self.tags])
        values, _, senders = take_means(plan, buffer, summed, channel, on_host(outgoing.scale), self.dtype)
        return values, state.read(flat[plan.layout.state_span], senders) if state else {}


def trace_counts(plan: Plan, counts: Mapping[str, Scalar], like: Tensor) -> dict[str, Tensor]:
    """Put the exchange of the counts into the graph. Returns the global ones, as scalars `like` that."""
    kinds, dtype, device = sorted({*plan.kinds.values()}), like.dtype, like.device
    fixed = {kind: count for kind, count in counts.items() if not isinstance(count, Tensor)}
    varying = [kind for kind in counts if kind not in fixed]

    def on_host(run: Run, tensors: list[Tensor]) -> list[Tensor]:
        totals = total_counts(plan, run.channel, fixed | _read(dict(zip(varying, tensors, strict=True))))
        return [vector([totals[kind] for kind in kinds], dtype, device)]

    given: Any = [counts[kind] for kind in varying]
    [totals] = call_on_host(on_host, given, [like.new_empty(len(kinds))])
    return dict(zip(kinds, totals.unbind(), strict=True))


def _read(scalars: Mapping[str, Scalar]) -> dict[str, Scalar]:
    return {name: on_host(x) for name, x in scalars.items()}
