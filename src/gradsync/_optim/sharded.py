"""An optimizer step on distributed leaves.

If a class treats each element alone, each rank steps its own shards as plain tensors, and nothing is sent.
For a class that needs a whole matrix, such as Muon, each leaf is gathered in its turn.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from gradsync._collectives.shards import gather_tree
from gradsync._errors import UsageError
from gradsync._optim.recipe import Leaf, Recipe
from gradsync._optim.skipping import step_unless
from gradsync._optim.torch_state import check_shape, is_elementwise, is_like_param
from gradsync._torch.dtensor import shards_of
from gradsync._tree.distributed import is_distributed, like, local_of, own_rows, placement_of, sharding_of
from gradsync._tree.leaves import Spec
from gradsync._tree.structure import map_tensors


def step(skip: bool | Tensor | None, recipe: Recipe, leaves: Sequence[Leaf], donate: bool) -> None:
    """`step_unless`, for leaves of which some are distributed."""
    local: list[Leaf] = []
    whole: list[Leaf] = []
    for leaf in leaves:
        needs_whole = not is_elementwise(recipe.cls) and sharding_of(placement_of(leaf.param))
        (whole if needs_whole else local).append(leaf)

    def is_placed(name: str, value: Tensor, param: Tensor) -> bool:
        return is_like_param(name)

    shards = [Shard(leaf) for leaf in local]
    step_unless(skip, recipe, [shard.plain for shard in shards], donate)
    for shard in shards:
        shard.hand_back(is_placed)
    for leaf in whole:
        gathered = as_whole(leaf)
        step_unless(skip, recipe, [gathered], donate=False)
        take_results(leaf, cut_like(gathered, leaf, is_placed), donate)


def check_placement(leaf: Leaf, names: Sequence[str]) -> None:
    """Raise unless the gradient, and the state of these names, are placed as the parameter is."""
    placement = placement_of(leaf.param, f"The parameter {leaf.path!r}")
    if leaf.grad is not None and placement_of(leaf.grad, f"The gradient of {leaf.path!r}") != placement:
        raise UsageError(
            f"The parameter {leaf.path!r} and its gradient are not distributed alike. Take the gradient "
            "with respect to these parameters, or pass both through `gs.distribute` with one mesh."
        )
    for name in names:
        # A wrong number of rows may show in the shards of some ranks only, so the whole shapes are compared.
        check_shape(name, leaf.state[name], leaf)
        if is_like_param(name) and placement_of(leaf.state[name], f"The state of {leaf.path!r}") != placement:
            raise UsageError(
                f"The parameter {leaf.path!r} and its optimizer state are not distributed alike. Call "
                "`opt.init` after `gs.distribute`, or pass both through it, with one mesh."
            )


IsPlaced = Callable[[str, Tensor, Tensor], bool]
"""Whether a tensor of the state is placed like its parameter, from its name, itself and the parameter."""


class Shard:
    """This rank's part of a leaf, in the plain tensors that it holds."""

    def __init__(self, leaf: Leaf) -> None:
        param, grad, *entries = shards_of([leaf.param, leaf.grad, *leaf.state.values()])
        state = {
            name: x if isinstance(x, Tensor) else map_tensors(local_of, x)
            for name, x in zip(leaf.state, entries, strict=True)
        }
        self._leaf, self._param, self._state = leaf, param, state
        self.plain = Leaf(leaf.path, param, grad, dict(state), leaf.group, leaf.is_owned, leaf.is_aliased)

    def hand_back(self, is_placed: IsPlaced) -> None:
        """Point the leaf at the results in `plain`. What was written in place keeps its `DTensor`."""
        leaf, plain, state = self._leaf, self.plain, {}
        for name, new in plain.state.items():
            local, old = self._state.get(name), leaf.state.get(name)
            if not isinstance(new, Tensor):
                place = functools.partial(self._placed, is_placed, name)
                state[name] = map_tensors(place, new)
            elif old is None or old is local or not new.ndim:
                state[name] = self._placed(is_placed, name, new)
            else:
                state[name] = old if new is local else like(new, old)
        leaf.state = state
        if plain.param is not self._param:
            leaf.param = like(plain.param, leaf.param)

    def _placed(self, is_placed: IsPlaced, name: str, tensor: Tensor) -> Tensor:
        return like(tensor, self._leaf.param) if is_placed(name, tensor, self.plain.param) else tensor


def as_whole(leaf: Leaf) -> Leaf:
    """All of `leaf` in plain tensors, from one exchange."""
    tensors = {"param": leaf.param, "grad": leaf.grad, "state": leaf.state}
    return Leaf(leaf.path, group=leaf.group, **gather_tree({leaf.path: tensors}, "opt.step")[leaf.path])


def cut_like(whole: Leaf, leaf: Leaf, is_placed: IsPlaced) -> Leaf:
    """The inverse of `as_whole`, in new memory."""
    placement = placement_of(leaf.param)

    def cut(tensor: Tensor) -> Tensor:
        return like(own_rows(tensor, placement).clone(), leaf.param) if placement else tensor

    def cut_entry(name: str, value: Any) -> Any:
        return map_tensors(lambda x: cut(x) if is_placed(name, x, whole.param) else x, value)

    state = {name: cut_entry(name, value) for name, value in whole.state.items()}
    return dataclasses.replace(leaf, param=cut(whole.param), state=state)


def take_results(leaf: Leaf, stepped: Leaf, donate: bool) -> None:
    """Point `leaf` at the results in `stepped`, or copy them into what is to be updated in place."""
    if donate or leaf.is_owned:
        local_of(leaf.param).copy_(local_of(stepped.param))
    else:
        leaf.param = stepped.param
    for name, old in leaf.state.items() if donate else ():
        new = stepped.state.get(name)
        if is_distributed(old) and is_distributed(new) and Spec.of(old) == Spec.of(new):  # type: ignore[arg-type]
            local_of(old).copy_(local_of(new))  # type: ignore[arg-type]
            stepped.state[name] = old
    leaf.state = stepped.state
