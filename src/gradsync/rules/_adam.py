"""Adam on one number for each loss."""

from collections.abc import Mapping

import torch

from gradsync._optim.optimizer import OptState, optimizer


def adam_step(
    numbers: Mapping[str, float], slopes: Mapping[str, float], state: OptState, **hyper: float
) -> tuple[dict[str, float], OptState]:
    """The numbers and the state after a step. Those with no slope stay. The first state is `{}`."""
    params, grads = (
        {name: torch.tensor(given[name], dtype=torch.float64, device="cpu") for name in slopes}
        for given in (numbers, slopes)
    )
    adam = optimizer(torch.optim.Adam, groups=None, **hyper)
    params, state = adam.step(params, grads, adam.init(params) | state)
    return {**numbers, **{name: param.item() for name, param in params.items()}}, state
