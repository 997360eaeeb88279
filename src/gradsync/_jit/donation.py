"""Leaving the results of a call in the memory of its donated arguments, so that their addresses stay.

A function that is one graph writes them there itself, which saves their memory. Whatever that leaves, the
host copies afterwards.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradsync._optim.aliasing import overlapping
from gradsync._torch.compiler import mark_static_address, run_while_tracing
from gradsync._torch.foreach import copy_each
from gradsync._tree.structure import Tree, flatten
from gradsync._tree.traced import MODULE, is_known, leaves_by_path, mapped, plain, refilled, thawed
from gradsync._values.loss_scale import LossScale

_taken: dict[int, int] = {}
"""What the latest `_overwrite` did: for each part of the result that it moved, the donated tree's number."""


def keep_addresses(donated: Sequence[Tree]) -> None:
    """Let a CUDA graph read and write the donated tensors where they are."""
    for leaf in flatten(list(donated))[0]:
        if type(leaf) is Tensor:
            mark_static_address(leaf)


def write_back_in_graph(
    positions: tuple[int, ...], result: Tree, args: Sequence[Any]
) -> tuple[Tree, Sequence[int]]:
    """`write_back` in steps that dynamo can follow. It also returns the positions that it has left."""
    if not positions:
        return result, ()
    donated = [args[position] for position in positions]
    parts = [result, *result] if type(result) in (tuple, list) else [result]
    _overwrite([plain(mapped(_scale_as_tensors, part)) for part in parts], plain(donated))
    taken = dict(_latest_taken())
    for part, number in taken.items():
        leaves: list[Any] = []
        mapped(leaves.append, donated[number])
        parts[part] = refilled(parts[part], iter([x for x in leaves if isinstance(x, Tensor)]))
    left = [position for number, position in enumerate(positions) if number not in list(taken.values())]
    return parts[0] if 0 in taken or len(parts) == 1 else type(result)(parts[1:]), left


def _scale_as_tensors(leaf: Any) -> Any:
    return {"<loss scale>": (leaf.value, leaf.streak)} if isinstance(leaf, LossScale) else leaf


def _overwrite(parts: list[Tree], donated: list[Tree]) -> None:
    """Move a part into every donated tree of plain tensors, or if that is not simple, into none."""
    parts, donated = thawed((parts, donated))
    _taken.clear()
    taken, moves = dict[int, int](), list[tuple[Any, Any]]()
    for number, tree in enumerate(donated):
        if not is_known(tree) or any(MODULE in path for path in flatten(tree)[1].paths):
            continue
        old = leaves_by_path(tree)
        for place, new in enumerate(map(leaves_by_path, parts)):
            if (
                place not in taken
                and list(new) == list(old)
                and all(_shape(new[at]) == _shape(old[at]) for at in old)
            ):
                taken[place] = number
                moves += [(x, new[at]) for at, x in old.items() if isinstance(x, Tensor) and new[at] is not x]
                break
        else:
            return
    overwritten = {old.untyped_storage() for old, _ in moves if old.layout is torch.strided}
    if (
        is_known(parts)
        and (0 not in taken or len(taken) == 1)
        and len(overwritten) == len(moves)
        and all(_can_hold(old, new) for old, new in moves)
        and not any(isinstance(x, Tensor) and x.untyped_storage() in overwritten for x in flatten(parts)[0])
    ):
        for old, new in moves:
            old.copy_(new)
        _taken.update(taken)


@run_while_tracing
def _latest_taken() -> tuple[tuple[int, int], ...]:
    return tuple(_taken.items())


NODES = [_overwrite]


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
    return _is_dense(new) and _is_dense(old) and _can_hold(old, new)


def _can_hold(old: Tensor, new: Tensor) -> bool:
    if new.requires_grad or old.requires_grad:
        return False
    is_expanded = any(stride == 0 and size > 1 for stride, size in zip(old.stride(), old.shape, strict=True))
    return (new.dtype, new.device) == (old.dtype, old.device) and not is_expanded
