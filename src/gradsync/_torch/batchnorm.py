"""The parts of torch's BatchNorm that it does not document."""

from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

BatchNorm = _BatchNorm
"""The base of `BatchNorm1d`, `2d` and `3d`, and of `SyncBatchNorm`."""
Norm = _NormBase
"""The base of the layers that keep running statistics: BatchNorm and InstanceNorm."""


def check_dimensions(layer: BatchNorm, x: Tensor) -> None:
    """Raise torch's own error if `x` has the wrong number of dimensions for `layer`."""
    layer._check_input_dim(x)


def with_usual_strides(x: Tensor) -> Tensor:
    """A view of `x` that `F.batch_norm` differentiates rightly.

    Its CPU kernel gives a wrong gradient for a channels-last tensor that has an unusual stride in a dimension
    of size 1, as a shard of one row may.
    """
    if x.is_contiguous() or 1 not in x.shape:
        return x
    stored = x.movedim(1, -1)
    return stored.flatten().view(stored.shape).movedim(-1, 1) if stored.is_contiguous() else x
