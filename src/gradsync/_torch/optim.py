"""The operations on lists of tensors that clipping and optimizers need."""

from typing import Any

import torch
from torch import Tensor


class Layouts:
    """The types, dtypes, devices, shapes and strides of some tensors, and whether they require grad."""

    def __init__(self, tensors: list[Tensor]) -> None:
        guards: Any = torch._C._dynamo.guards.TensorGuards
        self._guards = guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)

    def match(self, tensors: list[Tensor]) -> bool:
        """Whether as many other tensors have the same. It is false if they include one tensor twice."""
        return bool(self._guards.check(*tensors))


def norm_each(tensors: list[Tensor], order: float, dtype: torch.dtype | None = None) -> list[Tensor]:
    """`torch.linalg.vector_norm(tensor, order, dtype=dtype)` for each tensor."""
    return list(torch._foreach_norm(tensors, order, dtype))


def multiply_each(tensors: list[Tensor], factor: Tensor) -> list[Tensor]:
    """`tensor * factor` for each tensor. The factor is 0-d, and on their device."""
    return list(torch._foreach_mul(tensors, factor))


@torch.no_grad()
def fused_adam(
    params: list[Tensor],
    grads: list[Tensor],
    exp_avgs: list[Tensor],
    exp_avg_sqs: list[Tensor],
    max_exp_avg_sqs: list[Tensor],
    steps: list[Tensor],
    **settings: Any,
) -> None:
    """`torch.optim.adam.adam(..., fused=True)`, for tensors of one dtype and device, in half the time."""
    kernel = torch._fused_adamw_ if settings.pop("decoupled_weight_decay") else torch._fused_adam_
    # With the number 1, a CPU would make a new tensor for each step.
    torch._foreach_add_(steps, [torch.ones_like(steps[0])] * len(steps))
    kernel(params, grads, exp_avgs, exp_avg_sqs, max_exp_avg_sqs, steps, **settings)
    if settings["found_inf"] is not None:
        torch._foreach_sub_(steps, [settings["found_inf"]] * len(steps))


@torch.no_grad()
def cpu_adam(
    params: list[Tensor],
    grads: list[Tensor],
    exp_avgs: list[Tensor],
    exp_avg_sqs: list[Tensor],
    max_exp_avg_sqs: list[Tensor],
    steps: list[Tensor],
    **settings: Any,
) -> None:
    """The kernels of torch's default Adam, in its order, for CPU tensors that are all float32 or all float64.

    torch turns each Python number into a tensor again for each leaf, which costs a small leaf more than its
    arithmetic. Here that is done once.
    """
    lr, beta1, beta2, decay = (settings[name] for name in ("lr", "beta1", "beta2", "weight_decay"))

    def each(numbers: list[float], like: Tensor = params[0]) -> list[Tensor]:
        tensors = {number: like.new_full((), number) for number in set(numbers)}
        return [tensors[number] for number in numbers]

    size = len(params)
    torch._foreach_add_(steps, each([1] * size, steps[0]))
    counts = torch.stack(steps).tolist()
    if settings["maximize"]:
        grads = list(torch._foreach_neg(grads))
    if decay and settings["decoupled_weight_decay"]:
        torch._foreach_mul_(params, each([1 - lr * decay] * size))
    elif decay:
        grads = list(torch._foreach_add(grads, params, alpha=decay))
    torch._foreach_lerp_(exp_avgs, grads, 1 - beta1)
    torch._foreach_mul_(exp_avg_sqs, each([beta2] * size))
    torch._foreach_addcmul_(exp_avg_sqs, grads, grads, 1 - beta2)
    if settings["amsgrad"]:
        torch._foreach_maximum_(max_exp_avg_sqs, exp_avg_sqs)
    divisors = torch._foreach_sqrt(max_exp_avg_sqs if settings["amsgrad"] else exp_avg_sqs)
    torch._foreach_div_(divisors, each([(1 - beta2**count) ** 0.5 for count in counts]))
    torch._foreach_add_(divisors, each([settings["eps"]] * size))
    torch._foreach_addcdiv_(params, exp_avgs, divisors, [-lr / (1 - beta1**count) for count in counts])
