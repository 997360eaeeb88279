"""What an exchange carries. See the note in `handshake.py`."""

import functools
import hashlib
import itertools
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

DIGEST_SIZE = 8
_CPU = torch.device("cpu")


def digest(value: Any) -> bytes:
    """A short hash of anything that JSON can hold, whatever the order of its keys."""
    return hashlib.blake2b(json.dumps(value, sort_keys=True).encode(), digest_size=DIGEST_SIZE).digest()


@dataclass(frozen=True, eq=False)
class Manifest:
    """All that the ranks must agree on before they may reduce a buffer together."""

    call: str
    """The public function, as messages name it."""
    leaves: Mapping[str, str]
    """A description of each leaf, by the name that messages give it."""
    device: torch.device = _CPU
    notes: Mapping[str, str] = field(default_factory=dict)
    """What a rank that is unsure may copy from its peers: the kind of each loss."""
    collectives: tuple[tuple[str, int, torch.dtype], ...] = ()
    """The operation, input length and dtype of each collective, in order. The operations are "all_reduce",
    "reduce_scatter" and "all_gather"."""

    @functools.cached_property
    def report(self) -> dict[str, Any]:
        """The manifest in words, by part and subject, as `disagreement.py` compares it."""
        runs = [(kind, len(list(repeats))) for kind, repeats in itertools.groupby(self.collectives)]
        wire = ", ".join(
            f"{count} x {operation} of {size} {dtype}" for (operation, size, dtype), count in runs
        )
        return {
            "function": {"which call comes next": self.call},
            "notes": {f"the loss {name!r}": kind for name, kind in self.notes.items()},
            "leaves": dict(self.leaves),
            "wire": {"the buffer": f"{wire} on {self.device.type}"},
        }

    @functools.cached_property
    def digest(self) -> bytes:
        return digest(self.report)
