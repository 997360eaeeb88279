"""What a leaf may be, and what describes one."""

import dataclasses
import numbers
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor, nn

from gradsync._errors import UsageError
from gradsync._tree.distributed import Placement, placement_of
from gradsync._tree.objects import holds_tensors
from gradsync._tree.structure import Structure


class Spec(NamedTuple):
    """All that matters about a tensor except its values. The shape is global, and the strides are dense."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    placement: Placement | None = None

    @staticmethod
    def of(tensor: Tensor) -> "Spec":
        """The spec of a gradient for `tensor`: its own strides, unless they overlap or leave gaps."""
        placement = placement_of(tensor)
        if tensor.layout != torch.strided or placement:
            dense = torch.empty(tensor.shape, device="meta")
        else:
            dense = tensor if tensor.is_contiguous() else torch.empty_like(tensor, device="meta")
        return Spec(tuple(tensor.shape), dense.stride(), tensor.dtype, tensor.device, placement)

    @property
    def is_inexact(self) -> bool:
        return self.dtype.is_floating_point or self.dtype.is_complex

    @property
    def local(self) -> "Spec":
        """The spec of this rank's part, as a plain tensor."""
        if self.placement is None or not self.placement.is_sharded:
            return self._replace(placement=None)
        rows = len(self.placement.local_rows(self.shape[0]))
        return self._replace(shape=(rows, *self.shape[1:]), placement=None)

    def wrap(self, local: Tensor) -> Tensor:
        """The leaf of this spec of which `local` is this rank's part."""
        return local if self.placement is None else self.placement.wrap(local, self.shape)

    def empty(self) -> Tensor:
        """Uninitialised memory for this rank's part, as a plain tensor."""
        shape, strides, dtype, device, _ = self.local
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    def zeros(self) -> Tensor:
        return self.wrap(self.empty().zero_())

    def __str__(self) -> str:
        """`float32[3, 2]`, with the order of the dimensions in memory where it is not the usual one."""
        text = f"{str(self.dtype).removeprefix('torch.')}{list(self.shape)}"
        if self.placement is not None:
            return f"{text} in {self.placement.shards} shards on a mesh of {list(self.placement.mesh.shape)}"
        order = [dim for dim in memory_order(self.strides) if self.shape[dim] > 1]
        return text if order == sorted(order) or 0 in self.shape else f"{text} stored in the order {order}"


def memory_order(strides: Sequence[int]) -> list[int]:
    """The dimensions, outermost in memory first."""
    return sorted(range(len(strides)), key=lambda dim: -strides[dim])


def is_inexact(leaf: Any) -> TypeGuard[Tensor]:
    """Whether `leaf` is a floating or complex tensor, and so can have a gradient."""
    return isinstance(leaf, Tensor) and (leaf.is_floating_point() or leaf.is_complex())


def widest_real(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    """The real dtype that holds all of `dtypes`: float32 at least."""
    return torch.float64 if {torch.float64, torch.complex128}.intersection(dtypes) else torch.float32


def widened(tensor: Tensor) -> Tensor:
    """`tensor` in single precision at least, so that sums of it do not round early."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def have_same_values(one: Tensor, other: Tensor) -> bool:
    """Whether two tensors have one shape and equal elements, with NaN equal to NaN. This reads the host."""
    return one.shape == other.shape and bool(((one == other) | (one.isnan() & other.isnan())).all())


def name_leaf(path: str, what: str) -> str:
    """How a message refers to the leaf at `path` of the tree called `what`."""
    return f"{path!r} in {what}" if path else what


def reject_hidden_tensors(leaves: Sequence[Any], structure: Structure, what: str) -> None:
    """Raise if a leaf holds tensors that flattening cannot see, since they would be silently left out."""
    for index, leaf in enumerate(leaves):
        if isinstance(leaf, Tensor):
            continue
        if isinstance(leaf, nn.Module):
            fix = "Pass `dict(module.named_parameters())`, or the `params` from `gs.functional(module)`."
        elif dataclasses.is_dataclass(leaf) or hasattr(leaf, "__next__") or holds_tensors(leaf):
            fix = (
                "Use a dict or a NamedTuple, or register the class with "
                '`optree.register_pytree_node(..., namespace="torch")`.'
            )
        else:
            continue
        kind = "module" if isinstance(leaf, nn.Module) else "object"
        raise UsageError(
            f"Found a {type(leaf).__name__} {kind} for {name_leaf(structure.paths[index], what)}, "
            f"where a pytree of tensors belongs. {fix}"
        )


def reject_arrays(leaves: Sequence[Any], structure: Structure, what: str) -> None:
    """Raise if a leaf is another library's array, which would pass through a collective unchanged."""
    for index, leaf in enumerate(leaves):
        if hasattr(leaf, "shape") and not isinstance(leaf, Tensor | numbers.Real):
            where = name_leaf(structure.paths[index], what)
            raise UsageError(f"Found a {type(leaf).__name__} for {where}. Convert it with `torch.as_tensor`.")


def common_device(devices: Iterable[tuple[str, torch.device]], what: str) -> torch.device | None:
    """The one device of the `(path, device)` pairs; `None` if there are no pairs."""
    first: dict[torch.device, str] = {}
    for path, device in devices:
        first.setdefault(device, path)
    if len(first) > 1:
        places = ", ".join(f"{path!r} is on {device}" for device, path in first.items())
        raise UsageError(
            f"The leaves of {what} are on several devices: {places}. They travel in one buffer, "
            "so move them all to one device, such as `world.device`."
        )
    return next(iter(first), None)
