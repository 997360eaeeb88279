"""What the calls of `apply` in one run of a function leave for its transform."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from gradsync._torch.autograd import tensor_hooks
from gradsync._torch.func import is_tracked


class ModuleRun(NamedTuple):
    """A module that ran on a tree."""

    module: nn.Module
    params: Mapping[str, Tensor]
    """The leaves that stood in for its parameters."""
    own: Mapping[str, Tensor]
    """The module's own parameters."""
    constants: Mapping[str, Tensor]
    """The module's own tensors that it computed with: frozen parameters, and buffers that are not state."""


class ModuleCalls:
    """The calls of `apply` within one scope."""

    def __init__(self) -> None:
        self.runs: list[ModuleRun] = []
        self.changed_buffers: dict[nn.Module, set[str]] = {}
        """The buffers for which `apply` has returned changed state, and that the module still has."""
        self.before_first_call: Callable[[nn.Module], None] | None = None
        """It gets each module before `forward` can change it."""
        self._hooked: dict[tuple[int, int], Tensor] = {}

    def replaced(self) -> list[tuple[str, Tensor]]:
        """The modules' own parameters for which tracked leaves stood in, under each of their names."""
        found: list[tuple[str, Tensor]] = []
        for module, params, own, _ in self.runs:
            replaced = {
                id(own[name]): own[name] for name, x in params.items() if name in own and is_tracked(x)
            }
            named = module.named_parameters(remove_duplicate=False)
            names = {**own, **{name: x for name, x in named if id(x) in replaced}}
            found += [(name, x) for name, x in names.items() if id(x) in replaced]
        return found

    def copy_hooks(self, parameter: Tensor, leaf: Tensor) -> list[Any]:
        """Put the hooks of `parameter` on the leaf that stands in for it, once. Returns their handles."""
        hooks = [hook for hook in tensor_hooks(parameter) if (id(leaf), id(hook)) not in self._hooked]
        self._hooked.update({(id(leaf), id(hook)): leaf for hook in hooks})  # The value keeps the id in use.
        return [leaf.register_hook(hook) for hook in hooks]
