"""What the tests compare against: plain autograd, in one process."""

import collections
import contextlib
import warnings
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import gradsync as gs
from gradsync._step.compiled import backend
from gradsync._step.inlined import program
from gradsync._step.planning import cache
from gradsync._wire import buffer_layout

F64 = torch.float64


def randn(*shape, seed=None):
    generator = None if seed is None else torch.Generator().manual_seed(seed)
    return torch.randn(shape, dtype=F64, generator=generator)


def plain_grad(loss, params):
    """The gradient of `loss` at a flat dict of parameters, with zeros for the unused."""
    leaves = {name: x.detach().clone().requires_grad_() for name, x in params.items()}
    value = loss(leaves)
    if isinstance(value, torch.Tensor) and value.requires_grad:
        value.backward()
    return {name: torch.zeros_like(x) if x.grad is None else x.grad.to_dense() for name, x in leaves.items()}


def module_grads(module):
    named = module.named_parameters()
    return {name: torch.zeros_like(x) if x.grad is None else x.grad for name, x in named if x.requires_grad}


def assert_exact(actual, expected):
    """Equal to rounding in float64."""
    torch.testing.assert_close(actual, expected, rtol=1e-11, atol=1e-12)


def assert_same_bits(results):
    for other in results[1:]:
        torch.testing.assert_close(other, results[0], rtol=0, atol=0)


def refused(*words):
    """Expect a UsageError with all of `words` in its message."""
    return pytest.raises(gs.UsageError, check=lambda error: all(word in str(error) for word in words))


@contextlib.contextmanager
def without_inductor():
    """Compile with no C++ build. It yields the list of the graphs that are compiled."""
    from torch._dynamo.backends.debugging import aot_eager

    made = []

    def build(graph, inputs, *options):
        compiled = aot_eager(graph, inputs)
        made.append(graph)
        return compiled

    with mock.patch.object(backend, "compile_graph", build), warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # The compiler warns of its own internals.
        yield made


def forget_plans():
    """Have the next call of each transform make its plans and graphs anew."""
    cache._cache.cache_clear()
    program._program.cache_clear()


@contextlib.contextmanager
def small_buckets():
    """Give nearly every leaf a bucket of its own, in the plans that are made inside."""
    forget_plans()
    with mock.patch.object(buffer_layout, "_MIN_BUCKET_BYTES", 0):
        yield
    forget_plans()


@contextlib.contextmanager
def counting():
    """Count the operators that run inside, by name."""
    counts = collections.Counter()

    class Counter(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            name = func.overloadpacket.__name__
            counts[name] += 1
            if name == "allreduce_":
                [buffer] = args[0]
                assert buffer.ndim == 1
                assert buffer.is_contiguous()
                assert buffer.is_floating_point()
                counts["bytes"] += buffer.nbytes
            return func(*args, **(kwargs or {}))

    with Counter():
        yield counts


class SideLoss(torch.autograd.Function):
    """Returns `x`, and gives `side` the gradient 1, as mixture-of-experts code does."""

    @staticmethod
    def forward(x, side):
        return x.clone()

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, grad):
        return grad, grad.new_ones(())
