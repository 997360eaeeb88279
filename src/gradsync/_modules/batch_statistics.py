"""Normalising by the statistics of all ranks' rows.

Each rank takes the mean and the variance of its own rows, and one collective hands every rank all of them.
The global variance is then the mean of the variances plus the variance of the means. Sums of `x` and `x**2`
would be shorter to send, but their difference loses every digit when the mean is large beside the spread.

Every step is differentiable, the collective too, so derivatives of any order need no formula of their own.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from gradsync._collectives.differentiable import check_place, cross
from gradsync._errors import UsageError
from gradsync._guard.channel import Channel
from gradsync._torch.batchnorm import with_usual_strides
from gradsync._tree.scalars import is_free_to_read
from gradsync._wire.tensors import Collective

CALL = "gs.sync_batchnorm"


class Statistics(NamedTuple):
    """Each channel's mean and biased variance, and the number of values behind them."""

    mean: Tensor
    variance: Tensor
    count: Tensor


def global_statistics(x: Tensor, channel: Channel, name: str) -> Statistics:
    """The statistics of every rank's `x`, in single precision at least. Messages call the layer `name`."""
    check_place(CALL)
    collective = Collective(channel, CALL, channel.wire_device(x.device), (f"the statistics of {name}",))
    [table] = cross(collective, [_LocalStatistics.apply(x, channel.rank, channel.size)])
    means, variances, counts = _columns(table)
    counts = counts.detach()
    count = counts.sum()
    if x.numel() <= x.shape[1] and is_free_to_read(count) and count.tolist() == 1:
        raise UsageError(
            f"All ranks together gave {name} one value for each channel, which has no variance. Drop a last "
            "batch of one row, or call `module.eval()`."
        )
    # Autocast would run a matrix product in half precision, so these sums are written out.
    shares = counts / count.clamp(min=1)
    mean = (shares * means).sum(0)
    gaps = means - mean
    return Statistics(mean, (shares * variances.addcmul(gaps, gaps)).sum(0), count)


def normalize(
    x: Tensor, statistics: Statistics, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    """`(x - mean) / sqrt(variance + eps) * weight + bias`, in the dtype and memory format of `x`."""
    scale = (statistics.variance + eps).rsqrt()
    return _affine(x, statistics.mean, scale if weight is None else scale * weight, bias)


@torch.no_grad()
def update_running(mean: Tensor, variance: Tensor, batch: Statistics, momentum: float | Tensor) -> None:
    """Move the running statistics towards the batch's, as torch does. An empty batch leaves them alone."""
    degrees_of_freedom = batch.count - 1
    step = degrees_of_freedom.clamp(0, 1) * momentum
    unbiased = batch.variance * (batch.count / degrees_of_freedom.clamp(min=1))
    for running, new in ((mean, batch.mean), (variance, unbiased)):
        running.copy_(running.to(new.dtype).lerp(new.detach(), step))


def _affine(x: Tensor, centre: Tensor, scale: Tensor, shift: Tensor | None) -> Tensor:
    """`(x - centre) * scale + shift` for each channel, by BatchNorm's own fused kernels.

    They take no gradient for a running mean. So the centre enters the shift as well, by a term that is zero.
    """
    constant = centre.detach()
    offset = (constant - centre) * scale
    shift = offset if shift is None else shift + offset
    return F.batch_norm(with_usual_strides(x), constant, torch.zeros_like(constant), scale, shift, eps=1.0)


def _columns(table: Tensor) -> list[Tensor]:
    """The means, the variances and the count, which stand side by side in each row of `table`."""
    channels = table.shape[-1] // 2
    return list(table.split_with_sizes([channels, channels, 1], -1))


def _values_per_channel(x: Tensor) -> int:
    return x.numel() // x.shape[1]


def _channel_mean(x: Tensor) -> Tensor:
    """Each channel's mean, shaped to broadcast against `x`. It is zero if `x` is empty."""
    dtype = torch.promote_types(x.dtype, torch.float32)
    return x.sum([0, *range(2, x.ndim)], keepdim=True, dtype=dtype) / max(_values_per_channel(x), 1)


def _in_row(mean: Tensor, variance: Tensor, count: int, rank: int, size: int) -> Tensor:
    """A table with a row for each rank, which is zero but for this rank's."""
    row = torch.cat([mean.view(-1), variance.view(-1), mean.new_full((1,), count)])
    return F.pad(row[None], (0, 0, rank, size - 1 - rank))


class _LocalStatistics(torch.autograd.Function):
    """This rank's row of the table. Autograd's own version would keep a centred float32 copy of `x`."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, rank: int, size: int) -> Tensor:
        mean = _channel_mean(x)
        return _in_row(mean, _channel_mean((x - mean).square_()), _values_per_channel(x), rank, size)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, int, int], output: Tensor) -> None:
        x, ctx.rank, ctx.size = inputs
        ctx.save_for_backward(x, output)
        ctx.save_for_forward(x, output)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None, None]:
        if grad is None:
            return None, None, None
        x, table = ctx.saved_tensors
        of_mean, of_variance, _ = _columns(grad[ctx.rank] / max(_values_per_channel(x), 1))
        return _affine(x, table[ctx.rank, : x.shape[1]], 2 * of_variance, of_mean), None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Tensor:
        x, _table = ctx.saved_tensors
        of_variance = 2 * _channel_mean((x - _channel_mean(x)) * tangent)
        return _in_row(_channel_mean(tangent), of_variance, 0, ctx.rank, ctx.size)
