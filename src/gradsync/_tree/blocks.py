"""The blocks of a distributed module: the submodules whose parameters are gathered together, when first used.

A block carries a mark, so it stays one in a copy of the module, in a part of it, and under a wrapper.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeAlias

from torch import nn

from gradsync._errors import UsageError
from gradsync._torch.modules import SUBMODULES, named_tensors
from gradsync._tree.structure import join

Blocks: TypeAlias = type[nn.Module] | Iterable[type[nn.Module]] | Callable[[nn.Module], bool] | None
_MARK = "_is_gradsync_block"


def blocks_of(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """The blocks inside `module` with their names, in the order of `named_modules()`.

    None is inside another or is listed twice, and each has a parameter. Two may share a parameter.
    """
    return _outermost(module, lambda parent, child: _MARK in vars(child))


def choose_blocks(module: nn.Module, blocks: Blocks) -> list[nn.Module]:
    """The submodules that the `blocks` argument of `gs.distribute` stands for."""
    if blocks is None:
        found = _outermost(module, lambda parent, child: isinstance(parent, nn.ModuleList | nn.Sequential))
        return [block for _, block in found]
    if callable(blocks) and not isinstance(blocks, type | nn.Module):
        predicate = blocks
        found = _outermost(module, lambda parent, child: predicate(child))
    else:
        classes = tuple(blocks) if isinstance(blocks, tuple | list | set | frozenset) else (blocks,)
        if not all(isinstance(cls, type) and issubclass(cls, nn.Module) for cls in classes):
            raise UsageError(
                "`blocks` takes classes of modules, such as `blocks=DecoderLayer`, or a function that tells "
                f"whether a submodule is a block, or `()` for none. It got {blocks!r:.80}."
            )
        if not classes:
            return []
        found = _outermost(module, lambda parent, child: isinstance(child, classes))
    if not found:
        raise UsageError(
            f"blocks={blocks!r} matches no submodule of the {type(module).__name__} that has parameters. "
            "To gather the whole module at once, pass `blocks=()`."
        )
    return [block for _, block in found]


def mark_blocks(module: nn.Module, blocks: Iterable[nn.Module]) -> None:
    """Make `blocks` the only ones inside `module`."""
    for sub in module.modules():
        if sub is not module:
            vars(sub).pop(_MARK, None)
    for block in blocks:
        vars(block)[_MARK] = True


def _outermost(
    module: nn.Module, is_block: Callable[[nn.Module, nn.Module], bool]
) -> list[tuple[str, nn.Module]]:
    seen = {id(module)}

    def search(prefix: str, parent: nn.Module) -> Iterator[tuple[str, nn.Module]]:
        for name, child in vars(parent)[SUBMODULES].items():
            if child is None or id(child) in seen:
                continue
            seen.add(id(child))
            if not is_block(parent, child):
                yield from search(join(prefix, name), child)
            elif named_tensors(child)[0]:
                yield join(prefix, name), child

    return list(search("", module))
