"""An all-to-all of rows, whose transpose is the all-to-all that sends them back.

As in `gather.py`, a small exchange on the host comes first. It shows that all ranks are in this call with
rows of one shape, and tells each how many rows it will get. So the rows follow in a collective that is safe.
"""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from gradsync._errors import UsageError
from gradsync._wire.gather import exchange_shapes
from gradsync._wire.tensors import Collective, Reply


def route_rows(
    collective: Collective, tensors: Sequence[Tensor], flags: Sequence[bool], counts: Sequence[int]
) -> Reply:
    """The `Operation` that sends the next `counts[r]` rows of each tensor to rank `r`."""
    channel = collective.channel
    table = torch.zeros(channel.size, channel.size + len(tensors), dtype=torch.int64, device="cpu")
    table[channel.rank] = torch.tensor([*counts, *map(len, tensors)], device="cpu")
    widths = [
        (f"the shape of a row of {name}", str(list(x.shape[1:])))
        for name, x in zip(collective.names, tensors, strict=True)
    ]
    described = collective._replace(checksum_fields=(*collective.checksum_fields, *widths))
    with channel.reserved():
        header = exchange_shapes(described, tensors, [table], flags)
        routes, rows = header.tensors[0].split_with_sizes([channel.size, len(tensors)], 1)
        _check_counts(collective.names, routes, rows)
        return _send(collective, tensors, header.flags, list(counts), routes[:, channel.rank].tolist())


def _route_derivatives(
    collective: Collective,
    tensors: Sequence[Tensor],
    flags: Sequence[bool],
    sent: list[int],
    received: list[int],
) -> Reply:
    """The `Operation` for tangents or gradients, whose numbers of rows the ranks know already."""
    with collective.channel.reserved():
        return _send(
            collective, tensors, exchange_shapes(collective, tensors, [], flags).flags, sent, received
        )


def _send(
    collective: Collective, tensors: Sequence[Tensor], flags: Tensor, sent: list[int], received: list[int]
) -> Reply:
    pending = []
    for x in tensors:
        width = math.prod(x.shape[1:])
        flat = x.to_dense().resolve_conj().resolve_neg().to(collective.device).contiguous().view(-1)
        sizes = [n * width for n in sent], [n * width for n in received]
        pending.append(collective.channel.start_all_to_all(flat, *sizes))
    results = [
        transfer.wait().view(sum(received), *x.shape[1:]).to(x.device)
        for transfer, x in zip(pending, tensors, strict=True)
    ]
    forth = functools.partial(_route_derivatives, sent=sent, received=received)
    back = functools.partial(_route_derivatives, sent=received, received=sent)
    return Reply(results, flags, forth, back)


def _check_counts(names: Sequence[str], routes: Tensor, rows: Tensor) -> None:
    """Every rank has the same table to go by, so all raise or none does."""
    is_wrong = (routes.sum(1, keepdim=True) != rows) | (routes < 0).any(1, keepdim=True)
    if is_wrong.any():
        rank, leaf = is_wrong.nonzero()[0].tolist()
        raise UsageError(
            f"On rank {rank}, gs.all_to_all got {rows[rank, leaf]} rows in {names[leaf]}, which do not split "
            f"into {routes[rank].tolist()}. Pass `counts` that are not negative and add up to the rows."
        )
