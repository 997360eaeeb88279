"""Finding the channel of a process group."""

import contextlib
import os
import weakref
from collections.abc import Iterator
from contextvars import ContextVar

import torch.distributed as dist

from gradsync._context import Setting
from gradsync._errors import UsageError
from gradsync._guard.channel import Channel
from gradsync._transport.launchers import find_place
from gradsync._transport.world import Group, default_group

channels: weakref.WeakKeyDictionary[dist.ProcessGroup, Channel] = weakref.WeakKeyDictionary()
_alone = ContextVar("alone", default=False)
keeps_collectives = ContextVar("keeps_collectives", default=False)
"""Whether code that has a shortcut for a world of one must build the graph that it would with peers."""


def channel_of(group: Group) -> Channel:
    """The channel of `group`; `None` is the whole job."""
    if _alone.get():
        return Channel(None)
    default = default_group()
    if group is None and default is None:
        place = find_place(os.environ)
        if place is not None and place.size > 1:
            raise UsageError(
                f"This is rank {place.rank} of {place.size} under {place.launcher.name}, but there is no "
                "process group, so nothing would be synced. Call `gs.init()` first."
            )
        return Channel(None)
    group = default if group is None else group
    if not isinstance(group, dist.ProcessGroup):
        raise UsageError(
            f"group is {group!r}. Pass a process group that this rank belongs to, from `dist.new_group`."
        )
    if group not in channels:
        channels[group] = Channel(group, job=None if default is None else channels.get(default))
    return channels[group]


@contextlib.contextmanager
def alone(keep_collectives: bool = False) -> Iterator[None]:
    """Treat every group as a world of one."""
    with Setting(_alone, True), Setting(keeps_collectives, keep_collectives):
        yield
