"""Each private torch name in `gradsync._torch.compiler` still means what it meant."""

import warnings

import pytest
import torch
import torch.utils._pytree
import torch.utils.checkpoint
from torch import nn

from gradsync._torch.compiler import (
    calls_function,
    calls_transform,
    compiler_settings,
    has_zero_second_derivative,
)


def test_compiler_settings_and_what_dynamo_puts_in_a_graph():
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return 2 * x

        @staticmethod
        def backward(ctx, grad):
            return 2 * grad

    found = []

    def backend(module, inputs):
        found.append((calls_transform(module.graph), calls_function(module.graph)))
        return module

    with compiler_settings(17, True), warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        assert (torch._dynamo.config.recompile_limit, torch._dynamo.config.specialize_int) == (17, True)
        for fn in (lambda x: torch.func.grad(torch.sin)(x), lambda x: Double.apply(x)):
            torch.compile(fn, backend=backend, fullgraph=True)(torch.ones((), requires_grad=True))
    assert found == [(True, False), (False, True)]


@pytest.mark.parametrize(
    ("layer", "is_flat"),
    [
        *((layer, True) for layer in (nn.ReLU(), nn.LeakyReLU(), nn.ReLU6())),
        *((layer, True) for layer in (nn.MaxPool2d(2), nn.AvgPool2d(2), nn.AdaptiveAvgPool2d(2))),
        *((layer, False) for layer in (nn.Tanh(), nn.ELU())),
    ],
    ids=str,
)
def test_zero_second_derivatives(layer, is_flat):
    x = torch.randn(1, 1, 4, 4, requires_grad=True)
    y = layer(x)
    [slope] = torch.autograd.grad(y, x, torch.ones_like(y, requires_grad=True), create_graph=True)
    through_seed, through_input = slope.grad_fn(torch.ones_like(slope))
    assert through_seed.any()
    assert has_zero_second_derivative(slope.grad_fn) == (not through_input.any()) == is_flat
