"""UPGrad."""

import torch
from torch import Tensor

from gradsync._jacobian.jacobian import Jacobian
from gradsync._tree.structure import Tree
from gradsync.rules._checks import check_number
from gradsync.rules._dualproj import project
from gradsync.rules._from_gram import from_gram


def upgrad(jac: Jacobian, *, ridge: float = 0.0, shared: Tree | None = None) -> Tree:
    """Project each gradient onto the cone of directions that conflict with no loss, then average.

        result = mean of π(gᵢ),  where π(g) is the nearest d to g with d·gⱼ ≥ 0 for all j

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
        grads = gs.rules.upgrad(jac)
        assert torch.allclose(grads, torch.tensor([0.2924, 1.9006, 1.9006]), atol=1e-4)
        ```

    Quinton and Rey, "Jacobian Descent for Multi-Objective Optimization", arXiv 2406.16232.
    """
    check_number("ridge", ridge, zero=True)

    def weigh(gram: Tensor) -> Tensor:
        return project(gram, torch.diag(torch.ones_like(gram[0])), ridge).mean(0)

    return from_gram(jac, weigh, shared=shared)
