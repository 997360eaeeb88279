"""From a graph of dynamo's to compiled code, for `compile=True` and `gs.jit` alike."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, fx

from gradsync._autodiff.tracing import tracing
from gradsync._torch.compiler import (
    compile_graph,
    compiler_settings,
    keep_float_outputs_varying,
    uses_cuda_graphs,
    vary_local_floats,
)

VERSIONS = 32
"""How many graphs one function may have."""


def settings(static_ints: bool = False) -> contextlib.AbstractContextManager[Any]:
    """Enclose a call that may compile."""
    return compiler_settings(VERSIONS, static_ints)


def build(
    module: fx.GraphModule, inputs: list[Any], mode: str | None, *, is_replicated: bool, calls_python: bool
) -> Callable[..., Sequence[Any]]:
    """Compile `module`. One that `is_replicated` must give all ranks the same bits for the same inputs."""
    if tracing.is_jitting:
        vary_local_floats()
    keep_float_outputs_varying(module)
    compiled = compile_graph(module, inputs, mode, is_replicated, calls_python)
    tracing.report.graphs += 1
    if not uses_cuda_graphs(mode):
        return compiled

    def run(*args: Any) -> Sequence[Any]:
        # The next replay of a CUDA graph overwrites its outputs.
        given = set(map(id, args))
        return [x.clone() if isinstance(x, Tensor) and id(x) not in given else x for x in compiled(*args)]

    return run
