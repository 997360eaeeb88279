"""The backward passes of one piece, and the way of their gradients into a sink."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from torch import Tensor

from gradsync._autodiff.backward.accumulation import ONE_BY_ONE, Accumulation
from gradsync._autodiff.backward.cuts import grad_through_gates
from gradsync._autodiff.backward.passes import Objective, Pass, passes_for
from gradsync._autodiff.backward.streaming import GradientStream
from gradsync._autodiff.graph import reachable, user_function_name
from gradsync._autodiff.scope import Scope
from gradsync._blocks.parts import taking_parts
from gradsync._collectives.averaging import average
from gradsync._errors import UsageError
from gradsync._step.arguments.call import Call
from gradsync._step.arguments.loss_options import Mask
from gradsync._step.forward import Forward
from gradsync._step.planning.plan import PassPlan
from gradsync._step.planning.weighting import Weighting
from gradsync._torch.profiler import named_range
from gradsync._tree.masks import masked
from gradsync._tree.scalars import Scalar, is_known_zero


class GradientSink(Protocol):
    """Where the gradients of the passes go."""

    @property
    def is_sending(self) -> bool:
        """Whether complete buckets leave at once, so that each should be handed over as early as can be."""

    def buckets(self, row: str) -> Mapping[int, Sequence[int]]:
        """The inputs whose gradients it wants together, by the number of their bucket."""

    def add(self, row: str, kind: str, is_final: bool, bucket: int, grads: Mapping[int, Tensor]) -> None:
        """Take the gradients of one bucket. `is_final` says that no later pass of this piece adds to it."""


def run_backward(call: Call, forward: Forward, weighting: Weighting, sink: GradientSink) -> None:
    """Give `sink` the gradients of one piece."""
    run = forward.run
    if run is None:
        if not (forward.can_pause or forward.has_own_collectives):
            _check_equal_shares(weighting)
        for (row, kind), grads in forward.gradients.items():
            for bucket, members in sink.buckets(row).items():
                sink.add(row, kind, False, bucket, {i: grads[i] for i in members if i in grads})
        return
    passes = eager_passes(call, forward, weighting)
    run_passes(
        passes, run.inputs, call.bound.mask, sink, run.extra_targets, run.create_graph, run.accumulation
    )


def _check_equal_shares(weighting: Weighting) -> None:
    """A graph that could not pause has run its passes, so it is too late to put a share into their seeds."""
    kinds = {planned.kind for planned in weighting.passes} & weighting.shares.keys()
    if any(weighting.shares[kind] != 1 and weighting.factors[kind] != 0 for kind in kinds):
        raise UsageError(
            "The ranks' pieces have different counts or numbers of rows, and a collective of "
            "torch.distributed in the compiled fn has mixed their gradients before that could weigh them. "
            "Give every rank pieces of the same size, or use `compile=False`."
        )


def eager_passes(call: Call, forward: Forward, weighting: Weighting) -> list[tuple[PassPlan, Pass]]:
    """The passes over a recorded forward pass. A loss that counts nothing starts none, so no NaN spreads."""
    assert forward.run is not None
    losses, tracked = forward.losses, forward.run.result[0].values
    starts = {}
    for name, kind in losses.kinds.items():
        loss, count = tracked[name], weighting.counts.get(kind, 0)
        if not isinstance(loss, Tensor) or not loss.requires_grad:
            continue
        if not is_known_zero(count) or _may_be_awaited(loss, forward):
            seed = call.seed(name) * weighting.shares.get(kind, 1)
            starts[name] = loss, average(seed, count) if kind in losses.summed else seed
    return split_passes(weighting.passes, starts, forward.run.scope)


def _may_be_awaited(loss: Tensor, forward: Forward) -> bool:
    """Whether the peers may wait for this loss's backward pass, in a collective that is not gradsync's."""
    return forward.has_user_collectives and any(map(user_function_name, reachable([loss.grad_fn])))


def split_passes(
    plans: Sequence[PassPlan], starts: Mapping[str, tuple[Tensor, Scalar]], scope: Scope
) -> list[tuple[PassPlan, Pass]]:
    """The passes that `plans` take on this graph. `starts` has each loss with a graph, and its seed."""
    passes = []
    for planned in plans:
        objectives = []
        for name, stops in planned.stops.items():
            value, seed = starts.get(name, (None, 0))
            objectives.append(Objective(name, value, seed, stops))
        passes += [(planned, backward) for backward in passes_for(objectives, scope)]
    return passes


def run_passes(
    passes: Sequence[tuple[PassPlan, Pass]],
    inputs: Sequence[Tensor],
    mask_of: Callable[[str], Mask | None],
    sink: GradientSink,
    extra_targets: Sequence[Any] = (),
    create_graph: bool = False,
    accumulation: Accumulation | None = None,
) -> None:
    """Run `passes` into `sink`. The last one frees the graph."""
    last_of_row = {planned.row: backward for planned, backward in passes}
    for planned, backward in passes:
        add = functools.partial(sink.add, planned.row, planned.kind, backward is last_of_row[planned.row])
        mask = mask_of(next(iter(planned.stops)))
        deliver = add if mask is None else functools.partial(_add_masked, add, mask)
        buckets, retain = sink.buckets(planned.row), backward is not passes[-1][1]
        run_pass = functools.partial(grad_through_gates, retain=retain, create_graph=create_graph)
        with named_range("backward", backward.label):
            roots, seeds, anchors = backward.prepare(create_graph)
            if accumulation is not None:
                kept = buckets if mask is None else _only(buckets, set(planned.inputs))
                with _in_parts(inputs, kept, accumulation, deliver):
                    accumulation.run(
                        roots, seeds, anchors, kept, deliver, retain=retain, is_sending=sink.is_sending
                    )
                continue
            targets = [*map(inputs.__getitem__, planned.inputs), *anchors, *extra_targets]
            if len(buckets) > 1:
                stream = GradientStream({index: inputs[index] for index in planned.inputs}, buckets, deliver)
                if sink.is_sending:
                    stream.skip_unreachable(roots)
                with stream.receiving() as marker:
                    run_pass([*roots, marker], [*seeds, marker.detach()], [*targets, marker])
            else:
                grads = zip(planned.inputs, run_pass(roots, seeds, targets), strict=False)
                for bucket in buckets:
                    deliver(bucket, {index: grad for index, grad in grads if grad is not None})


def _in_parts(
    inputs: Sequence[Tensor],
    buckets: Mapping[int, Sequence[int]],
    accumulation: Accumulation,
    deliver: Callable[[int, Mapping[int, Tensor]], None],
) -> contextlib.AbstractContextManager[None]:
    if ONE_BY_ONE not in buckets:
        return contextlib.nullcontext()
    chosen = {index: inputs[index] for index in buckets[ONE_BY_ONE]}
    return taking_parts(chosen, accumulation.nodes, functools.partial(deliver, ONE_BY_ONE))


def _only(buckets: Mapping[int, Sequence[int]], inputs: set[int]) -> dict[int, list[int]]:
    return {bucket: [index for index in members if index in inputs] for bucket, members in buckets.items()}


def _add_masked(
    add: Callable[[int, Mapping[int, Tensor]], None], mask: Mask, bucket: int, grads: Mapping[int, Tensor]
) -> None:
    add(bucket, {index: masked(grad, mask.leaves[index]) for index, grad in grads.items()})
