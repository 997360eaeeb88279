"""One call of a transform, from its arguments to its result.

for each piece:  forward -> Losses -> Plan -> ranks agree -> backward into the buffer
then:            exchange -> check -> averages
"""

import contextlib
from typing import Any, NamedTuple

from gradsync._autodiff.scope import is_nested
from gradsync._autodiff.tracing import tracing
from gradsync._errors import UsageError, did_you_mean
from gradsync._guard.channels import channel_of
from gradsync._step.arguments.call import Call, Piece
from gradsync._step.arguments.options import Options, StepConfig
from gradsync._step.compiled.nested import check_compilable
from gradsync._step.compiled.program import run_compiled
from gradsync._step.forward import run_eagerly
from gradsync._step.gradients.backward import run_backward
from gradsync._step.gradients.local import LocalGradients
from gradsync._step.gradients.sharded import ShardedGradients
from gradsync._step.gradients.synced import SyncedGradients
from gradsync._step.gradients.user_collectives import UserCollectives
from gradsync._step.losses.accumulator import Accumulator, Result
from gradsync._step.losses.parse import ALL_ABSENT, ResultShape, structure_for


class Finished(NamedTuple):
    call: Call
    accumulator: Accumulator
    result: Result
    shape: ResultShape


def run_call(
    config: StepConfig, args: tuple[Any, ...], kwargs: dict[str, Any], last: ResultShape | None = None
) -> Finished:
    """Run the transform. `last` is the shape of its previous result, if it has had one."""
    options = config.options
    _check_place(options)
    if tracing.is_trial and is_nested():
        check_compilable(config, [*args, *kwargs.values()])
    channel = channel_of(options.group) if options.sync else None
    gradients: SyncedGradients | LocalGradients | None = None
    with channel.reserved() if channel else contextlib.nullcontext():
        try:
            call = Call(config, args, kwargs, channel, is_first=last is None, by_block=True)
            guess = last or call.cache.last_shape
            accumulator = Accumulator(call.state, call.dtype)
            if channel is None:
                gradients = LocalGradients(call, accumulator)
            else:
                kind = ShardedGradients if call.blocks or call.unbuffered else SyncedGradients
                gradients = kind(call, accumulator, channel, guess.kinds if guess else {})
            collectives = UserCollectives(call)
            with call.blocks.running(call.cache.function) if call.blocks else contextlib.nullcontext():
                for piece in gradients.pieces() if isinstance(gradients, ShardedGradients) else call.pieces():
                    _run_piece(call, piece, accumulator, gradients, collectives)
            call.replicated.check_rules(accumulator.state)
            result = gradients.finish()
            collectives.check_counts()
        except BaseException as error:
            if channel is not None:
                channel.fail(error, is_sending=gradients is not None and gradients.is_sending)
            raise

    if result.missing_tags:
        tag = result.missing_tags[0]
        raise UsageError(
            f"stop names the tag {tag!r}, which fn has not produced on any rank, so nothing was stopped. "
            f"Mark the tensor with `x = gs.tag(x, name)`.{did_you_mean(tag, call.cache.tags)}"
        )
    if result.kinds != accumulator.kinds:  # The peers have filled in a `None`, and so brought new names.
        call.loss_options.check(result.kinds)
    if ALL_ABSENT in result.kinds:
        result = _all_absent(result, last or call.cache.last_shape_of(call.fn))
    structure = structure_for(result.kinds, [accumulator.structure, guess and guess.structure])
    shape = ResultShape(result.kinds, structure)
    if shape != last:
        call.cache.note_result(call.fn, shape)
    return Finished(call, accumulator, result, shape)


def _run_piece(
    call: Call,
    piece: Piece,
    accumulator: Accumulator,
    gradients: SyncedGradients | LocalGradients,
    collectives: UserCollectives,
) -> None:
    # An enclosing transform must see this one's graph, so a nested one is never compiled.
    is_wanted = (call.options.compile or tracing.is_jitting) and not tracing.is_trial
    run = run_compiled if is_wanted and not is_nested() else run_eagerly
    with run(call, piece, accumulator.state) as forward:
        call.loss_options.check(forward.losses.kinds)
        accumulator.add(forward, piece)
        if not call.options.differentiates:
            return
        weighting = gradients.weigh(forward, piece)
        with collectives.guarding(forward, piece, weighting):
            run_backward(call, forward, weighting, gradients)


def _check_place(options: Options) -> None:
    if not is_nested():
        return
    if options.sync:
        raise UsageError(
            f"{options.call} was called inside another transform, where it cannot sync. Give the inner "
            "transform `sync=False`; the outermost one syncs."
        )


def _all_absent(result: Result, last: ResultShape | None) -> Result:
    """No rank had a loss at all, so every loss that an earlier call showed is zero."""
    if last is None and not result.senders:
        raise UsageError(
            "gs.Microbatches has no pieces on any rank, and no earlier call has shown what losses fn "
            "returns. Skip the step, or pass at least one piece."
        )
    kinds = last.kinds if last else result.kinds
    return result._replace(kinds=kinds, values={name: result.values[ALL_ABSENT].clone() for name in kinds})
