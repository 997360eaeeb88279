"""FAMO."""

import dataclasses
import math
from collections.abc import Iterable

from gradsync._tree.structure import Tree
from gradsync.rules._adam import adam_init, adam_step
from gradsync.rules._checks import check_number
from gradsync.rules._losses import State, check_state, informative, read_values, softmax, sorted_names


@dataclasses.dataclass(frozen=True)
class FAMO:
    """Learn weights under which all losses fall at one relative rate, from their values alone.

        weightᵢ ∝ zᵢ / Lᵢ and sums to 1,  where z = softmax(ξ)
        ξ takes an Adam step down the gradient of  Σ zᵢ (log Lᵢ before the last step - log Lᵢ after it)

    A value that is 0 or not finite says nothing: that loss keeps its logit and its last value.

    Args:
        lr: The learning rate of the logits ξ.
        weight_decay: Their decay, as `torch.optim.Adam` applies it.

    Example:
        ```python
        rule = gs.rules.FAMO()
        state = rule.init(["a", "b"])
        weights, state = rule.step({"a": 1.0, "b": 3.0}, state)
        assert round(weights["a"], 6) == 0.75
        ```

    Liu et al., "FAMO: Fast Adaptive Multitask Optimization", NeurIPS 2023.
    """

    lr: float = 0.025
    weight_decay: float = 1e-3

    def __post_init__(self) -> None:
        check_number("lr", self.lr, zero=True)
        check_number("weight_decay", self.weight_decay, zero=True)

    def init(self, names: Iterable[str | int]) -> State:
        """The state before the first step, for the losses called `names`."""
        logits = dict.fromkeys(sorted_names(names), 0.0)
        return {"logits": logits, "losses": dict.fromkeys(logits, 0.0), "adam": adam_init(logits)}

    def step(
        self, values: Tree, state: State, *, revisited: Tree | None = None
    ) -> tuple[dict[str, float], State]:
        """The `weights` for the next step by loss name, and the next state.

        Args:
            values: The latest losses. None may be negative.
            state: From `init` or the last step.
            revisited: The losses of the batch that gave the last call's `values`, at today's parameters. The
                paper measures progress with these. Without them it is measured with `values`, which saves a
                forward pass and adds the noise between batches.
        """
        check_state(state, "logits")
        logits, before, adam = state["logits"], informative(state["losses"]), state["adam"]
        latest = informative(read_values(values, logits))
        after = latest if revisited is None else informative(read_values(revisited, logits))
        if falls := {name: math.log(before[name] / after[name]) for name in after if name in before}:
            shares = softmax({name: logits[name] for name in falls})
            mean = math.fsum(shares[name] * fall for name, fall in falls.items())
            slopes = {name: shares[name] * (fall - mean) for name, fall in falls.items()}
            logits, adam = adam_step(logits, slopes, adam, lr=self.lr, weight_decay=self.weight_decay)
        losses = before | latest
        unseen = max(losses.values(), default=1)
        weights = softmax(
            {name: logit - math.log(losses.get(name, unseen)) for name, logit in logits.items()}
        )
        return weights, {"logits": logits, "losses": state["losses"] | latest, "adam": adam}
