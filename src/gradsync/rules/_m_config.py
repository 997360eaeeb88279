"""M-ConFIG."""

import dataclasses
from collections.abc import Iterable

import torch
from torch import Tensor

from gradsync._jacobian.jacobian import Jacobian
from gradsync._optim.clipping import all_finite
from gradsync._tree.distributed import map_local
from gradsync._tree.structure import Tree
from gradsync.rules._checks import check_number
from gradsync.rules._config import config_weights
from gradsync.rules._from_gram import solve
from gradsync.rules._losses import State, check_state, sorted_names
from gradsync.rules._moments import Moment, as_jacobian, blend, check_loaded, live_rows, sizes_of
from gradsync.rules._shared import Shared


@dataclasses.dataclass(frozen=True)
class MConFIG:
    """Adam with a momentum for each loss, joined by `config`, so that a step needs only one gradient.

        mᵢ ← beta1 mᵢ + (1 - beta1) gᵢ  for the rows given,  d = config of all mᵢ, each corrected for its bias
        result = d / (√v + eps)

    Here v is Adam's corrected second moment of the gradients that would have had d as their momentum. The
    result is already Adam's direction: apply it with plain SGD. A loss with no row, or a row of zeros, takes
    part with the momentum that it had. The state holds one gradient for each loss, and two more.

    Args:
        beta1: The share of a momentum that a step keeps.
        beta2: The share of the second moment that a step keeps.
        eps: Added to the divisor.

    Example:
        ```python
        rule = gs.rules.MConFIG()
        state = rule.init(["a", "b"])
        for name, grad in [("a", torch.tensor([3.0, 0])), ("b", torch.tensor([0, 0.1]))]:
            direction, state = rule.step(gs.Jacobian.from_grads({name: grad}), state)
        assert (direction > 0).all()
        ```

    Liu, Chu and Thuerey, "ConFIG: Towards Conflict-free Training of Physics Informed Neural Networks",
    arXiv 2408.11104.
    """

    beta1: float = 0.9
    beta2: float = 0.999
    eps: float = 1e-8

    def __post_init__(self) -> None:
        check_number("beta1", self.beta1, zero=True, below=1)
        check_number("beta2", self.beta2, zero=True, below=1)
        check_number("eps", self.eps)

    def init(self, names: Iterable[str | int]) -> State:
        """The state before the first step, for the losses called `names`."""
        adam = {"steps": 0, "momentum": {}, "squares": {}}
        return {"counts": dict.fromkeys(sorted_names(names), 0), "momenta": {}, "adam": adam}

    def step(self, jac: Jacobian, state: State, *, shared: Tree | None = None) -> tuple[Tree, State]:
        """The direction, as a gradient tree, and the next state.

        Args:
            jac: The gradients of some of the losses. To take them in turn, give the others a weight of 0.
            state: From `init` or the last step.
            shared: A mask of the leaves that the rule governs. The others get the plain sum.
        """
        part = Shared(jac, shared)
        check_state(state, "momenta")
        check_state(state, "counts", jac)
        check_loaded(state["momenta"], state)
        rows = live_rows(part)
        if rows is None:
            return part.not_finite(), state
        if not rows:
            return part.combine([0.0] * len(jac)), state
        counts = {name: count + (name in rows) for name, count in state["counts"].items()}
        momenta = state["momenta"] | {
            name: blend(state["momenta"].get(name, {}), self.beta1, row, 1 - self.beta1)
            for name, row in rows.items()
        }
        direction = self._join(as_jacobian(momenta, part), counts, part.paths)
        scaled, adam = self._rescale(direction, state["adam"])
        if not all_finite(adam["squares"]):  # They overflowed.
            return part.not_finite(), state
        leaves = [scaled.get(path) for path in part.paths]
        state = {"counts": counts, "momenta": momenta, **sizes_of(momenta, part), "adam": adam}
        return part.complete(leaves), state

    def _join(self, momenta: Jacobian, counts: dict[str, int], paths: Iterable[str]) -> Moment:
        def weigh(gram: Tensor, names: list[str]) -> Tensor:
            corrections = gram.new_tensor([1 / (1 - self.beta1 ** counts[name]) for name in names])
            return corrections * config_weights(gram * torch.outer(corrections, corrections))

        leaves = momenta.combine(solve(momenta, weigh))
        return {path: leaf for path, leaf in zip(paths, leaves, strict=True) if leaf is not None}

    def _rescale(self, direction: Moment, adam: State) -> tuple[Moment, State]:
        """`direction` over the root of the second moment. As in torch, a complex number is two real ones."""
        beta1, beta2, steps = self.beta1, self.beta2, adam["steps"] + 1
        real = {path: map_local(_as_real, d) for path, d in direction.items()}
        momentum = blend({}, 0, real, 1 - beta1**steps)
        implied = blend(adam["momentum"], -beta1 / (1 - beta1), momentum, 1 / (1 - beta1))
        latest = {path: map_local(torch.square, grad) for path, grad in implied.items()}
        squares = blend(adam["squares"], beta2, latest, 1 - beta2)

        def divided(d: Tensor, square: Tensor) -> Tensor:
            quotient = _as_real(d) / ((square / (1 - beta2**steps)).sqrt() + self.eps)
            return torch.view_as_complex(quotient) if d.is_complex() else quotient

        scaled = {path: map_local(divided, d, squares[path]) for path, d in direction.items()}
        return scaled, {"steps": steps, "momentum": momentum, "squares": squares}


def _as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor
