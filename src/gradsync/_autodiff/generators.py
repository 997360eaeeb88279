"""The state of torch's random generators."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor


def devices_in_use() -> list[torch.device]:
    """Every device of the accelerator, or the CPU if there is none or asking would start it up."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is not None:
        module = torch.get_device_module(accelerator)
        if not hasattr(module, "is_initialized") or module.is_initialized():  # MPS needs no starting.
            return [torch.device(accelerator.type, index) for index in range(module.device_count())]
    return [torch.device("cpu")]


def generator_states(device: torch.device) -> list[Tensor]:
    """The states of the CPU's generator and of `device`'s."""
    return [torch.get_rng_state(), *(module.get_rng_state(device) for module in _device_modules(device))]


@contextlib.contextmanager
def keeping_generators(device: torch.device, start: list[Tensor] | None = None) -> Iterator[None]:
    """Leave the generators as they were found. Inside, they begin from `start` if it is given."""
    before = generator_states(device)
    try:
        set_generators(device, start or before)
        yield
    finally:
        set_generators(device, before)


def set_generators(device: torch.device, states: list[Tensor]) -> None:
    """The inverse of `generator_states`."""
    torch.set_rng_state(states[0])
    for module in _device_modules(device):
        module.set_rng_state(states[1], device)


def _device_modules(device: torch.device) -> list[Any]:
    """The module, such as `torch.cuda`, that holds the generator of `device`, if it has one of its own."""
    return [] if device.type in ("cpu", "meta") else [torch.get_device_module(device)]
