"""Noticing running statistics that were loaded into a module, or reset there, while its state lives on.

`params` follows `load_state_dict`, but `state` leaves the module's memory with the first step. torch's norm
kernels update their statistics without counting a write, so a counted one is an edit and not a forward pass.
"""

from collections.abc import Mapping
from typing import Any

from gradsync._autodiff.ownership import has_values, ownership_of
from gradsync._errors import listing
from gradsync._modules.binding import Binding
from gradsync._torch.autograd import bypassing_modes, write_counts


def check_loaded_statistics(binding: Binding, state: Mapping[str, Any]) -> None:
    """Warn if the module's running means were edited since the last call, and `state` has other ones."""
    means, before = binding.running_means, binding.running_mean_writes
    binding.running_mean_writes = now = write_counts(list(means.values()))
    if now == before:
        return
    edited = [name for name, a, b in zip(means, before, now, strict=True) if a != b]
    with bypassing_modes():
        lost = [
            name for name in edited if not means[name].is_meta and not has_values(state[name], means[name])
        ]
    if lost:
        ownership_of(binding.module).warnings.give(
            f"The module's {listing(lost, 3)} changed after gs.functional_with_state, but `state` still has "
            "other values, so the change has no effect. Call `gs.functional_with_state` again after loading "
            "or resetting the module, and use the new `state`.",
            subject="apart",
        )
