"""The stamp at the end of every buffer, which shows whether the ranks are still running one program.

A stamp is a row of bytes that should be the same on every rank, so its sum must be `size` times this rank's.
"""

import struct
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradsync._tree.leaves import memory_order
from gradsync._tree.scalars import is_free_to_read, vector

_SAMPLES = 3  # Replicated leaves checked on each step.
_WINDOW = 8192  # Elements checked in each of them.
_ON_HOST, _ON_DEVICE = 7, 16 * (_SAMPLES + 2)  # One more sum for a mask, and one for the constants.
SIZE = _ON_HOST + _ON_DEVICE
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.int64}
_SQUARES = bytes(byte * byte % 251 for byte in range(256))
_MULTIPLIER = 0x2545F4914F6CDD1D


class ReplicatedValues(NamedTuple):
    """What the caller holds to be the same on every rank, beyond the layout."""

    options: Mapping[str, str] = {}
    constants: Mapping[str, Tensor] = {}
    """Options that are 0-d tensors."""
    names: Sequence[str] = ()
    replicas: Sequence[Tensor] = ()
    masks: Mapping[str, Tensor] = {}
    """Options that are tensors of any size. Like the replicas, they are sampled in turn."""

    def fingerprints(self) -> dict[str, dict[str, str]]:
        """A hash of all of each replica and mask, as parts of a report. This waits for the device."""
        return {
            "replicas": dict(zip(self.names, map(fingerprint, self.replicas), strict=True)),
            "masks": {name: f"hash {fingerprint(mask)}" for name, mask in self.masks.items()},
        }


def fingerprint(tensor: Tensor) -> str:
    """A hash of a tensor's bits, in their logical order."""
    data = bytearray(tensor.numel() * tensor.element_size())
    if data:
        torch.frombuffer(data, dtype=tensor.dtype).view(tensor.shape).copy_(tensor.detach().to_dense())
    return f"{zlib.crc32(data):08x}"


class StepChecksum:
    """One call's stamp: written before the all-reduce, and checked once the sum has reached the host."""

    def __init__(
        self, call: int, failures: int, claims: ReplicatedValues, visit: int, device: torch.device
    ) -> None:
        self.call, self._failures, self._options = call, failures, claims.options
        options = zlib.crc32(repr((sorted(claims.options.items()), list(claims.constants))).encode())
        # The leading 1 shows a rank that sent zeros because it wanted another exchange.
        self.numbers = [1, failures % 251, failures**2 % 251, *options.to_bytes(4, "little")]

        self._replicas = _sample(claims.names, claims.replicas, visit, _SAMPLES)
        self._masks = _sample(list(claims.masks), list(claims.masks.values()), visit, 1)
        sums = [*self._replicas.values(), *self._masks.values()]
        self._constants, self._values = list(claims.constants), None
        if claims.constants:
            self._values = vector(list(claims.constants.values()), torch.float64, device)
            halves = self._values.view(torch.int32)
            sums.append((halves * torch.full(halves.shape, _MULTIPLIER, device=device).cumprod(0)).sum())

        # Each byte of the sums travels with its square, so that a rank whose bytes are the average of the
        # others' notices too. A few tiny operators cost a CPU more than the same arithmetic in Python.
        self._sums: Tensor | None = None
        self._own: Tensor | None = None
        if all(map(is_free_to_read, sums)):
            data = struct.pack(f"{len(sums)}q", *(total.tolist() for total in sums))
            self.numbers += data + data.translate(_SQUARES)
        else:
            self._sums = torch.stack([total.to(device, non_blocking=True) for total in sums])
        self.numbers += bytes(SIZE - len(self.numbers))

    def write(self, slot: Tensor) -> None:
        """Complete `slot`, which holds `numbers`."""
        if self._sums is not None:
            data = self._sums.view(torch.uint8).to(slot.dtype)
            torch.cat([data, data * data % 251], out=slot[_ON_HOST : _ON_HOST + 2 * len(data)])
            self._own = slot.clone()

    def receive(self, slot: Tensor, size: int) -> None:
        """Start bringing the summed `slot` to the host."""
        self._expected = [number * size for number in self.numbers] if self._own is None else [0] * SIZE
        self._verdict = HostCopy(slot if self._own is None else torch.sub(slot, self._own, alpha=size))

    def is_ready(self) -> bool:
        return self._verdict.is_ready()

    def holds(self) -> bool:
        return self._verdict.read() == self._expected

    def report(self) -> dict[str, Any]:
        values = [] if self._values is None else [f"tensor({value})" for value in self._values.tolist()]
        return {
            "failures": self._failures,
            "options": {**self._options, **dict(zip(self._constants, values, strict=True))},
            "masks": {name: f"checksum {int(total)}" for name, total in self._masks.items()},
            "replicas": {name: str(int(total)) for name, total in self._replicas.items()},
        }


class HostCopy:
    """A tensor on its way to the host."""

    def __init__(self, tensor: Tensor) -> None:
        self._event = None
        self._copy = tensor
        if not tensor.is_cpu and not tensor.is_meta:
            self._copy = tensor.to("cpu", non_blocking=True)
            self._event = torch.accelerator.current_stream(tensor.device).record_event()

    def is_ready(self) -> bool:
        return self._event is None or bool(self._event.query())

    def read(self) -> list[float]:
        if self._event is not None:
            self._event.synchronize()
        return self._copy.tolist()


def _sample(names: Sequence[str], leaves: Sequence[Tensor], visit: int, size: int) -> dict[str, Tensor]:
    """The checksums of the `size` leaves whose turn it is."""
    count = len(leaves)
    turns = range(visit * size, visit * size + min(count, size))
    return {names[turn % count]: _checksum(leaves[turn % count], turn // count) for turn in turns}


def _checksum(leaf: Tensor, lap: int) -> Tensor:
    """The sum of the bits in one window of `leaf`. The window moves on with each lap over the leaves."""
    leaf = leaf.detach()
    if leaf.layout != torch.strided or leaf.is_conj() or leaf.is_neg():
        leaf = leaf.to_dense().resolve_conj().resolve_neg()
    if not leaf.is_contiguous():
        leaf = leaf.permute(memory_order(leaf.stride())).contiguous()
    size = leaf.numel()
    start = lap % -(-size // _WINDOW) * _WINDOW if size else 0
    window = leaf.as_strided((min(_WINDOW, size - start),), (1,), leaf.storage_offset() + start)
    return window.view(_BITS[leaf.element_size()]).sum()
