"""The part of the checksum that covers modules' frozen parameters and buffers.

Ranks may run different modules, or none, so this part cannot demand the same numbers of all. Each rank that
has such tensors sends a *key*, which hashes their names, and a hash of their values. Both travel as
hexadecimal digits with their squares, and digits are the same on all senders just when their variance is
zero. So every rank reads the same verdict from the sums: it is a fault if the keys agree and the values do
not.

    | 1 | digits of the key | digits of the values | the squares of both |
"""

import zlib
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from gradsync._guard.hashes import hash_on_device
from gradsync._torch.subclasses import plain_parts

_DIGITS = 8  # Hexadecimal digits keep a sum of 65,536 squares exact in float32.
_WINDOW = 8192
MODULE_HASH_SIZE = 1 + 4 * _DIGITS


class ModuleHash:
    """Covers all of `written`. Of `held` it covers all at the first `visit`, and then one window of one."""

    def __init__(
        self, held: Mapping[str, Tensor], written: Mapping[str, Tensor], visit: int, device: torch.device
    ) -> None:
        chosen, start = dict(written), 0
        if held and not visit:
            chosen |= held
        elif held:
            rounds, index = divmod(visit, len(held))
            name = list(held)[index]
            chosen.setdefault(name, held[name])
            start = rounds * _WINDOW
        self.tensors = {}
        for name, tensor in chosen.items():
            for suffix, values in plain_parts(tensor).items():
                if visit and name not in written and values.numel() > _WINDOW and values.is_contiguous():
                    values = values.view(-1)[start % values.numel() :][:_WINDOW]
                if not values.is_meta or device.type == "meta":  # An offloaded tensor has no values here.
                    self.tensors[name + suffix] = values
        names = sorted(self.tensors)
        self._key = zlib.crc32(repr((names, start)).encode())
        self.total = hash_on_device(map(self.tensors.__getitem__, names), device)

    def write(self, slot: Tensor) -> None:
        # A change to any word reaches the high half of the hash.
        both = (self.total >> 32 << 32) + self._key
        digits = ((both >> torch.arange(0, 64, 4, device=both.device)) & 15).to(slot.dtype)
        torch.cat([digits.new_ones(1), digits, digits * digits], out=slot)


def modules_agree(sums: Sequence[float]) -> bool:
    """The verdict, from the summed slot."""
    senders, totals, squares = sums[0], sums[1 : 1 + 2 * _DIGITS], sums[1 + 2 * _DIGITS :]
    if senders < 2:
        return True
    is_equal = [total * total == senders * square for total, square in zip(totals, squares, strict=True)]
    return not all(is_equal[:_DIGITS]) or all(is_equal[_DIGITS:])
