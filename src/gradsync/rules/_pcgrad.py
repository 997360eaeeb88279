"""PCGrad, and the order in which it has losses meet."""

import torch
from torch import Tensor

from gradsync._jacobian.jacobian import Jacobian
from gradsync._tree.structure import Tree
from gradsync.rules._checks import seeded
from gradsync.rules._from_gram import from_gram, norms_and_cosines


def pcgrad(jac: Jacobian, *, seed: int = 0, shared: Tree | None = None) -> Tree:
    """Remove from each gradient what conflicts with each of the others in turn, then sum.

        result = Σ pᵢ,  where pᵢ starts as gᵢ, and for each j ≠ i:  pᵢ ← pᵢ - min(pᵢ·gⱼ, 0) gⱼ / |gⱼ|²

    Args:
        jac: The gradient of each loss.
        seed: Decides the order of the j, which matters from three losses on. Pass the step number.
        shared: A mask of the leaves that the rule governs. The others get the plain sum.

    Returns:
        A gradient tree.

    Example:
        ```python
        jac = gs.Jacobian.from_grads({"a": torch.tensor([-4.0, 1, 1]), "b": torch.tensor([6.0, 1, 1])})
        grads = gs.rules.pcgrad(jac, seed=0)
        assert torch.allclose(grads, torch.tensor([0.5848, 3.8012, 3.8012]), atol=1e-4)
        ```

    Yu et al., "Gradient Surgery for Multi-Task Learning", arXiv 2001.06782.
    """
    generator = seeded(seed)

    def weigh(gram: Tensor) -> Tensor:
        norms, cosines = norms_and_cosines(gram)
        projected = torch.diag(norms)  # Each pᵢ, as weights of the unit rows.
        for others in meetings(len(gram), generator):
            conflict = (projected * cosines[others]).sum(1).clamp(max=0)
            projected = projected.scatter_add(1, others[:, None], -conflict[:, None])
        return projected.sum(0) / norms

    return from_gram(jac, weigh, shared=shared)


def meetings(size: int, generator: torch.Generator) -> Tensor:
    """`size - 1` rounds, each with the row that every row meets. Each meets all others, in its own order."""
    keys = torch.rand(size, size, generator=generator, dtype=torch.float64, device="cpu")
    return keys.fill_diagonal_(-1).argsort(0)[1:]
