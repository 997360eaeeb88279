"""Adding up a call's pieces on one rank."""

import torch
from torch import Tensor

from gradsync._autodiff.engines import Grads
from gradsync._errors import UsageError, listing
from gradsync._step.differentiate import Outcome
from gradsync._step.losses import UNKNOWN, Count, Kinds, resolve
from gradsync._step.options import Options
from gradsync._step.packing import Packed
from gradsync._tree.leaves import widened
from gradsync._tree.scalars import Scalar
from gradsync._tree.structure import Structure, Tree


class Sum:
    """A block's running gradient: `scale * leaves`. One piece is kept as it is, so it is copied only once."""

    def __init__(self, grads: Grads | Packed, count: Count) -> None:
        self.is_packed = isinstance(grads, Packed)
        self.leaves, self.scale, self.used = _weighed(grads, count)
        self._owned: set[int] = {0} if self.is_packed else set()

    def add(self, grads: Grads | Packed, count: Count, in_place: bool) -> None:
        leaves, scale, used = _weighed(grads, count)
        self.used = [before or now for before, now in zip(self.used, used, strict=True)]
        ratio = scale / self.scale
        for index, (total, leaf) in enumerate(zip(self.leaves, leaves, strict=True)):
            if leaf is None:
                continue
            if total is None:
                self.leaves[index] = widened(leaf) * ratio
            elif in_place and index in self._owned:
                total.add_(leaf, alpha=ratio)
            else:  # Autograd may have given this tensor to another leaf too.
                self.leaves[index] = torch.add(widened(total), leaf, alpha=ratio)
            self._owned.add(index)


def _weighed(grads: Grads | Packed, count: Count) -> tuple[Grads, float, list[bool]]:
    leaves: Grads = [grads.flat] if isinstance(grads, Packed) else list(grads)
    used = grads.used if isinstance(grads, Packed) else [leaf is not None for leaf in leaves]
    if not isinstance(count.amount, Tensor):
        return leaves, float(count.factor), used
    is_live = count.amount != 0
    if isinstance(grads, Packed):
        if isinstance(count.factor, Tensor):
            grads.flat.mul_(count.factor)
        return [torch.where(is_live, grads.flat, grads.flat.new_zeros(()), out=grads.flat)], 1, used
    return [None if leaf is None else _total(leaf, count.factor, is_live) for leaf in leaves], 1, used


def _total(value: Tensor, factor: Scalar, is_live: Tensor | None) -> Tensor:
    """Selecting, not multiplying by 0, keeps out the NaN of a piece that counts nothing."""
    if isinstance(factor, Tensor) or factor != 1:
        value = widened(value) * factor
    return value if is_live is None else torch.where(is_live, value, 0)


class Tally:
    """This rank's totals, counts and gradients over all its pieces."""

    def __init__(self, options: Options, state: Tree, in_place: bool) -> None:
        self._options, self._in_place = options, in_place
        self.state = state
        self.pieces = 0
        self.kinds: Kinds = {"": UNKNOWN}
        self.structure: Structure | None = None
        self.totals: dict[str, Scalar] = {}
        self.counts: dict[str, Scalar] = {}
        self.blocks: dict[str, Sum] = {}
        self.aux: list[Tree] = []
        self.tags: set[str] = set()

    def add(self, outcome: Outcome) -> None:
        losses = outcome.losses
        self._merge(losses.kinds, losses.structure)
        self.pieces += 1
        self.state = outcome.state
        self.aux += [outcome.aux] * self._options.has_aux
        self.tags |= outcome.tags

        counts = {}
        for kind, count in losses.counts.items():
            if isinstance(count.amount, Tensor) and self._options.unused == "none":
                count = Count(*map(float, count))  # Whether a leaf was used depends on it.
            if isinstance(count.amount, Tensor):
                _increase(self.counts, kind, count.amount.double())
            else:
                _increase(self.counts, kind, count.amount)
            if isinstance(count.amount, Tensor) or count.amount != 0:
                counts[kind] = count

        for name, value in losses.values.items():
            if value is not None and losses.kinds[name] in counts:
                _increase(self.totals, name, _loss_total(value, counts[losses.kinds[name]]))
        for block, grads in outcome.blocks.items():
            kind = self._options.kind_of(block, losses.kinds)
            weighing = Count(1, 1) if outcome.is_weighted else counts.get(kind)
            if weighing is None:
                continue
            if block in self.blocks:
                self.blocks[block].add(grads, weighing, self._in_place)
            else:
                self.blocks[block] = Sum(grads, weighing)

    def _merge(self, kinds: Kinds, structure: Structure) -> None:
        if not self.pieces:
            self.kinds, self.structure = kinds, structure
            return
        before, now = resolve(self.kinds, [kinds]), resolve(kinds, [self.kinds])
        if before != now:
            odd = [name for name in {**before, **now} if before.get(name) != now.get(name)]
            raise UsageError(
                f"Micro-batches disagree on {listing(odd)}: {before.get(odd[0], 'absent')} at first, "
                f"{now.get(odd[0], 'absent')} in piece {self.pieces}. Return the same losses, of the same "
                "kind, for every piece, with None for one that is absent."
            )
        self.kinds = now
        if now.keys() == kinds.keys():
            self.structure = structure


def _loss_total(value: Scalar, count: Count) -> Scalar:
    if not isinstance(value, Tensor):
        if not isinstance(count.amount, Tensor):
            return value * count.factor
        value = torch.full((), value, dtype=torch.float64, device=count.amount.device)
    is_live = count.amount != 0 if isinstance(count.amount, Tensor) else None
    return _total(value.double(), count.factor, is_live)


def _increase(sums: dict[str, Scalar], key: str, amount: Scalar) -> None:
    sums[key] = sums[key] + amount if key in sums else amount
