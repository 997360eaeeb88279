"""Making a `DTensor` around a local shard, in a fraction of the time that `DTensor.from_local` takes."""

from typing import Any

import torch
from torch import Tensor


def new_dtensor(local: Tensor, mesh: Any, placements: tuple[Any, ...], shape: tuple[int, ...]) -> Tensor:
    """The row-major `DTensor` of this global `shape` that holds `local`. It records no graph."""
    from torch.distributed.tensor import DTensor  # The import takes a second.
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    whole = torch.empty(shape, device="meta")
    spec = DTensorSpec(mesh, placements, TensorMeta(whole.shape, whole.stride(), local.dtype))
    return DTensor(local.detach(), spec, requires_grad=False)


def dtensor_like(local: Tensor, leaf: Any) -> Tensor:
    """The `DTensor` that holds `local`, with the shape, dtype and placements of `leaf`, and no graph."""
    from torch.distributed.tensor import DTensor

    return DTensor(local.detach(), leaf._spec, requires_grad=False)
