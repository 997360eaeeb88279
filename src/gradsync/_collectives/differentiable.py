"""Running a collective so that derivatives can pass through it.

Each rank differentiates its own share of the global loss. A collective is linear, so its backward pass is the
transposed collective over all ranks' gradients, and its `jvp` is the same one over their tangents. The values
are sent first, beneath any transform, and a graph node is then attached to the results that need one.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor

from gradsync._autodiff.chain import CollectiveChain
from gradsync._autodiff.collective_log import is_logging, send_once
from gradsync._autodiff.recompute.side_chains import open_chains
from gradsync._autodiff.scope import Scope, active_scopes
from gradsync._autodiff.tracing import tracing
from gradsync._collectives.in_graph import Staged
from gradsync._collectives.place import in_backward_pass, in_forward_code, in_piece, transpose_of
from gradsync._errors import UsageError
from gradsync._torch.autograd import is_in_function_forward
from gradsync._torch.func import at_level, func_level, is_tracked
from gradsync._torch.functions import apply
from gradsync._torch.transforms import OutsideTransforms, is_forward_mode, plain_value
from gradsync._tree.leaves import is_inexact
from gradsync._wire.tensors import Collective, Operation, Reply, sum_with_flags

CONSTANTS = "(the counts)"
"""The name of a floating leaf that no rank ever differentiates."""

_Place: TypeAlias = Callable[[Collective, Sequence[Scope]], Collective]
_Kind: TypeAlias = tuple[torch.Size, torch.dtype, torch.device]


def run_collective(
    collective: Collective, tensors: Sequence[Tensor], operation: Operation = sum_with_flags
) -> list[Tensor]:
    """The results of `operation`, by default the sums over the ranks, as differentiable tensors."""
    scopes = active_scopes()
    reply, wanted = send_values(collective, tensors, _differentiated(collective, tensors), scopes, operation)
    return _attach(collective, tensors, reply, wanted, scopes)


def send_values(
    collective: Collective,
    tensors: Sequence[Tensor],
    flags: list[bool],
    scopes: Sequence[Scope],
    operation: Operation = sum_with_flags,
) -> tuple[Reply, list[bool]]:
    """The reply, and which of its tensors need a graph node. `flags` say which this rank differentiates."""
    reply = _send(collective, operation, tensors, flags, scopes, in_forward_code)
    if is_in_function_forward():
        for chain in open_chains(scopes):
            chain.has_hidden_collectives = True
    # In a transform, a rank whose own input is a constant must still pass the gradient on to the others.
    is_in_transform = torch.is_grad_enabled() and any(
        scope.state(CollectiveChain).anchor is not None for scope in scopes
    )
    if is_in_transform or any(flags):
        flags = _on_any_rank(collective, tensors, flags, reply.flags)
    return reply, flags


def _differentiated(collective: Collective, tensors: Sequence[Tensor]) -> list[bool]:
    """Which of `tensors` this rank may take a derivative for."""
    if is_forward_mode():
        return _floating(collective, tensors)
    if not torch.is_grad_enabled():
        return [False] * len(tensors)
    return [is_tracked(x) for x in tensors]


def _floating(collective: Collective, tensors: Sequence[Tensor]) -> list[bool]:
    return [is_inexact(x) and name != CONSTANTS for name, x in zip(collective.names, tensors, strict=True)]


def _on_any_rank(
    collective: Collective, tensors: Sequence[Tensor], mine: list[bool], counts: Tensor
) -> list[bool]:
    """Which flags some rank has set. The host reads their `counts` only if this rank cannot tell."""
    if all(mine) or counts.is_meta or mine == _floating(collective, tensors):
        return mine
    with OutsideTransforms():
        return [count > 0 for count in counts.tolist()]


def _send(
    collective: Collective,
    operation: Operation,
    tensors: Sequence[Tensor],
    flags: Sequence[bool],
    scopes: Sequence[Scope],
    place: _Place,
) -> Reply:
    """Run `operation` on the values of `tensors`, unless a log has its reply."""

    def send() -> Reply:
        described = place(collective, scopes)
        if tracing.is_active:
            with OutsideTransforms():
                return Staged.of(operation)(described, [value_of(x, collective.call) for x in tensors], flags)
        with collective.channel.synced_call(), OutsideTransforms():
            reply = operation(described, [value_of(x, collective.call) for x in tensors], flags)
        return reply._replace(vjp=transpose_of(collective.channel.calls, reply.vjp))

    return send_once(collective.call, send)


def value_of(x: Tensor, call: str) -> Tensor:
    """The plain tensor beneath `x`. Call it in `OutsideTransforms`."""
    value = plain_value(x)
    if value is None:
        raise UsageError(
            f"Found {call} under torch.vmap, which jacrev and jacfwd use too. Call it on the whole batch, "
            "outside the vmap, or take one `vjp` or `jvp` at a time."
        )
    return value


def _attach(
    collective: Collective,
    inputs: Sequence[Tensor],
    reply: Reply,
    wanted: Sequence[bool],
    scopes: Sequence[Scope],
) -> list[Tensor]:
    """The tensors of `reply`, with the `wanted` ones joined to their inputs and to the open chains."""
    # The caller may write to its results, but not to a log's tensors or, under torch.func, to plain ones.
    must_copy = func_level() or is_logging()
    results = [
        x.clone() if must_copy and not is_wanted else x
        for x, is_wanted in zip(reply.tensors, wanted, strict=True)
    ]
    live = [index for index, is_wanted in enumerate(wanted) if is_wanted]
    if not live:
        return results

    names = tuple([collective.names[index] for index in live])
    link = Link(collective._replace(names=names), reply.jvp, reply.vjp, scopes, [results[i] for i in live])
    outputs = apply_chained(_Attached, scopes, link, *[inputs[index] for index in live])
    for index, output in zip(live, outputs, strict=False):
        results[index] = output
    return results


def apply_chained(function: type[torch.autograd.Function], scopes: Sequence[Scope], *args: Any) -> Any:
    """Apply a function that takes tokens after `args` and returns new ones last, and extend their chains."""
    chains = open_chains(scopes) if torch.is_grad_enabled() else []
    latest = [chain.token for chain in chains if chain.token is not None]
    tokens = [at_level(token, func_level()) for token in latest]  # A jvp runs beneath later transforms.
    if not chains and not func_level() and torch.is_grad_enabled() and not is_forward_mode():
        # Only another rank's input may require grad, and the node must be recorded here too.
        tokens = [torch.zeros((), device="cpu", requires_grad=True)]
    outputs = apply(function, *args, *tokens)
    for chain, before, token in zip(chains, latest, outputs[len(outputs) - len(tokens) :], strict=False):
        # A jvp has meanwhile put the collective of the tangents on the chain.
        chain.token = token if chain.token is before else token + chain.token
    return outputs


@dataclass
class Link:
    """What a graph node knows of its collective."""

    collective: Collective
    jvp: Operation
    vjp: Operation
    scopes: Sequence[Scope]
    results: list[Tensor]
    """The values that the node hands out. It keeps none of them."""

    def send_gradients(self, grads: Sequence[Tensor | None], kinds: Sequence[_Kind]) -> list[Tensor | None]:
        """The gradients of the inputs, from those of the results, which `kinds` describes."""
        call = f"a backward pass through {self.collective.call}"
        collective = self.collective._replace(call=call, handshake_fields=())
        return self._send_derivatives(collective, self.vjp, grads, kinds, in_backward_pass)

    def send_tangents(self, tangents: Sequence[Tensor | None], kinds: Sequence[_Kind]) -> list[Tensor | None]:
        """The tangents of the results, from those of the inputs, which `kinds` describes."""
        collective = self.collective._replace(call=f"a jvp of {self.collective.call}")
        return self._send_derivatives(collective, self.jvp, tangents, kinds, in_piece)

    def _send_derivatives(
        self,
        collective: Collective,
        operation: Operation,
        given: Sequence[Tensor | None],
        kinds: Sequence[_Kind],
        place: _Place,
    ) -> list[Tensor | None]:
        """Run `operation` on gradients or tangents. The tokens, which come last, get none."""
        count = len(collective.names)
        present = [x is not None for x in given[:count]]
        tensors = list(map(_or_zeros, given[:count], kinds))
        reply = _send(collective, operation, tensors, present, self.scopes, place)
        found = _on_any_rank(collective, tensors, present, reply.flags)
        is_recorded = torch.is_grad_enabled() or is_forward_mode()
        results = _attach(collective, tensors, reply, [is_recorded and flag for flag in found], self.scopes)
        # Where no rank had a derivative the path stays cut, since zeros could turn into NaN further on.
        derivatives = [x if flag else None for x, flag in zip(results, found, strict=True)]
        return derivatives + [None] * (len(given) - count)


class _Attached(torch.autograd.Function):
    """Takes the inputs of a collective that has run, then the tokens. Returns its results and new tokens."""

    generate_vmap_rule = True

    @staticmethod
    def forward(link: Link, *tensors: Tensor) -> tuple[Tensor, ...]:
        results, link.results = link.results, []
        return tuple([x.clone() for x in (*results, *tensors[len(results) :])])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.link = inputs[0]
        ctx.inputs = [(x.shape, x.dtype, x.device) for x in inputs[1:]]
        ctx.outputs = [(x.shape, x.dtype, x.device) for x in output]
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *ctx.link.send_gradients(grads, ctx.outputs)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor, ...]:
        found = ctx.link.send_tangents(tangents, ctx.inputs)
        return tuple(map(_or_zeros, found, ctx.outputs))  # Forward mode takes no `None`.


def _or_zeros(x: Tensor | None, kind: _Kind) -> Tensor:
    shape, dtype, device = kind
    return torch.zeros(shape, dtype=dtype, device=device) if x is None else x
