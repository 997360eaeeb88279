"""The collectives that take a module as well as a tree."""

from collections.abc import Iterator
from typing import Any, TypeVar

from torch import Tensor, nn

from gradsync._collectives.broadcast import broadcast_tree, check_tree
from gradsync._collectives.sync_grads import average_grads
from gradsync._errors import UsageError
from gradsync._guard.channels import channel_of
from gradsync._torch.modules import named_tensors
from gradsync._transport.world import Group
from gradsync._tree.distributed import is_distributed
from gradsync._tree.modules import modules_among
from gradsync._tree.structure import Tree, flatten, join, map_leaves

_T = TypeVar("_T")


def broadcast(tree: _T, src: int = 0, *, group: Group = None) -> _T:
    """Rank `src`'s tree, on every rank.

    Args:
        tree: A pytree with the same structure, shapes and dtypes on every rank; leaves that are not tensors
            are pickled. A module, alone or in the tree, has all its parameters and buffers filled in place.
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
    leaves, structure = flatten(tree)
    modules = {index: leaf for index, leaf in enumerate(leaves) if isinstance(leaf, nn.Module)}
    if modules:
        contents = {structure.paths[index]: _contents(module) for index, module in modules.items()}
        broadcast_tree(contents, src, channel_of(group), in_place=True)
    others = structure.unflatten([None if index in modules else leaf for index, leaf in enumerate(leaves)])
    result: _T = broadcast_tree(others, src, channel_of(group), in_place=False)
    if modules:
        result = structure.unflatten(
            [modules.get(index, leaf) for index, leaf in enumerate(flatten(result)[0])]
        )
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
    given = list(module) if isinstance(module, Iterator) else module
    parameters = map_leaves(_trainable, given)
    if not any(isinstance(leaf, Tensor) for leaf in flatten(parameters)[0]):
        raise UsageError(
            f"gs.sync_grads got a {type(module).__name__} with no parameter that requires grad. Pass the "
            "module, or a list of parameters. To average a tree of gradients, use `gs.all_mean`."
        )
    frozen = {
        f"the module's {join(passed.path, name)!r}": x
        for passed in modules_among(*flatten(given))
        for name, x in passed.parameters.items()
        if not x.requires_grad and not is_distributed(x)
    }
    average_grads(parameters, frozen, channel_of(group))


def _contents(leaf: Any) -> Tree:
    return dict([*leaf.named_parameters(), *leaf.named_buffers()]) if isinstance(leaf, nn.Module) else leaf


def _trainable(leaf: Any) -> Tree:
    if isinstance(leaf, nn.Module):
        return {name: x for name, x in named_tensors(leaf)[0].items() if x.requires_grad}
    return None if isinstance(leaf, Tensor) and not leaf.requires_grad else leaf
