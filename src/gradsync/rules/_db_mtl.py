"""DB-MTL."""

import dataclasses
import math
from collections.abc import Iterable

from gradsync._jacobian.jacobian import Jacobian
from gradsync._tree.structure import Tree
from gradsync.rules._checks import check_number
from gradsync.rules._from_gram import solve
from gradsync.rules._losses import State, check_state, read_values, sorted_names
from gradsync.rules._moments import as_jacobian, blend, check_loaded, live_rows, sizes_of
from gradsync.rules._shared import Shared


@dataclasses.dataclass(frozen=True)
class DBMTL:
    """Sum the running averages of the log losses' gradients, each stretched to the length of the longest.

        mᵢ ← beta mᵢ + (1 - beta) gᵢ / (Lᵢ + 1e-8),  result = max |mⱼ| Σ mᵢ / |mᵢ|

    The state holds one gradient for each loss. A loss with a row of zeros keeps its average, and takes no
    part in the step.

    Args:
        beta: The share of an average that a step keeps.

    Example:
        ```python
        jac = gs.Jacobian.from_grads({"a": torch.tensor([8.0, 0]), "b": torch.tensor([0, 1.0])})
        rule = gs.rules.DBMTL(beta=0.5)
        state = rule.init(jac.names)
        grads, state = rule.step(jac, {"a": 2.0, "b": 1.0}, state)
        assert torch.allclose(grads, torch.tensor([2.0, 2.0]))
        ```

    Lin et al., "Dual-Balancing for Multi-Task Learning", 2023.
    """

    beta: float = 0.9

    def __post_init__(self) -> None:
        check_number("beta", self.beta, zero=True, below=1)

    def init(self, names: Iterable[str | int]) -> State:
        """The state before the first step, for the losses called `names`."""
        counts = dict.fromkeys(sorted_names(names), 0)
        return {"averages": {name: {} for name in counts}, "counts": counts}

    def step(
        self, jac: Jacobian, values: Tree, state: State, *, shared: Tree | None = None
    ) -> tuple[Tree, State]:
        """The gradient tree, and the next state.

        Args:
            jac: The gradient of each loss, not of its logarithm.
            values: The losses that came with `jac`. None may be negative.
            state: From `init` or the last step.
            shared: A mask of the leaves that the rule governs. The others get the plain sum.
        """
        part = Shared(jac, shared)
        check_state(state, "averages", jac)
        counts = state.get("counts", {})  # A state stored by 0.1.0 has none.
        check_loaded(state["averages"], state)
        losses, rows = read_values(values, jac.names), live_rows(part)
        if rows is None or not all(map(math.isfinite, losses.values())):
            return part.not_finite(), state
        if not rows:
            return part.combine([0.0] * len(jac)), state
        averages = {
            name: blend(state["averages"][name], self.beta, row, (1 - self.beta) / (losses[name] + 1e-8))
            for name, row in rows.items()
        }
        smoothed = as_jacobian(averages, part)
        weights = solve(smoothed, lambda gram, _: (gram.diagonal().max() / gram.diagonal()).sqrt())
        if not all(map(math.isfinite, weights)):  # The division by a small loss overflowed.
            return part.not_finite(), state
        counts = {name: counts.get(name, 0) + (name in rows) for name in state["averages"]}
        averages = state["averages"] | averages
        state = {"averages": averages, "counts": counts, **sizes_of(averages, part)}
        return part.complete(smoothed.combine(weights)), state
