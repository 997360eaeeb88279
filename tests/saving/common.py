import torch
from torch import nn

import gradsync as gs


class Net(nn.Module):
    """It has a tie, a frozen parameter, a 0-d one, buffers, and a weight with fewer rows than ranks."""

    def __init__(self, width=4):
        super().__init__()
        self.embed, self.head = nn.Embedding(7, width), nn.Linear(width, 7)
        self.layers = nn.Sequential(nn.Linear(width, 2), nn.Tanh(), nn.Linear(2, width))
        self.gain = nn.Parameter(torch.rand(()))
        self.head.weight = self.embed.weight
        self.head.bias.requires_grad_(False)
        self.register_buffer("order", torch.randperm(width))

    def forward(self, tokens):
        return self.head(self.layers(self.embed(tokens))[..., self.order] * self.gain)


def net(seed, **options):
    torch.manual_seed(seed)
    return Net(**options).double()


def on_meta(make=Net):
    with torch.device("meta"):
        return make()


def whole(module):
    return gs.replicate(dict(module.state_dict()))


def assert_identical(actual, expected):
    """The same containers, dtypes and values. A dict's keys may be in another order."""
    assert type(actual) is type(expected), (actual, expected)
    if isinstance(actual, dict):
        assert actual.keys() == expected.keys()
        for key in actual:
            assert_identical(actual[key], expected[key])
    elif isinstance(actual, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_identical(*pair)
    elif isinstance(actual, gs.LossScale):
        assert_identical(vars(actual), vars(expected))
    elif isinstance(actual, torch.Tensor):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    else:
        assert actual == expected
