"""Trees that have modules among their nodes.

In the parameters of a transform or an optimizer, a module stands for the dict of its trainable
`named_parameters()`. Gradients, masks and optimizer state all have that dict in the module's place.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from gradsync._torch.modules import named_tensors
from gradsync._tree.structure import Structure, Tree, flatten


class PassedModule(NamedTuple):
    """A module in a tree, with its tensors as they were when the tree was read."""

    path: str
    module: nn.Module
    parameters: dict[str, Tensor]
    """All of them, frozen ones too."""
    buffers: dict[str, Tensor]


class Parameters(NamedTuple):
    """A flattened tree of parameters, in which each module has become its trainable parameters."""

    leaves: list[Any]
    structure: Structure
    """The structure of the gradient."""
    modules: list[PassedModule]
    owned: frozenset[int]
    """The positions of the leaves that are a module's own."""
    given: Structure
    """The structure of the tree as it was given, in which a module is one leaf."""
    nodes: Sequence[nn.Module | int]
    """For each leaf of `given`: the module, or else its position in `leaves`."""

    def rebuild(self, leaves: Sequence[Any]) -> Tree:
        """The tree as it was given, with its very modules, and with `leaves` in place of its other leaves."""
        if not self.modules:
            return self.given.unflatten(leaves)
        return self.given.unflatten([leaves[node] if isinstance(node, int) else node for node in self.nodes])


def flatten_parameters(tree: Tree) -> Parameters:
    """Read `tree`. A parameter that several of its modules share is listed under the first of them."""
    outer, given = flatten(tree)
    modules = modules_among(outer, given)
    if not modules:
        return Parameters(outer, given, [], frozenset(), given, ())
    passed, seen = iter(modules), set[int]()
    expanded: list[Any] = []
    nodes: list[nn.Module | int] = []
    owned: list[int] = []
    position = 0
    for leaf in outer:
        if isinstance(leaf, nn.Module):
            named = next(passed).parameters.items()
            trainable = {name: x for name, x in named if x.requires_grad and id(x) not in seen}
            seen.update(map(id, trainable.values()))
            expanded.append(trainable)
            nodes.append(leaf)
            owned += range(position, position + len(trainable))
            position += len(trainable)
        else:
            expanded.append(leaf)
            nodes.append(position)
            position += 1
    leaves, structure = flatten(given.unflatten(expanded))
    return Parameters(leaves, structure, modules, frozenset(owned), given, nodes)


def modules_among(leaves: Sequence[Any], structure: Structure) -> list[PassedModule]:
    """The modules among the leaves of a flattened tree."""
    if not any(issubclass(kind, nn.Module) for kind in set(map(type, leaves))):
        return []
    pairs = zip(structure.paths, leaves, strict=True)
    return [PassedModule(path, x, *named_tensors(x)) for path, x in pairs if isinstance(x, nn.Module)]
