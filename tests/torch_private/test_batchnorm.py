import itertools

import pytest
import torch
from torch import nn

from gradsync._torch.batchnorm import BatchNorm, Norm, check_dimensions, with_usual_strides


def test_the_bases_cover_torchs_layers():
    for kind in (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm):
        assert issubclass(kind, BatchNorm)
    assert issubclass(BatchNorm, Norm)
    assert issubclass(nn.InstanceNorm1d, Norm)
    assert not issubclass(nn.InstanceNorm1d, BatchNorm)


def test_a_layer_checks_the_dimensions_of_its_input():
    with pytest.raises(ValueError, match="expected 4D input"):
        check_dimensions(nn.BatchNorm2d(3), torch.ones(2, 3))


@pytest.mark.parametrize("shape", [(1, 3, 2, 4), (2, 3, 1, 4), (1, 3, 1, 4), (2, 3, 1, 2, 3), (1, 3, 4)])
def test_the_gradient_is_right_in_every_memory_order(shape):
    x, seed = torch.randn(2, *shape, dtype=torch.float64)

    def gradient(x, prepare):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(nn.functional.batch_norm(prepare(x), None, None, training=True), x, seed)

    expected = gradient(x, torch.clone)
    for order in itertools.permutations(range(len(shape))):
        stored = torch.empty_permuted(shape, order, dtype=x.dtype).copy_(x)
        torch.testing.assert_close(gradient(stored, with_usual_strides), expected)
