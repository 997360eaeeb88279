"""A tiny model, and ways to look at what each rank raised."""

import torch

import gradsync as gs
from tests.reference import F64, randn


def make_params():
    return {"trunk": randn(3, 3, seed=1), "head": randn(3, seed=2), "bias": torch.zeros((), dtype=F64)}


def make_batch(seed, rows=4):
    return randn(rows, 3, seed=100 + seed)


def row_losses(params, batch):
    return ((gs.tag(batch @ params["trunk"], "hidden").tanh() @ params["head"]) + params["bias"] - 1).square()


def loss(params, batch):
    return row_losses(params, batch).mean()


def two_losses(params, batch):
    return {"box": loss(params, batch), "mask": loss(params, batch.flip(1))}


def descend(params, grads, lr=0.1):
    return {name: x - lr * grads[name] for name, x in params.items()}


def caught(fn, *args, **kwargs):
    """The GradSyncError that `fn` raises, or `None`."""
    try:
        fn(*args, **kwargs)
    except gs.GradSyncError as error:
        return error
    return None


def assert_all_raise(errors, kind, *words):
    """Every rank raised the same `kind` of error, with the same message, which has all of `words`."""
    assert [type(error) for error in errors] == [kind] * len(errors), errors
    assert {str(error) for error in errors} == {str(errors[0])}, errors
    assert [word for word in words if word not in str(errors[0])] == [], errors[0]
