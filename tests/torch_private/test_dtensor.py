"""Each private torch name in `gradsync._torch.dtensor` still means what it meant."""

import sys

import torch
from torch.utils import _foreach_utils

from gradsync._torch.dtensor import allow_foreach, dtensor_like, new_dtensor
from tests.distributed_leaves import mesh_of, spread_out


def test_both_make_the_dtensor_that_torch_makes(ranks):
    def on_rank(world):
        whole = torch.arange(6.0).view(3, 2)
        theirs = spread_out(whole, mesh_of((2,)))
        local = theirs.to_local()
        for ours in (
            new_dtensor(local, theirs.device_mesh, theirs.placements, (3, 2)),
            dtensor_like(local, theirs),
        ):
            assert (ours.shape, ours.stride(), ours.placements) == (
                whole.shape,
                whole.stride(),
                theirs.placements,
            )
            assert ours.to_local().data_ptr() == local.data_ptr()
            assert torch.equal((ours + theirs).full_tensor(), 2 * whole)

    ranks(2, on_rank)


def test_a_subclass_that_is_allowed_gets_the_foreach_kernels():
    class Other(torch.Tensor):
        pass

    allow_foreach(Other)
    assert Other in _foreach_utils._foreach_supported_types
    assert Other in sys.modules["torch.optim.optimizer"]._foreach_supported_types
