"""A mesh that refuses to be pickled, so that `torch.save` cannot keep one rank's rows and lose the others.

Every `DTensor` holds its mesh and hands it on to what is computed from it. So the refusal also covers
`state_dict()`, gradients and optimizer state. `torch.distributed.checkpoint` pickles no mesh.
"""

from typing import Any, NoReturn

from torch.distributed.device_mesh import DeviceMesh

from gradsync._errors import UsageError


class ShardMesh(DeviceMesh):
    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise UsageError(
            "A distributed tensor cannot be pickled, as `torch.save` does, since that would keep only this "
            "rank's rows. Call `gs.save(path, tree)` on all ranks, or make it whole first, with "
            "`gs.replicate(tree)` or `with gs.gathered(module):`."
        )

    def __copy__(self) -> "ShardMesh":
        return self

    def __deepcopy__(self, memo: Any) -> "ShardMesh":
        return self


def shard_mesh(mesh: DeviceMesh) -> DeviceMesh:
    """A `ShardMesh` that equals `mesh`, unless each rank of it holds all rows."""
    if isinstance(mesh, ShardMesh) or mesh.size(mesh.ndim - 1) == 1:
        return mesh
    twin = ShardMesh.__new__(ShardMesh)
    vars(twin).update(vars(mesh))
    return twin
