"""The contests of a distributed module, which is gathered a block at a time."""

import contests
import models
import torch
from torch import nn

import gradsync as gs


def training(model, loss, x):
    """The whole step with fused AdamW, on the module itself."""
    transform, opt = gs.grad(loss), gs.optimizer(torch.optim.AdamW, lr=1e-4, fused=True)
    loop = {"state": opt.init(model)}

    def step():
        loop["grads"] = None  # As `zero_grad` does for the baseline.
        loop["grads"] = transform(model, x)
        _, loop["state"] = opt.step(model, loop["grads"], loop["state"], donate=True)

    return step, lambda: loop["grads"]


def beside_fsdp(device, size):
    ours, theirs, x = contests.stacks(device, *size)
    baseline = contests.torch_training(
        theirs, models.squared_error, x, clips=False, fused=True, uses_fsdp=True
    )
    return training(gs.distribute(ours), models.squared_error, x), baseline


def beside_whole(device, size):
    ours, theirs, x = contests.stacks(device, *size)
    return training(gs.distribute(ours), models.squared_error, x), training(theirs, models.squared_error, x)


def tree_beside_whole(device, size):
    ours, theirs, x = contests.stacks(device, *size)
    settings = {"loss": models.squared_error, "batch": x, "clips": False, "donate": True, "fused": True}
    return [contests.gradsync_training(model, **settings) for model in (gs.distribute(ours), theirs)]


def growth(device, size):
    """One step on ten stacks, against a step on each of them."""
    (layers, width, rows), loss = size, models.squared_error
    stacks = nn.ModuleList(models.mlp([width] * (layers + 1)) for _ in range(10))
    (ours, theirs), x = contests.replicas(stacks, device), torch.randn(rows, width, device=device)
    parts = [training(gs.distribute(stack), loss, x) for stack in theirs]

    def ten_steps():
        for step, _ in parts:
            step()

    def their_grads():
        return {f"{n}.{name}": grad for n, (_, grads) in enumerate(parts) for name, grad in grads().items()}

    def total(model, x):
        return sum(loss(stack, x) for stack in model)

    return training(gs.distribute(ours, blocks=nn.Linear), total, x), (ten_steps, their_grads)
