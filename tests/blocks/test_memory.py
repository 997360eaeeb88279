"""A rank holds a few blocks at a time, however the model is differentiated."""

import functools
import weakref
from unittest import mock

import torch
import torch.utils.checkpoint
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import gradsync as gs
from gradsync._wire.gather_shards import GatherLayout

LAYERS, WIDTH = 20, 32


class Peak(TorchDispatchMode):
    """The most tensors of a whole weight's size or more that have been alive at once, in any dtype."""

    def __init__(self):
        super().__init__()
        self.alive, self.most = weakref.WeakSet(), 0

    def note(self, x):
        if type(x) is torch.Tensor and not x.is_meta and WIDTH**2 <= x.numel() <= 2 * WIDTH**2:
            self.alive.add(x.untyped_storage())
            self.most = max(self.most, len(self.alive))
        return x

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return self.note(func(*args, **kwargs or {}))


def test_few_weights_and_gradients_are_whole_at_once(by_block):
    def fit(model, x):
        return model(x).square().mean()

    def twice_under_autocast(model, x):
        with torch.autocast("cpu", torch.bfloat16):
            return fit(model, x) + fit(model, 2 * x)

    def recomputed(model, x, run):
        for layer in model:
            x = run(layer, x.requires_grad_())
        return x.sum()

    reentrant = functools.partial(torch.utils.checkpoint.checkpoint, use_reentrant=True)
    losses = [fit, twice_under_autocast, gs.penalties.r1]
    losses += [functools.partial(recomputed, run=run) for run in (gs.checkpoint, reentrant)]

    def job(world):
        def most(loss, **options):
            layers = (nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(LAYERS))
            model, unpack = gs.distribute(nn.Sequential(*layers), **options), GatherLayout.unpack
            # The mode does not see what happens inside a stand-in's operator.
            with (
                Peak() as peak,
                mock.patch.object(GatherLayout, "unpack", lambda *a: list(map(peak.note, unpack(*a)))),
            ):
                gs.grad(loss)(model, torch.ones(2, WIDTH))
            return peak.most

        return list(map(most, losses)), most(fit, blocks=())

    for by_blocks, whole in by_block(2, job):
        assert max(by_blocks) <= 8, by_blocks
        assert whole >= 2 * LAYERS
