"""How `opt_state` holds the state of a class from outside torch.

[Note: Placeholders] `torch.distributed.checkpoint.load` fills only what it is given, and such a class's state
is unknown until it has stepped. So `opt.init` takes a trial step, and returns zeros in the form of its state.
These *placeholders* are there to be loaded into, and a step that finds one starts that state afresh.

A class may add to its state in later steps, and a loader would drop that without a word. So each entry of
`opt_state` records how many values it holds, and a step refuses one that holds another number.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gradsync._errors import UsageError, listing
from gradsync._optim.extra_state import Entries, may_be_positional
from gradsync._optim.recipe import Leaf
from gradsync._tree.distributed import local_of
from gradsync._tree.state_keys import EXTRA, MASTER, SIZE
from gradsync._tree.structure import flatten

_PLACEHOLDER = -1


def read(cls: type, leaves: Sequence[Leaf], opt_state: Mapping[str, Any]) -> Entries | None:
    """Leave in each leaf the state as its class knows it, and return the extra state, if there is one yet."""
    if EXTRA in opt_state and (owner := opt_state[EXTRA]["class"]) != cls.__name__:
        raise UsageError(
            f"opt_state was made by {owner}, and this optimizer is {cls.__name__}. Give each optimizer its "
            "own state, from `opt.init(params)`."
        )
    for leaf in leaves:
        leaf.state = _opened(cls, leaf.path, leaf.state)
    extra = _opened(cls, EXTRA, opt_state.get(EXTRA, {}))
    if not extra:
        return None
    entries: Entries = extra.get("entries", {})
    _check_leaves(cls, leaves, extra["shapes"], entries)
    return entries


def write(cls: type, leaves: Sequence[Leaf], entries: Entries, opt_state: dict[str, Any]) -> None:
    """The inverse of `read`. A leaf that has not started keeps its placeholder."""
    for leaf in leaves:
        is_started = leaf.grad is not None or leaf.state.keys() - {MASTER}
        leaf.state = _sealed(leaf.state) if is_started else opt_state.get(leaf.path, {})
    shapes = {leaf.path: list(leaf.param.shape) for leaf in leaves}
    opt_state[EXTRA] = _sealed({"class": cls.__name__, "shapes": shapes, "entries": entries})


def placeholders(cls: type, trial: Mapping[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """The state of a trial step, with its tensors set to zero."""
    with torch.no_grad():
        for value in flatten(trial)[0]:
            if isinstance(value, Tensor):
                local_of(value).zero_()
    states = {EXTRA: {"class": cls.__name__}, **trial}
    return {key: state | {SIZE: _PLACEHOLDER} for key, state in states.items()}


def _sealed(state: dict[str, Any]) -> dict[str, Any]:
    return state | {SIZE: _size(state)}


def _opened(cls: type, key: str, stored: dict[str, Any]) -> dict[str, Any]:
    state = dict(stored)
    size = state.pop(SIZE, None)  # A state from 0.2.0 or earlier has none.
    if size == _PLACEHOLDER:
        return {}
    if size is not None and size != _size(state):
        raise UsageError(
            f"opt_state[{key!r}] held {size} values when it was saved, and now holds {_size(state)}. "
            f"{cls.__name__} adds to its state after its first step, and torch's `dcp.load` fills only "
            "what `opt.init` made. Load it with `gs.load`."
        )
    return state


def _size(state: dict[str, Any]) -> int:
    """The number of values that the class stored."""
    return len(flatten({name: value for name, value in state.items() if name != MASTER})[0])


def _check_leaves(cls: type, leaves: Sequence[Leaf], shapes: dict[str, list[int]], entries: Entries) -> None:
    """Raise if the leaves have changed since the last step in a way that the class cannot follow."""
    if list(shapes) != [leaf.path for leaf in leaves]:
        names = [name for place in entries.values() for name, x in place.items() if may_be_positional(x)]
        if names:
            raise UsageError(
                f"{cls.__name__} keeps {listing(names)} outside the state of its parameters, and may know "
                "them there by position. Pass the same parameters on every step, in the same order, with "
                "the gradient None for a frozen one."
            )
    for leaf in leaves:
        if leaf.state and shapes.get(leaf.path, list(leaf.param.shape)) != list(leaf.param.shape):
            raise UsageError(
                f"The parameter {leaf.path!r} has shape {list(leaf.param.shape)}, but its optimizer state "
                f"was made for shape {shapes[leaf.path]}. Start again from `opt.init(params)`."
            )
