"""The global settings of torch that decide what a forward pass computes."""

import contextlib
from collections.abc import Iterator

import torch
from torch.backends import cuda, cudnn

from gradsync._autodiff.generators import devices_in_use, generator_states, keeping_generators

# Despite their module, the attention switches hold for the CPU too.
_SWITCHES = (
    (cuda.flash_sdp_enabled, cuda.enable_flash_sdp),
    (cuda.mem_efficient_sdp_enabled, cuda.enable_mem_efficient_sdp),
    (cuda.cudnn_sdp_enabled, cuda.enable_cudnn_sdp),
    (cuda.math_sdp_enabled, cuda.enable_math_sdp),
    (lambda: cudnn.enabled, lambda is_on: setattr(cudnn, "enabled", is_on)),
)


class Settings:
    """The random generators, autocast modes, attention back ends and cuDNN switch, as they are now."""

    def __init__(self) -> None:
        self._generators = {device: generator_states(device) for device in devices_in_use()}
        self._autocast = [
            (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
            for kind in {"cpu", *(device.type for device in self._generators)}
        ]
        self._switches = _read_switches()

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Put these settings in force, and afterwards the ones that were found."""
        with contextlib.ExitStack() as stack:
            for device, states in self._generators.items():
                stack.enter_context(keeping_generators(device, states))
            for kind, dtype, enabled in self._autocast:
                stack.enter_context(torch.autocast(kind, dtype, enabled))
            stack.callback(_set_switches, _read_switches())
            _set_switches(self._switches)
            yield


def _read_switches() -> list[bool]:
    return [read() for read, _ in _SWITCHES]


def _set_switches(values: list[bool]) -> None:
    for (_, write), value in zip(_SWITCHES, values, strict=True):
        write(value)
