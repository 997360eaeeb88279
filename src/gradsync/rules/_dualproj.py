"""DualProj, and the projection onto the dual cone."""

import torch
from torch import Tensor

from gradsync._jacobian.jacobian import Jacobian
from gradsync._tree.structure import Tree
from gradsync.rules._checks import check_number
from gradsync.rules._from_gram import from_gram, norms_and_cosines
from gradsync.rules._solvers import nonnegative_minimum


def dualproj(jac: Jacobian, *, ridge: float = 0.0, shared: Tree | None = None) -> Tree:
    """Project the mean gradient onto the cone of directions that conflict with no loss.

        result = π(mean of gᵢ),  where π(g) is the nearest d to g with d·gᵢ ≥ 0 for all i

    Args:
        jac: The gradient of each loss.
        ridge: The share of its trace to add to the diagonal of the Gram matrix. 0 is the exact projection.
            1e-4 is what TorchJD computes, and lets the result conflict with rows that are much shorter than
            the others.
        shared: A mask of the leaves that the rule governs. The others get the plain sum.

    Returns:
        A gradient tree.

    Example:
        ```python
        jac = gs.Jacobian.from_grads({"a": torch.tensor([-4.0, 1, 1]), "b": torch.tensor([6.0, 1, 1])})
        grads = gs.rules.dualproj(jac)
        assert torch.allclose(grads, torch.tensor([0.5556, 1.1111, 1.1111]), atol=1e-4)
        ```

    Lopez-Paz and Ranzato, "Gradient Episodic Memory for Continual Learning", NeurIPS 2017.
    """
    check_number("ridge", ridge, zero=True)
    return from_gram(
        jac, lambda gram: project(gram, torch.ones_like(gram[:1]) / len(gram), ridge)[0], shared=shared
    )


def project(gram: Tensor, weights: Tensor, ridge: float) -> Tensor:
    """For each row of `weights`, the weights of that combination's projection onto the dual cone."""
    if ridge:
        gram = gram + torch.diag(ridge * gram.trace().expand(len(gram)))
    norms, cosines = norms_and_cosines(gram)
    return weights + nonnegative_minimum(cosines, -(weights * norms) @ cosines) / norms
