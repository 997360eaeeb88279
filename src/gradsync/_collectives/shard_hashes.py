"""Comparing the copies of each shard of a distributed leaf."""

from collections.abc import Mapping
from typing import Any

import torch

from gradsync._guard.channel import Channel
from gradsync._guard.hashes import fingerprint
from gradsync._tree.distributed import local_of, placement_of
from gradsync._wire.gather import gather_rows
from gradsync._wire.tensors import Collective


def shard_verdicts(leaves: Mapping[str, Any], channel: Channel) -> dict[str, str]:
    """For each distributed leaf, a text that is the same on all ranks unless two copies of a shard differ."""
    own = {}
    for name, leaf in leaves.items():
        if placement := placement_of(leaf, name):
            first_row = placement.local_rows(len(leaf)).start if leaf.ndim else 0
            own[name] = [first_row, int(fingerprint(local_of(leaf)), 16)]
    if not own:
        return {}
    collective = Collective(channel, "gs.check_replicas", channel.wire_device(), tuple(own))
    tables = gather_rows(collective, [torch.tensor([row], device="cpu") for row in own.values()], ()).tensors
    verdicts = {}
    for (name, (first_row, checksum)), table in zip(own.items(), tables, strict=True):
        first_copy = next(theirs for row, theirs in table.tolist() if row == first_row)
        verdicts[name] = "as its first copy" if checksum == first_copy else f"{checksum:08x}"
    return verdicts
