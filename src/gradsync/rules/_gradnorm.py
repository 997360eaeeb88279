"""GradNorm."""

import dataclasses
import math
import statistics
from collections.abc import Iterable

from gradsync._jacobian.jacobian import Jacobian
from gradsync._tree.structure import Tree
from gradsync.rules._adam import adam_init, adam_step
from gradsync.rules._checks import check_number
from gradsync.rules._from_gram import floats
from gradsync.rules._losses import State, check_state, informative, read_values, sorted_names
from gradsync.rules._shared import Shared

_LEAST_WEIGHT = 1e-4


@dataclasses.dataclass(frozen=True)
class GradNorm:
    """Learn weights that give larger gradients to the losses that have fallen least.

        result = Σ wᵢ gᵢ,  and then one Adam step of w on  Σ |Gᵢ - mean(G) rᵢ^alpha|

    Here Gᵢ = wᵢ |gᵢ|, and rᵢ is the loss over its first value, divided by the mean of those ratios. The
    target after the minus sign is held constant. The weights are kept positive, with a mean of 1, in
    `state["weights"]`.

    Args:
        alpha: How strongly the losses are pulled to one rate of progress.
        lr: The learning rate of the weights.

    Example:
        ```python
        jac = gs.Jacobian.from_grads({"a": torch.tensor([-4.0, 1, 1]), "b": torch.tensor([6.0, 1, 1])})
        rule = gs.rules.GradNorm()
        state = rule.init(jac.names)
        grads, state = rule.step(jac, {"a": 1.0, "b": 2.0}, state)
        assert state["weights"]["a"] > 1 > state["weights"]["b"]
        ```

    Chen et al., "GradNorm: Gradient Normalization for Adaptive Loss Balancing in Deep Multitask Networks",
    ICML 2018.
    """

    alpha: float = 1.5
    lr: float = 0.025

    def __post_init__(self) -> None:
        check_number("alpha", self.alpha, zero=True)
        check_number("lr", self.lr, zero=True)

    def init(self, names: Iterable[str | int]) -> State:
        """The state before the first step, for the losses called `names`."""
        weights = dict.fromkeys(sorted_names(names), 1.0)
        return {"weights": weights, "first": dict.fromkeys(weights, 0.0), "adam": adam_init(weights)}

    def step(
        self, jac: Jacobian, values: Tree, state: State, *, shared: Tree | None = None
    ) -> tuple[Tree, State]:
        """The gradient tree, and the next state.

        Args:
            jac: The gradient of each loss.
            values: The losses that came with `jac`. None may be negative.
            state: From `init` or the last step.
            shared: A mask of the leaves that the rule governs. The others get the plain sum.
        """
        part = Shared(jac, shared)
        check_state(state, "weights", jac)
        losses = read_values(values, jac.names)
        norms = dict(zip(jac, floats(part.jac.norms().detach().cpu()), strict=True))
        if not all(map(math.isfinite, [*norms.values(), *losses.values()])):
            return part.not_finite(), state
        grads = part.combine([state["weights"][name] for name in jac])
        present = {name: loss for name, loss in informative(losses).items() if norms[name] > 0}
        return grads, self._learn(present, norms, state) if present else state

    def _learn(self, losses: dict[str, float], norms: dict[str, float], state: State) -> State:
        first, weights = state["first"] | losses | informative(state["first"]), state["weights"]
        ratios = {name: loss / first[name] for name, loss in losses.items()}
        sizes = {name: weights[name] * norms[name] for name in losses}
        mean_ratio, mean_size = statistics.fmean(ratios.values()), statistics.fmean(sizes.values())
        slopes = {}
        for name, size in sizes.items():
            target = mean_size * (ratios[name] / mean_ratio) ** self.alpha
            slopes[name] = 0.0 if math.isclose(size, target) else math.copysign(norms[name], size - target)
        moved, adam = adam_step(weights, slopes, state["adam"], lr=self.lr)
        moved = {name: max(moved[name], _LEAST_WEIGHT) for name in losses}
        scale = math.fsum(weights[name] for name in losses) / math.fsum(moved.values())
        weights = weights | {name: scale * weight for name, weight in moved.items()}
        return {"weights": weights, "first": first, "adam": adam}
