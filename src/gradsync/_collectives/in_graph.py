"""gradsync's collectives inside a compiled loss, or in a function that is one graph.

A collective is one node of dynamo's graph. The compiler then runs its usual code on fake tensors, derivatives
included, and each exchange in that becomes a call back to the host. So the exchanges are the eager ones,
behind the same guards, and a rank that runs the graph can meet one that does not.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from gradsync._autodiff.scope import Scope
from gradsync._autodiff.tracing import tracing
from gradsync._collectives.place import in_piece, transpose_of
from gradsync._errors import GradSyncError, MismatchError, UsageError
from gradsync._guard.channel import Channel
from gradsync._guard.channels import channel_of
from gradsync._torch.host_calls import call_on_host
from gradsync._tree.leaves import is_inexact
from gradsync._tree.structure import Tree, flatten, map_leaves
from gradsync._tree.traced import is_known, plain, refilled, tensors_in, thawed
from gradsync._wire.tensors import Collective, Operation, Reply, sum_with_flags

FUNCTIONS: dict[str, Callable[..., Any]] = {}
"""The collectives that can be compiled, by the names that messages give them."""


class Run(Protocol):
    """One run of a graph."""

    piece_number: int | None
    derivatives: dict[object, tuple[Operation, Operation]]
    """The jvp and the vjp of each exchange so far."""


def is_in_graph() -> bool:
    """Whether dynamo is tracing the caller as part of such a graph."""
    return torch.compiler.is_dynamo_compiling() and (tracing.is_active or tracing.is_inlining)


def check_compilable(call: str, group: object) -> None:
    if (tracing.is_trial or tracing.is_active or tracing.is_inlining) and (
        call not in FUNCTIONS or group is not None
    ):
        what = f"{call} on a group of its own" if call in FUNCTIONS else call
        raise UsageError(f"{what} cannot be compiled. Call it outside fn, or use `compile=False`.")


def of_tree(call: str, tree: Tree) -> Tree:
    """The collective called `call`, which takes a tree and returns one like it."""
    return refilled(tree, iter(_of_tree(call, plain(tree))), with_numbers=True)


def _of_tree(call: str, tree: Tree) -> list[Tensor]:
    tree = thawed(tree)
    if not is_known(tree):
        raise UsageError(f"{call} is compiled only for tensors and numbers in dicts, lists and tuples.")
    return tensors_in(of_tensors(call, map_leaves(_as_summand, tree)), tree, with_numbers=True)


def of_tensors(call: str, *args: Any) -> Any:
    """The collective called `call`, which takes and returns what a node can."""
    if tracing.is_active:
        return FUNCTIONS[call](*args)
    with tracing.active():
        result = FUNCTIONS[call](*args)
    if any(isinstance(x, Tensor) and x.requires_grad for x in flatten(result)[0]):
        raise UsageError(f"The derivative of {call} outside a loss cannot be compiled.")
    return result


NODES: list[Callable[..., Any]] = [_of_tree, of_tensors]


def check(
    channel: Channel, values: Tensor, find_error: Callable[[list[float]], GradSyncError | None]
) -> None:
    """`channel.check`, which a graph leaves to each of its runs. A trial has only this rank's values."""

    def on_host(run: Run, found: list[Tensor]) -> list[Tensor]:
        channel_of(None).check(found[0].clone(), find_error)
        return []

    if tracing.is_active:
        call_on_host(on_host, [values], [])
    elif not tracing.is_trial:
        channel.check(values, find_error)


def _as_summand(leaf: Any) -> Any:
    if isinstance(leaf, torch.SymInt):
        return torch.full((), leaf, dtype=torch.int64, device="cpu")  # type: ignore[call-overload]
    return float(leaf) if isinstance(leaf, torch.SymFloat) else leaf


class Staged:
    """An `Operation` on fake tensors, which leaves the real one that `find` gives to each run of the graph.

    `like` has the shapes of its results, by name. Without it they follow from the operation's kind.
    """

    def __init__(
        self, find: Callable[[Run], Operation], like: Mapping[str, Tensor] | None, gathers: bool = False
    ) -> None:
        self._find, self._like, self._gathers = find, like, gathers

    @classmethod
    def of(cls, operation: Operation) -> "Staged":
        if isinstance(operation, Staged):
            return operation
        return cls(lambda _: operation, None, gathers=operation is not sum_with_flags)

    def __call__(self, collective: Collective, tensors: Sequence[Tensor], flags: Sequence[bool]) -> Reply:
        find, key = self._find, object()

        def send(run: Run, values: list[Tensor]) -> Sequence[Tensor]:
            channel = channel_of(None)
            described = in_piece(collective._replace(channel=channel), [Scope(run.piece_number)])
            with channel.synced_call():
                reply = find(run)(described, values, flags)
            channel.check(reply.flags, lambda counts: _uneven_flags(collective.call, counts, channel.size))
            run.derivatives[key] = reply.jvp, transpose_of(channel.calls, reply.vjp)
            return reply.tensors

        if self._like is not None:
            like = [self._like[name] for name in collective.names]
        else:
            like = [x if self._gathers or is_inexact(x) else x.long() for x in tensors]
        results = call_on_host(send, tensors, like, any_rows=self._gathers)
        is_sum = self._like is None and not self._gathers  # Its derivatives are sums, of any shape.
        outputs, inputs = (
            None if is_sum else dict(zip(collective.names, x, strict=True)) for x in (results, tensors)
        )
        jvp = Staged(lambda run: run.derivatives[key][0], outputs)
        vjp = Staged(lambda run: run.derivatives[key][1], inputs)
        # Flags that cannot be read count as the same on every rank, which `send` checks.
        return Reply(results, torch.empty(len(flags), device="meta"), jvp, vjp)


def _uneven_flags(call: str, counts: list[float], ranks: int) -> MismatchError | None:
    if all(count in (0, ranks) for count in counts):
        return None
    return MismatchError(
        f"A tensor in {call} has a derivative on some ranks only, but a compiled graph cannot add one. Let "
        "every rank's loss use it alike, if only times 0, or leave the function uncompiled."
    )
