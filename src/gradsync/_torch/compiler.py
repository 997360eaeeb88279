"""Dynamo and Inductor."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.autograd.graph import Node

_FEW_INPUTS = 100  # A C++ wrapper is one function, which for a large model takes long to build.


_PIECEWISE_LINEAR = [
    "Threshold",
    "LeakyRelu",
    "Hardtanh",
    "MaxPool2DWithIndices",
    "AvgPool2D",
    "AdaptiveAvgPool2D",
]


_ZERO_SECOND_DERIVATIVES = {f"{name}BackwardBackward0" for name in _PIECEWISE_LINEAR}


def has_zero_second_derivative(node: Node) -> bool:
    """Whether `node` differentiates a slope such as ReLU's, and so sends only zeros to its second input."""
    return node.name() in _ZERO_SECOND_DERIVATIVES


def compile_graph(graph: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Sequence[Any]]:
    """What `torch.compile` does with a graph from dynamo.

    On a CPU, calling the kernels from C++ saves a tenth of a small step. That wrapper refuses some graphs.
    """
    from torch._dynamo.exc import RestartAnalysis
    from torch._inductor.compile_fx import compile_fx  # Importing the compiler takes seconds.

    build = cast(Callable[..., Callable[..., Sequence[Any]]], compile_fx)
    if len(inputs) <= _FEW_INPUTS and all(x.is_cpu for x in inputs if isinstance(x, Tensor)):
        try:
            return build(graph, inputs, config_patches={"cpp_wrapper": True})
        except RestartAnalysis:
            raise
        except Exception:
            pass
    return build(graph, inputs)


def compiler_settings(versions: int, static_ints: bool) -> contextlib.AbstractContextManager[Any]:
    """Let dynamo keep this many graphs of one function, and trace `torch.autograd.grad` where it can."""
    from torch._dynamo import config

    wanted = {"recompile_limit": versions, "specialize_int": static_ints, "trace_autograd_ops": True}
    known = {name: value for name, value in wanted.items() if hasattr(config, name)}
    return cast(contextlib.AbstractContextManager[Any], config.patch(known))


def calls_transform(graph: torch.fx.Graph) -> bool:
    """Whether a graph from dynamo enters a `torch.func` transform, or calls `torch.autograd.grad`."""
    return any(
        "_increment_nesting" in node.name or node.target is torch.autograd.grad for node in graph.nodes
    )


def calls_function(graph: torch.fx.Graph) -> bool:
    """Whether a graph from dynamo holds an `autograd.Function`."""
    return any("autograd_function_apply" in node.name for node in graph.nodes)
