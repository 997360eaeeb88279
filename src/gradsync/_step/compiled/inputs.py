"""What a graph assumes of its inputs and dynamo does not guard, checked before each run."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from gradsync._autodiff.graph import leaves_among, reachable
from gradsync._binding.handout import handouts
from gradsync._errors import UsageError
from gradsync._step.compiled.trial import HOOK
from gradsync._step.state.applied import Applied
from gradsync._torch.autograd import any_has_hooks, bypassing_modes, write_count
from gradsync._torch.compiler import storage_ids


class InputChecks:
    """For the graph `module`, which differentiates the `inputs` at the places `differentiated`."""

    def __init__(self, module: fx.GraphModule, inputs: list[Any], differentiated: Iterable[int]) -> None:
        examples = [node.meta["example_value"] for node in module.graph.find_nodes(op="placeholder")]
        tensors = [
            place for place, x in enumerate(inputs) if isinstance(x, Tensor) and x.layout is torch.strided
        ]
        self.written = [
            p for p in tensors if isinstance(examples[p], Tensor) and write_count(examples[p]) > 0
        ]
        """The places of the inputs that the graph writes."""
        self._leaves = [place for place in differentiated if inputs[place].requires_grad]
        self._others = [
            p for p in tensors if self._leaves and inputs[p].requires_grad and p not in self._leaves
        ]
        self._read = [place for place in tensors if place not in self.written]
        # Where they share memory from the start, the compiler has seen that.
        self._were_apart = bool(self.written) and self._are_apart(inputs)

    def check(self, args: Sequence[Any], applied: Iterable[Applied]) -> None:
        """Raise if the graph would not give the eager result. `applied` has the modules behind its trees."""
        leaves = list(map(args.__getitem__, self._leaves))
        if (leaves and any_has_hooks(leaves)) or any(map(_has_hooks, applied)):
            raise UsageError(HOOK)
        earlier = reachable(args[place].grad_fn for place in self._others)
        if earlier and not set(map(id, leaves)).isdisjoint(map(id, leaves_among(earlier))):
            raise UsageError(
                "An argument was computed from the parameters before the call, and a graph cannot "
                "differentiate through that. Detach it, or compute it inside fn."
            )
        if self._were_apart and not self._are_apart(args):
            raise UsageError("A tensor that it writes shares its memory with another of its arguments.")

    def _are_apart(self, args: Sequence[Any]) -> bool:
        written = set(storage_ids(map(args.__getitem__, self.written)))
        return len(written) == len(self.written) and written.isdisjoint(
            storage_ids(map(args.__getitem__, self._read))
        )


def _has_hooks(applied: Applied) -> bool:
    if (module := applied.module()) is None or not applied.positions:
        return False
    with bypassing_modes():  # The parameters may be stale.
        return any_has_hooks(handouts[module].parameters.values())
