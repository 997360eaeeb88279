"""Cutting the leaves of a tree into `DTensor`s."""

import functools
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from gradsync._collectives.broadcast import check_tree
from gradsync._collectives.shards import gather_tree
from gradsync._errors import UsageError
from gradsync._guard.channel import Channel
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
    mesh = choose_mesh(group, mesh, kind)
    check_on_mesh(floating, mesh)  # Rows of different models would make a new one, and nothing could tell.
    return structure.unflatten([cut(leaf, mesh) if is_inexact(leaf) else leaf for leaf in leaves])


def choose_mesh(group: Group, mesh: "DeviceMesh | None", device_type: str) -> "DeviceMesh":
    """The mesh that the arguments of `gs.distribute` stand for, for leaves on this kind of device."""
    from gradsync._collectives.shard_mesh import shard_mesh

    if mesh is not None:
        return shard_mesh(_checked(mesh, group, device_type))
    channel_of(group)  # It raises for a bad group, and for a job that has not called `gs.init`.
    return _mesh_of(group or ensure_group(), device_type)


def channels_of(mesh: "DeviceMesh") -> list[Channel]:
    """The channel along each dimension of `mesh`. One exchange on each in turn reaches all its ranks."""
    return [channel_of(mesh.get_group(dim)) for dim in range(mesh.ndim)]


def check_on_mesh(tree: Tree, mesh: "DeviceMesh") -> None:
    """Raise unless all ranks of `mesh` have the same leaves."""
    for channel in channels_of(mesh):
        check_tree(tree, channel)


def cut(leaf: Tensor, mesh: "DeviceMesh") -> Tensor:
    """The `DTensor` that holds a copy of this rank's rows of `leaf`."""
    placement = Placement(mesh, is_sharded=leaf.ndim > 0)
    local = own_rows(leaf.detach().to_dense(), placement)
    return placement.wrap(local.clone(memory_format=torch.contiguous_format), leaf.shape)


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


@functools.lru_cache(maxsize=8)
def _mesh_of(group: dist.ProcessGroup, device_type: str) -> "DeviceMesh":
    from torch.distributed.device_mesh import DeviceMesh

    from gradsync._collectives.shard_mesh import shard_mesh

    return shard_mesh(DeviceMesh.from_group(group, device_type))
