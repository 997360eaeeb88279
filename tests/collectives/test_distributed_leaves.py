"""What the collectives make of `DTensor`s."""

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh

import gradsync as gs
from gradsync._tree.distributed import Placement
from tests.reference import refused

WHOLE = torch.arange(6.0).view(3, 2)


def placed(whole, mesh, is_sharded=True):
    placement = Placement(mesh, is_sharded)
    return placement.wrap(whole[list(placement.local_rows(len(whole)))], whole.shape)


def test_check_replicas_compares_each_shard_with_its_copies(ranks):
    def work(world):
        line, grid = init_device_mesh("cpu", (4,)), init_device_mesh("cpu", (2, 2))
        tree = {"line": placed(WHOLE, line), "grid": placed(WHOLE, grid), "all": placed(WHOLE, line, False)}
        gs.check_replicas(tree | {"plain": WHOLE})
        spoiled = WHOLE + (world.rank == 3)
        changes = {"grid": placed(spoiled, grid), "all": placed(spoiled, line, False), "plain": spoiled}
        for name, leaf in changes.items():
            with pytest.raises(gs.ReplicaError, match=f"differ in '{name}':.*ranks 0-2.*rank 3"):
                gs.check_replicas(tree | {name: leaf})

    ranks(4, work)


def test_the_other_collectives_refuse_them(ranks):
    def work(world):
        tree = {"w": placed(WHOLE, init_device_mesh("cpu", (2,)))}
        with refused("DTensor", "'w'", "gs.distribute"):
            gs.broadcast(tree)
        for collective in gs.all_sum, gs.all_mean, gs.all_gather, lambda t: gs.all_mean(gs.Mean(t, 1)):
            with refused("DTensor", "'w'", "gs.replicate"):
                collective(tree)

    ranks(2, work)
