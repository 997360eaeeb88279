"""Print one candidate's peak memory, in units of its parameters' bytes. `run.py` starts this under torchrun.

Most models have 256 MiB of parameters. None has many activations. On a CPU the peak is that of the process's
resident memory over five steps, less what it held before the model was built, on the rank that needs most.
"""

import argparse
import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import contests
import models
import sharding
import torch

import gradsync as gs


def gradient(model, x, pieces=None, as_module=False):
    params, bind = contests.as_function(model, as_module)
    if pieces is None:
        return functools.partial(gs.grad(lambda p, x: (bind(p)(x) - x).square().mean()), params, x)
    step = gs.grad(
        lambda p, x: gs.Mean((bind(p)(x) - x).square().sum(), torch.tensor(len(x), device=x.device))
    )
    return functools.partial(step, params, gs.Microbatches.split(x, pieces))


def sharded(model, x, overlap):
    params, apply = gs.functional(gs.distribute(model))
    transform = gs.grad(lambda p: (apply(p, x) - x).square().mean(), overlap=overlap)
    opt = gs.optimizer(torch.optim.AdamW, fused=True)
    state = opt.init(params)

    def step():
        nonlocal params, state
        params, state = opt.step(params, transform(params), state, donate=True)

    return step


def by_block(model, x, loss=models.squared_error):
    return sharding.training(gs.distribute(model), loss, x)[0]


def with_penalty(model, x):
    return models.squared_error(model, x) + gs.penalties.r1(model, x)


def ddp(model, x):
    return contests.ddp_step(model, models.squared_error, x)[0]


def torch_adamw(model, x, uses_fsdp):
    return contests.torch_training(
        model, models.squared_error, x, clips=False, fused=True, uses_fsdp=uses_fsdp
    )[0]


class Row(NamedTuple):
    title: str
    ranks: int
    make_step: Callable
    layers: int = 16
    width: int = 2048


ROWS = {
    "memory-module": Row("The gradient of a module", 2, functools.partial(gradient, as_module=True)),
    "memory-module-pieces": Row(
        "The same with four micro-batches and a tensor count",
        2,
        functools.partial(gradient, pieces=4, as_module=True),
    ),
    "memory": Row("The gradient of a tree", 2, gradient),
    "memory-pieces": Row(
        "The same with four micro-batches and a tensor count", 2, functools.partial(gradient, pieces=4)
    ),
    "memory-ddp": Row("The gradient under DDP", 2, ddp),
    "memory-sharded": Row("Fused AdamW, sharded", 4, functools.partial(sharded, overlap=False)),
    "memory-overlap": Row("The same, `overlap=True`", 4, functools.partial(sharded, overlap=True)),
    "memory-ddp-adamw": Row("Fused AdamW under DDP", 4, functools.partial(torch_adamw, uses_fsdp=False)),
    "memory-fsdp": Row("Fused AdamW under FSDP2", 4, functools.partial(torch_adamw, uses_fsdp=True)),
    "memory-blocks": Row("64 layers, fused AdamW, a block at a time", 4, by_block, 64, 1024),
    "memory-blocks-penalty": Row(
        "The same with a gradient penalty", 4, functools.partial(by_block, loss=with_penalty), 64, 1024
    ),
    "memory-blocks-fsdp": Row(
        "The same under FSDP2, with no penalty", 4, functools.partial(torch_adamw, uses_fsdp=True), 64, 1024
    ),
    "memory-blocks-64": Row("64 layers of width 512, a block at a time", 4, by_block, 64, 512),
    "memory-blocks-640": Row("The same with 640 layers", 4, by_block, 640, 512),
}


def used_bytes(device, peak=False):
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated() if peak else torch.cuda.memory_allocated()
    status = Path("/proc/self/status").read_text()
    return 1024 * int(re.search(rf"{'VmHWM' if peak else 'VmRSS'}:\s*(\d+)", status)[1])


def reset_peak(device):
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    else:
        Path("/proc/self/clear_refs").write_text("5")


def train(row, width, device):
    """Take five steps, and return the size of the parameters."""
    torch.manual_seed(0)
    model, x = models.mlp([width] * (row.layers + 1)).to(device), torch.randn(8, width, device=device)
    size, step = sum(p.nbytes for p in model.parameters()), row.make_step(model, x)
    reset_peak(device)
    for _ in range(5):
        step()
    return size


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("row", choices=ROWS)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    world, row = gs.init(device=args.device), ROWS[args.row]
    train(row._replace(layers=16), 8, world.device)  # This loads the code that a step needs.
    before = used_bytes(world.device)
    size = train(row, row.width, world.device)
    peaks = gs.all_gather(torch.tensor([(used_bytes(world.device, peak=True) - before) / size]))
    if world.is_main:
        print(f"{peaks.max():.2f}")


if __name__ == "__main__":
    main()
