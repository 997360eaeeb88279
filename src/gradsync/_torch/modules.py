"""Where a module keeps its tensors."""

from torch import nn

PARAMETERS, BUFFERS = "_parameters", "_buffers"
"""The entries of a module's `__dict__` in which it looks up its own parameters and buffers."""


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
