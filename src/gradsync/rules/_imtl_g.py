"""IMTL-G."""

import torch
from torch import Tensor

from gradsync._jacobian.jacobian import Jacobian
from gradsync._tree.structure import Tree
from gradsync.rules._from_gram import from_gram, norms_and_cosines
from gradsync.rules._solvers import equal_projections


def imtl_g(jac: Jacobian, *, shared: Tree | None = None) -> Tree:
    """Take the combination, with weights that sum to 1, that projects equally on every gradient.

        result = Σ wᵢ gᵢ,  where w sums to 1 and result·gᵢ / |gᵢ| is the same for all i

    Weights may be negative, and so may the common projection. The result is zero if no other vector fits.

    Args:
        jac: The gradient of each loss.
        shared: A mask of the leaves that the rule governs. The others get the plain sum.

    Returns:
        A gradient tree.

    Example:
        ```python
        jac = gs.Jacobian.from_grads({"a": torch.tensor([-4.0, 1, 1]), "b": torch.tensor([6.0, 1, 1])})
        grads = gs.rules.imtl_g(jac)
        assert torch.allclose(grads, torch.tensor([0.0767, 1.0, 1.0]), atol=1e-4)
        ```

    Liu et al., "Towards Impartial Multi-task Learning", ICLR 2021.
    """
    return from_gram(jac, _weigh, shared=shared)


def _weigh(gram: Tensor) -> Tensor:
    norms, cosines = norms_and_cosines(gram)
    direction = equal_projections(cosines)
    weights = direction / norms
    unequal = (cosines @ direction - 1).abs().max() > 1e-4
    if unequal or weights.sum().abs() < 1e-12 * weights.abs().sum():
        return torch.zeros_like(norms)
    return weights / weights.sum()
