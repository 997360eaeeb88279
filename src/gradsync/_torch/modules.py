"""Where a module keeps its tensors."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn

PARAMETERS, BUFFERS, SUBMODULES = "_parameters", "_buffers", "_modules"
"""The entries of a module's `__dict__` in which it looks up its own parameters, buffers and submodules."""


def named_tensors(module: nn.Module) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The dicts of `named_parameters()` and `named_buffers()`, in half the time that those take."""
    parameters: dict[int, tuple[str, Tensor]] = {}
    buffers: dict[int, tuple[str, Tensor]] = {}
    seen, todo = set[int](), [("", module)]
    while todo:
        prefix, sub = todo.pop()
        if id(sub) in seen:
            continue
        seen.add(id(sub))
        for name, parameter in sub._parameters.items():
            if parameter is not None:
                parameters.setdefault(id(parameter), (prefix + name, parameter))
        for name, buffer in sub._buffers.items():
            if buffer is not None:
                buffers.setdefault(id(buffer), (prefix + name, buffer))
        if sub._modules:
            todo += [(f"{prefix}{name}.", x) for name, x in reversed(sub._modules.items()) if x is not None]
    return dict(parameters.values()), dict(buffers.values())


def derived_attributes(module: nn.Module) -> list[str]:
    """The plain attributes that torch derives from a module's parameters at the start of each forward."""
    if isinstance(module, nn.RNNBase):
        return ["_flat_weights", "_flat_weight_refs"]
    hooks = module._forward_pre_hooks.values()  # The older spectral_norm and weight_norm, and pruning.
    names = [getattr(hook, "name", None) or getattr(hook, "_tensor_name", None) for hook in hooks]
    return [name for name in names if isinstance(name, str) and name in vars(module)]


def is_compiled(module: nn.Module) -> bool:
    """Whether `module` came from `torch.compile`, or had its own `compile` method called."""
    return "_orig_mod" in vars(module)[SUBMODULES] or module._compiled_call_impl is not None


@contextlib.contextmanager
def posing_as_parameters(tensors: Iterable[Any]) -> Iterator[None]:
    """Have `tensors` pass `isinstance(x, nn.Parameter)`, on which a forward pass may branch."""
    flagged = [x for x in tensors if type(x) is Tensor and "_is_param" not in x.__dict__]
    try:
        for x in flagged:
            x.__dict__["_is_param"] = True
        yield
    finally:
        for x in flagged:
            x.__dict__.pop("_is_param", None)


def flag_as_parameter(x: Tensor) -> Tensor:
    """`x`, which from now on passes `isinstance(x, nn.Parameter)`."""
    x.__dict__["_is_param"] = True
    return x


def flagged_aliases(tensors: list[Tensor]) -> list[Tensor]:
    """`posing_as_parameters` as a node of a graph. Dynamo reads a tensor's class only where it is made."""
    return [flag_as_parameter(x.view_as(x)) for x in tensors]


def only_records_statistics(module: nn.Module) -> bool:
    """Whether `module` is one of torch's norms, whose output never depends on what they write."""
    return isinstance(module, nn.modules.batchnorm._NormBase)


def is_fully_sharded(module: nn.Module) -> bool:
    """Whether `fully_shard`, or the older FullyShardedDataParallel, manages `module`."""
    return hasattr(type(module), "_get_fsdp_state") or "_fsdp_wrapped_module" in vars(module)[SUBMODULES]


def point_shard(parameter: Any, shard: Tensor) -> None:
    """Give a `DTensor` another local shard. Assigning to its `.data` would keep the old one."""
    parameter._local_tensor = shard
