"""GradVac."""

import dataclasses
from collections.abc import Iterable

import torch
from torch import Tensor

from gradsync._jacobian.jacobian import Jacobian
from gradsync._tree.structure import Tree
from gradsync.rules._checks import check_number, seeded
from gradsync.rules._from_gram import floats, norms_and_cosines, solve
from gradsync.rules._losses import State, check_state, sorted_names
from gradsync.rules._pcgrad import meetings
from gradsync.rules._shared import Shared


@dataclasses.dataclass(frozen=True)
class GradVac:
    """Turn each gradient towards each other one until they are as alike as they have been of late, then sum.

        result = Σ pᵢ,  where pᵢ starts as gᵢ, and for each j ≠ i, with c = cos(pᵢ, gⱼ):
            if c < tᵢⱼ, add to pᵢ the multiple of gⱼ that makes that cosine tᵢⱼ
            tᵢⱼ ← (1 - beta) tᵢⱼ + beta c

    The targets t start at 0, so the first step is `pcgrad`'s.

    Args:
        beta: How fast the targets follow the cosines.

    Example:
        ```python
        jac = gs.Jacobian.from_grads({"a": torch.tensor([-4.0, 1, 1]), "b": torch.tensor([6.0, 1, 1])})
        rule = gs.rules.GradVac()
        state = rule.init(jac.names)
        grads, state = rule.step(jac, state, seed=0)
        assert torch.allclose(grads, gs.rules.pcgrad(jac))
        ```

    Wang et al., "Gradient Vaccine: Investigating and Improving Multi-task Optimization in Massively
    Multilingual Models", arXiv 2010.05874.
    """

    beta: float = 0.5

    def __post_init__(self) -> None:
        check_number("beta", self.beta, zero=True, below=1)

    def init(self, names: Iterable[str | int]) -> State:
        """The state before the first step, for the losses called `names`."""
        ordered = sorted_names(names)
        return {"targets": {name: dict.fromkeys(ordered, 0.0) for name in ordered}}

    def step(
        self, jac: Jacobian, state: State, *, seed: int = 0, shared: Tree | None = None
    ) -> tuple[Tree, State]:
        """The gradient tree, and the next state.

        Args:
            jac: The gradient of each loss.
            state: From `init` or the last step.
            seed: Decides the order of the j, which matters from three losses on. Pass the step number.
            shared: A mask of the leaves that the rule governs. The others get the plain sum.
        """
        part, generator = Shared(jac, shared), seeded(seed)
        check_state(state, "targets", jac)
        targets = {name: dict(row) for name, row in state["targets"].items()}

        def weigh(gram: Tensor, names: list[str]) -> Tensor:
            before = gram.new_tensor([[targets[name][other] for other in names] for name in names])
            weights, after = self._vaccinate(gram, before, meetings(len(gram), generator))
            for name, row in zip(names, after, strict=True):
                targets[name].update(zip(names, floats(row), strict=True))
            return weights

        return part.combine(solve(part.jac, weigh)), {"targets": targets}

    def _vaccinate(self, gram: Tensor, targets: Tensor, rounds: Tensor) -> tuple[Tensor, Tensor]:
        norms, cosines = norms_and_cosines(gram)
        turned = torch.diag(torch.ones_like(norms))  # Each pᵢ / |gᵢ|, as weights of the unit rows.
        for others in rounds[:, :, None]:
            products, target = turned @ cosines, targets.gather(1, others)
            length = (products * turned).sum(1, keepdim=True).clamp(min=0).sqrt()
            # A pᵢ that has cancelled to nothing has no direction to measure or to turn.
            cosine = torch.where(length > 1e-6, products.gather(1, others) / length, target).clamp(-1, 1)
            # A target of 1 would take an endless multiple of gⱼ.
            shift = length * (target * _sine(cosine) / _sine(target).clamp(min=1e-4) - cosine)
            turned = turned.scatter_add(1, others, torch.where(cosine < target, shift.clamp(min=0), 0))
            targets = targets.scatter(1, others, torch.lerp(target, cosine, self.beta))
        return norms @ turned / norms, targets


def _sine(cosine: Tensor) -> Tensor:
    return (1 - cosine.square()).sqrt()
