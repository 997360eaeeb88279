"""Each private torch name in `gradsync._torch.compiler` still means what it meant."""

import warnings

import pytest
import torch
import torch.utils._pytree
import torch.utils.checkpoint
from torch import nn

from gradsync._torch.compiler import (
    as_parameter,
    calls_function,
    calls_transform,
    compiler_settings,
    graph_breaks,
    has_zero_second_derivative,
    is_compiling,
    is_turned_off,
    is_under_func,
    mark_static_address,
    never_compile,
    never_inline,
    outside_dynamo,
    run_while_tracing,
    storage_ids,
    tracing_saved_tensor_hooks,
    uses_cuda_graphs,
    vary_local_floats,
    without_compiling,
)
from gradsync._torch.draws import Draws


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


def test_marked_functions_and_floats_that_vary_from_the_first_call():
    def inner(x):
        return x.sin()

    def marked(x):
        return inner(x)

    def fn(x, rate):
        return marked(x * rate)

    graphs, before = [], graph_breaks()

    def backend(module, inputs):
        vary_local_floats()
        assert not is_under_func()
        graphs.append(module)
        return module

    never_compile(marked, callees=True)
    never_inline(marked, lambda: True, "<a reason>")
    compiled = torch.compile(fn, backend=backend)
    for rate in (0.5, 0.25):
        assert compiled(torch.ones(()), rate) == torch.tensor(rate).sin()
    assert len(graphs) == 1
    assert any("<a reason>" in text for text in graph_breaks().keys() - before.keys())
    assert outside_dynamo()(fn, torch.zeros(()), 1.0) == 0


def test_modes_switches_and_parameters():
    assert [uses_cuda_graphs(mode) for mode in (None, "default", "reduce-overhead")] == [False, False, True]
    with torch.compiler.set_stance("force_eager"):
        assert is_turned_off()
    assert not is_turned_off()
    assert torch.func.grad(lambda x: x * is_under_func())(torch.ones(())) == 1
    x = torch.ones(2)
    parameter = as_parameter(x)
    assert (type(parameter), parameter.requires_grad, x.requires_grad) == (nn.Parameter, True, False)
    assert parameter.data_ptr() == x.data_ptr()
    mark_static_address(x)
    assert x._dynamo_static_input_type == "unguarded"


def test_saved_tensor_hooks_while_tracing():
    from torch._dynamo.utils import _disable_saved_tensors_hooks_during_tracing

    packed, x = [], torch.ones(2, requires_grad=True)
    hooks = torch.autograd.graph.saved_tensors_hooks(packed.append, lambda _: x)
    with _disable_saved_tensors_hooks_during_tracing(), hooks:
        x.sin()
        with tracing_saved_tensor_hooks():
            x.cos()
    assert len(packed) == 1


def test_draws_are_repeated():
    def draw(x):
        return torch.native_dropout(x, 0.5, True)[0] + torch.rand(64) + torch.empty(64).bernoulli_()

    draws = Draws()
    with draws.recording():
        first = draw(torch.ones(64))
    with draws.replaying():
        assert torch.equal(draw(torch.ones(64)), first)


def test_a_function_that_runs_while_tracing_is_called_each_time_and_never_guarded():
    numbers = iter(range(1, 10))

    @run_while_tracing
    def draw():
        return next(numbers)

    compiled = torch.compile(lambda x: x * draw() + draw(), backend="eager", fullgraph=True)
    assert [compiled(torch.tensor(10)), compiled(torch.tensor(20))] == [12, 22]


def test_without_compiling_runs_only_the_graphs_that_exist():
    compiled = torch.compile(
        lambda x: x + torch.compiler.is_dynamo_compiling(), backend="eager", fullgraph=True
    )
    running, x = without_compiling(compiled), torch.zeros(())
    assert [running(x), compiled(x), running(x), running(x.double())] == [0, 1, 1, 0]


def test_storage_ids_are_equal_for_views_alone():
    x, y = torch.zeros(2), torch.zeros(2)
    whole, view, other = storage_ids([x, x[1:], y])
    assert whole == view != other


def test_is_compiling_holds_in_a_backend_too():
    seen = []
    compiled = torch.compile(
        lambda x: x + is_compiling(), backend=lambda g, _: seen.append(is_compiling()) or g
    )
    assert (compiled(torch.zeros(())), seen, is_compiling()) == (1, [True], False)
