"""How a piece's counts weigh its gradients.

[Note: counts]
A backward pass is always that of each loss's mean over this piece: a total of `n` things is seeded with
`1 / n`. So a tensor hook, an `autograd.Function` and float16 see the same numbers however the loss was
written. The count `n` then enters in two parts: the *share* multiplies the seed, and the *factor* multiplies
the finished gradient.

With `N` for the global count of a kind, `M` for the count of this piece on all ranks, and `R` ranks:

    case                            passes          share      factor   before sending   final divisor
    one count, or a Jacobian        one             1          n        -                N
    several counts, whole batch     one             n R / N    1        -                R
    several counts, micro-batches   one per count   1          n        times R / N      R
    a collective in the loss        as above        n R / M    M / R    as above         as above

A collective mixes the ranks' gradients during the pass, so the factor must then be the same on every rank. A
compiled graph that cannot pause for the global counts is treated as micro-batches are.

On a CPU, the factor and the final divisor are both divided by `R`. The first division comes free with the
copy into the buffer, and the second is then often by 1, which saves going over the whole buffer again.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from gradsync._collectives.averaging import average
from gradsync._step.arguments.call import Piece
from gradsync._step.forward import Forward
from gradsync._step.losses.parse import PLAIN
from gradsync._step.planning.plan import PassPlan, Plan
from gradsync._tree.scalars import Scalar


class Weighting(NamedTuple):
    """Which passes to run for one piece, and their numbers by kind. An absent share or factor is 1."""

    passes: Sequence[PassPlan]
    counts: Mapping[str, Scalar]
    shares: Mapping[str, Scalar] = {}
    factors: Mapping[str, Scalar] = {}


def passes_of(plan: Plan, forward: Forward, piece: Piece) -> Sequence[PassPlan]:
    """The backward passes of a synced piece."""
    return plan.passes if _can_merge_passes(forward, piece) else plan.passes_by_count


def _can_merge_passes(forward: Forward, piece: Piece) -> bool:
    """Whether the final counts can be known before the backward pass, so that all kinds can share one."""
    return piece.number is None and forward.can_pause


def needs_global_counts(plan: Plan, forward: Forward, piece: Piece) -> bool:
    """Whether the ranks must add up their counts before this piece's backward passes."""
    if forward.has_any_collectives:  # Whole batches of plain losses all have the count 1.
        return not (piece.number is None and plan.trained <= {PLAIN})
    return plan.combines_counts and _can_merge_passes(forward, piece)


def by_own_counts(plan: Plan, counts: Mapping[str, Scalar]) -> Weighting:
    return Weighting(plan.passes_by_count, counts, factors=counts)


def by_global_counts(
    passes: Sequence[PassPlan], counts: Mapping[str, Scalar], totals: Mapping[str, Scalar], ranks: int
) -> Weighting:
    shares = {kind: average(counts.get(kind, 0) * ranks, total) for kind, total in totals.items()}
    factors = {kind: total / ranks for kind, total in totals.items()}
    return Weighting(passes, counts, shares, factors)


def by_local_counts(plan: Plan, forward: Forward, piece: Piece, counts: Mapping[str, Scalar]) -> Weighting:
    """The weighting of a call with `sync=False`. A whole batch needs none, as its means are the result."""
    if forward.has_own_collectives:  # It mixes the ranks' gradients, so each count must be in its seed.
        return Weighting(plan.passes_by_count, counts, shares=counts)
    if _can_merge_passes(forward, piece) and not any(isinstance(count, Tensor) for count in counts.values()):
        return Weighting(plan.passes, counts)
    return by_own_counts(plan, counts)


def read_on_host(counts: Mapping[str, Scalar]) -> dict[str, Scalar]:
    """`counts` as Python numbers, even if that means waiting for a device.

    A loss that counts nothing may be NaN. Where it shares a pass with other losses or other ranks, only the
    host can keep it out, by not starting from it. With `unused="none"`, what was used depends on that too.
    """
    return {k: float(n) if isinstance(n, Tensor) and not n.is_meta else n for k, n in counts.items()}


def overlap_obstacle(plan: Plan, forward: Forward, piece: Piece) -> str | None:
    """Why no bucket can leave during this piece's backward pass, or `None` if they can."""
    if forward.is_compiled:
        return "a compiled graph gives all its gradients at once"
    if forward.has_blocks:
        return "the blocks' gradients leave during the backward pass in any case"
    if forward.has_any_collectives:
        return "the loss has collectives of its own"
    if plan.combines_counts and piece.number is not None:
        return "under micro-batches, several counts are known only at the end"
    if not piece.is_last:
        return "the last micro-batch is known only if gs.Microbatches is given a list"
    return None
