"""State on the wire: floating leaves become the mean over ranks, and the others rank 0's."""

import numbers
from typing import Any

import torch
from torch import Tensor

from gradsync._tree.leaves import is_inexact, reject_arrays
from gradsync._tree.scalars import Scalar
from gradsync._tree.signature import signature_of
from gradsync._tree.structure import Tree, flatten


class StateTransfer:
    """One call's new state, beside the old one that it started from."""

    def __init__(self, old: Tree, new: Tree, device: torch.device) -> None:
        self._leaves, self._structure = flatten(new)
        reject_arrays(self._leaves, self._structure, "the state")
        self._leaves = [_as_tensor(leaf, device) for leaf in self._leaves]
        self.signature = signature_of(self._leaves, self._structure, "the state")
        before, structure = flatten(old)
        self._before = dict(zip(structure.paths, before, strict=True))
        self._device = device

    def outgoing(self, rank: int, took_part: bool) -> tuple[list[Tensor | None], list[Scalar]]:
        """The leaves to sum, and for each floating one whether this rank changed it."""
        floating, others = self.signature.inexact, self.signature.exact
        leaves = [self._leaves[index] if took_part else None for index in floating]
        leaves += [self._leaves[index] if rank == 0 else None for index in others]
        return leaves, [self._has_changed(index) for index in floating]

    def incoming(self, sums: list[Tensor], changes: Tensor, senders: Scalar) -> Tree:
        """The state from the summed leaves and flags. It owns its memory."""
        leaves, floating = list(self._leaves), self.signature.inexact
        for index, total, changed in zip(floating, sums, (changes != 0).unbind(), strict=False):
            own = leaves[index]
            mean = (total / senders).to(own.dtype)
            # Averaging equal numbers may round them, so a leaf that no rank changed is kept as it is.
            leaves[index] = torch.where(changed, mean, own.to(self._device)).to(own.device)
        for index, total in zip(self.signature.exact, sums[len(floating) :], strict=True):
            leaves[index] = total.to(leaves[index].device, leaves[index].dtype, copy=True)
        return self._structure.unflatten(leaves)

    def _has_changed(self, index: int) -> Scalar:
        new, old = (
            self._leaves[index],
            _as_tensor(self._before.get(self.signature.paths[index]), self._device),
        )
        if not is_inexact(old) or (old.shape, old.dtype, old.device) != (new.shape, new.dtype, new.device):
            return 1
        return torch.any(new != old)


def _as_tensor(leaf: Any, device: torch.device) -> Any:
    if isinstance(leaf, numbers.Real):
        dtype = torch.bool if isinstance(leaf, bool) else torch.int64 if isinstance(leaf, int) else None
        return torch.full((), leaf, dtype=dtype, device=device)  # type: ignore[call-overload]
    return leaf
