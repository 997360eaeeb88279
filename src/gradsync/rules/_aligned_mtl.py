"""Aligned-MTL."""

import torch
from torch import Tensor

from gradsync._jacobian.jacobian import Jacobian
from gradsync._tree.structure import Tree
from gradsync.rules._from_gram import from_gram, norms_and_cosines
from gradsync.rules._solvers import spectrum


def aligned_mtl(jac: Jacobian, *, shared: Tree | None = None) -> Tree:
    """Give every singular value of the Jacobian the size of the smallest, then average the rows.

        result = mean of the rows of s U Vᵀ,  where J = U S Vᵀ and s is the smallest singular value

    A singular value under 1e-10 of the largest counts as zero, and is left out with its vectors.

    Args:
        jac: The gradient of each loss.
        shared: A mask of the leaves that the rule governs. The others get the plain sum.

    Returns:
        A gradient tree.

    Example:
        ```python
        jac = gs.Jacobian.from_grads({"a": torch.tensor([-4.0, 1, 1]), "b": torch.tensor([6.0, 1, 1])})
        grads = gs.rules.aligned_mtl(jac)
        assert torch.allclose(grads, torch.tensor([0.2133, 0.9673, 0.9673]), atol=1e-4)
        ```

    Senushkin et al., "Independent Component Alignment for Multi-Task Learning", CVPR 2023.
    """
    return from_gram(jac, _weigh, shared=shared)


def _weigh(gram: Tensor) -> Tensor:
    norms, cosines = norms_and_cosines(gram)
    values, vectors = spectrum(cosines)
    # The rows in a basis of their span. Decomposing `gram` itself would square the spread of their lengths.
    left, singular, _ = torch.linalg.svd(norms[:, None] * vectors * values.sqrt(), full_matrices=False)
    kept = singular > 1e-10 * singular[0]
    left, singular = left[:, kept], singular[kept]
    weights: Tensor = left @ (left.mean(0) * singular[-1] / singular)
    return weights
