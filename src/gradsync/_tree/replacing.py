"""Putting other tensors into a module for good, wherever it holds the old ones."""

from collections.abc import Iterator, Mapping

from torch import Tensor, nn

from gradsync._torch.autograd import tensor_hooks
from gradsync._tree.structure import join


def _own_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """The parameters, buffers and tensor attributes of `module` itself, without those of its submodules."""
    yield from module.named_parameters(recurse=False, remove_duplicate=False)
    yield from module.named_buffers(recurse=False, remove_duplicate=False)
    yield from ((name, x) for name, x in vars(module).items() if isinstance(x, Tensor))


def all_tensors(module: nn.Module) -> dict[str, Tensor]:
    """The parameters, buffers and tensor attributes of every submodule, by name, a tied one once."""
    found: dict[int, tuple[str, Tensor]] = {}
    for prefix, sub in module.named_modules():
        for name, x in _own_tensors(sub):
            found.setdefault(id(x), (join(prefix, name), x))
    return dict(found.values())


def replace_tensors(module: nn.Module, replacements: Mapping[int, Tensor]) -> None:
    """`replacements` has the new tensors by the ids of the old. Tied tensors stay tied."""
    for sub in module.modules():
        for name, old in list(_own_tensors(sub)):
            if id(old) in replacements:
                setattr(sub, name, replacements[id(old)])


def successor(old: Tensor, value: Tensor) -> Tensor:
    """`value`, ready to take the place of `old`. A parameter hands on its hooks and attributes."""
    if not isinstance(old, nn.Parameter):
        return value
    new = nn.Parameter(value, old.requires_grad)
    vars(new).update({key: item for key, item in vars(old).items() if not key.startswith("_")})
    for hook in tensor_hooks(old) if old.requires_grad else ():
        new.register_hook(hook)
    return new
