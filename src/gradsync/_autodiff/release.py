"""Letting results out of a transform."""

from gradsync._torch.func import without_dead_wrappers
from gradsync._tree.objects import map_deep
from gradsync._tree.structure import Tree


def release(tree: Tree) -> Tree:
    """`tree` with no graph and no `torch.func` wrapper, even inside a dataclass or a cache."""
    return None if tree is None else map_deep(lambda x: without_dead_wrappers(x).detach(), tree)
