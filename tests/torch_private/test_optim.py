"""Each private torch name in `gradsync._torch.optim` still means what it meant."""

import copy
import itertools
import math

import pytest
import torch
from torch.optim.adam import adam

from gradsync._torch.optim import Layouts, cpu_adam, fused_adam, multiply_each, norm_each


def test_layouts():
    x = torch.ones(3, 2)
    layouts = Layouts([x])
    assert layouts.match([torch.zeros(3, 2)])
    others = [x.double(), x.to("meta"), torch.ones(2, 3).T, x[:2], x[..., None], x.to_sparse()]
    for other in [*others, torch.nn.Parameter(x, False), x.clone().requires_grad_()]:
        assert not layouts.match([other])


def test_norm_each():
    tensors = [torch.tensor([3.0, -4.0]).half(), torch.tensor(2.0).half()]
    assert [(x.item(), x.dtype) for x in norm_each(tensors, 2, torch.float32)] == [
        (5, torch.float32),
        (2, torch.float32),
    ]
    assert [x.item() for x in norm_each(tensors, math.inf)] == [4, 2]


def test_multiply_each():
    tensors = [torch.ones(2), torch.tensor(3.0)]
    assert [x.tolist() for x in multiply_each(tensors, torch.tensor(2.0))] == [[2, 2], 6]
    assert tensors[1] == 3


@pytest.mark.parametrize("decoupled", [False, True])
@pytest.mark.parametrize("found_inf", [None, torch.tensor(0.0), torch.tensor(1.0)])
def test_fused_adam(decoupled, found_inf):
    ours = [*([torch.rand(19)] for _ in range(5)), [torch.tensor(2.0)]]
    theirs = copy.deepcopy(ours)
    settings = {
        "lr": 0.1,
        "beta1": 0.8,
        "beta2": 0.9,
        "eps": 0.01,
        "weight_decay": 0.1,
        "found_inf": found_inf,
    }
    settings |= {"amsgrad": True, "maximize": True, "decoupled_weight_decay": decoupled}
    fused_adam(*ours, **settings)
    adam(*theirs, fused=True, **settings)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_cpu_adam_gives_the_bits_of_torchs_default(dtype):
    for amsgrad, maximize, decoupled, decay in itertools.product([False, True], repeat=4):
        columns = [[torch.rand(shape, dtype=dtype) for shape in [(), 0, 7, (33, 65)]] for _ in range(5)]
        ours = [*columns, [torch.tensor(count) for count in (0.0, 3.0, 3.0, 1234.0)]]
        theirs = copy.deepcopy(ours)
        settings = dict(
            zip(["lr", "beta1", "beta2", "eps"], torch.rand(4).double().div(1.1).tolist(), strict=True)
        )
        settings |= {"amsgrad": amsgrad, "maximize": maximize, "decoupled_weight_decay": decoupled}
        for _ in range(3):
            cpu_adam(*ours, weight_decay=0.3 * decay, **settings)
            adam(*theirs, weight_decay=0.3 * decay, **settings)
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
