"""The size of a gradient tree: its norm, whether it is finite, and clipping. None reads on the host."""

import contextlib
import math
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from gradsync._autodiff.tracing import tracing
from gradsync._collectives.shards import sum_over_shards
from gradsync._errors import UsageError
from gradsync._optim import in_graph
from gradsync._step.inlined.program import CannotInline
from gradsync._torch.compiler import is_compiling
from gradsync._torch.dtensor import shards_of
from gradsync._torch.func import func_level
from gradsync._torch.optim import multiply_each, norm_each
from gradsync._tree.distributed import Placement, is_distributed, like, placement_of, sharding_of, whole_of
from gradsync._tree.leaves import is_inexact, name_leaf, reject_hidden_tensors, widened
from gradsync._tree.structure import Structure, Tree, flatten, sorted_positions


def global_norm(tree: Tree) -> Tensor:
    """The Euclidean norm of all floating and complex leaves, taken as one vector.

        norm = sqrt(sum over all entries x of |x|^2)

    Synced gradients are the same on every rank, so their norm needs no communication. Sharded leaves cost
    one all-reduce of a number, so every rank must make the call. The norm is differentiable, and its bits
    do not depend on the order of a dict's keys.

    Args:
        tree: Any pytree. Other leaves, such as `None`, are ignored.

    Returns:
        A 0-d tensor, float32 at least, so that half-precision leaves do not overflow it.

    Example:
        ```python
        grads = {"w": torch.tensor([3.0, 0.0]), "b": torch.tensor(4.0), "unused": None}
        assert gs.global_norm(grads) == 5
        ```
    """
    if in_graph.is_in_graph():
        return in_graph.measure("gs.global_norm", tree)
    if in_graph.is_left_out():
        with contextlib.suppress(CannotInline):
            return cast(Tensor, in_graph.run_alone("gs.global_norm", global_norm, tree))
    return _norm(_batches(*flatten(tree)), "global_norm")


def clip_by_global_norm(grads: Tree, max_norm: float) -> Tree:
    """Scale a tree down, if need be, so that its global norm is at most `max_norm`.

        grads * min(1, max_norm / (global_norm(grads) + 1e-6))

    This is the formula of `torch.nn.utils.clip_grad_norm_`. A tree that is not finite stays not finite.

    Args:
        grads: Any pytree. Leaves that are not floating or complex tensors pass through.
        max_norm: A number, 0 or more.

    Returns:
        A new tree, with the same structure and dtypes.

    Example:
        ```python
        clipped = gs.clip_by_global_norm({"w": torch.tensor([30.0, 40.0])}, 5.0)
        assert torch.allclose(clipped["w"], torch.tensor([3.0, 4.0]))
        ```

    Pascanu et al., "On the difficulty of training recurrent neural networks", 2013, arXiv:1211.5063.
    """
    if in_graph.is_in_graph():
        return in_graph.clip(grads, max_norm)
    if not isinstance(max_norm, numbers.Real) or not float(max_norm) >= 0:
        raise UsageError(f"max_norm is {max_norm!r}. Use a Python number, 0 or more.")
    if in_graph.is_left_out():
        with contextlib.suppress(CannotInline):
            return in_graph.run_alone("gs.clip_by_global_norm", clip_by_global_norm, grads, max_norm)
    return _clipped(grads, max_norm)


def _clipped(grads: Tree, max_norm: float | Tensor) -> Tree:
    leaves, structure = flatten(grads)
    batches = _batches(leaves, structure)
    factor = (max_norm / (_norm(batches, "clip_by_global_norm") + 1e-6)).clamp(max=1)
    for batch in batches:
        for index, scaled in zip(batch.indices, _scaled(batch, factor), strict=True):
            leaves[index] = scaled
    return structure.unflatten(leaves)


def all_finite(tree: Tree) -> Tensor:
    """Whether no floating or complex leaf holds an infinity or a NaN.

    Synced gradients are the same on every rank, so all ranks decide alike. Sharded leaves cost one
    all-reduce of a number, so every rank must make the call.

    Args:
        tree: Any pytree. Other leaves, such as `None`, are ignored.

    Returns:
        A 0-d bool tensor on the leaves' device, for `LossScale.update` and, inverted, an optimizer's `skip`.

    Example:
        ```python
        assert gs.all_finite({"w": torch.tensor([1e38, -1e38]), "unused": None})
        assert not gs.all_finite([torch.ones(2), torch.tensor(float("nan"))])
        ```
    """
    if in_graph.is_in_graph():
        return in_graph.measure("gs.all_finite", tree)
    batches = _batches(*flatten(tree))
    device = _result_device(batches)
    faults: dict[Placement | None, Tensor] = {}
    for batch in batches:
        fault, sharding = _moved(_has_non_finite(batch), device), sharding_of(batch.placement)
        faults[sharding] = faults[sharding] | fault if sharding in faults else fault
    found = torch.zeros((), dtype=torch.bool, device=device)
    for sharding, fault in faults.items():
        found |= fault if sharding is None else sum_over_shards(fault.float(), sharding, "all_finite") > 0
    return ~found


in_graph.FUNCTIONS |= {
    "gs.global_norm": global_norm,
    "gs.clip_by_global_norm": _clipped,
    "gs.all_finite": all_finite,
}


