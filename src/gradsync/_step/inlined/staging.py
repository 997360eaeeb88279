"""The nodes of a transform while the compiler traces them: the stages of an eager call, on fake tensors."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import SymFloat, SymInt, Tensor

from gradsync._autodiff.chain import CollectiveChain
from gradsync._autodiff.tracing import tracing
from gradsync._collectives.averaging import average
from gradsync._errors import UsageError
from gradsync._guard.channel import Channel
from gradsync._step.arguments.call import WHOLE_BATCH
from gradsync._step.arguments.loss_options import LossOptions
from gradsync._step.compiled.gradient_graph import OTHER_LOSSES
from gradsync._step.compiled.passes import loss_scope, trace_passes
from gradsync._step.forward import Forward
from gradsync._step.gradients.local import conform
from gradsync._step.gradients.synced import predivisor_of, replicated_values
from gradsync._step.inlined.exchange import Outgoing, StepExchange, trace_counts
from gradsync._step.inlined.outline import ABSENT, tensors_for_fn, without_counts
from gradsync._step.inlined.traced import MEAN
from gradsync._step.inlined.trial import TransformTrial
from gradsync._step.losses.accumulator import Accumulator, mean_values
from gradsync._step.losses.parse import LONE, UNKNOWN, Losses, parse
from gradsync._step.planning.plan import TOTAL, Plan
from gradsync._step.planning.tail import Sums
from gradsync._step.planning.weighting import Weighting, by_global_counts, by_own_counts, needs_global_counts
from gradsync._torch.compiler import number_as_tensor
from gradsync._tree.leaves import widened
from gradsync._tree.scalars import Scalar
from gradsync._tree.structure import Tree, map_leaves
from gradsync._tree.traced import leaves_by_path, tensors_in
from gradsync._values.mean import Mean


def plan_of(trial: TransformTrial, channel: Channel | None) -> Plan:
    """The plan of the tried call on `channel`, or of one that sends nothing."""
    call = trial.call
    if channel is None:
        return call.plan(trial.kinds)
    wire = call.wire_options(channel)
    state = call.replicated.transfer(trial.state, call.dtype, channel, wire.device)
    plan = call.plan(trial.kinds, None if state is None else state.layout, wire)
    if TOTAL not in plan.layout.rows or plan.layout.placed_elsewhere:
        raise UsageError("It has no gradient on the device that the ranks exchange on.")
    if not trial.absent.isdisjoint(plan.layout.rows[TOTAL]):
        raise UsageError(_UNSURE)
    return plan


_UNSURE = (
    "Which of its gradients are None is known only during the call, from the counts and the other ranks. "
    'With `unused="zeros"` none is.'
)


class Staging:
    """One transform. With no `channel` it is alone, and the host has no part in it."""

    def __init__(
        self,
        number: int,
        trial: TransformTrial,
        plan: Plan,
        channel: Channel | None,
        written: Sequence[Tensor],
        exits: contextlib.ExitStack,
    ) -> None:
        self._number, self._trial, self._plan, self._channel = number, trial, plan, channel
        self._exits = exits.enter_context(contextlib.ExitStack())
        self._device, self._written = trial.call.inputs[0].device, written

    def begin(self, params: Tree, state: Tree, modules: list[Any], settings: dict[str, Any]) -> list[Tensor]:
        tried, given = self._trial.call, tensors_for_fn(params, state)
        self._params = {path: x for path, x in leaves_by_path(params).items() if isinstance(x, Tensor)}
        inputs = [self._params[path] for path in tried.params.input_paths]
        stand_ins = iter(given)
        owned = {tried.params.input_paths[index] for index in tried.owned}
        tracked = {path: x if path in owned else next(stand_ins) for path, x in self._params.items()}
        self._leaves = [tracked[path] for path in tried.params.input_paths]

        self._floats: dict[int, Tensor] = {}
        weights, masks, stop = settings["loss_options"]
        masks = map_leaves(lambda x: float(x) if isinstance(x, SymFloat | SymInt) else x, masks)
        loss_options = LossOptions(map_leaves(self._as_option, weights), masks, stop)
        with torch.no_grad():
            scale = self._as_option(settings["scale"])
            self._call = tried.with_tensors(inputs, state, modules, loss_options, scale)
        self._exits.enter_context(tracing.active())
        self._exits.callback(torch.clear_autocast_cache)  # The parameters may change before the next call.
        self._scope = self._exits.enter_context(loss_scope(self._call))
        return given

    def end(self, losses: Tree, state: Tree, modules: list[Any]) -> list[Tensor | None]:
        call = self._call
        with self._exits:
            parsed = parse(self._with_means(losses, self._as_count), WHOLE_BATCH.weight)
            if UNKNOWN in parsed.kinds.values():
                raise UsageError(ABSENT)
            if parsed.kinds != self._trial.kinds:
                raise UsageError(OTHER_LOSSES)
            if call.optional:
                self._check_counted(losses)
            grads, factor = self._differentiate(parsed)
            with torch.no_grad():
                call.modules.buffers = [buffers for _, buffers in modules]
                accumulator = Accumulator(None, call.dtype)
                accumulator.add(Forward(parsed.map(Tensor.detach), state, None, set()), WHOLE_BATCH)
                finish = self._finish_alone if self._channel is None else self._finish_together
                grads, values, new_state = finish(grads, factor, accumulator)
                old_state = tensors_in(state, state)
                owned_state = [
                    torch.empty_like(old).copy_(new)
                    for old, new in zip(old_state, tensors_in(new_state, state), strict=True)
                ]
        by_path = {call.params.input_paths[index]: grad for index, grad in grads.items()}
        names = [path or LONE for path in leaves_by_path(without_counts(losses))]
        return [*(values[name].clone() for name in names), *owned_state, *map(by_path.get, self._params)]

    def _check_counted(self, losses: Tree) -> None:
        """An input that only losses of count 0 reach is unused, so the graph must be sure of their counts."""
        sure = parse(self._with_means(losses, lambda n: not isinstance(n, Tensor) and bool(n > 0)), 1)
        if not all(sure.counts[kind] for kind in self._plan.trained):
            raise UsageError(_UNSURE)

    def _differentiate(self, losses: Losses) -> tuple[dict[int, Tensor], Scalar]:
        """This rank's gradients, with zeros where they are due, and the factor of [Note: counts]."""
        call, plan = self._call, self._plan
        weighting = self._weigh(losses)
        starts = {}
        for name, kind in losses.kinds.items():
            loss = losses.values[name]
            if isinstance(loss, Tensor) and loss.requires_grad and not call.loss_options.is_metric(name):
                seed = self._on_device(call.seed(name), call.dtype)
                starts[name] = loss, average(seed, weighting.counts[kind]) if kind in losses.summed else seed
        shares = {kind: self._on_device(share, call.dtype) for kind, share in weighting.shares.items()}
        sums = trace_passes(
            call, self._scope, plan.passes, starts, losses.kinds, shares, self._leaves, call.bound.mask
        )
        kind = plan.divisors.get(TOTAL, "")
        grads = sums.get((TOTAL, kind), {})
        if frozenset(call.optional).difference(grads) != self._trial.absent:
            raise UsageError("Its graph uses other parameters than its eager run did.")
        for index, spec in enumerate(call.params.input_specs):
            if index not in grads and index not in call.optional:
                grads[index] = spec.zeros()
        return grads, weighting.factors.get(kind, 1)

    def _weigh(self, losses: Losses) -> Weighting:
        call, plan, channel = self._call, self._plan, self._channel
        has_collectives = self._scope.state(CollectiveChain).has_collectives
        if has_collectives and not call.options.sync:
            raise UsageError("It has `sync=False` and a collective in its loss.")
        counts = call.as_scalars(losses.counts)
        if not needs_global_counts(plan, Forward(losses, None, None, set(), has_collectives), WHOLE_BATCH):
            return by_own_counts(plan, counts)
        if channel is None:
            return by_global_counts(plan.passes, counts, counts, 1)
        totals = trace_counts(plan, losses.counts, self._on_device(0, call.dtype))
        return by_global_counts(plan.passes, counts, totals, channel.size)

    def _finish_alone(
        self, grads: Mapping[int, Tensor], factor: Scalar, accumulator: Accumulator
    ) -> tuple[dict[int, Tensor], dict[str, Tensor], Tree]:
        """This rank's means are the result, unless it has counted nothing."""
        call, means = self._call, {}
        for index, grad in grads.items():
            mean = _unless_uncounted(widened(grad) / call.scale, factor)
            means[index] = conform(mean, call.params.input_specs[index])
        counts = call.as_scalars(accumulator.counts)
        values = mean_values(self._plan.kinds, accumulator.totals, counts, call.dtype, self._device)
        return means, values, accumulator.state

    def _finish_together(
        self, grads: Mapping[int, Tensor], factor: Scalar, accumulator: Accumulator
    ) -> tuple[dict[int, Tensor], dict[str, Tensor], Tree]:
        call, plan, layout = self._call, self._plan, self._plan.layout
        change = call.replicated.change(accumulator.state, call.dtype, self._device)
        replicated = replicated_values(call, accumulator)
        floats = {name: x for name, x in replicated.constants.items() if id(x) in self._floats}
        constants = {name: x for name, x in replicated.constants.items() if name not in floats}
        factor = factor / predivisor_of(layout.wire)
        parts = [
            _unless_uncounted(part * factor, factor)
            for bucket in layout.buckets
            for part in bucket.layout.packed([grads[index] for index in bucket.inputs], layout.dtype)
        ]
        flat = torch.cat([*parts, parts[0].new_empty(layout.size - layout.state_span.start)])
        outgoing = Outgoing(
            Sums(accumulator.totals, accumulator.counts, 1),
            call.options.scale,
            dict(floats),
            replicated._replace(constants=constants),
            change,
        )
        stopped = call.loss_options.stopped
        tags = plan.scalars.pack_tags(stopped, stopped)
        exchange = StepExchange(self._number, plan, call.params, call.options.state_rules, call.dtype, tags)
        sent = set(map(id, call.inputs))
        values, combined = exchange.trace(flat, outgoing, [x for x in self._written if id(x) not in sent])
        means = dict(grads)  # Those that a mask keeps off the wire are zeros.
        for bucket in layout.buckets:
            means.update(zip(bucket.inputs, bucket.layout.unpacked(flat[bucket.span]), strict=True))
        state = change and call.replicated.receive(combined)
        return means, dict(zip(plan.kinds, values, strict=True)), state

    def _as_option(self, value: Any) -> Scalar:
        """A weight or the loss scale. One that varies becomes a tensor, unless it makes a metric."""
        if not isinstance(value, SymFloat | SymInt):
            return value  # type: ignore[no-any-return]
        if value == 0:
            return 0.0
        tensor = number_as_tensor(value)
        self._floats[id(tensor)] = tensor
        return tensor

    def _with_means(self, losses: Tree, as_count: Callable[[Any], Scalar]) -> Tree:
        """Plain losses as `fn` returned them, with tensors for the numbers that vary."""
        if isinstance(losses, dict) and MEAN in losses:
            given, count, is_total = losses[MEAN]
            return (Mean if is_total else Mean.of)(self._with_means(given, as_count), as_count(count))
        if isinstance(losses, dict):
            return {key: self._with_means(x, as_count) for key, x in losses.items()}
        if isinstance(losses, SymFloat | SymInt):
            return self._on_device(losses, self._call.dtype)
        return [self._with_means(x, as_count) for x in losses] if isinstance(losses, list) else losses

    def _as_count(self, count: Any) -> Any:
        if isinstance(count, SymInt | SymFloat) and not count >= 0:
            raise UsageError("A count is negative.")
        if isinstance(count, SymInt):
            return torch.full((), count, dtype=torch.int64, device=self._device)  # type: ignore[call-overload]
        if isinstance(count, SymFloat | Tensor):
            return self._on_device(count, getattr(count, "dtype", self._call.dtype))
        return count

    def _on_device(self, scalar: Any, dtype: torch.dtype) -> Tensor:
        """`scalar` as a tensor on the device. It multiplies, since a copy from the host would wait."""
        tensor: Tensor = (torch.ones((), dtype=dtype, device=self._device) * scalar).to(dtype)
        return tensor


def _unless_uncounted(grad: Tensor, factor: Scalar) -> Tensor:
    """A batch that counts nothing adds nothing, even if it has a NaN."""
    if isinstance(factor, Tensor):
        return torch.where(factor != 0, grad, 0)
    return grad if factor else torch.zeros_like(grad)
