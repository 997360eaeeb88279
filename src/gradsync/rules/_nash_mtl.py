"""Nash-MTL."""

import math

from torch import Tensor

from gradsync._jacobian.jacobian import Jacobian
from gradsync._tree.structure import Tree
from gradsync.rules._checks import check_number
from gradsync.rules._fairgrad import fair_weights
from gradsync.rules._from_gram import from_gram


def nash_mtl(jac: Jacobian, *, max_norm: float | None = 1.0, shared: Tree | None = None) -> Tree:
    """Take the direction that maximises the product of the losses' gains.

        result = Σ wᵢ gᵢ, clipped to max_norm,  where w > 0 and gᵢ·Σ wⱼ gⱼ = 1 / wᵢ

    It does not depend on the gradients' lengths. Where no direction improves every loss there is no bargain,
    and the result is zero.

    Args:
        jac: The gradient of each loss.
        max_norm: The longest result, or `None` to leave its length at the root of the number of losses.
        shared: A mask of the leaves that the rule governs. The others get the plain sum.

    Returns:
        A gradient tree.

    Example:
        ```python
        jac = gs.Jacobian.from_grads({"a": torch.tensor([-4.0, 1, 1]), "b": torch.tensor([6.0, 1, 1])})
        grads = gs.rules.nash_mtl(jac)
        assert torch.allclose(grads, torch.tensor([0.0542, 0.7061, 0.7061]), atol=1e-4)
        ```

    Navon et al., "Multi-Task Learning as a Bargaining Game", arXiv 2202.01017.
    """
    if max_norm is not None:
        check_number("max_norm", max_norm)

    def weigh(gram: Tensor) -> Tensor:
        clip = 1 if max_norm is None else min(1, max_norm / math.sqrt(len(gram)))
        return clip * fair_weights(gram, 1)

    return from_gram(jac, weigh, shared=shared)
