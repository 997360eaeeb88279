"""Leaving the results of a call in the memory of its donated arguments, so that their addresses stay."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradsync._optim.aliasing import overlapping
from gradsync._torch.compiler import mark_static_address
from gradsync._torch.foreach import copy_each
from gradsync._tree.structure import Tree, flatten


def keep_addresses(donated: Sequence[Tree]) -> None:
    """Let a CUDA graph read and write the donated tensors where they are."""
    for leaf in flatten(list(donated))[0]:
        if type(leaf) is Tensor:
            mark_static_address(leaf)


def write_back(result: Tree, donated: Sequence[Tree]) -> Tree:
    """`result`, with each donated tree's tensors in the first part of it that has the same structure."""
    parts = result if isinstance(result, tuple | list) else []
    if sum(any(part is tree for part in parts) for tree in donated) == len(donated):
        return result  # It has all been updated in place.
    leaves, structure = flatten(result)
    pairs = _pairs(result, leaves, donated)
    moves = {place: old for place, old in pairs.items() if _fits(leaves[place], old)}
    places = list(moves)
    for pair in overlapping(list(moves.values())):  # One tensor cannot take two results.
        for index in pair:
            moves.pop(places[index], None)
    moves = {place: old for place, old in moves.items() if leaves[place] is not old}
    overwritten = {old.untyped_storage() for old in moves.values()}
    for place, leaf in enumerate(leaves):
        if _is_dense(leaf) and pairs.get(place) is not leaf and leaf.untyped_storage() in overwritten:
            leaves[place] = leaf.clone()  # It still needs the old values.
    copy_each(list(moves.values()), [leaves[place] for place in moves])
    for place, old in moves.items():
        leaves[place] = old
    return structure.unflatten(leaves) if moves else result


def _pairs(result: Tree, leaves: list[Any], donated: Sequence[Tree]) -> dict[int, Any]:
    """The donated leaves, by the positions of their successors among the `leaves` of the result."""
    candidates, start = [(0, flatten(result)[1])], 0
    for part in result if isinstance(result, tuple | list) else ():
        candidates.append((start, flatten(part)[1]))
        start += candidates[-1][1].size
    pairs: dict[int, Any] = {}
    for old, structure in map(flatten, donated):
        for start, other in candidates:
            new = leaves[start : start + other.size]
            if start not in pairs and other == structure and list(map(_shape, new)) == list(map(_shape, old)):
                pairs.update(enumerate(old, start))
                break
    return pairs


def _shape(leaf: Any) -> torch.Size | None:
    return leaf.shape if isinstance(leaf, Tensor) else None


def _is_dense(leaf: Any) -> bool:
    return type(leaf) in (Tensor, torch.nn.Parameter) and leaf.layout is torch.strided


def _fits(new: Any, old: Any) -> bool:
    if not (_is_dense(new) and _is_dense(old)) or new.requires_grad or old.requires_grad:
        return False
    is_expanded = any(stride == 0 and size > 1 for stride, size in zip(old.stride(), old.shape, strict=True))
    return (new.dtype, new.device) == (old.dtype, old.device) and not is_expanded
