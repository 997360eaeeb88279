"""What a process group knows about itself."""

from datetime import timedelta
from typing import Any


def group_timeout(group: Any) -> timedelta:
    """The timeout that a process group was made with."""
    for device in group._device_types:
        options = getattr(group._get_backend(device), "options", None)
        if options is not None:
            timeout: timedelta = options._timeout
            return timeout
    return timedelta(minutes=10)
