"""A short benchmark beside DDP. Only the gradients can fail it; `make bench` is the careful measurement."""

import copy
import statistics
import time

import torch
from torch.nn.parallel import DistributedDataParallel

import gradsync as gs
from gpu_check.features import mlp


def speed_beside_ddp(world):
    """The median time of a forward pass, a backward pass and the sync, for 12 layers and a batch of 256."""
    width = 1024 if world.device.type == "cuda" else 64
    model = gs.broadcast(mlp(*[width] * 13).float().to(world.device))
    x = gs.shard(torch.randn(256 * world.size, width).to(world.device))
    ddp, (params, apply) = DistributedDataParallel(copy.deepcopy(model)), gs.functional(model)

    def ddp_step():
        ddp.zero_grad()
        ddp(x).square().mean().backward()
        return {name: param.grad for name, param in ddp.module.named_parameters()}

    def loss(params):
        return apply(params, x).square().mean()

    plain, overlapped = gs.grad(loss), gs.grad(loss, overlap=True)
    steps = {"DDP": ddp_step, "gradsync": lambda: plain(params), "with overlap": lambda: overlapped(params)}
    expected, times = ddp_step(), {name: [] for name in steps}
    for grads in (plain(params), overlapped(params)):
        for name, grad in grads.items():
            assert (grad - expected[name]).norm() <= 1e-3 * expected[name].norm(), name
    for _ in range(7):  # The candidates take turns, so that a slow spell hits them alike.
        for name, step in steps.items():
            times[name].append(_seconds_per_call(step, world.device))
    medians = ", ".join(f"{name} {1e3 * statistics.median(found):.2f} ms" for name, found in times.items())
    return f"12 layers of {width}: {medians}"


def _seconds_per_call(step, device, calls=4):
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        step()
    synchronize()
    return (time.perf_counter() - start) / calls
