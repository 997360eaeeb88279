"""Calling Python from the middle of a compiled graph, through a custom operator.

While a graph is traced, `call_on_host` notes a function and leaves an operator with that function's number.
Each operator takes a token from the one before it, and the graph returns the last token. So the compiler can
neither drop a call nor change their order, which for collectives all ranks must share.
"""

import dataclasses
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, TypeAlias

import torch
from torch import Tensor

HostFunction: TypeAlias = Callable[[Any, list[Tensor]], Sequence[Tensor]]
"""Takes the context of a run of the graph, and the real tensors."""


@dataclasses.dataclass
class Recording:
    """The host calls of one trace of a graph."""

    functions: list[HostFunction] = dataclasses.field(default_factory=list)
    token: Tensor = dataclasses.field(default_factory=lambda: torch.zeros((), device="cpu"))


recording: ContextVar[Recording | None] = ContextVar("recording", default=None)
running: ContextVar[tuple[Sequence[HostFunction], Any]] = ContextVar("running")
"""The functions of the graph that is running, and the context that they get."""


def call_on_host(
    function: HostFunction, tensors: Sequence[Tensor], like: Sequence[Tensor], any_rows: bool = False
) -> list[Tensor]:
    """What `function` will return for `tensors`: tensors `like` these, with more rows if `any_rows`."""
    calls = recording.get() or Recording()  # Dynamo's own run is only for the shapes.
    calls.functions.append(function)
    blanks = [x.new_empty(()).expand(x.shape) for x in like]
    number = len(calls.functions) - 1
    *results, calls.token = torch.ops.gradsync.host_call(calls.token, list(tensors), blanks, number, any_rows)
    return list(results)


def update_on_host(function: HostFunction, written: Sequence[Tensor], read: Sequence[Tensor]) -> None:
    """Have `function` get all these tensors, and write the first ones in place. That copies none."""
    calls = recording.get() or Recording()
    calls.functions.append(function)
    torch.ops.gradsync.host_update([calls.token, *written], list(read), len(calls.functions) - 1)


def _update(written: list[Tensor], read: list[Tensor], number: int) -> None:
    functions, context = running.get()
    with torch.no_grad():
        functions[number](context, written[1:] + read)


def _run(
    token: Tensor, tensors: list[Tensor], like: list[Tensor], number: int, any_rows: bool
) -> list[Tensor]:
    functions, context = running.get()
    with torch.no_grad():
        results = functions[number](context, [x.detach() for x in tensors])
        # The graph takes each result to own its memory, and to have the promised layout.
        own = [
            x.new_empty((len(found), *x.shape[1:]) if any_rows else x.shape).copy_(found)
            for found, x in zip(results, like, strict=True)
        ]
    return [*own, token.clone()]


def _fake(
    token: Tensor, tensors: list[Tensor], like: list[Tensor], number: int, any_rows: bool
) -> list[Tensor]:
    def rows(x: Tensor) -> Any:  # The compiler must know whether a size can be 0 or 1.
        return torch.library.get_ctx().new_dynamic_size(min=2 if x.shape[0] >= 2 else int(x.shape[0]))

    results = [x.new_empty((rows(x), *x.shape[1:]) if any_rows else x.shape) for x in like]
    return [*results, torch.empty_like(token)]


_library = torch.library.Library("gradsync", "FRAGMENT")
_library.define(
    "host_call(Tensor token, Tensor[] tensors, Tensor[] like, int number, bool any_rows) -> Tensor[]",
    tags=[torch.Tag.cudagraph_unsafe],
)
_library.impl("host_call", _run, "CompositeExplicitAutograd")
torch.library.register_fake("gradsync::host_call", _fake, lib=_library)
_library.define(
    "host_update(Tensor(a!)[] written, Tensor[] read, int number) -> ()", tags=[torch.Tag.cudagraph_unsafe]
)
_library.impl("host_update", _update, "CompositeExplicitAutograd")
torch.library.register_fake("gradsync::host_update", lambda written, read, number: None, lib=_library)
