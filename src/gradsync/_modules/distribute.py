"""Sharding a tree or a module over the ranks, and making it whole again."""

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NoReturn, TypeVar

import torch
from torch import Tensor, nn

from gradsync._collectives.distribute import check_on_mesh, choose_mesh, cut, distribute_tree
from gradsync._collectives.shards import gather_tree
from gradsync._errors import UsageError
from gradsync._modules.initialize import initialize, unfilled_like
from gradsync._torch.modules import is_fully_sharded
from gradsync._transport.world import Group, own_device
from gradsync._tree.blocks import Blocks, choose_blocks, mark_blocks
from gradsync._tree.distributed import is_distributed, placement_of
from gradsync._tree.leaves import common_device, is_inexact, reject_hidden_tensors
from gradsync._tree.replacing import all_tensors, replace_tensors, successor
from gradsync._tree.structure import flatten

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

_T = TypeVar("_T")


def distribute(
    tree: _T,
    *,
    blocks: Blocks = None,
    init: Callable[[nn.Module], object] | None = None,
    group: Group = None,
    mesh: "DeviceMesh | None" = None,
) -> _T:
    """Shard parameters over the ranks, so that each holds 1/N of them, their gradients and optimizer state.

    Every floating leaf is cut along dimension 0 into a `DTensor`, and a 0-d leaf is replicated. A transform
    gathers such leaves for `fn`, a module's a block at a time, and returns their gradients sharded alike.

    A module that was built on the meta device moves to `world.device`, where a rank gets only its shards.
    Using one of its tensors is an error until `init` or `gs.load` has filled it.

    Args:
        tree: A pytree, the same on every rank. Or a module, whose parameters, frozen ones too, are replaced
            with sharded ones; make its optimizer afterwards.
        blocks: The submodules that are gathered one at a time: classes, or a predicate on a submodule, or
            `()` for none. By default they are the children of each outermost `ModuleList` or `Sequential`.
        init: Fills one submodule, whose tensors are whole during the call. On any number of ranks the result
            is that of `module.apply(init)` in one process, with rank 0's random numbers.
        group: The ranks to shard over; by default the whole job.
        mesh: A `DeviceMesh`, in place of `group`. A 2-D one replicates over its first dimension, and shards
            over its second.

    Returns:
        A new tree, or the module itself.

    Example:
        ```python
        gs.init()
        with torch.device("meta"):
            model = torch.nn.Linear(3, 4)
        gs.distribute(model, init=lambda layer: layer.reset_parameters())
        assert gs.replicate(model).weight.abs().max() < 1
        ```
    """
    if not isinstance(tree, nn.Module):
        if blocks is not None or init is not None:
            raise UsageError(
                f"`blocks` and `init` are for a module, but gs.distribute got a {type(tree).__name__}."
            )
        result: _T = distribute_tree(tree, group, mesh)
        return result
    if init is not None and not callable(init):
        raise UsageError(f"init is {init!r}. Pass a function that fills the submodule that it is given.")
    _check_not_fully_sharded(tree, "gs.distribute")
    chosen_blocks = choose_blocks(tree, blocks)
    device = _device_for(tree, mesh)
    mesh = choose_mesh(group, mesh, device.type)
    _shard(tree, mesh, device)
    mark_blocks(tree, chosen_blocks)
    if init is not None:
        initialize(tree, init, mesh, device)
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
    _check_not_fully_sharded(tree, "gs.replicate")
    _make_whole(tree, dict(tree.named_parameters()), "gs.replicate")
    mark_blocks(tree, [])
    return tree


def replicate_frozen(module: nn.Module, call: str) -> None:
    """Make the frozen parameters whole. `apply` reads them from the module, on one rank as well as on all."""
    _make_whole(module, {name: x for name, x in module.named_parameters() if not x.requires_grad}, call)


def _make_whole(module: nn.Module, parameters: Mapping[str, Tensor], call: str) -> None:
    if chosen := {name: x for name, x in parameters.items() if is_distributed(x)}:
        _check_no_grads(chosen, call)
        _replace(module, chosen, gather_tree(chosen, call, copy=True), call)


