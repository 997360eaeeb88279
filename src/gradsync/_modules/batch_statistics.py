"""Normalising by the statistics of all ranks' rows, with one collective in each direction.

In the forward pass each rank takes the mean and the variance of its own rows, and the collective hands every
rank all of them. The global variance is the mean of the variances plus the variance of the means. Sums of `x`
and `x**2` would be shorter to send, but their difference has no digits left when the mean is large.

In the backward pass the ranks add up their gradients for the global mean and variance, the *moments*. The
moments are an output of the graph node, so the backward pass can itself be differentiated.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from gradsync._autodiff.scope import active_scopes
from gradsync._collectives import in_graph
from gradsync._collectives.differentiable import Link, apply_chained, send_values, value_of
from gradsync._errors import UsageError
from gradsync._guard.channel import Channel
from gradsync._torch.batchnorm import fused_channel_sums
from gradsync._torch.func import is_tracked
from gradsync._torch.transforms import OutsideTransforms, is_forward_mode
from gradsync._wire.tensors import Collective

CALL = "gs.sync_batchnorm"


class Statistics(NamedTuple):
    """Each channel's mean and biased variance, and the number of values behind them. They have no graph."""

    mean: Tensor
    variance: Tensor
    size: Tensor


def normalize(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, channel: Channel, name: str
) -> tuple[Tensor, Statistics]:
    """BatchNorm of `x` over all ranks, and the statistics that it used. Messages call the layer `name`."""
    dtype, scopes = torch.promote_types(x.dtype, torch.float32), active_scopes()
    # Each input passes through an operator, which is where `gs.checkpoint` sees what a function uses.
    x = x.to(x.dtype)
    weight = x.new_ones(x.shape[1], dtype=dtype) if weight is None else weight.to(dtype)
    bias = x.new_zeros(x.shape[1], dtype=dtype) if bias is None else bias.to(dtype)
    is_wanted = is_forward_mode() or (torch.is_grad_enabled() and any(map(is_tracked, (x, weight, bias))))

    collective = Collective(channel, CALL, channel.wire_device(x.device), (f"the statistics of {name}",))
    with OutsideTransforms():
        table = _own_table(value_of(x, CALL), dtype, channel)
    reply, [is_wanted] = send_values(collective, [table], [is_wanted], scopes)
    with OutsideTransforms():
        statistics = _combined(reply.tensors[0])
        if _values_per_channel(x) <= 1:  # If all ranks together have one value, this holds on each of them.
            in_graph.check(
                channel, statistics.size[None], lambda size: _no_variance(name) if size == [1] else None
            )
    if not is_wanted:
        with torch.no_grad():
            return _affine(x, statistics.mean, weight * (statistics.variance + eps).rsqrt(), bias), statistics
    layer = _Layer(Link(collective, reply.jvp, reply.vjp, scopes, []), statistics, eps)
    return apply_chained(_Normalize, scopes, layer, x, weight, bias)[0], statistics


def update_running(mean: Tensor, variance: Tensor, batch: Statistics, momentum: float | Tensor) -> None:
    """Move the running statistics towards the batch's, as torch does. An empty batch leaves them alone."""
    with OutsideTransforms():
        degrees_of_freedom = batch.size - 1
        has_variance = degrees_of_freedom.clamp(0, 1)
        unbiased = batch.variance * (batch.size / degrees_of_freedom.clamp(min=1))
    step = (has_variance * momentum).to(mean.dtype)
    mean.lerp_(batch.mean.to(mean.dtype), step)
    variance.lerp_(unbiased.to(variance.dtype), step)


def _no_variance(name: str) -> UsageError:
    return UsageError(
        f"All ranks together gave {name} one value for each channel, which has no variance. Drop a last "
        "batch of one row, or call `module.eval()`."
    )


def _own_table(x: Tensor, dtype: torch.dtype, channel: Channel) -> Tensor:
    """A row for each rank, all zeros but this rank's: its means, then its variances, then its count."""
    channels, count = x.shape[1], _values_per_channel(x)
    table = x.new_zeros(channel.size, 2 * channels + 1, dtype=dtype)
    if count:
        mean = x.mean(_other_dims(x), keepdim=True, dtype=dtype)
        variance = (x - mean).square_().mean(_other_dims(x))
        torch.cat([mean.view(-1), variance, mean.new_full((1,), count)], out=table[channel.rank])
    return table


def _combined(table: Tensor) -> Statistics:
    channels = table.shape[1] // 2
    means, variances, counts = table.split_with_sizes([channels, channels, 1], 1)
    count = counts.sum()
    # Autocast would run a matrix product in half precision, so these sums are written out.
    shares = counts / count.clamp(min=1)
    mean = (shares * means).sum(0)
    gaps = means - mean
    return Statistics(mean, (shares * (variances + gaps * gaps)).sum(0), count)


