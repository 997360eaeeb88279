"""The counter that a process group keeps of its collectives."""

from typing import Any


def sequence_number(group: Any) -> int:
    """It grows with each collective on `group`. It is 0 with no group, or a back end that does not count."""
    try:
        return 0 if group is None else int(group._get_sequence_number_for_group())
    except RuntimeError:
        return 0
