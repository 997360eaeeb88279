"""The state of torch's random generators."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor


def generator_states(device: torch.device) -> list[Tensor]:
    """The states of the CPU's generator and of `device`'s."""
    return [torch.get_rng_state(), *(module.get_rng_state(device) for module in _modules(device))]


@contextlib.contextmanager
def keeping_generators(device: torch.device, start: list[Tensor] | None = None) -> Iterator[None]:
    """Leave the generators as they were found. Inside, they begin from `start` if it is given."""
    before = generator_states(device)
    try:
        _set(device, start or before)
        yield
    finally:
        _set(device, before)


def _set(device: torch.device, states: list[Tensor]) -> None:
    torch.set_rng_state(states[0])
    for module in _modules(device):
        module.set_rng_state(states[1], device)


def _modules(device: torch.device) -> list[Any]:
    return [] if device.type in ("cpu", "meta") else [torch.get_device_module(device)]
