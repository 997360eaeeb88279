"""A nest of losses as one vector, for the rules that are used inside `fn`."""

import functools
import numbers
from collections.abc import Sequence

import torch
from torch import Tensor

from gradsync._errors import UsageError, listing
from gradsync._tree.structure import Tree, path_order
from gradsync.rules._losses import by_name


def stacked(losses: Tree) -> tuple[list[str], Tensor]:
    """The losses' names, sorted, and their values in single precision at least. `None` is 0."""
    given = by_name(losses)
    tensors = [loss for loss in given.values() if isinstance(loss, Tensor)]
    dtype = functools.reduce(torch.promote_types, [tensor.dtype for tensor in tensors], torch.float32)
    devices = sorted((tensor.device for tensor in tensors), key=lambda device: device.type == "cpu")
    like = torch.empty((), dtype=dtype, device=devices[0] if devices else None)
    names = sorted(given, key=path_order)
    if not names:
        raise UsageError(f"Found {losses!r} for the losses. Pass at least one.")
    return names, torch.stack([_scalar(given[name], name, "losses", like) for name in names])


def stacked_like(tree: Tree, what: str, names: Sequence[str], like: Tensor) -> Tensor:
    """The scalars of `tree`, which has one for each loss, in the order of `names`."""
    given = by_name(tree)
    if given.keys() != set(names):
        raise UsageError(
            f"{what} has {listing(given)}, but the losses are {listing(names)}. "
            "Give it one scalar for each loss, in the same nest."
        )
    return torch.stack([_scalar(given[name], name, what, like) for name in names])


def _scalar(value: object, name: str, what: str, like: Tensor) -> Tensor:
    if isinstance(value, Tensor) and value.numel() == 1 and not value.is_complex():
        return value.reshape(()).to(like, non_blocking=value.is_cpu)
    if value is None or isinstance(value, numbers.Real):
        return like.new_full((), 0 if value is None else float(value))
    found = (
        f"a {value.dtype} tensor of shape {list(value.shape)}" if isinstance(value, Tensor) else repr(value)
    )
    raise UsageError(
        f"{name!r} in {what} is {found}. Use one real scalar for each loss, in a dict or a list. "
        "`gs.all_mean(losses)` turns each gs.Mean into one."
    )
