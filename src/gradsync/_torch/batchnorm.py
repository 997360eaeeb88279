"""The parts of torch's BatchNorm that it does not document."""

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

BatchNorm = _BatchNorm
"""The base of `BatchNorm1d`, `2d` and `3d`, and of `SyncBatchNorm`."""


def check_dimensions(layer: BatchNorm, x: Tensor) -> None:
    """Raise torch's own error if `x` has the wrong number of dimensions for `layer`."""
    layer._check_input_dim(x)


def fused_channel_sums(grad: Tensor, x: Tensor, centre: Tensor) -> tuple[Tensor, Tensor]:
    """Each channel's sums of `grad` and of `grad * (x - centre)`, in one pass. `x` may not be empty."""
    grad, x, ones = _with_usual_strides(grad), _with_usual_strides(x), torch.ones_like(centre)
    # A CPU reads the first pair of statistics, and a GPU the second.
    _, products, sums = torch.ops.aten.native_batch_norm_backward.default(
        grad, x, ones, centre, ones, centre, ones, False, 0.0, [False, True, True]
    )
    return sums, products


def _with_usual_strides(x: Tensor) -> Tensor:
    """A view of `x` that the kernel reads rightly.

    On a CPU it misreads a channels-last tensor that has an unusual stride in a dimension of size 1, as a
    shard of one row may.
    """
    if x.is_contiguous() or 1 not in x.shape:
        return x
    stored = x.movedim(1, -1)
    return stored.flatten().view(stored.shape).movedim(-1, 1) if stored.is_contiguous() else x
