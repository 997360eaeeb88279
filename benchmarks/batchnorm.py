"""A small convolutional net with `gs.sync_batchnorm`, against DDP with a BatchNorm written by hand."""

import functools

import contests
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F

import gradsync as gs

AXES = (0, 2, 3)


class Normalize(torch.autograd.Function):
    """One small collective in each direction, and torch's fused kernels for the passes over the images.

    It does less than `gs.sync_batchnorm`: the shards must be even, and there is no second derivative.
    """

    @staticmethod
    def forward(ctx, x, weight, bias, layer):
        own_mean = x.mean(AXES, keepdim=True)
        table = x.new_zeros(2, dist.get_world_size(), x.shape[1])
        table[:, dist.get_rank()] = torch.stack([own_mean.flatten(), (x - own_mean).square_().mean(AXES)])
        dist.all_reduce(table)  # On gloo this is faster than an all-gather.
        between, mean = torch.var_mean(table[0], 0, correction=0)
        variance = table[1].mean(0).add_(between)
        ctx.count, ctx.eps = dist.get_world_size() * x.numel() // x.shape[1], layer.eps
        layer.running_mean.lerp_(mean, layer.momentum)
        layer.running_var.lerp_(variance * (ctx.count / (ctx.count - 1)), layer.momentum)
        ctx.save_for_backward(x, weight, mean, variance)
        return F.batch_norm(x, mean, variance, weight, bias, eps=layer.eps)

    @staticmethod
    def backward(ctx, grad):
        x, weight, mean, variance = ctx.saved_tensors
        inverse_std = (variance + ctx.eps).rsqrt()
        _, of_weight, of_bias = torch.ops.aten.native_batch_norm_backward(
            grad, x, weight, mean, variance, mean, inverse_std, False, ctx.eps, [False, True, True]
        )
        sums = torch.stack([of_weight, of_bias])
        dist.all_reduce(sums)
        scale = weight * inverse_std
        of_x = F.batch_norm(x, mean, variance, *(sums * (scale / -ctx.count)), eps=ctx.eps)
        return of_x.addcmul_(grad, scale[:, None, None]), of_weight, of_bias, None


class BatchNormByHand(nn.BatchNorm2d):
    def forward(self, x):
        self.num_batches_tracked.add_(1)
        return Normalize.apply(x, self.weight, self.bias, self)


def convnet(norm):
    """Four convolutions with BatchNorm, for images of 32 by 32."""
    layers = []
    for inputs, outputs, stride in (3, 32, 1), (32, 64, 2), (64, 64, 1), (64, 128, 2):
        layers += nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), norm(outputs), nn.ReLU()
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10))


def contest(device):
    ours = gs.sync_batchnorm(gs.broadcast(convnet(nn.BatchNorm2d).to(device)))
    theirs = convnet(BatchNormByHand).to(device)
    theirs.load_state_dict(ours.state_dict())
    images, labels = torch.randn(32, 3, 32, 32, device=device), torch.randint(10, (32,), device=device)
    params, state, apply = gs.functional_with_state(ours)

    @functools.partial(gs.value_and_grad, has_state=True)
    def transform(params, state):
        logits, state = apply(params, state, images)
        return F.cross_entropy(logits, labels), state

    loop = {"state": state}

    def step():
        (_, loop["state"]), loop["grads"] = transform(params, loop["state"])

    # Every rank has the same buffers already, so DDP need not broadcast them.
    ddp = contests.ddp(theirs, forward_sync_buffers=False)

    def ddp_step():
        theirs.zero_grad()
        F.cross_entropy(ddp(images), labels).backward()

    return (step, lambda: loop["grads"]), (
        ddp_step,
        lambda: {n: p.grad for n, p in theirs.named_parameters()},
    )
