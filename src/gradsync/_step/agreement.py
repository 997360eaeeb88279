"""What the ranks settle before they sum their gradients: which losses there are, and the counts."""

from collections.abc import Mapping

from gradsync._guard.channel import Channel
from gradsync._guard.manifest import Manifest
from gradsync._step.accumulator import Accumulator
from gradsync._step.losses import UNKNOWN, Kinds, resolve, with_empty_means
from gradsync._step.plan import Plan
from gradsync._tree.scalars import Scalar, entries
from gradsync._wire.exchange import Exchange


def likely_kinds(accumulator: Accumulator, last: Kinds) -> Kinds:
    """This rank's kinds, with each `None` taken for what stood in its place in the `last` call."""
    if UNKNOWN not in accumulator.kinds.values():
        return accumulator.kinds
    return with_empty_means(resolve(accumulator.kinds, [last]), accumulator.counts)


def agreed_kinds(accumulator: Accumulator, guess: Kinds, channel: Channel, next_exchange: Manifest) -> Kinds:
    """The kinds of all ranks, for a rank that returned a `None`.

    It need not ask its peers if, by its `guess`, the `next_exchange` is the very one that they predict.
    """
    own = accumulator.kinds
    if guess.keys() == own.keys() and UNKNOWN not in guess.values() and channel.expects(next_exchange):
        return guess
    return with_empty_means(resolve(own, channel.ask(dict(own))), accumulator.counts)


def total_counts(plan: Plan, counts: Mapping[str, Scalar], channel: Channel) -> dict[str, Scalar]:
    """Each kind's count over all ranks, in one all-reduce of a few numbers."""
    summed = Exchange(channel, plan.counts_manifest).finish(scalars=plan.scalars.pack_counts(counts))
    return plan.scalars.unpack_counts(entries(summed))