class _Batch(NamedTuple):
    """Leaves that are alike enough for one kernel to take them all."""

    dtype: torch.dtype
    device: torch.device
    is_sparse: bool
    placement: Placement | None
    indices: list[int]
    leaves: list[Tensor]
    is_tracked: bool
    """Whether a derivative may be taken through the leaves, or a compiler is tracing them."""

    def local_values(self) -> list[Tensor]:
        """The numbers that this rank holds, as dense real tensors."""
        return self.as_real(shards_of(self.leaves) if self.placement else self.leaves)

    def as_real(self, tensors: list[Tensor]) -> list[Tensor]:
        if self.is_sparse:
            tensors = [tensor.coalesce().values() for tensor in tensors]
        return [torch.view_as_real(x.resolve_conj()) for x in tensors] if self.dtype.is_complex else tensors


def _batches(leaves: Sequence[Any], structure: Structure) -> list[_Batch]:
    """The floating and complex leaves, by kind. They are in the order of their paths, as sums must be."""
    paths = structure.paths
    order = sorted_positions(paths)
    if set(map(type, leaves)) != {Tensor}:
        reject_hidden_tensors(leaves, structure, "the tree")
        order = tuple(index for index in order if isinstance(leaves[index], Tensor))
    kinds: dict[tuple[object, ...], list[int]] = {}
    for index in order:
        kinds.setdefault(_kind_of(leaves[index]), []).append(index)
    batches = []
    for indices in kinds.values():
        members = [leaves[index] for index in indices]
        if is_inexact(first := members[0]):
            placement = placement_of(first, name_leaf(paths[indices[0]], "the tree"))
            batches.append(
                _Batch(
                    first.dtype,
                    first.device,
                    first.is_sparse,
                    placement,
                    indices,
                    members,
                    _is_tracked(members),
                )
            )
    return batches


def _kind_of(leaf: Any) -> tuple[object, ...]:
    if type(leaf) is not Tensor and is_distributed(leaf):
        return leaf.dtype, leaf.device_mesh, leaf.placements
    return leaf.dtype, leaf.device, leaf.is_sparse


def _is_tracked(tensors: Sequence[Tensor]) -> bool:
    if tracing.is_jitting and is_compiling():  # The compiler fuses no kernel for lists.
        return True
    return func_level() > 0 or (torch.is_grad_enabled() and any(x.requires_grad for x in tensors))


def _norm(batches: Sequence[_Batch], call: str) -> Tensor:
    """The norm of the leaves' norms. torch takes it in that way too, and so gets the same bits."""
    if not batches:
        return torch.zeros((), dtype=torch.float32)
    device = _result_device(batches)
    whole: list[Tensor] = []
    partial: dict[Placement, list[Tensor]] = {}
    for batch in batches:
        dtype = torch.float32 if batch.dtype.to_real().itemsize < 4 else None
        if batch.is_tracked:  # The all-reduce records no graph, so shards are gathered, one leaf at a time.
            leaves = map(whole_of, batch.leaves)
            norms = [torch.linalg.vector_norm(batch.as_real([leaf])[0], dtype=dtype) for leaf in leaves]
            parts = whole
        else:
            norms = norm_each(batch.local_values(), 2, dtype)
            sharding = sharding_of(batch.placement)
            parts = partial.setdefault(sharding, []) if sharding else whole
        parts.append(_moved(torch.stack(norms), device))
    for sharding, parts in partial.items():
        whole.append(sum_over_shards(torch.cat(parts).square().sum(0, keepdim=True), sharding, call).sqrt())
    norm: Tensor = torch.linalg.vector_norm(whole[0] if len(whole) == 1 else torch.cat(whole))
    return norm


def _scaled(batch: _Batch, factor: Tensor) -> list[Tensor]:
    factor = _moved(factor, batch.device)
    if batch.placement and (batch.is_tracked or factor.requires_grad):
        raise UsageError(
            "clip_by_global_norm got distributed leaves in a tree that requires grad, and cannot be "
            "differentiated through them. Detach the tree, or clip inside the transform, where it is whole."
        )
    local = shards_of(batch.leaves) if batch.placement else batch.leaves
    if batch.dtype == factor.dtype and not (batch.is_tracked or batch.is_sparse):
        scaled = multiply_each(local, factor)
    else:  # A factor that is rounded to float16 can underflow, so the product is taken in single precision.
        scaled = [(widened(leaf) * factor).to(batch.dtype) for leaf in local]
    return list(map(like, scaled, batch.leaves)) if batch.placement else scaled


def _has_non_finite(batch: _Batch) -> Tensor:
    values = [value.detach() for value in batch.local_values() if value.numel()]
    if not values:
        return torch.zeros((), dtype=torch.bool, device=batch.device)
    if batch.device.type == "cpu":  # On a CPU the infinity norm is many times slower.
        extremes = [extreme for value in values for extreme in value.aminmax()]
    else:
        extremes = norm_each(values, math.inf)
    return ~torch.stack(extremes).isfinite().all()


def _result_device(batches: Sequence[_Batch]) -> torch.device:
    """An accelerator, if some leaf is on one: a copy from there to the host would wait."""
    return next((batch.device for batch in batches if batch.device.type != "cpu"), torch.device("cpu"))


def _moved(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.to(device, non_blocking=tensor.is_cpu)
