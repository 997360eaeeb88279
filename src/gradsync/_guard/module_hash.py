"""The part of the checksum that covers modules' frozen parameters and buffers.

Ranks may run different modules, or none, so this part cannot demand the same numbers of all. Each rank that
has such tensors sends a *key*, which hashes their names, and a hash of their values. Both travel as
hexadecimal digits with their squares, and digits are the same on all senders just when their variance is
zero. So every rank reads the same verdict from the sums: it is a fault if the keys agree and the values do
not. A sample of all the tensors has one such row, and those that the call has written have another, since the
ranks may write different ones.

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
_ROW = 1 + 4 * _DIGITS
MODULE_HASH_SIZE = 2 * _ROW


class ModuleHash:
    """Covers all of `written`. Of `held` it covers all at the first `visit`, and then one window of one."""

    def __init__(
        self, held: Mapping[str, Tensor], written: Mapping[str, Tensor], visit: int, device: torch.device
    ) -> None:
        sample, start = _parts(held if not visit else {}, device), 0
        if held and visit:
            rounds, index = divmod(visit, len(held))
            name, start = list(held)[index], rounds * _WINDOW
            sample = {label: _window(x, start) for label, x in _parts({name: held[name]}, device).items()}
        whole = _parts(written, device)
        self.tensors = sample | whole
        self._rows = {
            row: (zlib.crc32(repr((list(parts), at)).encode()), hash_on_device(parts.values(), device))
            for row, (parts, at) in enumerate([(sample, start), (whole, 0)])
            if parts
        }

    def totals(self) -> list[Tensor]:
        return [total for _, total in self._rows.values()]

    def write(self, slot: Tensor) -> None:
        for row, (key, total) in self._rows.items():
            # A change to any word reaches the high half of the hash.
            both = (total >> 32 << 32) + key
            digits = ((both >> torch.arange(0, 64, 4, device=both.device)) & 15).to(slot.dtype)
            torch.cat([digits.new_ones(1), digits, digits * digits], out=slot[row * _ROW :][:_ROW])


def modules_agree(sums: Sequence[float]) -> bool:
    """The verdict, from the summed slot."""
    return _row_agrees(sums[:_ROW]) and _row_agrees(sums[_ROW:])


def _parts(tensors: Mapping[str, Tensor], device: torch.device) -> dict[str, Tensor]:
    """The plain tensors that hold the values, in the order of their names. An offloaded tensor has none."""
    parts = {name + suffix: x for name in sorted(tensors) for suffix, x in plain_parts(tensors[name]).items()}
    return {name: x for name, x in parts.items() if not x.is_meta or device.type == "meta"}


def _window(values: Tensor, start: int) -> Tensor:
    if values.numel() <= _WINDOW or not values.is_contiguous():
        return values
    return values.view(-1)[start % values.numel() :][:_WINDOW]


def _row_agrees(sums: Sequence[float]) -> bool:
    senders, totals, squares = sums[0], sums[1 : 1 + 2 * _DIGITS], sums[1 + 2 * _DIGITS :]
    if senders < 2:
        return True
    is_equal = [total * total == senders * square for total, square in zip(totals, squares, strict=True)]
    return not all(is_equal[:_DIGITS]) or all(is_equal[_DIGITS:])
