"""The state's segment of the buffer: which leaves travel, and how they get in and out.

By default a floating leaf becomes the mean over the ranks, and any other tensor rank 0's. `state_rules.py`
reads the option that says otherwise, and `state_groups.py` has the reductions themselves.
"""

import functools
import math
import numbers
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from gradsync._errors import UsageError, listing
from gradsync._guard.channel import Channel
from gradsync._step.state.groups import GROUPS, Contribution, StateReducer
from gradsync._step.state.rules import Rules, matching_paths, reductions_of
from gradsync._step.state.warning import DifferenceCheck, is_running_statistic
from gradsync._tree.leaves import Spec, reject_arrays, widest_real
from gradsync._tree.scalars import Scalar
from gradsync._tree.signature import Signature, signature_of
from gradsync._tree.structure import Tree, flatten, path_order
from gradsync._wire.layout import Layout

# A leaf with this many elements is a group by itself, which saves `MeanGroup` an index for each element.
_LARGE_LEAF = 2**16


class StateLayout:
    """Each group's tensors, and then the hashes of the `watched` leaves.

    Equal states share one layout, so it serves as a key of the plan.
    """

    def __init__(self, signature: Signature, rules: Rules, ranks: int) -> None:
        paths, specs = signature.paths, signature.specs
        _check_named_tensors(rules, signature)
        named = reductions_of(rules, paths)
        sent = [*signature.inexact, *signature.exact]
        hows = dict.fromkeys(signature.inexact, "mean") | dict.fromkeys(signature.exact, "first")
        hows |= {i: how for i, how in enumerate(named) if how is not None}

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
        self.watched = [i for i in sent if named[i] is None and not is_running_statistic(paths[i])]
        """The leaves that should be the same on every rank, since nobody has said how to reduce them."""
        self.check = DifferenceCheck([paths[index] or "the tensor" for index in self.watched])

        self.values = Layout(spec for group, _ in self.groups for spec in group.wire_specs())
        self.size, self.dtype = self.values.size + self.check.size, widest_real(self.values.dtypes)
        in_order = sorted(hows, key=lambda index: path_order(paths[index]))
        stated = ", ".join(f"{paths[i]!r}: {named[i]!r}" for i in in_order if named[i])
        self.leaves = {"reduce_state, which must be the same on every rank": f"{{{stated}}}"}
        """What the ranks must agree on, by the names that messages give it."""
        for i in in_order:
            self.leaves[f"the state's {signature.name(i)}"] = _describe(specs.get(i))


_layout_of = functools.lru_cache(maxsize=64)(StateLayout)


class StateTransfer:
    """One call's new state, beside the old one that it started from.

    A Python float becomes a tensor of `dtype`. `caller` is the same object in every call of one transform.
    """

    def __init__(
        self,
        old: Tree,
        new: Tree,
        rules: Rules,
        caller: Hashable,
        dtype: torch.dtype,
        channel: Channel,
        device: torch.device,
    ) -> None:
        self._caller, self._channel = caller, channel
        self._leaves, self._structure = flatten(new)
        named = reductions_of(rules, self._structure.paths)
        self._sent: list[Any] = [
            None if how == "local" else _as_tensor(leaf, dtype, device)
            for leaf, how in zip(self._leaves, named, strict=True)
        ]
        reject_arrays(self._sent, self._structure, "the state")
        signature = signature_of(self._sent, self._structure, "the state")
        self.layout = _layout_of(signature, rules, channel.size)

        before, structure = flatten(old)
        by_path = dict(zip(structure.paths, before, strict=True))
        self._old = [_as_tensor(by_path.get(path), dtype, device) for path in self._structure.paths]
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
        watched = [self._sent[index] for index in layout.watched] if has_data else None
        layout.check.write(segment[layout.values.size :], watched, self._channel, self._caller)

    def read(self, segment: Tensor, senders: Scalar) -> Tree:
        """The state from the summed segment, in which `senders` ranks had data. It owns its memory."""
        layout, leaves = self.layout, list(self._leaves)
        sums = iter(layout.values.read(layout.values.views(segment)))
        for (group, indices), own in zip(layout.groups, self._vectors, strict=True):
            vector = group.receive([next(sums) for _ in group.wire()], own.to(segment.device), senders)
            for index, leaf in zip(indices, group.split(vector), strict=True):
                leaves[index] = leaf
        layout.check.read(segment[layout.values.size :], self._channel, self._caller)
        return self._structure.unflatten(leaves)


def _describe(spec: Spec | None) -> str:
    """A leaf's device decides its group, so the ranks must agree on that too."""
    return "not sent" if spec is None else f"{spec.device.type} {spec}"


def _as_tensor(leaf: Any, real: torch.dtype, device: torch.device) -> Any:
    if isinstance(leaf, Tensor) or not isinstance(leaf, numbers.Real):
        return leaf
    if isinstance(leaf, numbers.Integral):
        return torch.full(
            (), int(leaf), dtype=torch.bool if isinstance(leaf, bool) else torch.int64, device=device
        )
    return torch.full((), float(leaf), dtype=real, device=device)


def _check_named_tensors(rules: Rules, signature: Signature) -> None:
    tensors = {signature.paths[index] for index in signature.specs}
    for glob, how in rules:
        if how != "local" and tensors.isdisjoint(matches := matching_paths(glob, signature.paths)):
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
