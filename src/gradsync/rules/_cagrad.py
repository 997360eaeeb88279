"""CAGrad."""

import math

import torch
from torch import Tensor

from gradsync._jacobian.jacobian import Jacobian
from gradsync._tree.structure import Tree
from gradsync.rules._checks import check_number
from gradsync.rules._from_gram import from_gram, norms_and_cosines
from gradsync.rules._solvers import is_stationary, nonnegative_minimum, not_converged


def cagrad(jac: Jacobian, c: float = 0.5, *, shared: Tree | None = None) -> Tree:
    """Take the direction near the mean gradient that does the most for the loss that it helps least.

        result = the d that maximises min of d·gᵢ,  with |d - g₀| ≤ c |g₀| and g₀ the mean of gᵢ

    The result is not divided by 1 + c or 1 + c², as the authors' code divides it. Where no direction improves
    every loss and several harm none, it is the one nearest to g₀.

    Args:
        jac: The gradient of each loss.
        c: The radius, as a share of the mean's length. 0 gives the mean; from 1 on, no loss is harmed.
        shared: A mask of the leaves that the rule governs. The others get the plain sum.

    Returns:
        A gradient tree.

    Example:
        ```python
        jac = gs.Jacobian.from_grads({"a": torch.tensor([-4.0, 1, 1]), "b": torch.tensor([6.0, 1, 1])})
        grads = gs.rules.cagrad(jac, c=0.5)
        assert torch.allclose(grads, torch.tensor([0.1835, 1.2041, 1.2041]), atol=1e-4)
        ```

    Liu et al., "Conflict-Averse Gradient Descent for Multi-task Learning", arXiv 2110.14048.
    """
    check_number("c", c, zero=True)
    return from_gram(jac, lambda gram: _weigh(gram, c), shared=shared)


def _weigh(gram: Tensor, c: float) -> Tensor:
    """Find the highest level that every d·gᵢ can reach within the radius.

    The distance from g₀ to the set where they all reach a level is convex in that level, so Newton's method
    comes down to it from above without overshooting.
    """
    norms, cosines = norms_and_cosines(gram)
    gains = gram.mean(1)
    radius = c * math.sqrt(max(float(gains.mean()), 0))
    if radius == 0:
        return torch.full_like(norms, 1 / len(gram))
    level = float(gains.add(norms, alpha=radius).min())
    if level > 0 and is_stationary(cosines):
        level = 0
    for _ in range(200):
        shortfalls = (level - gains) / norms
        moves = nonnegative_minimum(cosines, shortfalls[None])[0]
        distance, weights = math.sqrt(max(float(moves @ shortfalls), 0)), moves / norms
        if distance <= radius * (1 + 1e-11):
            break
        above, level = level, level - (distance - radius) * distance / float(weights.sum())
        if level == above:
            break
    else:
        raise not_converged(gram)
    return weights + 1 / len(gram)
