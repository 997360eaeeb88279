"""Cutting the leaves of a tree into `DTensor`s."""

import functools
from typing import TYPE_CHECKING, Any

import torch.distributed as dist

from gradsync._collectives.broadcast import check_tree
from gradsync._collectives.shards import gather_tree
from gradsync._errors import UsageError
from gradsync._guard.channels import channel_of
from gradsync._transport.world import Group, ensure_group
from gradsync._tree.distributed import Placement, own_rows
from gradsync._tree.leaves import common_device, is_inexact, reject_hidden_tensors
from gradsync._tree.structure import Tree, flatten

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


def distribute_tree(tree: Tree, group: Group, mesh: "DeviceMesh | None") -> Tree:
    """`tree` with this rank's rows of each floating leaf. A leaf that is distributed is cut anew."""
    what = "the tree given to gs.distribute"
    reject_hidden_tensors(*flatten(tree), what)
    leaves, structure = flatten(gather_tree(tree, "gs.distribute"))
    floating = {path: x for path, x in zip(structure.paths, leaves, strict=True) if is_inexact(x)}
    # An optimizer's step counts are 0-d, and may be on the CPU beside parameters on a GPU.
    device = common_device(((path, x.device) for path, x in floating.items() if x.ndim), what)
    kind = device.type if device else next((x.device.type for x in floating.values()), "cpu")
    mesh = _mesh_over(group, kind) if mesh is None else _checked(mesh, group, kind)
    for dim in range(mesh.ndim):  # Rows of different models would make a new one, and nothing could tell.
        check_tree(floating, channel_of(mesh.get_group(dim)))
    return structure.unflatten([_cut(leaf, mesh) if is_inexact(leaf) else leaf for leaf in leaves])


def _cut(leaf: Any, mesh: "DeviceMesh") -> Any:
    placement = Placement(mesh, is_sharded=leaf.ndim > 0)
    local = own_rows(leaf.detach().to_dense(), placement)
    return placement.wrap(local.new_empty(local.shape).copy_(local), leaf.shape)


def _checked(mesh: Any, group: Group, device_type: str) -> "DeviceMesh":
    from torch.distributed.device_mesh import DeviceMesh

    if group is not None:
        raise UsageError("gs.distribute got both `group` and `mesh`. Pass one of them.")
    if not isinstance(mesh, DeviceMesh) or mesh.ndim > 2 or mesh.get_coordinate() is None:
        raise UsageError(
            f"mesh is {mesh!r}. Pass a 1-D or 2-D DeviceMesh that this rank belongs to, such as "
            "`init_device_mesh(world.device.type, (replicas, shards))`."
        )
    if mesh.device_type != device_type:
        raise UsageError(
            f"The mesh is for {mesh.device_type} devices, but the leaves are on {device_type}. Move them to "
            "`world.device`, and make the mesh for `world.device.type`."
        )
    return mesh


def _mesh_over(group: Group, device_type: str) -> "DeviceMesh":
    channel_of(group)  # It raises for a bad group, and for a job that has not called `gs.init`.
    return _mesh_of(group or ensure_group(), device_type)


@functools.lru_cache(maxsize=8)
def _mesh_of(group: dist.ProcessGroup, device_type: str) -> "DeviceMesh":
    from torch.distributed.device_mesh import DeviceMesh

    return DeviceMesh.from_group(group, device_type)
