"""Where a module keeps its tensors."""

from typing import Any

from torch import Tensor, nn

PARAMETERS, BUFFERS, SUBMODULES = "_parameters", "_buffers", "_modules"
"""The entries of a module's `__dict__` in which it looks up its own parameters, buffers and submodules."""


def derived_attributes(module: nn.Module) -> list[str]:
    """The plain attributes that torch derives from a module's parameters at the start of each forward."""
    if isinstance(module, nn.RNNBase):
        return ["_flat_weights", "_flat_weight_refs"]
    hooks = module._forward_pre_hooks.values()  # The older spectral_norm and weight_norm, and pruning.
    names = [getattr(hook, "name", None) or getattr(hook, "_tensor_name", None) for hook in hooks]
    return [name for name in names if isinstance(name, str) and name in vars(module)]


def only_records_statistics(module: nn.Module) -> bool:
    """Whether `module` is one of torch's norms, whose output never depends on what they write."""
    return isinstance(module, nn.modules.batchnorm._NormBase)


def is_fully_sharded(module: nn.Module) -> bool:
    """Whether `fully_shard`, or the older FullyShardedDataParallel, manages `module`."""
    return hasattr(type(module), "_get_fsdp_state") or "_fsdp_wrapped_module" in vars(module)[SUBMODULES]


def point_shard(parameter: Any, shard: Tensor) -> None:
    """Give a `DTensor` another local shard. Assigning to its `.data` would keep the old one."""
    parameter._local_tensor = shard
