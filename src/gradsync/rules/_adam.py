"""Adam on one number for each loss. Its state is Python floats, which have no device or placement."""

from collections.abc import Iterable, Mapping
from typing import TypeAlias

import optree
import torch

from gradsync._optim.optimizer import optimizer
from gradsync._tree.structure import Tree

AdamState: TypeAlias = dict[str, dict[str, float]]


def adam_init(names: Iterable[str]) -> AdamState:
    """The state before the first step."""
    return {name: {"step": 0.0, "exp_avg": 0.0, "exp_avg_sq": 0.0} for name in names}


def adam_step(
    numbers: Mapping[str, float], slopes: Mapping[str, float], state: AdamState, **hyper: float
) -> tuple[dict[str, float], AdamState]:
    """The numbers and the state after a step. Those with no slope stay.

    A state stored by 0.1.0 holds tensors, and lacks the names that had not stepped.
    """
    before: Tree = ({name: numbers[name] for name in slopes}, dict(slopes), adam_init(slopes) | state)
    tensors = optree.tree_map(lambda x: torch.tensor(float(x), dtype=torch.float64, device="cpu"), before)
    after: Tree = optimizer(torch.optim.Adam, groups=None, precise=True, **hyper).step(*tensors)
    after = optree.tree_map(float, after)
    return {**numbers, **after[0]}, after[1]
