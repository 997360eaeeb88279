"""The operations on lists of tensors that clipping and optimizers need."""

from typing import Any

import torch
from torch import Tensor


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
