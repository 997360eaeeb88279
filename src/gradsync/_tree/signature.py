"""Everything about a tree that stays the same from step to step, worked out once."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradsync._tree.distributed import Placement, placement_of
from gradsync._tree.leaves import Spec, common_device, name_leaf, reject_hidden_tensors
from gradsync._tree.structure import Structure, distinct_paths, sorted_positions

_PLAIN = {Tensor, torch.nn.Parameter}


class Signature:
    """A tree's paths and specs. Equal trees share one, so it serves as a cheap cache key.

    `inexact` and `exact` are the positions of the floating or complex tensors, and of the other tensors,
    sorted by path: ranks whose dicts were filled in different orders still pack alike.
    """

    def __init__(self, paths: Sequence[str], specs: Sequence[Spec | None], what: str) -> None:
        self.paths, self.what = tuple(paths), what
        self.specs = {index: spec for index, spec in enumerate(specs) if spec is not None}
        tensors = [index for index in sorted_positions(self.paths) if index in self.specs]
        self.inexact = [index for index in tensors if self.specs[index].is_inexact]
        self.exact = [index for index in tensors if not self.specs[index].is_inexact]

    @functools.cached_property
    def grad_specs(self) -> list[Spec | None]:
        """The spec of each leaf's gradient; `None` where there can be none."""
        specs = map(self.specs.get, range(len(self.paths)))
        return [spec if spec and spec.is_inexact else None for spec in specs]

    @functools.cached_property
    def input_specs(self) -> list[Spec]:
        """The specs of the inexact leaves, which a transform calls its inputs."""
        return [self.specs[index] for index in self.inexact]

    @functools.cached_property
    def input_paths(self) -> list[str]:
        return [self.paths[index] for index in self.inexact]

    @functools.cached_property
    def input_positions(self) -> list[int]:
        """The position of each leaf among the inputs; -1 for one that is not an input."""
        positions = {index: position for position, index in enumerate(self.inexact)}
        return [positions.get(index, -1) for index in range(len(self.paths))]

    @functools.cached_property
    def is_distributed(self) -> bool:
        return any(spec.placement for spec in self.specs.values())

    @functools.cached_property
    def names(self) -> list[str]:
        """How messages refer to each of the inexact leaves."""
        return [self.name(index) for index in self.inexact]

    @functools.cached_property
    def device(self) -> torch.device | None:
        """The one device of the inexact leaves."""
        return common_device(((self.paths[i], self.specs[i].device) for i in self.inexact), self.what)

    def name(self, index: int) -> str:
        return repr(self.paths[index]) if self.paths[index] else self.what

    def describe(self, indices: Sequence[int]) -> dict[str, str]:
        return {self.name(index): str(self.specs[index]) for index in indices}


def signature_of(leaves: Sequence[Any], structure: Structure, what: str) -> Signature:
    """The signature of a flattened tree, which messages call `what`."""
    traits = [(x.shape, x.stride(), x.dtype, x.device) if isinstance(x, Tensor) else None for x in leaves]
    if None in traits:
        reject_hidden_tensors(leaves, structure, what)
    placed = []
    if not _PLAIN.issuperset(map(type, leaves)):
        for index, (leaf, path) in enumerate(zip(leaves, structure.paths, strict=True)):
            if placement := placement_of(leaf, name_leaf(path, what)):
                # Meshes over different process groups may compare equal, so the id tells them apart.
                placed.append((index, placement, id(placement.mesh)))
    return _signature(structure, tuple(traits), tuple(placed), what)


@functools.lru_cache(maxsize=128)
def _signature(
    structure: Structure, traits: tuple[Any, ...], placed: tuple[tuple[int, Placement, int], ...], what: str
) -> Signature:
    by_trait = {trait: _spec(*trait) for trait in set(traits) if trait}
    specs = [by_trait.get(trait) for trait in traits]
    for index, placement, _ in placed:
        shape, _, dtype, device = traits[index]
        row_major = torch.empty(shape, device="meta").stride()
        specs[index] = Spec(tuple(shape), row_major, dtype, device, placement)
    return Signature(distinct_paths(structure, what), specs, what)


def _spec(shape: torch.Size, strides: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Spec:
    return Spec.of(torch.empty_strided(shape, strides, dtype=dtype, device="meta"))._replace(device=device)
