"""The checksum in every exchange, which shows whether the ranks still run one program on one model.

It is a row of bytes that should be the same on every rank, so its sum must be `size` times this rank's:

    | 1 | failed calls | hash of the options | sums | their squares | zeros | the modules' part |

The *sums* are 64-bit sums of the bits in a sample of the replicas, and hashes of the masks, the state and
the constants. Each of their bytes travels with its square, so a rank whose bytes are the others' average
notices too. `module_hash.py` explains the last part.
"""

import math
import struct
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradsync._errors import Quoted, listing
from gradsync._guard.hashes import MULTIPLIER, fingerprint, hash_of_steady, hash_on_device
from gradsync._guard.module_hash import MODULE_HASH_SIZE, ModuleHash, modules_agree
from gradsync._tree.leaves import memory_order
from gradsync._tree.scalars import Scalar, is_free_to_read, vector

_SAMPLES = 3  # Replicated leaves checked on each step.
_WINDOW = 8192  # Elements checked in each of them.
_HEADER = 7
_ROW = _HEADER + 16 * (_SAMPLES + 3)  # The masks, the state and the constants have one sum each.
CHECKSUM_SIZE = _ROW + MODULE_HASH_SIZE
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.int64}
_SQUARES = bytes(byte * byte % 251 for byte in range(256))
_CPU = torch.device("cpu")


class ReplicatedValues(NamedTuple):
    """What the caller holds to be the same on every rank, beyond the layout."""

    options: Mapping[str, str] = {}
    constants: Mapping[str, Tensor] = {}
    """Options that are 0-d tensors, on the CPU or on the device."""
    names: Sequence[str] = ()
    replicas: Sequence[Tensor] = ()
    masks: Mapping[str, Tensor] = {}
    """Options that are tensors of any size."""
    state: Mapping[str, Tensor] = {}
    """Tensors that are hashed in full on every call."""
    held: Mapping[str, Tensor] = {}
    """Modules' tensors, which another rank may not have."""
    written: Mapping[str, Tensor] = {}
    """Modules' tensors that this call has written."""

    def fingerprints(self) -> dict[str, dict[str, str]]:
        """A hash of all of each replica and mask, as parts of a report. This waits for the device."""
        return {
            "replicas": dict(zip(self.names, map(fingerprint, self.replicas), strict=True)),
            "masks": {name: f"hash {fingerprint(mask)}" for name, mask in self.masks.items()},
        }


NOTHING_REPLICATED = ReplicatedValues()


