"""A small model with blocks, and the comparison of its distributed step with one process."""

import contextlib
import copy
from unittest import mock

import torch
from torch import nn

import gradsync as gs
from gradsync._blocks import units
from tests.reference import assert_exact, randn

WIDTH = 5


@contextlib.contextmanager
def small_units():
    """Gather every block by itself, as if it were large."""
    units._known.clear()
    with mock.patch.object(units, "_MIN_UNIT_BYTES", 0):
        yield
    units._known.clear()


class Block(nn.Module):
    def __init__(self, width=WIDTH):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 7), nn.Linear(7, width)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Net(nn.Module):
    """A stem outside the blocks, four layers, and two heads that are blocks too."""

    def __init__(self):
        super().__init__()
        self.stem, self.scale = nn.Linear(3, WIDTH), nn.Parameter(torch.tensor(0.7))
        self.layers = nn.ModuleList(Block() for _ in range(4))
        self.heads = nn.ModuleList([nn.Linear(WIDTH, 1), nn.Linear(WIDTH, 2)])

    def forward(self, x, run=lambda layer, x: layer(x)):
        x = self.stem(x) * self.scale
        for layer in self.layers:
            x = run(layer, x)
        return x


def build(kind=Net, seed=0):
    torch.manual_seed(seed)
    return kind().double()


def data(rows=6):
    return randn(rows, 3, seed=1)


def distributed(model, **options):
    return gs.distribute(copy.deepcopy(model), **options)


def plain(model, loss):
    """The gradient that `backward()` gives for `loss(model)`, with `None` for idle parameters."""
    model = copy.deepcopy(model)
    loss(model).backward()
    return {name: x.grad for name, x in model.named_parameters() if x.requires_grad}


def check(step, model, expected, *args):
    """Two calls, of which the second fetches ahead by what the first has shown."""
    for _ in range(2):
        assert_exact(gs.replicate(step(model, *args)), expected)
    assert all(x.grad is None for x in model.parameters())
