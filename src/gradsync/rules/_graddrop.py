"""GradDrop."""

import math

import torch
from torch import Tensor

from gradsync._jacobian.jacobian import Jacobian
from gradsync._tree.distributed import own_rows
from gradsync._tree.leaves import Spec, widened
from gradsync._tree.structure import Tree
from gradsync.rules._checks import seeded
from gradsync.rules._shared import Shared


def graddrop(jac: Jacobian, *, seed: int = 0, shared: Tree | None = None) -> Tree:
    """For each element, keep either the positive gradients or the negative ones, at random.

        result = p with probability p / (p - n), else n,  where p = Σ max(gᵢ, 0) and n = Σ min(gᵢ, 0)

    The real and imaginary parts of a complex number are two elements.

    Args:
        jac: The gradient of each loss.
        seed: Decides the draws. Pass the step number: with one seed, every step draws the same numbers.
        shared: A mask of the leaves that the rule governs. The others get the plain sum.

    Returns:
        A gradient tree.

    Example:
        ```python
        jac = gs.Jacobian.from_grads({"a": torch.tensor([-4.0, 1, 1]), "b": torch.tensor([6.0, 1, 1])})
        grads = gs.rules.graddrop(jac, seed=0)
        assert grads.tolist() in ([-4, 2, 2], [6, 2, 2])
        ```

    Chen et al., "Just Pick a Sign: Optimizing Deep Multitask Models with Gradient Sign Dropout", arXiv
    2010.06808.
    """
    part = Shared(jac, shared)
    leaves = []
    for index, (path, spec) in enumerate(zip(part.paths, part.specs, strict=True)):
        entries = [entry for row in part.rows.values() if (entry := row[index]) is not None]
        leaves.append(_one_sign(entries, _draws(spec, seed, path)) if entries and spec else None)
    return part.complete(leaves)


def _draws(spec: Spec, seed: int, path: str) -> Tensor:
    """A uniform number for each real one. Every rank draws for the whole leaf, as one process would."""
    shape = (*spec.shape, 2) if spec.dtype.is_complex else spec.shape
    generator = seeded(seed, path, spec.device)
    draws = torch.rand(shape, generator=generator, dtype=torch.float32, device=spec.device)
    return own_rows(draws, spec.placement)


def _one_sign(entries: list[Tensor], draws: Tensor) -> Tensor:
    if entries[0].is_complex():
        parts = [torch.view_as_real(entry.resolve_conj()) for entry in entries]
        return torch.view_as_complex(_one_sign(parts, draws).contiguous())
    positive = negative = torch.zeros_like(widened(entries[0]))
    for entry in entries:
        positive, negative = positive + entry.clamp(min=0), negative + entry.clamp(max=0)
    mass = positive - negative
    chosen = torch.where(draws * mass < positive, positive, negative)
    return torch.where(mass.isfinite(), chosen, math.nan)
