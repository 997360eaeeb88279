"""The state's segment of the buffer: how the leaves that are combined get in and out.

See [Note: state and buffers] in `replicated.py`. `groups.py` has the reductions themselves.
"""

import fnmatch
import functools
import math
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradsync._errors import UsageError, listing
from gradsync._guard.channel import Channel
from gradsync._step.state.groups import GROUPS, Contribution, StateReducer
from gradsync._step.state.rules import Rules
from gradsync._tree.leaves import Spec, widest_real
from gradsync._tree.scalars import Scalar
from gradsync._tree.signature import Signature, signature_of
from gradsync._tree.structure import flatten, path_order
from gradsync._wire.layout import Layout

# A leaf with this many elements is a group by itself, which saves `MeanGroup` an index for each element.
_LARGE_LEAF = 2**16


class StateLayout:
    """Each group's tensors. Equal states share one layout, so it serves as a key of the plan.

    `named` has each leaf's reduction, or `None` for a leaf that is only compared.
    """

    def __init__(self, signature: Signature, named: tuple[str | None, ...], rules: Rules, ranks: int) -> None:
        paths, specs = signature.paths, signature.specs
        hows = {index: how for index, how in enumerate(named) if how not in (None, "local") and how}
        _check_named_tensors(rules, signature)
        sent = [index for index in (*signature.inexact, *signature.exact) if index in hows]

        members: dict[Hashable, list[int]] = {}
        for index in sent:
            spec = specs[index]
            _check_dtype(signature.name(index), hows[index], spec)
            alone = index if math.prod(spec.shape) >= _LARGE_LEAF else None
            members.setdefault((hows[index], spec.dtype, spec.device, not spec.shape, alone), []).append(
                index
            )
        self.groups: list[tuple[StateReducer, list[int]]] = [
            (GROUPS[hows[indices[0]]]([specs[i] for i in indices], ranks), indices)
            for indices in members.values()
        ]
        self.summed = [index for index in sent if hows[index] == "sum"]

        self.values = Layout(spec for group, _ in self.groups for spec in group.wire_specs())
        self.size, self.dtype = self.values.size, widest_real(self.values.dtypes)
        in_order = sorted(range(len(paths)), key=lambda index: path_order(paths[index]))
        stated = ", ".join(f"{glob!r}: {how!r}" for glob, how in rules)
        self.leaves = {"reduce_state, which must be the same on every rank": f"{{{stated}}}"}
        """What the ranks must agree on, by the names that messages give it."""
        for i in in_order:
            self.leaves[f"the state's {signature.name(i)}"] = _describe(specs.get(i))


_layout_of = functools.lru_cache(maxsize=64)(StateLayout)


class StateChange(NamedTuple):
    """One call's new leaves, beside the old ones that it started from. Both are by label."""

    old: Mapping[str, Any]
    new: dict[str, Any]
    named: tuple[str | None, ...]
    """The reduction of each new leaf."""
    rules: Rules

    def combined(self) -> dict[str, Tensor]:
        """The new leaves that are sent."""
        pairs = zip(self.new.items(), self.named, strict=True)
        return {label: x for (label, x), how in pairs if how not in (None, "local") and isinstance(x, Tensor)}


class StateTransfer:
    """The way of a `StateChange` into the buffer, and out of it."""

    def __init__(self, change: StateChange, channel: Channel) -> None:
        old, new, named, rules = change
        self._channel, self._labels = channel, list(new)
        self._sent, structure = flatten(new)
        signature = signature_of(self._sent, structure, "the state")
        self.layout = _layout_of(signature, named, rules, channel.size)
        self._old = list(map(old.get, new))
        for index in self.layout.summed:
            _check_addable(signature.name(index), self._old[index], self._sent[index])
        self._vectors: list[Tensor] = []

    def write(self, segment: Tensor, has_data: bool) -> None:
        """Fill the state's segment of the buffer. `has_data` says whether this rank had a piece."""
        layout, outgoing = self.layout, []
        # An old leaf may require grad, and a CPU's autocast refuses to join the other half-precision dtype.
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            self._vectors = [group.join([self._sent[i] for i in indices]) for group, indices in layout.groups]
            for (group, indices), new in zip(layout.groups, self._vectors, strict=True):
                old = [self._old[index] for index in indices]
                outgoing += group.send(Contribution(new, old, self._channel.rank, has_data))
        layout.values.write(layout.values.views(segment), outgoing)

    def read(self, segment: Tensor, senders: Scalar) -> dict[str, Tensor]:
        """The combined leaves from the summed segment, in which `senders` ranks had data."""
        layout, leaves = self.layout, {}
        sums = iter(layout.values.read(layout.values.views(segment)))
        for (group, indices), own in zip(layout.groups, self._vectors, strict=True):
            vector = group.receive([next(sums) for _ in group.wire()], own.to(segment.device), senders)
            for index, leaf in zip(indices, group.split(vector), strict=True):
                leaves[self._labels[index]] = leaf
        return leaves


def _describe(spec: Spec | None) -> str:
    """A leaf's device decides its group, so the ranks must agree on that too."""
    return "not sent" if spec is None else f"{spec.device.type} {spec}"


def _check_named_tensors(rules: Rules, signature: Signature) -> None:
    tensors = {signature.paths[index] for index in signature.specs}
    for glob, how in rules:
        matches = fnmatch.filter(signature.paths, glob)
        if how != "local" and matches and tensors.isdisjoint(matches):
            raise UsageError(
                f"reduce_state has {how!r} for {listing(sorted(matches))}, which is not a tensor or a "
                "number, and so cannot be sent. Make it one, or use `gs.broadcast` after the step."
            )


def _check_dtype(name: str, how: str, spec: Spec) -> None:
    if how == "mean" and not spec.is_inexact:
        fix = 'Make it a floating tensor, or use "sum" or "first"'
    elif how == "sum" and spec.dtype == torch.bool:
        fix = 'Use "max" for true on any rank, or "min" for true on all'
    elif how in ("min", "max") and spec.dtype.is_complex:
        fix = "Complex numbers have no order, so keep a real tensor there"
    else:
        return
    raise UsageError(f"reduce_state asks for the {how!r} of {name}, which is {spec}. {fix}.")


def _check_addable(name: str, old: Any, new: Tensor) -> None:
    if not isinstance(old, Tensor) or old.shape not in (new.shape, ()):
        found = f"had the shape {list(old.shape)}" if isinstance(old, Tensor) else "was no tensor or number"
        raise UsageError(
            f'reduce_state has "sum" for {name}, which adds up every rank\'s change, but before the call '
            f"that leaf {found}. Start it as zeros of the shape {list(new.shape)}."
        )
