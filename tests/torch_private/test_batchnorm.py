import itertools

import pytest
import torch
from torch import nn

from gradsync._torch.batchnorm import BatchNorm, check_dimensions, fused_channel_sums
from tests.reference import assert_exact, randn


def test_the_base_covers_torchs_layers():
    for kind in (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm):
        assert issubclass(kind, BatchNorm)
    assert not issubclass(nn.InstanceNorm1d, BatchNorm)


def test_a_layer_checks_the_dimensions_of_its_input():
    with pytest.raises(ValueError, match="expected 4D input"):
        check_dimensions(nn.BatchNorm2d(3), torch.ones(2, 3))


def in_every_order(x):
    orders = itertools.permutations(range(x.ndim))
    copies = [torch.empty_permuted(x.shape, order, dtype=x.dtype).copy_(x) for order in orders]
    return {copy.stride(): copy for copy in copies}.values()


@pytest.mark.parametrize(
    "shape",
    [(1, 3, 2, 4), (2, 3, 1, 4), (1, 3, 1, 4), (2, 3, 1, 1), (2, 1, 3, 4), (2, 3, 1, 1, 2), (1, 3, 4)],
)
def test_the_fused_sums_are_right_in_every_memory_order(shape):
    (grad, x), centre = randn(2, *shape), randn(shape[1])
    expected = [v.transpose(0, 1).flatten(1).sum(1) for v in (grad, grad * x)]
    expected[1] -= centre * expected[0]
    pairs = itertools.product(in_every_order(grad), in_every_order(x))
    sums = torch.stack([torch.stack(fused_channel_sums(*pair, centre)) for pair in pairs])
    assert_exact(sums, torch.stack(expected).expand_as(sums))
