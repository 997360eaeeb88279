"""What `torch.utils.checkpoint` needs in order to run part of a module again. See [Note: tables]."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from torch import Tensor

from gradsync._autodiff.graph import nodes_since
from gradsync._binding.binding import Slot, Table
from gradsync._errors import UsageError
from gradsync._torch.autograd import is_reentrant_checkpoint, next_node_number, torch_checkpoints, write_count
from gradsync._torch.modules import only_records_statistics
from gradsync._tree.structure import flatten

_T = TypeVar("_T")


def copied(tensors: Mapping[str, Any], clone: Callable[[Tensor], Tensor] = Tensor.clone) -> Table:
    return {name: clone(x) if isinstance(x, Tensor) else x for name, x in tensors.items()}


class Rewind:
    """Gives each recomputation a fresh copy of a submodule's buffers, as they were when the call began."""

    def __init__(self, slot: Slot, before: Table, after: Table) -> None:
        self._slot, self._before, self._after = slot, before, after
        self._node: tuple[int, int] | None = None
        self._copy: Table = {}

    def table_for(self, node: tuple[int, int]) -> Table:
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


def without_torch_checkpoints(run: Callable[[], _T]) -> _T:
    """`run()`. Outside any transform nothing lasts until the backward pass, so refuse torch's checkpoints."""
    refusal = (
        "The module uses torch.utils.checkpoint, which outside a transform would recompute with the module's "
        "own parameters. Call `apply` in a transform such as `gs.grad`, or under `torch.no_grad()`, or use "
        "`gs.checkpoint`."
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
