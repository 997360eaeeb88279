"""State on the wire: floating leaves become the mean over ranks, and the others rank 0's."""

import functools
import numbers
from typing import Any

import torch
from torch import Tensor

from gradsync._collectives.averaging import average
from gradsync._guard.channel import Channel
from gradsync._step.options import Options
from gradsync._tree.leaves import is_inexact, reject_arrays, widest_real
from gradsync._tree.scalars import Scalar, vector
from gradsync._tree.signature import Signature, signature_of
from gradsync._tree.structure import Tree, flatten
from gradsync._wire.layout import Layout


class StateLayout:
    """The state's segment of the buffer. Equal states share one, so it serves as a key of the plan."""

    def __init__(self, signature: Signature) -> None:
        # Sums of half-precision state are read in single precision, and rounded once they are means.
        specs = [s._replace(dtype=torch.promote_types(s.dtype, torch.float32)) for s in signature.input_specs]
        self.values = Layout([*specs, *(signature.specs[index] for index in signature.exact)])
        self.size = self.values.size + len(specs)
        """The leaves, and then a flag for each floating one that says whether this rank changed it."""
        self.dtype = widest_real(self.values.dtypes)
        self.leaves = signature.describe([*signature.inexact, *signature.exact], "the state's ")


_layout_of = functools.lru_cache(maxsize=64)(StateLayout)


class StateTransfer:
    """One call's new state, beside the old one that it started from. Python floats become `dtype`."""

    def __init__(
        self,
        old: Tree,
        new: Tree,
        options: Options,
        dtype: torch.dtype,
        channel: Channel,
        device: torch.device,
    ) -> None:
        self._leaves, self._structure = flatten(new)
        reject_arrays(self._leaves, self._structure, "the state")
        self._leaves = [_as_tensor(leaf, dtype, device) for leaf in self._leaves]
        self.signature = signature_of(self._leaves, self._structure, "the state")
        self.layout = _layout_of(self.signature)
        before, structure = flatten(old)
        self._before = dict(zip(structure.paths, before, strict=True))
        self._rank, self._dtype, self._device = channel.rank, dtype, device

    def write(self, segment: Tensor, took_part: bool) -> None:
        """Fill the state's segment of the buffer. A rank that had no piece did not take part."""
        floating, others, values = self.signature.inexact, self.signature.exact, self.layout.values
        leaves = [self._leaves[index] if took_part else None for index in floating]
        leaves += [self._leaves[index] if self._rank == 0 else None for index in others]
        values.write(values.views(segment), leaves)
        changes = [self._has_changed(index) for index in floating]
        segment[values.size :] = vector(changes, segment.dtype, segment.device)

    def read(self, segment: Tensor, senders: Scalar) -> Tree:
        """The state from the summed segment, to which `senders` ranks added. It owns its memory."""
        leaves, floating, values = list(self._leaves), self.signature.inexact, self.layout.values
        sums, changes = values.read(values.views(segment)), segment[values.size :]
        for index, total, changed in zip(floating, sums, (changes != 0).unbind(), strict=False):
            own = leaves[index]
            mean = average(total, senders).to(own.dtype)
            # Averaging equal numbers may round them, so a leaf that no rank changed is kept as it is.
            leaves[index] = torch.where(changed, mean, own.to(self._device)).to(own.device)
        for index, total in zip(self.signature.exact, sums[len(floating) :], strict=True):
            leaves[index] = total.to(leaves[index].device, leaves[index].dtype, copy=True)
        return self._structure.unflatten(leaves)

    def _has_changed(self, index: int) -> Scalar:
        new, old = (
            self._leaves[index],
            _as_tensor(self._before.get(self.signature.paths[index]), self._dtype, self._device),
        )
        if not is_inexact(old) or (old.shape, old.dtype, old.device) != (new.shape, new.dtype, new.device):
            return 1
        return torch.any(new != old)


def _as_tensor(leaf: Any, real: torch.dtype, device: torch.device) -> Any:
    if isinstance(leaf, numbers.Real):
        dtype = torch.bool if isinstance(leaf, bool) else torch.int64 if isinstance(leaf, int) else real
        return torch.full((), leaf, dtype=dtype, device=device)  # type: ignore[call-overload]
    return leaf
