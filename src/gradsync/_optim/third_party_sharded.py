"""A class from outside torch on distributed leaves.

Such a class does not say how much of the model it needs at once, so a few trial steps on small leaves choose
the route:

- On the shards, if it treats each element alone. Every later step is held to that, operator by operator.
- On one gathered leaf at a time, if that gives the bits of a step on all leaves together. Every later step
  checks that all leaves arrive at the same extra state.

Any other class, such as one that takes the norm of the whole gradient, is refused.
"""

import contextlib
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import optree
import torch
from torch import Tensor

from gradsync._autodiff.generators import keeping_generators
from gradsync._collectives.shards import gather_tree
from gradsync._errors import UsageError
from gradsync._optim import sharded, third_party
from gradsync._optim.extra_state import Entries
from gradsync._optim.recipe import Leaf, Recipe
from gradsync._optim.third_party import Action
from gradsync._torch.elementwise import NotElementwise, only_elementwise
from gradsync._tree.distributed import placement_of, sharding_of
from gradsync._tree.leaves import have_same_values
from gradsync._tree.structure import flatten

Route: TypeAlias = Callable[[Action, Recipe, Sequence[Leaf], Entries | None, bool], Entries]
_Kind: TypeAlias = tuple[int, int, torch.dtype, torch.device]
"""A leaf's group, number of dimensions, dtype and device."""

_TRIAL_SCALES = [1e3, 1e-3, 1.0, 1e2, 1e-6, 1e4, 1.0, 1e-2, 10.0, 1.0, 1e3, 0.1]
"""The size of each trial step's gradients. They vary, so that a threshold for clipping is crossed."""


class Routes:
    """Chooses the route of one optimizer, once for each set of kinds of leaves."""

    def __init__(self) -> None:
        self._chosen: dict[tuple[_Kind, ...], Route] = {}

    def choose(self, recipe: Recipe, leaves: Sequence[Leaf]) -> Route:
        if not any(sharding_of(placement_of(leaf.param)) for leaf in leaves):
            return _on_local_parts
        kinds = tuple(
            {(x.group, x.param.ndim, recipe.state_dtype(x.param), x.param.device): 0 for x in leaves}
        )
        if kinds not in self._chosen:
            self._chosen[kinds] = _route_by_trial(recipe._replace(lr_scale=1), kinds)
        return self._chosen[kinds]


def together(
    action: Action, recipe: Recipe, leaves: Sequence[Leaf], extra: Entries | None, donate: bool
) -> Entries:
    """The route of plain leaves."""
    return action(recipe, leaves, extra, donate, contextlib.nullcontext)


@contextlib.contextmanager
def keeping_random_state(device: torch.device) -> Iterator[None]:
    """Put back the generators of torch, Python and NumPy, so that a trial leaves no trace."""
    numpy: Any = sys.modules.get("numpy.random")
    python_state, numpy_state = random.getstate(), numpy and numpy.get_state()
    try:
        with keeping_generators(device):
            yield
    finally:
        random.setstate(python_state)
        if numpy:
            numpy.set_state(numpy_state)


def _on_local_parts(
    action: Action,
    recipe: Recipe,
    leaves: Sequence[Leaf],
    extra: Entries | None,
    donate: bool,
    route: Route = together,
) -> Entries:
    shards = [sharded.Shard(leaf) for leaf in leaves]
    entries = route(action, recipe, [shard.plain for shard in shards], gather_tree(extra, "opt.step"), donate)
    for shard in shards:
        shard.hand_back(_is_placed)
    return entries


def _on_shards(
    action: Action, recipe: Recipe, leaves: Sequence[Leaf], extra: Entries | None, donate: bool
) -> Entries:
    for leaf in leaves:
        rows = [name for name, x in leaf.state.items() if isinstance(x, Tensor) and x.ndim]
        sharded.check_placement(leaf, rows)
    try:
        return _on_local_parts(action, recipe, leaves, extra, donate, _watched)
    except NotElementwise as error:
        reason = f"treated each element alone in its first steps, and now uses {error}"
        if donate or any(leaf.is_owned for leaf in leaves):
            reason += ". This step may be partly written, so go on from the last save"
        raise _refusal(recipe, reason) from error


