"""ConFIG."""

import torch
from torch import Tensor

from gradsync._jacobian.jacobian import Jacobian
from gradsync._tree.structure import Tree
from gradsync.rules._from_gram import from_gram, norms_and_cosines
from gradsync.rules._solvers import equal_projections


def config(jac: Jacobian, *, shared: Tree | None = None) -> Tree:
    """Take the direction at equal angles to all gradients, as long as their projections on it together.

        result = (Σ gᵢ·d) d,  where d is the unit vector along U⁺1, and U has the rows gᵢ / |gᵢ|

    If the rows are dependent and no direction is at equal angles, U⁺1 is the least-squares one.

    Args:
        jac: The gradient of each loss.
        shared: A mask of the leaves that the rule governs. The others get the plain sum.

    Returns:
        A gradient tree.

    Example:
        ```python
        jac = gs.Jacobian.from_grads({"a": torch.tensor([-4.0, 1, 1]), "b": torch.tensor([6.0, 1, 1])})
        grads = gs.rules.config(jac)
        assert torch.allclose(grads, torch.tensor([0.1588, 2.0706, 2.0706]), atol=1e-4)
        ```

    Liu, Chu and Thuerey, "ConFIG: Towards Conflict-free Training of Physics Informed Neural Networks", arXiv
    2408.11104.
    """
    return from_gram(jac, config_weights, shared=shared)


def config_weights(gram: Tensor) -> Tensor:
    norms, cosines = norms_and_cosines(gram)
    direction = equal_projections(cosines)
    projections = cosines @ direction
    squared_length = direction @ projections
    if squared_length < 1e-10:  # The unit rows cancel. It is at least 1 if they are independent.
        return torch.zeros_like(norms)
    return direction / norms * (norms @ projections / squared_length)
