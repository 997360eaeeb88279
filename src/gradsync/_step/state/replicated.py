"""All that a call may change or rely on, beside the parameters that it differentiates.

[Note: state and buffers]
Each leaf of the state, and each buffer of a module that was passed, is in one of three classes:

    combined   `reduce_state` names a reduction for it, or it is a norm layer's running statistic
    local      `reduce_state` says "local", so it is neither sent nor compared
    equal      any other: it is not sent, and the checksum shows whether it is the same on every rank

A parameter that is not differentiated is local or equal. The checksum covers all of the equal state on every
call. It covers the modules' equal tensors in full at the first call, and afterwards a sample and whichever
the call has written. The running statistics of a layer in eval mode are constants of the call, so the values
with which they start are compared too.
"""

import functools
import itertools
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gradsync._autodiff.tracing import tracing
from gradsync._binding.handout import handouts
from gradsync._guard.channel import Channel
from gradsync._step.arguments.modules import CallModules
from gradsync._step.state.applied import Applied
from gradsync._step.state.rules import Rules, check_matched, default_reduction, is_local, reductions_of
from gradsync._step.state.transfer import StateChange, StateTransfer
from gradsync._torch.autograd import write_counts
from gradsync._torch.clones import clone_each
from gradsync._torch.foreach import copy_each
from gradsync._torch.modules import BUFFERS
from gradsync._tree.distributed import is_distributed
from gradsync._tree.leaves import reject_arrays, reject_hidden_tensors
from gradsync._tree.signature import Signature
from gradsync._tree.structure import Tree, distinct_paths, flatten, join

_Names = tuple[tuple[str, tuple[str, ...]], ...]
"""For each module, its path and the names of some of its tensors."""


