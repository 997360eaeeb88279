"""The size of a gradient tree: its norm, whether it is finite, and clipping. None reads on the host."""

import math
import numbers
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils import clip_grads_with_norm_, get_total_norm

from gradsync._errors import UsageError
from gradsync._torch.foreach import copy_each
from gradsync._torch.func import func_level
from gradsync._tree.leaves import is_inexact, reject_hidden_tensors, widened
from gradsync._tree.structure import Tree, flatten


def global_norm(tree: Tree) -> Tensor:
    """The Euclidean norm of all floating and complex leaves, taken as one vector.

        norm = sqrt(sum over all entries x of |x|^2)

    It is local: synced gradients are the same on every rank, and so is their norm. It is differentiable.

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
    parts = _real_parts(tree)
    if not parts:
        return torch.zeros((), dtype=torch.float32)
    # get_total_norm takes many leaves in one kernel, but it keeps their dtype and records no graph.
    tracked = _tracked(parts)
    together = [part for part in parts if not tracked and part.itemsize >= 4]
    norms = [
        torch.linalg.vector_norm(part, dtype=torch.promote_types(part.dtype, torch.float32))
        for part in parts
        if tracked or part.itemsize < 4
    ]
    if not norms:
        return get_total_norm(together)
    if together:
        norms.append(get_total_norm(together))
    norm: Tensor = torch.linalg.vector_norm(torch.stack([norm.to(parts[0].device) for norm in norms]))
    return norm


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
    if not isinstance(max_norm, numbers.Real) or not float(max_norm) >= 0:
        raise UsageError(f"max_norm is {max_norm!r}. Use a Python number, 0 or more.")
    norm = global_norm(grads)
    leaves, structure = flatten(grads)
    clipped = iter(_clipped(list(filter(is_inexact, leaves)), norm, max_norm))
    return structure.unflatten([next(clipped) if is_inexact(leaf) else leaf for leaf in leaves])


def all_finite(tree: Tree) -> Tensor:
    """Whether no floating or complex leaf holds an infinity or a NaN.

    It is local: synced gradients are the same on every rank, so all ranks decide alike.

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
    parts = _real_parts(tree)
    if parts and all(part.is_cpu for part in parts):  # There, the infinity norm is many times slower.
        return torch.stack([end for part in parts for end in part.detach().aminmax()]).isfinite().all()
    return get_total_norm(parts, math.inf).isfinite()


def _real_parts(tree: Tree) -> list[Tensor]:
    """The numbers in `tree`, as dense real tensors, none of them empty."""
    leaves, structure = flatten(tree)
    reject_hidden_tensors(leaves, structure, "the tree")
    dense = (leaf.coalesce().values() if leaf.is_sparse else leaf for leaf in leaves if is_inexact(leaf))
    return [torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in dense if x.numel()]


def _tracked(tensors: Sequence[Tensor]) -> bool:
    """Whether a derivative may be taken through `tensors`."""
    return func_level() > 0 or (torch.is_grad_enabled() and any(x.requires_grad for x in tensors))


def _clipped(grads: list[Tensor], norm: Tensor, max_norm: float) -> list[Tensor]:
    # A factor that is rounded to float16 can underflow, so such leaves are widened one by one.
    if norm.is_cpu or _tracked(grads) or any(grad.dtype == torch.float16 or grad.is_sparse for grad in grads):
        factor = (max_norm / (norm + 1e-6)).clamp(max=1)
        return [(widened(grad) * factor.to(grad.device)).to(grad.dtype) for grad in grads]
    copies, holders = [torch.empty_like(grad) for grad in grads], [grad.detach() for grad in grads]
    copy_each(copies, grads)
    for holder, copy in zip(holders, copies, strict=True):
        holder.grad = copy
    clip_grads_with_norm_(holders, max_norm, norm)  # One kernel for many leaves, where each launch counts.
    return copies