class StepChecksum:
    """One call's checksum: written before the all-reduce, and checked once the sum has reached the host.

    `visit` counts the earlier exchanges with this manifest, and so picks the sample.
    """

    def __init__(
        self, call: int, failures: int, replicated: ReplicatedValues, visit: int, device: torch.device
    ) -> None:
        self.call, self._failures, self._options = call, failures, replicated.options
        self._visit = visit
        self._constants, self._masks = list(replicated.constants), replicated.masks
        options = zlib.crc32(repr((sorted(self._options.items()), self._constants)).encode())
        # The leading 1 shows a rank that sent zeros.
        header = bytes([1, failures % 251, failures**2 % 251]) + options.to_bytes(4, "little")

        self._replicas, sums = _sample(replicated.names, replicated.replicas, visit)
        if self._masks:
            sums.append(hash_of_steady(list(self._masks.values()), visit, device))
        self._state = {name: replicated.state[name] for name in sorted(replicated.state)}
        if self._state:
            sums.append(hash_on_device(self._state.values(), device))
        self._modules, self._written = None, list(replicated.written)
        if replicated.held or replicated.written:
            self._modules = ModuleHash(replicated.held, replicated.written, visit, device)
        self._module_total: HostCopy | None = None
        self._values: list[float] = []
        self._on_device: list[Tensor] = []
        """The bytes of the sums and then the constants' values, if the host may not wait for them."""
        values = _as_float32_pairs(list(replicated.constants.values()), device) if self._constants else None
        if values is not None:
            weights = torch.full(values.shape, MULTIPLIER, device=values.device).cumprod(0)
            sums.append((values.view(torch.int32) * weights).sum())
            self._values = values.tolist() if is_free_to_read(values) else []

        if all(map(is_free_to_read, sums)):  # Tiny operators cost a CPU more than Python's arithmetic.
            self._sums = struct.pack(f"{len(sums)}q", *map(Tensor.tolist, sums))
        else:
            self._sums = b""
            self._on_device = [vector(sums, torch.int64, device).view(torch.uint8)]
            if values is not None and not self._values:
                self._on_device.append(values)
        self._header = header
        self._copy: HostCopy | None = None
        self.numbers = list(self._row())
        """The checksum as far as the host knows it."""

    def write(self, slot: Tensor) -> None:
        """Complete `slot`, which holds `numbers`."""
        if self._on_device:
            data = self._on_device[0].to(slot.dtype)
            torch.cat([data, data * data % 251], out=slot[_HEADER : _HEADER + 2 * len(data)])
        if self._modules is not None:
            self._modules.write(slot[_ROW:])

    def receive(self, slot: Tensor, size: int) -> None:
        """Start bringing the summed `slot` to the host.

        What `report` needs comes along. Read later, it would wait behind a collective that may never end.
        """
        self._size = size
        if self._modules is not None and self._modules.tensors:
            self._module_total = HostCopy(torch.stack(self._modules.totals()))
        self._copy = HostCopy(torch.cat([slot, *self._on_device]) if self._on_device else slot)

    def is_ready(self) -> bool:
        return self._copy is not None and self._copy.is_ready()

    def holds(self) -> bool:
        assert self._copy is not None
        numbers, size = self._copy.read(), self._size
        if self._on_device:
            self._adopt(numbers[CHECKSUM_SIZE:])
        is_equal = numbers[:_ROW] == [byte * size for byte in self._row()[:_ROW]]
        return is_equal and modules_agree(numbers[_ROW:CHECKSUM_SIZE])

    def report(self) -> dict[str, Any]:
        """What went into the checksum, by part and subject. Before `holds`, this waits for the device."""
        if self._on_device:
            self._adopt([number for part in self._on_device for number in part.tolist()])
        sums = struct.unpack(f"{len(self._sums) // 8}q", self._sums)
        values = [
            f"tensor({high + low})" for high, low in zip(self._values[::2], self._values[1::2], strict=True)
        ]
        hashes = iter(sums[len(self._replicas) :])
        masks = _described(self._masks, next(hashes)) if self._masks else {}
        state = _described(self._state, next(hashes)) if self._state else {}
        modules = {}
        if self._modules is not None and self._module_total is not None:
            modules = _described(self._modules.tensors, sum(self._module_total.read()))
        return {
            "state": state,
            "modules": modules,
            "written": self._written,
            "failures": self._failures,
            "visit": self._visit,
            "options": {**self._options, **dict(zip(self._constants, values, strict=True))},
            "masks": {name: f"hash {value}" for name, value in masks.items()},
            "replicas": dict(zip(self._replicas, map(str, sums), strict=False)),
        }

    def _row(self) -> bytes:
        return (self._header + self._sums + self._sums.translate(_SQUARES)).ljust(CHECKSUM_SIZE, b"\0")

    def _adopt(self, numbers: list[float]) -> None:
        """Replace `_on_device` by its `numbers`, which have reached the host."""
        length = len(self._on_device[0])
        self._sums, self._values = bytes(map(int, numbers[:length])), self._values or numbers[length:]
        self._on_device = []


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


def _described(tensors: Mapping[str, Tensor], total: float) -> dict[str, str]:
    """A hash of each of `tensors`. On a device they may have changed since, so only `total` is known."""
    if all(map(is_free_to_read, tensors.values())):
        return {name: fingerprint(x) for name, x in tensors.items()}
    return {f"one of {listing(map(Quoted, sorted(tensors)))}": str(total)}


def _as_float32_pairs(constants: Sequence[Tensor], device: torch.device) -> Tensor:
    """Each constant in float32, and then what that lost of a float64. Some devices have no float64."""
    parts: list[Scalar] = []
    for constant in constants:
        high = constant.detach().float()
        parts += [high, (constant.detach() - high).float() if constant.dtype == torch.float64 else 0.0]
    return vector(parts, torch.float32, _CPU if all(map(is_free_to_read, constants)) else device)


def _sample(names: Sequence[str], leaves: Sequence[Tensor], visit: int) -> tuple[list[str], list[Tensor]]:
    """The names and sums of the leaves whose turn it is."""
    sampled, sums = [], []
    for turn in range(visit * _SAMPLES, visit * _SAMPLES + min(len(leaves), _SAMPLES)):
        rounds, index = divmod(turn, len(leaves))
        sampled.append(names[index])
        sums.append(_sum_of_bits(leaves[index], rounds))
    return sampled, sums


def _sum_of_bits(leaf: Tensor, rounds: int) -> Tensor:
    """The sum of the bits in one window of `leaf`. The window moves on with each round over the leaves."""
    if leaf.layout != torch.strided or leaf.is_complex() or leaf.is_neg():
        leaf = leaf.detach().to_dense().resolve_conj().resolve_neg()
    if not leaf.is_contiguous():
        leaf = leaf.detach().permute(memory_order(leaf.stride())).contiguous()
    size, dtype = leaf.numel(), leaf.dtype
    if size > _WINDOW or dtype.is_complex:  # Only a 1-D complex128 tensor can be viewed as int64.
        start = rounds % max(1, math.ceil(size / _WINDOW)) * _WINDOW
        leaf = leaf.as_strided((min(_WINDOW, size - start),), (1,), leaf.storage_offset() + start)
    return leaf.view(_BITS[dtype.itemsize]).sum()
