"""Scalars: Python numbers where the host has them, and 0-d tensors where only a device does."""

from collections.abc import Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from gradsync._torch.func import func_level

Scalar: TypeAlias = float | Tensor
_NUMBERS = {float, int, bool}


def vector(scalars: Sequence[Scalar], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Python numbers and 0-d tensors as one 1-d tensor. `torch.tensor(..., device=)` would wait for a GPU."""
    numbers, tensors = list(scalars), {}
    if not _NUMBERS.issuperset(map(type, numbers)):
        for index, scalar in enumerate(map(on_host, scalars)):
            if isinstance(scalar, Tensor):
                numbers[index], tensors[index] = 0, scalar
            else:
                numbers[index] = scalar
    result = torch.tensor(numbers, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")
    if device.type != "cpu":
        result = result.to(device, non_blocking=True)
    for index, scalar in tensors.items():
        result[index] = scalar
    return result


def is_free_to_read(tensor: Tensor) -> bool:
    """Whether the host can look at `tensor` without waiting for a device."""
    return tensor.is_cpu


def is_known_zero(scalar: Scalar) -> bool:
    """Whether `scalar` is the Python number 0. A tensor is not read, since that may wait for a device."""
    return not isinstance(scalar, Tensor) and scalar == 0


def on_host(scalar: Scalar) -> Scalar:
    """A 0-d CPU tensor with no graph as a Python number, which is quicker and needs no copy to a device."""
    if type(scalar) is Tensor and is_free_to_read(scalar) and not scalar.requires_grad and not func_level():
        number: float = scalar.tolist()  # type: ignore[assignment]
        return number
    return scalar


def entries(vector: Tensor) -> Sequence[Scalar]:
    """The entries of a 1-d tensor: Python numbers if they are free to read, and otherwise 0-d views."""
    return vector.tolist() if is_free_to_read(vector) else vector.unbind()
