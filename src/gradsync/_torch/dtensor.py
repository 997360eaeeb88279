"""Making a `DTensor` around a local shard, in a fraction of the time that `DTensor.from_local` takes."""

import functools
import importlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


def new_dtensor(local: Tensor, mesh: Any, placements: tuple[Any, ...], shape: tuple[int, ...]) -> Tensor:
    """The row-major `DTensor` of this global `shape` that holds `local`. It records no graph."""
    return _holding(local, _spec(id(mesh), mesh, placements, shape, local.dtype))


@functools.lru_cache(maxsize=1024)
def _spec(
    mesh_id: int, mesh: Any, placements: tuple[Any, ...], shape: tuple[int, ...], dtype: torch.dtype
) -> Any:
    """Meshes over different process groups may compare equal, so the id tells them apart."""
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta  # The import takes a second.

    whole = torch.empty(shape, device="meta")
    return DTensorSpec(mesh, placements, TensorMeta(whole.shape, whole.stride(), dtype))


def dtensor_like(local: Tensor, leaf: Any) -> Tensor:
    """The `DTensor` that holds `local`, with the shape and placements of `leaf`, and no graph."""
    if local.dtype != leaf.dtype:
        return new_dtensor(local, leaf.device_mesh, leaf.placements, tuple(leaf.shape))
    return _holding(local, leaf._spec)


def shards_of(values: Iterable[Any]) -> list[Any]:
    """The very tensor that each `DTensor` holds on this rank. Other values pass."""
    return [getattr(value, "_local_tensor", value) for value in values]


def specs_of(values: Iterable[Any]) -> list[object]:
    """For each `DTensor`, a value that compares its mesh, placements and global shape; otherwise `None`."""
    return [getattr(value, "_spec", None) for value in values]


def _holding(local: Tensor, spec: Any) -> Tensor:
    from torch.distributed.tensor import DTensor

    if not local.storage_offset():
        return DTensor(local.detach(), spec, requires_grad=False)
    # A `DTensor` takes on the storage offset of its shard, and `copy.deepcopy` fails unless that is 0.
    tensor = DTensor(local.new_empty(0), spec, requires_grad=False)
    tensor._local_tensor = local.detach()
    return tensor


def allow_foreach(cls: type) -> None:
    """Let torch's optimizers and clipping use their `foreach` kernels for a subclass of `DTensor` too."""
    for name in ("torch.optim.optimizer", "torch.utils._foreach_utils"):
        importlib.import_module(name)._foreach_supported_types.append(cls)
