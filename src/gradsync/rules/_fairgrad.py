"""FairGrad."""

import torch
from torch import Tensor

from gradsync._jacobian.jacobian import Jacobian
from gradsync._tree.structure import Tree
from gradsync.rules._checks import check_number
from gradsync.rules._from_gram import from_gram, norms_and_cosines
from gradsync.rules._solvers import is_stationary, power_balance


def fairgrad(jac: Jacobian, alpha: float = 1.0, *, shared: Tree | None = None) -> Tree:
    """Share the step's gains among the losses by the alpha-fair rule of networking.

        result = Σ wᵢ gᵢ,  where w > 0 and gᵢ·result = wᵢ ^ (-1 / alpha)

    Where no direction improves every loss there is no such w, and the result is zero.

    Args:
        jac: The gradient of each loss.
        alpha: 0 gives the mean, and 1 is `nash_mtl` without its clipping. Larger values favour the loss that
            gains least.
        shared: A mask of the leaves that the rule governs. The others get the plain sum.

    Returns:
        A gradient tree.

    Example:
        ```python
        jac = gs.Jacobian.from_grads({"a": torch.tensor([-4.0, 1, 1]), "b": torch.tensor([6.0, 1, 1])})
        grads = gs.rules.fairgrad(jac, alpha=1)
        assert torch.allclose(grads, torch.tensor([0.0766, 0.9985, 0.9985]), atol=1e-4)
        ```

    Ban and Ji, "Fair Resource Allocation in Multi-Task Learning", arXiv 2402.15638.
    """
    check_number("alpha", alpha, zero=True)
    return from_gram(jac, lambda gram: fair_weights(gram, alpha), shared=shared)


def fair_weights(gram: Tensor, alpha: float) -> Tensor:
    norms, cosines = norms_and_cosines(gram)
    if alpha == 0:
        return torch.full_like(norms, 1 / len(gram))
    if is_stationary(cosines):
        return torch.zeros_like(norms)
    return power_balance(cosines, 1 / alpha, (1 / alpha - 1) * norms.log()) / norms
