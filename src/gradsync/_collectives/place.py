"""Where in a step a collective is being sent, which the ranks must agree on as well.

A mismatch quotes each rank's call, so advice that is added to a call also reaches the other ranks.
"""

import collections
import itertools
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from gradsync._autodiff.chain import CollectiveChain
from gradsync._autodiff.scope import Phase, Scope
from gradsync._guard.channel import Channel
from gradsync._torch.autograd import next_node_number, running_node
from gradsync._wire.tensors import Collective, Operation, Reply

_node_numbers: weakref.WeakKeyDictionary[Channel, collections.deque[int]] = weakref.WeakKeyDictionary()
"""For each of a channel's latest forward collectives, the number of the first graph node after it."""


def in_forward_code(collective: Collective, scopes: Sequence[Scope]) -> Collective:
    """`collective`, as the user's code has called it.

    `torch.utils.checkpoint` calls it again in the backward pass, where it is sent again. That is exact if all
    ranks are recomputing the same region, so they compare how far their passes have come.
    """
    if collective.channel not in _node_numbers:
        _node_numbers[collective.channel] = collections.deque(maxlen=4096)
    numbers, node = _node_numbers[collective.channel], running_node()
    if node is None:
        numbers.append(next_node_number())
    elif torch.is_grad_enabled():
        later = sum(1 for _ in itertools.takewhile(lambda number: number > node[1], reversed(numbers)))
        collective = collective._replace(
            call=f"{collective.call} in a backward pass (use gs.checkpoint in place of torch's)",
            checksum_fields=(
                ("the region that torch's checkpoint recomputes (use gs.checkpoint)", str(later)),
            ),
        )
    return in_piece(collective, scopes)


def in_backward_pass(collective: Collective, scopes: Sequence[Scope]) -> Collective:
    """The transpose of a collective, with the losses of the pass that has reached it."""
    for scope in reversed(scopes):
        if scope.phase is Phase.BACKWARD:
            chain = scope.state(CollectiveChain)
            call = f"{collective.call} for {chain.pass_label}"
            return in_piece(collective._replace(call=call, notes=tuple(chain.notes.items())), scopes)
    return in_piece(collective, scopes)


def in_piece(collective: Collective, scopes: Sequence[Scope]) -> Collective:
    """`collective`, with the number of the micro-batch if there is one."""
    pieces = [str(scope.piece) for scope in scopes if scope.piece is not None]
    if not pieces:
        return collective
    advice = "(around a collective, give every rank the same number of pieces)"
    return collective._replace(
        call=f"{collective.call} in a piece of gs.Microbatches {advice}",
        checksum_fields=(
            *collective.checksum_fields,
            (f"the piece of gs.Microbatches {advice}", ", ".join(pieces)),
        ),
    )


def transpose_of(exchange: int, vjp: Operation) -> Operation:
    """`vjp`, for the channel's exchange of this number.

    Outside a transform no tokens lead a pass through every collective, and the ranks might otherwise go back
    through different ones of the same shape.
    """
    option = "the collective that this pass has reached (use each one's result on every rank)", str(exchange)

    def send(collective: Collective, tensors: Sequence[Tensor], flags: Sequence[bool]) -> Reply:
        return vjp(collective._replace(checksum_fields=(*collective.checksum_fields, option)), tensors, flags)

    return send
