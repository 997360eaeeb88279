"""Showing `torch.utils.checkpoint` the tensors of the module call that it recomputes.

It runs part of a module again during the backward pass, after `apply` has returned. Left alone it would find
the module's own parameters, and give a wrong gradient with no error. So until the transform ends, the
module's tables look at which autograd node is running, and answer for the call that recorded that node.
"""

import contextlib
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any, TypeVar

from torch import Tensor

from gradsync._autodiff.graph import nodes_since
from gradsync._autodiff.module_calls import ModuleCalls, at_exit_once
from gradsync._autodiff.scope import Scope
from gradsync._errors import UsageError
from gradsync._modules.binding import Slot, Table, copied
from gradsync._torch.autograd import (
    is_reentrant_checkpoint,
    next_node_number,
    running_node,
    torch_checkpoints,
    write_count,
)
from gradsync._torch.modules import only_records_statistics
from gradsync._tree.structure import flatten

_T = TypeVar("_T")


class RecomputeParams(MutableMapping[str, Any]):
    """A module's own table, except while a node from one of `calls` is running."""

    __slots__ = ("calls", "own")

    def __init__(self, own: Table) -> None:
        self.own = own
        self.calls: list[tuple[range, dict[int, Table | Rewind]]] = []
        """Each call's nodes, and its tables by the ids of the tables that they stood in for."""

    def _table(self) -> Table:
        node = running_node()
        if node is not None:
            for nodes, tables in self.calls:
                if node[1] in nodes and (table := tables.get(id(self.own))) is not None:
                    return table if isinstance(table, dict) else table(node)
        return self.own

    def __getitem__(self, entry: str) -> Any:
        return self._table()[entry]

    def __setitem__(self, entry: str, value: Any) -> None:
        self._table()[entry] = value

    def __delitem__(self, entry: str) -> None:
        del self._table()[entry]

    def __iter__(self) -> Iterator[str]:
        return iter(self._table())

    def __len__(self) -> int:
        return len(self._table())


class Rewind:
    """Gives each recomputation a fresh copy of a module's buffers, as they were when the call began."""

    def __init__(self, slot: Slot, before: Table, after: Table) -> None:
        self._slot, self._before, self._after = slot, before, after
        self._node: tuple[int, int] | None = None
        self._copy: Table = {}

    def __call__(self, node: tuple[int, int]) -> Table:
        if node != self._node:
            self.check()
            self._node, self._copy = node, copied(self._before)
        return self._copy

    def check(self) -> None:
        """Fewer writes than the call made mean that the module ran again, from buffers that are lost."""
        for entry, x in self._copy.items():
            after = self._after.get(entry)
            is_short = isinstance(x, Tensor) and after is not None and 0 < write_count(x) < write_count(after)
            if is_short and not only_records_statistics(self._slot.module):
                raise UsageError(
                    f"torch.utils.checkpoint recomputed a module that writes {self._slot.names[entry]!r} and "
                    "ran more than once in that call of `apply`. Use `gs.checkpoint`, which keeps each state."
                )


class Recalls:
    """The `RecomputeParams`s for some slots of a module, made once."""

    def __init__(self, slots: list[Slot]) -> None:
        self._places = [(slot.module, slot.kind, RecomputeParams(slot.own)) for slot in slots]
        self._ids = [id(slot.own) for slot in slots]

    @contextlib.contextmanager
    def recording(self, scope: Scope, tables: list[Table], rewinds: list[Rewind]) -> Iterator[None]:
        """Answer for the nodes recorded inside: with `tables`, and for the last slots with `rewinds`."""
        calls = scope.state(ModuleCalls).recomputable
        if at_exit_once(scope, self, self._remove):
            scope.exits.callback(calls.clear)
            for module, kind, recall in self._places:
                if module.__dict__[kind] is recall.own:
                    module.__dict__[kind], recall.calls = recall, calls
        first = next_node_number()
        yield
        answers = dict(zip(self._ids, [*tables, *rewinds], strict=False))
        calls.append((range(first, next_node_number()), answers))
        for rewind in rewinds:
            scope.exits.callback(rewind.check)

    def _remove(self) -> None:
        for module, kind, recall in self._places:
            module.__dict__[kind] = recall.own


def unrecalled(run: Callable[[], _T]) -> _T:
    """`run()`. Outside any transform nothing lasts until the backward pass, so refuse torch's checkpoints."""
    refusal = (
        "The module uses torch.utils.checkpoint, which outside a transform would recompute with the module's "
        'own parameters. Call `apply` in a transform with `engine="autograd"`, or under `torch.no_grad()`, '
        "or use `gs.checkpoint`."
    )
    first = next_node_number()
    try:
        with torch_checkpoints(refusal):
            result = run()
    except RuntimeError as error:
        if type(error) is RuntimeError and refusal in str(error):
            raise UsageError(refusal) from error
        raise
    outputs = [leaf for leaf in flatten(result)[0] if isinstance(leaf, Tensor)]
    if any(map(is_reentrant_checkpoint, nodes_since(first, outputs))):
        raise UsageError(refusal)
    return result
