"""Noticing collectives that user code runs through `torch.distributed` itself."""

from gradsync._torch.sequence import sequence_number
from gradsync._transport.world import Group, default_group
from gradsync._wire.exchange import Exchange


class ForeignCollectives:
    """Watches a group from now on. It sees nothing in a stretch that has an exchange of gradsync's too."""

    def __init__(self, group: Group) -> None:
        self._group = group or default_group()
        self._sequence, self._exchanges = sequence_number(self._group), Exchange.begun

    def have_run(self) -> bool:
        return sequence_number(self._group) != self._sequence and Exchange.begun == self._exchanges