@dataclass
class _Layer:
    """What a graph node knows of its layer. In a tuple, torch.func would wrap these tensors."""

    link: Link
    statistics: Statistics
    eps: float


class _Normalize(torch.autograd.Function):
    """Takes `x`, the weight, the bias and the tokens. Returns the output, the moments and new tokens."""

    @staticmethod
    def forward(
        layer: _Layer, x: Tensor, weight: Tensor, bias: Tensor, *tokens: Tensor
    ) -> tuple[Tensor, ...]:
        mean, variance, _ = layer.statistics
        output = _affine(x, mean, weight * (variance + layer.eps).rsqrt(), bias)
        return output, torch.stack([mean, variance]), *[token.clone() for token in tokens]

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.layer, x, weight = inputs[:3]
        ctx.save_for_backward(x, weight, output[1])
        if is_forward_mode():
            ctx.save_for_forward(x, weight, output[1])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, of_moments: Tensor | None, *tokens: Any) -> tuple[Any, ...]:
        layer, (x, weight, moments) = ctx.layer, ctx.saved_tensors
        mean, variance = moments.unbind()
        inverse_std = (variance + layer.eps).rsqrt()
        scale = weight * inverse_std
        of_x = of_weight = of_bias = None
        if grad is not None:
            of_bias, products = _channel_sums(grad, x, mean)
            of_weight = products * inverse_std
            through_output = torch.stack([of_bias, of_weight * inverse_std / 2]) * -scale
            of_moments = through_output if of_moments is None else of_moments + through_output

        [total] = layer.link.send_gradients([of_moments], [(moments.shape, moments.dtype, moments.device)])
        if total is not None and ctx.needs_input_grad[1]:
            of_mean, of_variance = (total / layer.statistics.size.clamp(min=1)).unbind()
            of_x = _affine(x, mean, 2 * of_variance, of_mean)
            if grad is not None:
                of_x.addcmul_(grad, _per_channel(scale, x))
        return None, of_x, of_weight, of_bias, *[None] * len(tokens)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        layer, (x, weight, moments) = ctx.layer, ctx.saved_tensors
        mean, variance = moments.unbind()
        of_x, of_weight, of_bias = (
            torch.zeros_like(like) if tangent is None else tangent
            for tangent, like in zip(tangents, (x, weight, weight), strict=False)
        )
        sums, products = _channel_sums(of_x, x, mean)
        own = torch.stack([sums, 2 * products]) / layer.statistics.size.clamp(min=1)
        [of_moments] = layer.link.send_tangents([own], [(own.shape, own.dtype, own.device)])

        inverse_std = (variance + layer.eps).rsqrt()
        scale = weight * inverse_std
        of_scale = inverse_std * (of_weight - scale * inverse_std * of_moments[1] / 2)
        output = _affine(x, mean, of_scale, of_bias - scale * of_moments[0]) + of_x * _per_channel(scale, x)
        return output.to(x.dtype), of_moments, *[torch.zeros((), device="cpu") for _ in tangents[3:]]


def _affine(x: Tensor, centre: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """`(x - centre) * scale + shift` for each channel, in the dtype of `x`."""
    if _may_fuse(x):
        return F.batch_norm(x, centre, torch.zeros_like(centre), scale, shift, eps=1.0)
    centre, scale, shift = (_per_channel(vector, x) for vector in (centre, scale, shift))
    return ((x - centre) * scale + shift).to(x.dtype)


def _channel_sums(grad: Tensor, x: Tensor, centre: Tensor) -> tuple[Tensor, Tensor]:
    """Each channel's sums of `grad` and of `grad * (x - centre)`, in the dtype of `centre`."""
    if _may_fuse(x):
        return fused_channel_sums(grad, x, centre)
    dims = _other_dims(x)
    return grad.sum(dims, dtype=centre.dtype), (grad * (x - _per_channel(centre, x))).sum(dims)


def _may_fuse(x: Tensor) -> bool:
    """Whether torch's kernels will do. They refuse an empty tensor, and have no derivative for the centre."""
    return x.numel() > 0 and not torch.is_grad_enabled() and not is_forward_mode()


def _per_channel(vector: Tensor, x: Tensor) -> Tensor:
    return vector.view(-1, *[1] * (x.ndim - 2))


def _other_dims(x: Tensor) -> list[int]:
    return [0, *range(2, x.ndim)]


def _values_per_channel(x: Tensor) -> int:
    return x.numel() // x.shape[1]
