"""Where a graph under `gs.jit` ends: at each call of gradsync's that needs the host."""

import contextlib
import functools
import inspect
import re
from collections.abc import Iterable, Iterator
from typing import Any

import torch

import gradsync
from gradsync._autodiff.tracing import tracing
from gradsync._jit import donation
from gradsync._optim import in_graph
from gradsync._torch.compiler import (
    is_compiling,
    never_compile,
    never_inline,
    outside_dynamo,
    vary_local_floats,
)

_TRACED = {"gs.Mean", "gs.LossScale", "gs.World", "gs.jit", "gs.Jitted"}
_NODES = {"gs.all_finite", "gs.clip_by_global_norm", "gs.global_norm", "gs.Optimizer.step"}
_COMPILING = {"gs.grad", "gs.value_and_grad", "gs.value_and_jacobian", "gs.Step.__call__"}
"""These run between the graphs too, but only to build and to call a graph of their own."""
_INLINED = _COMPILING | {"gs.all_gather", "gs.all_mean", "gs.all_sum"}
_INLINED |= {f"gs.{kind}.{method}" for kind in ("Apply", "ApplyWithState") for method in ("__call__", "call")}
"""These stay in a function that is one graph, which calls back to the host for any exchange."""


@functools.cache
def mark_boundaries() -> None:
    """Have dynamo run each public function as a whole, unless it is known to belong in a graph."""
    torch.compiler.allow_in_graph([*in_graph.NODES, *donation.NODES])
    outside_dynamo()  # It imports modules, which dynamo must not see.
    for name, function in _public_functions():
        never_compile(function, callees=name != "gs.Step.__call__")  # That one leaves dynamo by itself.
        if name not in _NODES:
            never_inline(function, functools.partial(_ends_graph, name in _INLINED), f"<{name}>")


def _ends_graph(can_be_inlined: bool) -> bool:
    """Dynamo asks this at each marked call. Where it has no graph yet, no backend will see its floats."""
    if tracing.is_inlining:
        return tracing.is_between_transforms() and not can_be_inlined
    if ends := tracing.is_between_transforms() and is_compiling():
        vary_local_floats()
    return ends


def eager_parts(graph_breaks: Iterable[str]) -> dict[str, str]:
    """What ran eagerly, with the reason, from dynamo's words for its graph breaks."""
    parts = {}
    for text in graph_breaks:
        if found := re.search(rf"{in_graph.REFUSAL}(\S+): (.*?)<end>", text, re.DOTALL):
            parts[found[1]] = found[2]
        elif found := re.search(r"<(gs\.[\w.]+)>", text):
            if found[1] not in _COMPILING:
                parts[found[1].removesuffix(".__call__")] = "It needs the host."
        else:
            title, _, rest = text.strip().partition("\n")
            parts[title] = rest.strip().partition("\n")[0].removeprefix("Explanation: ")
    return parts


def _public_functions() -> Iterator[tuple[str, Any]]:
    for prefix, package in (
        ("gs", gradsync),
        ("gs.rules", gradsync.rules),
        ("gs.penalties", gradsync.penalties),
    ):
        for name in package.__all__:
            value, name = getattr(package, name), f"{prefix}.{name}"
            if name in _TRACED:
                continue
            if inspect.isfunction(value) and value.__code__.co_filename != contextlib.__file__:
                yield name, value
            elif inspect.isclass(value):
                for method, function in inspect.getmembers(value, inspect.isroutine):
                    function = getattr(function, "__func__", function)
                    is_public = not method.startswith("_") or method in ("__call__", "__getitem__")
                    if (
                        is_public
                        and inspect.isfunction(function)
                        and function.__module__.startswith("gradsync.")
                    ):
                        yield f"{name}.{method}", function
