"""Checks of the calls to the back end, and of the checksum that travels with them."""

from unittest import mock

import torch
import torch.distributed as dist
from torch.testing import assert_close

import gradsync as gs
from gradsync._transport.transport import Transport


def collectives(world):
    """All four in flight at once, on inputs that are still being computed and that nothing else holds."""
    transport, everyone = Transport(dist.group.WORLD), range(world.size)

    def numbers(rank, dtype, device="cpu"):
        return (torch.arange(2**18, device=device) % 61 + rank).to(dtype)

    for dtype in (torch.float32, torch.float64, torch.bfloat16):
        transfers = [
            transport.all_reduce(numbers(world.rank, dtype, world.device)),
            transport.reduce_scatter(numbers(world.rank, dtype, world.device)),
            transport.all_gather(numbers(world.rank, dtype, world.device)),
            transport.broadcast(numbers(world.rank, dtype, world.device), world.size - 1),
        ]
        for _ in transfers:  # If an input's memory was freed too early, this overwrites it.
            numbers(99, dtype, world.device)
        rows = torch.stack([numbers(rank, dtype) for rank in everyone])
        expected = [rows.sum(0), rows.sum(0).chunk(world.size)[world.rank], rows, rows[-1]]
        for transfer, wanted in zip(transfers, expected, strict=True):
            assert transfer.ends_within(30)
            assert_close(transfer.result().cpu(), wanted, rtol=0, atol=0)

    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        gs.grad(torch.sum)(torch.ones(3, device=world.device))
    [call] = all_reduce.call_args_list
    assert call.args[0].device == world.device


def drifted_replica(world):
    """A GPU reads each checksum in a later call, so the error may come a step late."""
    w = torch.ones(3, device=world.device)
    # The error may leave the group unusable, so it is raised on a group of its own.
    step = gs.grad(torch.sum, group=dist.new_group())
    for _ in range(3):
        step(w)
    for late in range(4):
        try:
            step(w + world.rank).cpu()
        except gs.ReplicaError:
            return f"raised {late} steps after the drift"
    raise AssertionError("the replicas differed for four steps, and nothing was raised")
