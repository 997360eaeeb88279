"""From a function of the Gram matrix to a rule."""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from gradsync._errors import UsageError
from gradsync._jacobian.jacobian import Jacobian
from gradsync._tree.structure import Tree
from gradsync.rules._shared import Shared

Weigh: TypeAlias = Callable[[Tensor], Tensor | Sequence[float]]


def from_gram(jac: Jacobian, weigh: Weigh, *, shared: Tree | None = None) -> Tree:
    """Apply a rule of your own, given as a function from the Gram matrix to weights.

        result = Σ wᵢ gᵢ,  where w = weigh(G) and Gᵢⱼ = gᵢ·gⱼ

    Args:
        jac: The gradient of each loss.
        weigh: Takes a float64 matrix on the CPU and returns one weight for each of its rows. Rows of zeros
            are left out, so the diagonal is positive; the others are in the order of `jac.names`. It is not
            called if no row is left, or if a row is not finite, which makes the result NaN.
        shared: A mask of the leaves that the rule governs. The others get the plain sum.

    Returns:
        A gradient tree.

    Example:
        ```python
        def unit_sum(jac):
            return gs.rules.from_gram(jac, lambda gram: gram.diagonal().rsqrt())

        jac = gs.Jacobian.from_grads({"a": torch.tensor([8.0, 0.0]), "b": torch.tensor([0.0, 0.5])})
        assert unit_sum(jac).tolist() == [1, 1]
        ```
    """
    part = Shared(jac, shared)
    return part.combine(solve(part.jac, lambda gram, _: weigh(gram)))


def solve(jac: Jacobian, weigh: Callable[[Tensor, list[str]], Tensor | Sequence[float]]) -> list[float]:
    """A weight for each row, from the Gram matrix and the names of those that are not zero.

    A row of zeros gets 0. All get NaN if one is not finite.
    """
    gram = jac.gram().detach().cpu()
    squares = floats(gram.diagonal())
    if not all(map(math.isfinite, squares)):
        return [math.nan] * len(jac)
    live = [row for row, square in enumerate(squares) if square > 0]
    if not live:
        return [0.0] * len(jac)
    if len(live) < len(jac):
        gram = gram[live][:, live]
    names = jac.names
    result = weigh(gram, [names[row] for row in live])
    if getattr(result, "ndim", 1) != 1 or not hasattr(result, "__len__") or len(result) != len(live):
        raise UsageError(
            f"weigh returned {result!r} for a Gram matrix of {len(live)} rows. Return one weight for each; "
            "rows of zeros are left out, so take their number from the matrix."
        )
    weights = dict(zip(live, floats(result), strict=True))
    return [weights.get(row, 0.0) for row in range(len(jac))]


def floats(vector: Tensor | Sequence[float]) -> list[float]:
    """`vector.tolist()`, but also under `torch.func`, whose tensors have no storage to read."""
    return [float(entry) for entry in vector]


def norms_and_cosines(gram: Tensor) -> tuple[Tensor, Tensor]:
    """The rows' lengths and their angles. Solving with the second makes a rule immune to bad scaling."""
    norms = gram.diagonal().sqrt()
    return norms, gram / torch.outer(norms, norms)