def _leaf_by_leaf(
    action: Action, recipe: Recipe, leaves: Sequence[Leaf], extra: Entries | None, donate: bool
) -> Entries:
    """Nothing is written until every leaf has been stepped, so a refusal loses nothing."""
    extra, results = gather_tree(extra, "opt.step"), []
    entries: Entries = {}
    for leaf in leaves:
        whole = sharded.as_whole(leaf)
        found = together(action, recipe, [whole], extra, donate=False)
        for place in ("attributes", "state", f"group {leaf.group}"):
            if not _is_same(entries.setdefault(place, found.get(place, {})), found.get(place, {})):
                raise _refusal(recipe, _NEEDS_ALL)
        results.append(sharded.cut_like(whole, leaf, _is_placed))
    for leaf, stepped in zip(leaves, results, strict=True):
        sharded.take_results(leaf, stepped, donate)
    return {place: values for place, values in ((extra or {}) | entries).items() if values}


def _is_placed(name: str, value: Tensor, param: Tensor) -> bool:
    return value.ndim > 0 and value.shape == param.shape


_NEEDS_ALL = "updates one parameter from what it sees of the others"


def _refusal(recipe: Recipe, reason: str) -> UsageError:
    return UsageError(
        f"{recipe.cls.__name__} cannot step distributed parameters: it {reason}. Use another class, turn off "
        "the option that does so, or leave its parameters out of `gs.distribute`."
    )


def _route_by_trial(recipe: Recipe, kinds: Sequence[_Kind]) -> Route:
    expected = _trial(recipe, kinds, together)
    # A kernel from a C++ extension is not seen as an operator, so the results are compared too.
    with contextlib.suppress(NotElementwise):
        found = _trial(recipe, kinds, _watched, rows=slice(1))
        if all(
            torch.allclose(part, whole[:1] if whole.ndim else whole, rtol=1e-4, atol=1e-7, equal_nan=True)
            for (part, _), (whole, _) in zip(found, expected, strict=True)
        ):
            return _on_shards
    if not _is_same(_trial(recipe, kinds, _leaf_by_leaf), expected):
        raise _refusal(recipe, _NEEDS_ALL)
    return _leaf_by_leaf


def _watched(
    action: Action, recipe: Recipe, leaves: Sequence[Leaf], extra: Entries | None, donate: bool
) -> Entries:
    entries = action(recipe, leaves, extra, donate, only_elementwise)
    if any(isinstance(x, Tensor) and x.ndim for x in flatten(entries)[0]):
        raise NotElementwise("tensors outside the state of its parameters")
    return entries


def _trial(
    recipe: Recipe, kinds: Sequence[_Kind], route: Route, rows: slice = slice(None)
) -> list[tuple[Tensor, dict[str, Any]]]:
    """The parameters and states after some steps on these rows of two small leaves of each kind."""
    generator = torch.Generator().manual_seed(0)

    def draw(kind: _Kind) -> Tensor:
        _, ndim, dtype, device = kind
        values = torch.randn((4, 6, *[2] * ndim)[:ndim], dtype=dtype, generator=generator, device="cpu")
        return (values[rows] if ndim else values).clone().to(device)

    # In the order of the groups, in which a class that draws random numbers meets the leaves.
    doubled = sorted([*kinds, *kinds], key=lambda kind: kind[0])
    leaves = [Leaf(str(index), draw(kind), None, {}, kind[0]) for index, kind in enumerate(doubled)]
    extra = None
    with keeping_random_state(leaves[0].param.device):
        for scale in _TRIAL_SCALES:
            for leaf, kind in zip(leaves, doubled, strict=True):
                leaf.grad = draw(kind) * scale
            extra = route(third_party.step, recipe, leaves, extra, False)
    return [(leaf.param, leaf.state) for leaf in leaves]


def _is_same(one: Any, other: Any) -> bool:
    (ours, our_form), (theirs, their_form) = optree.tree_flatten(one), optree.tree_flatten(other)
    return our_form == their_form and all(map(_is_same_value, ours, theirs))


def _is_same_value(one: Any, other: Any) -> bool:
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        return have_same_values(one, other)
    if isinstance(one, int | float | str):
        return repr(one) == repr(other)
    return type(one) is type(other)
