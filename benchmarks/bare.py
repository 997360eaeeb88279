"""The least that a functional step can do. What gradsync takes beyond it is the cost of its checks."""

import time

import contests
import models
import torch
import torch.distributed as dist


def contest(device, size, uses_vjp=True, trains=False):
    """It knows its one model and its one loss, guards nothing, and waits for gloo as gradsync does."""
    ours, theirs, x = contests.stacks(device, *size)
    params, latest = {name: p.detach() for name, p in ours.named_parameters()}, {}
    places = [(module._parameters, name) for module in ours for name in module._parameters]

    adamw = torch.optim.AdamW(params.values(), lr=1e-4, fused=True)

    def loss(*leaves):
        for (table, name), leaf in zip(places, leaves, strict=True):
            table[name] = leaf
        latest["graph"] = models.squared_error(ours, x), leaves
        return latest["graph"][0]

    def step():
        if uses_vjp:
            torch.func.vjp(loss, *params.values())
        else:
            loss(*(p.detach().requires_grad_() for p in params.values()))
        grads = torch.autograd.grad(*latest.pop("graph"))
        latest["grads"] = dict(zip(params, average(grads), strict=True))

    def training_step():
        step()
        for name, grad in latest["grads"].items():
            params[name].grad = grad
        torch.nn.utils.clip_grad_norm_(params.values(), 1.0)
        adamw.step()

    if trains:
        baseline = contests.torch_training(theirs, models.squared_error, x, clips=True, fused=True)
    else:
        baseline = contests.ddp_step(theirs, models.squared_error, x)
    return (training_step if trains else step, lambda: latest["grads"]), baseline


def average(grads):
    flat, start, views = grads[0].new_empty(sum(map(torch.numel, grads))), 0, []
    for grad in grads:
        views.append(flat.as_strided(grad.shape, grad.stride(), start))
        start += grad.numel()
    torch._foreach_copy_(views, grads)
    work = dist.all_reduce(flat.div_(dist.get_world_size()), async_op=True)
    while flat.is_cpu and not work.is_completed():
        time.sleep(1e-4)
    work.wait()
    return views
