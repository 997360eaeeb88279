"""The modules that `fn` ran through `apply`, and what the call means for them. See `_binding/handout.py`."""

import weakref
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor, nn

from gradsync._autodiff.module_calls import ModuleCalls
from gradsync._autodiff.tracing import tracing
from gradsync._binding.handout import handouts, leave_buffers_behind
from gradsync._binding.stale import Stale
from gradsync._torch.modules import named_tensors


class Applied(NamedTuple):
    """A module that ran on a tree. It holds no tensor, so a compiled graph may keep it."""

    module: weakref.ref[nn.Module]
    positions: dict[str, int]
    """The parameters for which inputs of the call stood in, with the positions of those."""
    constants: tuple[str, ...]
    """The frozen parameters and buffers that it took from the module."""
    changed_buffers: tuple[str, ...]

    def constant_tensors(self) -> dict[str, Tensor]:
        if not self.constants or (module := self.module()) is None:
            return {}
        parameters, buffers = named_tensors(module)
        own = parameters | buffers
        return {
            name: own[name] for name in self.constants if name in own and not isinstance(own[name], Stale)
        }


def applied_modules(calls: ModuleCalls, tracked: Sequence[Tensor]) -> list[Applied]:
    """The modules of a run in which `tracked` stood for the inputs, but for those with nothing to note.

    A trial stands for later calls too, by when a module may have been filled again.
    """
    found = []
    for module, params, _, constants in calls.runs:
        handout, changed = handouts.get(module), calls.changed_buffers.get(module, ())
        if handout is not None and (constants or changed or not handout.is_left_behind or tracing.is_trial):
            by_id = dict(zip(map(id, tracked), range(len(tracked)), strict=True))
            positions = {name: by_id[id(x)] for name, x in params.items() if id(x) in by_id}
            found.append(Applied(weakref.ref(module), positions, tuple(constants), tuple(changed)))
    return found


def note_gradients(applied: Sequence[Applied], inputs: Sequence[Tensor | None]) -> None:
    """A call differentiates these `inputs`. `None` stands for one that exists only inside a graph."""
    for reference, positions, _, _ in applied:
        if (module := reference()) is not None and not (handout := handouts[module]).is_left_behind:
            leaves = {name: x for name, index in positions.items() if (x := inputs[index]) is not None}
            if leaves:
                handout.note_gradient(leaves)


def leave_state_behind(applied: Sequence[Applied]) -> None:
    """A call has returned the state that these modules ran on."""
    for reference, _, _, changed in applied:
        if changed and (module := reference()) is not None:
            leave_buffers_behind(module, changed)
