"""What the modules that ran in one call of a transform leave for its checks."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from gradsync._torch.autograd import tensor_hooks
from gradsync._torch.func import is_tracked


class ModuleCalls:
    """The calls of `apply` within one scope."""

    def __init__(self) -> None:
        self.trees: list[tuple[nn.Module, Mapping[str, Tensor]]] = []
        """Each module that ran, with the leaves that stood in for its parameters."""
        self.before_first_call: Callable[[nn.Module, list[dict[str, Any]]], None] | None = None
        """It gets each module and the attributes of all its submodules, before `forward` can change them."""
        self.toggled: set[int] = set()
        """The ids of the parameters that a watched run of fn has frozen or unfrozen."""
        self._hooked: dict[tuple[int, int], Tensor] = {}

    def replaced(self) -> list[tuple[str, Tensor]]:
        """The modules' own parameters for which tracked leaves stood in, under each of their names."""
        found: list[tuple[str, Tensor]] = []
        for module, params in self.trees:
            own = dict(module.named_parameters(remove_duplicate=False))
            replaced = {id(own[name]) for name, x in params.items() if name in own and is_tracked(x)}
            found += [(name, x) for name, x in own.items() if id(x) in replaced]
        return found

    def copy_hooks(self, parameter: Tensor, leaf: Tensor) -> list[Any]:
        """Put the hooks of `parameter` on the leaf that stands in for it, once. Returns their handles."""
        hooks = [hook for hook in tensor_hooks(parameter) if (id(leaf), id(hook)) not in self._hooked]
        self._hooked.update({(id(leaf), id(hook)): leaf for hook in hooks})  # The value keeps the id in use.
        return [leaf.register_hook(hook) for hook in hooks]
