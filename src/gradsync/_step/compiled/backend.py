"""From a graph of dynamo's to compiled code, for `compile=True` and `gs.jit` alike."""

import contextlib
import itertools
import operator
import threading
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from gradsync._autodiff.tracing import tracing
from gradsync._errors import UsageError
from gradsync._torch.compiler import (
    compile_graph,
    compiler_settings,
    uses_cuda_graphs,
)

VERSIONS = 32
"""How many graphs one function may have."""
compiling = threading.RLock()
_serial = itertools.count()


def with_own_graphs(function: Any, backend: Callable[..., Any]) -> Callable[..., Any]:
    """A compiled copy of `function`. Dynamo keeps its graphs, and which sizes have changed, by code."""
    code = function.__code__.replace(co_name=f"gradsync_step_{next(_serial)}")
    return torch.compile(types.FunctionType(code, function.__globals__), backend=backend, fullgraph=True)


def settings(static_ints: bool = False) -> contextlib.AbstractContextManager[Any]:
    """Enclose a call that may compile."""
    return compiler_settings(VERSIONS, static_ints)


def check_traced() -> None:
    """Raise unless dynamo is tracing the caller, whose marker nodes give wrong results if run eagerly."""
    if not torch.compiler.is_dynamo_compiling():
        raise UsageError(
            "Dynamo declined to trace it, as it does past its limit of graphs, or under `set_stance`."
        )


def lack_of_memory(error: BaseException | None) -> BaseException | None:
    """The out-of-memory error that the compiler has wrapped in `error`, if there is one."""
    while error is not None and not isinstance(error, torch.OutOfMemoryError | MemoryError):
        error = error.__cause__ or error.__context__
    return error


def wrap_graph(module: fx.GraphModule, function: Callable[..., Sequence[Any]], outputs: int) -> None:
    """Replace the body of `module` by one call of `function`, which the compiler then traces."""
    graph = module.graph
    arguments = tuple(graph.find_nodes(op="placeholder"))
    for node in reversed(graph.nodes):
        if node.op != "placeholder":
            graph.erase_node(node)
    call = graph.call_function(function, arguments)
    graph.output(tuple(graph.call_function(operator.getitem, (call, index)) for index in range(outputs)))
    module.recompile()


def build(
    module: fx.GraphModule, inputs: list[Any], mode: str | None, *, is_replicated: bool, calls_python: bool
) -> Callable[..., Sequence[Any]]:
    """Compile `module`. One that `is_replicated` must give all ranks the same bits for the same inputs."""
    compiled = compile_graph(module, inputs, mode, is_replicated, calls_python)
    tracing.report.graphs += 1
    if not uses_cuda_graphs(mode):
        return compiled

    def run(*args: Any) -> Sequence[Any]:
        # The next replay of a CUDA graph overwrites its outputs.
        given = set(map(id, args))
        return [x.clone() if isinstance(x, Tensor) and id(x) not in given else x for x in compiled(*args)]

    return run
