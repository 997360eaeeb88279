"""Distributed leaves for tests, made and gathered by torch's own functions."""

import optree
import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.utils._python_dispatch import TorchDispatchMode

from gradsync._guard.checksum import CHECKSUM_SIZE

every_mesh = pytest.mark.parametrize("shape", [(1,), (2,), (3,), (4,), (2, 2)], ids=str)


def mesh_of(shape):
    return init_device_mesh("cpu", shape)


def spread_out(tree, mesh, plain=("plain",)):
    """Every rank holds the same `tree`. Leaves whose path has one of the keys `plain` stay as they are."""

    def place(path, leaf):
        if not torch.is_tensor(leaf) or set(path) & set(plain):
            return leaf
        placements = [Replicate()] * (mesh.ndim - 1) + [Shard(0) if leaf.ndim else Replicate()]
        return distribute_tensor(leaf.clone(), mesh, placements, src_data_rank=None)

    return optree.tree_map_with_path(place, tree)


def gathered(tree):
    return optree.tree_map(lambda leaf: leaf.full_tensor() if isinstance(leaf, DTensor) else leaf, tree)


def placements(tree):
    return optree.tree_map(lambda leaf: str(getattr(leaf, "placements", "plain")), tree)


class Traffic(TorchDispatchMode):
    """The name and the number of elements of each collective."""

    def __init__(self):
        super().__init__()
        self.sent = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        if "c10d" in op.namespace:
            self.sent.append((op.__name__.split(".")[0], sum(x.numel() for x in optree.tree_leaves(args[0]))))
        return op(*args, **kwargs or {})

    def is_one_small_all_reduce(self):
        return [name for name, _ in self.sent] == ["allreduce_"] and self.sent[0][1] < CHECKSUM_SIZE + 13
