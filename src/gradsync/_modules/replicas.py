"""The collectives that take a module as well as a tree."""

from collections.abc import Iterator
from typing import Any, TypeVar

from torch import Tensor, nn

from gradsync._collectives.broadcast import broadcast_tree, check_tree
from gradsync._collectives.sync_grads import average_grads
from gradsync._errors import UsageError
from gradsync._guard.channels import channel_of
from gradsync._transport.world import Group
from gradsync._tree.structure import Tree, flatten, map_leaves

_T = TypeVar("_T")


def broadcast(tree: _T, src: int = 0, *, group: Group = None) -> _T:
    """Rank `src`'s tree, on every rank.

    Args:
        tree: A pytree with the same structure, shapes and dtypes on every rank; leaves that are not tensors
            are pickled. Or a module: all its parameters and buffers, frozen ones too, are filled in place.
        src: The rank to copy from, counted within `group`.
        group: The process group; by default the whole job.

    Returns:
        A new tree, or the module itself.

    Example:
        ```python
        model = gs.broadcast(torch.nn.Linear(3, 1))
        seed = gs.broadcast(torch.seed())
        ```
    """
    if isinstance(tree, nn.Module):
        broadcast_tree(_contents(tree), src, channel_of(group), in_place=True)
        return tree
    result: _T = broadcast_tree(tree, src, channel_of(group), in_place=False)
    return result


def check_replicas(tree: Tree, *, group: Group = None) -> None:
    """Raise `gs.ReplicaError`, naming the leaves and ranks, unless every rank holds the same bits.

    Every step already checks a small sample of the parameters. This hashes all of them, on the host.

    Args:
        tree: A pytree or a module, or a pytree with modules in it.
        group: The process group; by default the whole job.

    Example:
        ```python
        gs.check_replicas(gs.broadcast(torch.nn.Linear(3, 1)))
        ```
    """
    check_tree(map_leaves(_contents, tree), channel_of(group))


def sync_grads(module: nn.Module | Tree, *, group: Group = None) -> None:
    """Average every `.grad` over the ranks in one all-reduce, after any number of `backward()` calls.

    A `.grad` that is `None` on all ranks stays `None`; one that is `None` on some counts as zero there.

    Args:
        module: A module, its `parameters()`, or a pytree of modules and parameters.
        group: The process group; by default the whole job.

    Example:
        ```python
        model = gs.broadcast(torch.nn.Linear(3, 1))
        model(torch.ones(3)).sum().backward()
        model.weight.square().sum().backward()
        gs.sync_grads(model)
        ```
    """
    parameters = map_leaves(_trainable, list(module) if isinstance(module, Iterator) else module)
    if not any(isinstance(leaf, Tensor) for leaf in flatten(parameters)[0]):
        raise UsageError(
            f"gs.sync_grads got a {type(module).__name__} with no parameter that requires grad. Pass the "
            "module, or a list of parameters. To average a tree of gradients, use `gs.all_mean`."
        )
    average_grads(parameters, channel_of(group))


def _contents(leaf: Any) -> Tree:
    return dict([*leaf.named_parameters(), *leaf.named_buffers()]) if isinstance(leaf, nn.Module) else leaf


def _trainable(leaf: Any) -> Tree:
    if isinstance(leaf, nn.Module):
        return {name: x for name, x in leaf.named_parameters() if x.requires_grad}
    return None if isinstance(leaf, Tensor) and not leaf.requires_grad else leaf
