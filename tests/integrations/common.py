"""A model, its data and its one-process run, for the tests of every framework."""

import contextlib
import os
import warnings
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn

import gradsync as gs
from tests.reference import assert_exact, assert_same_bits, randn

CLIP = 0.5
ROWS = randn(24, 4, seed=1)
"""Three inputs and a target. With two ranks, two rows each and two accumulated batches: three steps."""


def make_net(seed=0, *, batchnorm=False):
    torch.manual_seed(seed)
    return nn.Sequential(
        nn.Linear(3, 4), nn.BatchNorm1d(4) if batchnorm else nn.Identity(), nn.Tanh(), nn.Linear(4, 1)
    ).double()


def make_optimizer(parameters):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9)


def make_loader(rows=ROWS):
    return torch.utils.data.DataLoader(rows, batch_size=2)


def loss_of(net, rows):
    return F.mse_loss(net(rows[:, :3]).to(rows.dtype), rows[:, 3:])


def one_process(batches, *, clip=CLIP):
    """The weights after a step on each batch, and each step's gradient norm before clipping."""
    net, norms = make_net(), []
    optimizer = make_optimizer(net.parameters())
    for rows in batches:
        optimizer.zero_grad()
        loss_of(net, rows).backward()
        norms.append(nn.utils.clip_grad_norm_(net.parameters(), clip).item())
        optimizer.step()
    return net.state_dict(), norms


def overflowing_rows():
    """Rows whose second step of three overflows in float16 on one rank, and the rows of the other steps."""
    rows = ROWS.float()
    rows[15, 3] = 1e6
    return rows, [ROWS[:8], ROWS[16:]]


def assert_trained_like(results, expected, *, atol=None):
    assert_same_bits(results)
    if atol is None:
        assert_exact(results[0], expected)
    else:
        torch.testing.assert_close(results[0], expected, rtol=0, atol=atol, check_dtype=False)


@contextlib.contextmanager
def spying(name):
    """Record the calls of `gs.<name>`, and let them through."""
    with mock.patch.object(gs, name, wraps=getattr(gs, name)) as spy:
        yield spy


@contextlib.contextmanager
def isolated():
    """Allow a framework its own warnings, and undo its changes to the environment of the shared ranks."""
    with mock.patch.dict(os.environ), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.simplefilter("error", gs.GradSyncWarning)
        yield


@contextlib.contextmanager
def fresh_accelerate():
    """Accelerate keeps its set-up in singletons, which must not outlive the process group."""
    with isolated():
        from accelerate.state import AcceleratorState, GradientState

        try:
            yield
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)
            GradientState._reset_state()