def _device_for(module: nn.Module, mesh: "DeviceMesh | None") -> torch.device:
    """Where the shards go: where the parameters are, or this rank's device if some are on the meta device."""
    devices = [(name, x.device) for name, x in module.named_parameters() if is_inexact(x)]
    if devices and not any(device.type == "meta" for _, device in devices):
        return common_device(devices, "the module given to gs.distribute") or own_device()
    device = own_device()
    kind = getattr(mesh, "device_type", device.type)
    return device if kind == device.type else torch.empty(0, device=kind).device


def _shard(module: nn.Module, mesh: "DeviceMesh", device: torch.device) -> None:
    """Cut the floating parameters that are not on `mesh` yet, and bring all else from the meta device."""
    call = "gs.distribute"
    if lazy := [name for name, x in module.named_parameters() if nn.parameter.is_lazy(x)]:
        raise UsageError(f"{call} got {lazy[0]!r}, which is lazy and has no shape yet. Call the model first.")
    tensors = all_tensors(module)
    empty = {name: x for name, x in tensors.items() if x.is_meta and device.type != "meta"}
    floating = {name: x for name, x in module.named_parameters() if is_inexact(x) and name not in empty}
    uncut = {name: x for name, x in floating.items() if not _is_on(x, mesh)}
    _check_no_grads(uncut, call)
    whole = gather_tree(uncut, call)
    # Rows of different models would make a new one, and nothing could tell.
    shapes = {name: f"{x.dtype}{list(x.shape)} on the meta device" for name, x in empty.items()}
    check_on_mesh(shapes | whole if device.type != "meta" else {}, mesh)
    values = {name: cut(x.to(device), mesh) for name, x in whole.items()}
    values |= {name: unfilled_like(name, x, mesh, device) for name, x in empty.items()}
    if any(isinstance(x, nn.Parameter) for x in empty.values()):
        values |= {name: x.to(device) for name, x in module.named_buffers() if name not in values}
    _replace(module, {name: tensors[name] for name in values}, values, call)


def _is_on(parameter: Tensor, mesh: "DeviceMesh") -> bool:
    placement = placement_of(parameter)
    return placement is not None and placement == (mesh, parameter.ndim > 0)


def _check_no_grads(chosen: Mapping[str, Tensor], call: str) -> None:
    if pending := [name for name, x in chosen.items() if x.grad is not None]:
        raise UsageError(
            f"{call} got a module with a `.grad` on {pending[0]!r}, which would be lost. Call "
            "`module.zero_grad()` first."
        )


def _replace(
    module: nn.Module, chosen: Mapping[str, Tensor], values: Mapping[str, Tensor], call: str
) -> None:
    """A tensor cannot become a `DTensor` in place, so the module gets new parameters."""
    from gradsync._modules.sharded_parameter import as_sharded_parameter

    replacements = {
        id(old): as_sharded_parameter(successor(old, values[name])) for name, old in chosen.items()
    }
    replace_tensors(module, replacements)
    for old in chosen.values():
        if isinstance(old, nn.Parameter):
            old.__class__ = _retired(type(old), call)


def _check_not_fully_sharded(module: nn.Module, call: str) -> None:
    if any(map(is_fully_sharded, module.modules())):
        raise UsageError(
            f"{call} got a module under `fully_shard`, which gs.distribute replaces. Leave that out."
        )


@functools.cache
def _retired(kind: type, call: str) -> type:
    """A subclass that refuses `.grad`. An optimizer that holds a replaced parameter would train nothing."""

    def refuse(self: Tensor) -> NoReturn:
        raise UsageError(
            f"{call} has replaced this parameter in its module, but an optimizer or other code still holds "
            f"it. Make the optimizer after {call}."
        )

    return type(f"Replaced{kind.__name__}", (kind,), {"__slots__": (), "grad": property(refuse)})
