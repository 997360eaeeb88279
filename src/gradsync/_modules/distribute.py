"""Sharding a tree or a module over the ranks, and making it whole again."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, NoReturn, TypeVar

from torch import Tensor, nn

from gradsync._autodiff.ownership import note_replaced
from gradsync._collectives.distribute import distribute_tree
from gradsync._collectives.shards import gather_tree
from gradsync._errors import UsageError
from gradsync._torch.autograd import tensor_hooks
from gradsync._torch.modules import is_fully_sharded
from gradsync._transport.world import Group
from gradsync._tree.distributed import is_distributed
from gradsync._tree.leaves import reject_hidden_tensors
from gradsync._tree.structure import Tree, flatten

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

_T = TypeVar("_T")


def distribute(tree: _T, *, group: Group = None, mesh: "DeviceMesh | None" = None) -> _T:
    """Shard parameters over the ranks, so that each holds 1/N of them, their gradients and optimizer state.

    Every floating leaf is cut along dimension 0 into a `DTensor`, and a 0-d leaf is replicated. A transform
    gathers such leaves for `fn`, and returns their gradients sharded alike.

    Args:
        tree: A pytree, the same on every rank. Or a module, whose trainable parameters are replaced with
            sharded ones; make its optimizer afterwards.
        group: The ranks to shard over; by default the whole job.
        mesh: A `DeviceMesh`, in place of `group`. A 2-D one replicates over its first dimension, and shards
            over its second.

    Returns:
        A new tree, or the module itself.

    Example:
        ```python
        params, apply = gs.functional(gs.distribute(gs.broadcast(torch.nn.Linear(3, 4))))
        grads = gs.grad(lambda params: apply(params, torch.ones(3)).sum())(params)
        assert grads["bias"].placements == params["bias"].placements
        ```
    """
    if not isinstance(tree, nn.Module):
        result: _T = distribute_tree(tree, group, mesh)
        return result
    trainable = {name: x for name, x in tree.named_parameters() if x.requires_grad}
    _replace(tree, trainable, lambda values: distribute_tree(values, group, mesh), "gs.distribute")
    return tree


def replicate(tree: _T) -> _T:
    """The inverse of `gs.distribute`: whole, plain tensors on every rank. Call it on all ranks.

    Args:
        tree: A pytree, whose other leaves pass through. Or a module, which is changed in place.

    Returns:
        A new tree, or the module itself.

    Example:
        ```python
        params = gs.distribute({"w": torch.arange(5.0)})
        assert gs.replicate(params)["w"].tolist() == [0, 1, 2, 3, 4]
        ```
    """
    if not isinstance(tree, nn.Module):
        reject_hidden_tensors(*flatten(tree), "the tree given to gs.replicate")
        result: _T = gather_tree(tree, "gs.replicate", copy=True)
        return result
    distributed = {name: x for name, x in tree.named_parameters() if is_distributed(x)}
    _replace(tree, distributed, lambda values: gather_tree(values, "gs.replicate", copy=True), "gs.replicate")
    return tree


def _replace(
    module: nn.Module, chosen: dict[str, nn.Parameter], convert: Callable[[Tree], Tree], call: str
) -> None:
    if any(map(is_fully_sharded, module.modules())):
        raise UsageError(
            f"{call} got a module under `fully_shard`, which gs.distribute replaces. Leave that out."
        )
    if pending := [name for name, x in chosen.items() if x.grad is not None]:
        raise UsageError(
            f"{call} got a module with a `.grad` on {pending[0]!r}, which would be lost. Call "
            "`module.zero_grad()` first."
        )
    values = convert(chosen)
    replacements = {id(old): _successor(old, values[name]) for name, old in chosen.items()}
    for sub in module.modules():
        for name, old in list(sub.named_parameters(recurse=False, remove_duplicate=False)):
            if id(old) in replacements:
                setattr(sub, name, replacements[id(old)])
    note_replaced(replacements.values())
    for old in chosen.values():
        old.__class__ = _retired(type(old), call)


def _successor(old: nn.Parameter, value: Tensor) -> nn.Parameter:
    """A tensor cannot become a `DTensor` in place, so a new parameter takes over its hooks and attributes."""
    new = nn.Parameter(value, old.requires_grad)
    vars(new).update({key: item for key, item in vars(old).items() if not key.startswith("_")})
    for hook in tensor_hooks(old):
        new.register_hook(hook)
    return new


@functools.cache
def _retired(kind: type, call: str) -> type:
    """A subclass that refuses `.grad`. An optimizer that holds a replaced parameter would train nothing."""

    def refuse(self: Tensor) -> NoReturn:
        raise UsageError(
            f"{call} has replaced this parameter in its module, but an optimizer or other code still holds "
            f"it. Make the optimizer after {call}."
        )

    return type(f"Replaced{kind.__name__}", (kind,), {"__slots__": (), "grad": property(refuse)})