class Replicated:
    """One call's state and modules. Make it before `fn` runs. A Python float becomes a tensor of `dtype`."""

    def __init__(
        self, state: Tree, has_state: bool, modules: CallModules, inputs: Sequence[Tensor], rules: Rules
    ) -> None:
        self._state, self._has_state, self._modules, self._rules = state, has_state, modules, rules
        self._frozen: dict[str, Tensor] = {}
        """The parameters that are equal, by label."""
        own = set(map(id, inputs))
        if not own.issuperset(map(id, modules.parameters)):
            others = [{n: x for n, x in m.parameters.items() if id(x) not in own} for m in modules.passed]
            labels, tensors = _labels(self._names(others), ()), _values(others)
            pairs = zip(labels.items(), tensors, strict=True)
            self._frozen = {label: x for (label, names), x in pairs if not is_local(rules, names)}
        self._equal_state: dict[str, Tensor] = {}
        self._equal_buffers: dict[str, Tensor] = {}
        self._combined_buffers: dict[str, Tensor] = {}
        self._old_buffers: dict[str, Tensor] = {}
        if any(modules.buffers):
            self._sort(flatten(state)[1].paths if has_state else ())
            old = clone_each([x.detach() for x in self._combined_buffers.values()])
            self._old_buffers = dict(zip(self._combined_buffers, old, strict=True))
        watched = [*self._frozen.values(), *self._equal_buffers.values(), *inputs] if modules else []
        self._writes = dict(zip(map(id, watched), write_counts(watched), strict=True))
        self._watched = watched  # It keeps those ids in use.

    def check_rules(self, new: Tree) -> None:
        """Raise for a glob of `reduce_state` that matches nothing."""
        if self._rules:
            self._sort(flatten(new)[1].paths if self._has_state else ())
            known = [name for handout in list(handouts.values()) for name in handout.tensor_names]
            labels = _labels(self._names([m.parameters for m in self._modules.passed]), ())
            check_matched(
                self._rules, self._paths, (*known, *(n for names in labels.values() for n in names))
            )

    def transfer(
        self, new: Tree, dtype: torch.dtype, channel: Channel, device: torch.device
    ) -> StateTransfer | None:
        """The way over the wire for the `new` state and the buffers, if the call has any."""
        change = self.change(new, dtype, device)
        return change and StateTransfer(change, channel)

    def change(self, new: Tree, dtype: torch.dtype, device: torch.device) -> StateChange | None:
        if not self._has_state and not any(self._modules.buffers):
            return None
        leaves, self._structure = flatten(new if self._has_state else ())
        paths = distinct_paths(self._structure, "the state")
        hows = self._sort(paths)
        self._new = {
            path: leaf if hows[path] == "local" else _as_tensor(leaf, dtype, device)
            for path, leaf in zip(paths, leaves, strict=True)
        }
        shared = [None if hows[path] == "local" else leaf for path, leaf in self._new.items()]
        reject_arrays(shared, self._structure, "the state")
        reject_hidden_tensors(shared, self._structure, "the state")
        self._equal_state = {p: x for p, x in self._new.items() if hows[p] is None and isinstance(x, Tensor)}

        before, structure = flatten(self._state)
        old = {path: _as_tensor(x, dtype, device) for path, x in zip(structure.paths, before, strict=True)}
        sent = dict(zip(paths, shared, strict=True)) | self._combined_buffers
        return StateChange(old | self._old_buffers, sent, tuple(map(hows.get, sent)), self._rules)

    def receive(self, combined: dict[str, Tensor]) -> Tree:
        """Write the combined buffers into their modules, and return the state, which owns its memory."""
        # A graph outside the call may have saved a buffer, which its own forward passes change as well. The
        # compiler, though, cannot follow a write through `.data`.
        buffers = [x.detach() if tracing.is_active else x.data for x in self._combined_buffers.values()]
        copy_each(buffers, [combined[label] for label in self._combined_buffers])
        if not self._has_state:
            return None
        equal = dict(zip(self._equal_state, clone_each(list(self._equal_state.values())), strict=True))
        return self._structure.unflatten(list(map((self._new | equal | combined).get, self._new)))

    def equal_state(self) -> dict[str, Tensor]:
        return {f"the state's {path!r}" if path else "the state": x for path, x in self._equal_state.items()}

    def equal_tensors(
        self, inputs: Sequence[Tensor], params: Signature
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The modules' tensors that must be equal, and those that this call has written, by name."""
        held = self._frozen | self._equal_buffers
        written: dict[str, Tensor] = {}
        if self._modules and write_counts(self._watched) + list(map(id, held.values())) != [
            *self._writes.values(),
            *map(id, self._watched[: len(held)]),
        ]:
            named = held | dict(zip(params.input_paths, inputs, strict=True))
            counts = zip(named.items(), write_counts(list(named.values())), strict=True)
            written = {label: x for (label, x), count in counts if self._writes.get(id(x)) != count}
        if self._old_buffers:
            held |= self._constant_statistics()
        return _for_messages(held), _for_messages(written)

    def _constant_statistics(self) -> dict[str, Tensor]:
        is_fixed: list[bool] = []
        for passed, buffers in zip(self._modules.passed, self._modules.buffers, strict=True):
            layers = (pair for pair in passed.module.named_modules() if not pair[1].training)
            fixed = {join(prefix, name) for prefix, sub in layers for name in vars(sub)[BUFFERS]}
            is_fixed += [name in fixed for name in buffers]
        labels = itertools.compress(self._buffer_labels, is_fixed)
        return {x: self._old_buffers[x] for x in labels if x in self._old_buffers and self._hows[x] == "mean"}

    def _sort(self, state_paths: tuple[str, ...]) -> Mapping[str, str | None]:
        """Sort the buffers into their classes, and return the reduction of each leaf and buffer, by label."""
        labels, hows, self._paths = _reductions(self._rules, state_paths, self._names(self._modules.buffers))
        self._hows, self._buffer_labels = hows, labels
        buffers = dict(zip(labels, _values(self._modules.buffers), strict=True))
        self._equal_buffers = {label: x for label, x in buffers.items() if hows[label] is None}
        self._combined_buffers = {
            label: x for label, x in buffers.items() if hows[label] not in (None, "local")
        }
        return hows

    def _names(self, tensors: Sequence[Mapping[str, Tensor]]) -> _Names:
        return tuple([(x.path, tuple(named)) for x, named in zip(self._modules.passed, tensors, strict=True)])


def with_constants(
    held: Mapping[str, Tensor], applied: Iterable[Applied], params: Signature, rules: Rules
) -> dict[str, Tensor]:
    """`held`, and the frozen parameters and buffers that `apply` has taken from its modules."""
    held, seen = dict(held), set(map(id, held.values()))
    for run in applied:
        name, position = next(iter(run.positions.items()), ("", None))
        prefix = "" if position is None else params.input_paths[position].removesuffix(name)
        for name, x in run.constant_tensors().items():
            if id(x) not in seen and not is_local(rules, (prefix + name, name)):
                seen.add(id(x))
                held |= {_unused_label(label, held): x for label in _for_messages({prefix + name: x})}
    return held


def _values(tensors: Sequence[Mapping[str, Tensor]]) -> list[Tensor]:
    return [x for named in tensors for x in named.values()]


@functools.lru_cache(maxsize=64)
def _labels(modules: _Names, taken: tuple[str, ...]) -> dict[str, tuple[str, str]]:
    """A label of its own for each tensor, with the two names by which a glob may match it."""
    labels: dict[str, tuple[str, str]] = {}
    used = set(taken)
    for path, names in modules:
        for name in names:
            used.add(label := _unused_label(join(path, name), used))
            labels[label] = join(path, name), name
    return labels


def _unused_label(name: str, used: Any) -> str:
    """Modules in different arguments may have tensors of the same name."""
    number, label = 1, name
    while label in used:
        number += 1
        label = f"{name} (number {number} of that name)"
    return label


@functools.lru_cache(maxsize=64)
def _reductions(
    rules: Rules, state_paths: tuple[str, ...], buffers: _Names
) -> tuple[list[str], dict[str, str | None], tuple[str, ...]]:
    """The buffers' labels, the reduction of each leaf and buffer by label, and all that globs may match."""
    labels = _labels(buffers, state_paths)
    paths = tuple(dict.fromkeys([*state_paths, *(name for names in labels.values() for name in names)]))
    named = dict(zip(paths, reductions_of(rules, paths), strict=True))
    hows = {path: named[path] or default_reduction(path) for path in state_paths}
    hows |= {
        label: named[path] or named[name] or default_reduction(name) for label, (path, name) in labels.items()
    }
    return list(labels), hows, paths


def _for_messages(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {f"the module's {label!r}": x for label, x in tensors.items() if not is_distributed(x)}


def _as_tensor(leaf: Any, real: torch.dtype, device: torch.device) -> Any:
    if isinstance(leaf, Tensor) or not isinstance(leaf, numbers.Real):
        return leaf
    if isinstance(leaf, numbers.Integral):
        return torch.full(
            (), int(leaf), dtype=torch.bool if isinstance(leaf, bool) else torch.int64, device=device
        )
    return torch.full((), float(leaf), dtype=real, device=device)
