"""Summing tensors over the ranks so that a gradient can come back through the sum."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from gradsync._autodiff.chain import CollectiveChain
from gradsync._autodiff.checkpoint import in_checkpoint
from gradsync._autodiff.scope import Phase, Scope, active_scopes
from gradsync._autodiff.tracing import tracing
from gradsync._errors import UsageError
from gradsync._torch.func import func_level, is_tracked
from gradsync._tree.leaves import Spec, is_inexact
from gradsync._tree.scalars import vector
from gradsync._wire.tensors import Collective, sum_tensors

CONSTANTS = "(the counts)"
"""The name of a floating leaf that no rank ever differentiates."""


def check_place(call: str) -> None:
    """Raise where the ranks cannot be relied on to call a collective alike."""
    if tracing.is_trial or tracing.is_active:
        raise UsageError(f"{call} cannot be compiled. Call it outside fn, or use `compile=False`.")
    if any(scope.piece is not None for scope in active_scopes()):
        raise UsageError(
            f"{call} was called inside fn under gs.Microbatches, where ranks may have different numbers of "
            "pieces. Pass the batch whole, or use gs.Mean for a count."
        )
    if in_checkpoint.get():
        raise UsageError(f"{call} was called inside gs.checkpoint, which would repeat it. Move it outside.")


def cross(
    crossing: Collective, tensors: Sequence[Tensor], scopes: Sequence[Scope] | None = None
) -> list[Tensor]:
    """The reduced tensors. Integers and bools come back as int64.

    Each rank differentiates its own share of the global loss, so the gradient of a sum's input is the sum of
    all ranks' gradients for its output: the backward pass is the same collective.
    """
    scopes = active_scopes() if scopes is None else scopes
    names = crossing.names if torch.is_grad_enabled() else ()
    free = [index for index, name in enumerate(names) if is_inexact(tensors[index]) and name != CONSTANTS]
    chains = [scope.state(CollectiveChain) for scope in scopes if free and scope.phase is Phase.FORWARD]
    chained = [chain for chain in chains if chain.token is not None]
    if not chained:
        if func_level() or any(tensors[index].requires_grad for index in free):
            return list(_Crossed.apply(_Context(crossing, tuple(scopes)), *tensors))
        with torch.no_grad():
            return sum_tensors(crossing, tensors)

    # A rank whose own share is a constant must still pass the gradient on to the others.
    tracked = [is_tracked(tensors[index]) for index in free]
    context = _Context(replace(crossing, names=(*names, "which leaves are differentiated")), tuple(scopes))
    flags, tokens = vector(tracked, torch.uint8, crossing.device), [chain.token for chain in chained]
    outputs = _Crossed.apply(context, *tensors, flags, *tokens)
    results, (flags, *tokens) = list(outputs[: len(tensors)]), outputs[len(tensors) :]
    wanted = _anywhere(tracked, flags)
    if any(wanted):
        for chain, token in zip(chained, tokens, strict=True):
            chain.token = token
    kept = {index for index, is_wanted in zip(free, wanted, strict=True) if is_wanted}
    return [x if index in kept else x.detach() for index, x in enumerate(results)]


def _anywhere(mine: list[bool], summed: Tensor) -> list[bool]:
    """Which flags some rank has set. The host reads their sum only if this rank cannot tell."""
    return mine if all(mine) or summed.is_meta else [count > 0 for count in summed.tolist()]


@dataclass(frozen=True)
class _Context:
    crossing: Collective
    scopes: tuple[Scope, ...]

    @property
    def count(self) -> int:
        return len(self.crossing.names)


class _Crossed(torch.autograd.Function):
    """Takes the tensors and then each enclosing transform's token, and returns new ones of both."""

    @staticmethod
    def forward(context: _Context, *tensors: Tensor) -> tuple[Tensor, ...]:
        results = sum_tensors(context.crossing, tensors[: context.count])
        return tuple(x.clone() for x in (*results, *tensors[context.count :]))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.context = inputs[0]
        ctx.specs = {i: Spec.of(x) for i, x in enumerate(output[: ctx.context.count]) if is_inexact(x)}
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        forward, scopes = ctx.context.crossing, ctx.context.scopes
        walking = next(
            (scope.state(CollectiveChain) for scope in reversed(scopes) if scope.phase is Phase.BACKWARD),
            None,
        )
        backward = Collective(
            forward.channel,
            f"a backward pass through {forward.call}" + (f" for {walking.pass_label}" if walking else ""),
            forward.device,
            (*(forward.names[index] for index in ctx.specs), "which leaves have a gradient"),
            sum(index < forward.averaged for index in ctx.specs),
            notes=tuple(walking.notes.items()) if walking else (),
        )
        present = [grads[index] is not None for index in ctx.specs]
        outgoing = [spec.zeros() if (grad := grads[i]) is None else grad for i, spec in ctx.specs.items()]
        flags = vector(present, torch.uint8, forward.device)
        *sums, senders = cross(backward, [*outgoing, flags], scopes)
        # Where no rank had a gradient the path stays cut; zeros could turn into NaN further on.
        found = {
            i: x for i, x, flag in zip(ctx.specs, sums, _anywhere(present, senders), strict=True) if flag
        }
        return None, *map(found.get, range(len(grads)))
