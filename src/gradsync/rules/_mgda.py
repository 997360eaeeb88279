"""MGDA."""

from torch import Tensor

from gradsync._jacobian.jacobian import Jacobian
from gradsync._tree.structure import Tree
from gradsync.rules._from_gram import from_gram, norms_and_cosines
from gradsync.rules._solvers import shortest_mixture


def mgda(jac: Jacobian, *, shared: Tree | None = None) -> Tree:
    """Take the shortest vector in the convex hull of the gradients.

        result = Σ wᵢ gᵢ,  where w ≥ 0 sums to 1 and minimises |Σ wᵢ gᵢ|

    It is zero where no direction improves every loss, and never longer than the shortest gradient.

    Args:
        jac: The gradient of each loss.
        shared: A mask of the leaves that the rule governs. The others get the plain sum.

    Returns:
        A gradient tree.

    Example:
        ```python
        jac = gs.Jacobian.from_grads({"a": torch.tensor([-4.0, 1, 1]), "b": torch.tensor([6.0, 1, 1])})
        grads = gs.rules.mgda(jac)
        assert torch.allclose(grads, torch.tensor([0.0, 1.0, 1.0]), atol=1e-4)
        ```

    Désidéri, "Multiple-gradient descent algorithm (MGDA) for multiobjective optimization", 2012.
    """
    return from_gram(jac, _weigh, shared=shared)


def _weigh(gram: Tensor) -> Tensor:
    norms, cosines = norms_and_cosines(gram)
    return shortest_mixture(cosines, norms)
