"""One call of a transform: differentiate each piece, add them up, and reduce."""

import warnings
from collections.abc import Callable
from typing import Any

import torch

from gradsync._autodiff.scope import is_nested
from gradsync._autodiff.tracing import tracing
from gradsync._errors import UsageError, did_you_mean, listing
from gradsync._guard.channel import Channel
from gradsync._guard.channels import channel_of
from gradsync._step.call import Call
from gradsync._step.compiled import Compiled
from gradsync._step.differentiate import Differentiator
from gradsync._step.local import Result, finish_locally
from gradsync._step.losses import Kinds
from gradsync._step.options import LossOptions, Options
from gradsync._step.reduce import Reduction
from gradsync._step.tally import Tally


class Runner:
    def __init__(self, fn: Callable[..., Any], options: Options, mix: LossOptions) -> None:
        if isinstance(fn, torch.nn.Module) or not callable(fn):
            raise UsageError(
                f"{options.call} takes a function of the parameters, but got a {type(fn).__name__}. Take "
                "`params, apply = gs.functional(module)`, and write `def loss(params, batch): ...`."
            )
        self.fn, self.options, self.mix = fn, options, mix
        self._differentiate = (Compiled if options.compile else Differentiator)(fn, options, mix)
        self._missing_tags: set[str] = set()
        self._kinds: Kinds | None = None

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Result, Tally, Call]:
        options, nested = self.options, is_nested()
        if options.sync and nested:
            raise UsageError(
                f"{options.call} was called inside another transform, where it cannot sync. Give the inner "
                "transform `sync=False`; the outermost one syncs."
            )
        if nested and tracing.is_trial:
            raise UsageError(
                f"A nested {options.call} cannot be compiled. Inside fn use `torch.func.grad` or "
                "`gs.penalties.input_grad`, or give the outer transform `compile=False`."
            )
        channel = channel_of(options.group) if options.sync else None
        try:
            call = Call(options, args, kwargs)
            tally = self._add_up(call, channel, nested)
        except BaseException:
            if channel is not None:
                channel.failures += 1
            raise
        if channel is None:
            result = finish_locally(tally, call, options)
        else:
            result = Reduction(tally, call, options, self.mix, channel).run(self._kinds)
        if result.kinds is not tally.kinds:
            self.mix.check(result.kinds)
        if "" in result.kinds:
            result = self._recall(result, tally)
        self._kinds = result.kinds
        return result, tally, call

    def _add_up(self, call: Call, channel: Channel | None, nested: bool) -> Tally:
        options = self.options
        if options.differentiates and torch.is_inference_mode_enabled():
            raise UsageError(
                f"{options.call} cannot run under torch.inference_mode(). Use `gs.evaluate` there."
            )
        if options.sync:
            call.params.device  # noqa: B018  (raises before the work if there are several)
        tally = Tally(options, call.state, in_place=not nested)
        for piece in call.pieces():
            tally.add(self._differentiate(call, piece, tally.state, channel))
        missing = self.mix.stopped - tally.tags - self._missing_tags
        if missing and tally.totals:
            self._missing_tags |= missing
            warnings.warn(
                f"stop names the tag {listing(sorted(missing))}, which fn did not produce, so nothing was "
                "stopped there. Mark the tensor with `x = gs.tag(x, name)`."
                + did_you_mean(min(missing), tally.tags),
                stacklevel=4,
            )
        return tally

    def _recall(self, result: Result, tally: Tally) -> Result:
        """No rank had a loss at all: every loss that an earlier call showed is zero."""
        if self._kinds is None and not tally.pieces:
            raise UsageError(
                "gs.Microbatches has no pieces on any rank, and no earlier call has shown what losses fn "
                "returns. Skip the step, or pass at least one piece."
            )
        kinds = self._kinds or result.kinds
        return result._replace(kinds=kinds, values={name: result.values[""].clone() for name in kinds})
