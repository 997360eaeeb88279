"""One step of an optimizer class from outside torch, on an instance that lives for that step alone.

Such a class may remember things outside `self.state[param]`: a step count in its groups, a running sum in an
attribute. These are its *extra state*. It is stored in `opt_state` under `EXTRA`, and put into each new
instance. `_optim/extra_state.py` finds it.
"""

import copy
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradsync._errors import UsageError, listing
from gradsync._optim.extra_state import (
    Entries,
    Key,
    Snapshot,
    is_learning_rate,
    may_be_positional,
    not_portable,
)
from gradsync._optim.recipe import Leaf, Recipe, build
from gradsync._optim.torch_state import check_shape, foreign_state, laid_out_as_param
from gradsync._torch.autograd import write_counts

EXTRA = "<optimizer>"


def has_modes(cls: type) -> bool:
    """Whether `cls` holds other parameters for training than for evaluation."""
    return callable(getattr(cls, "train", None)) and callable(getattr(cls, "eval", None))


def check_owner(cls: type, opt_state: Mapping[str, Any]) -> None:
    """Raise if `opt_state` holds the extra state of another class."""
    if EXTRA in opt_state and (owner := opt_state[EXTRA]["class"]) != cls.__name__:
        raise UsageError(
            f"opt_state was made by {owner}, and this optimizer is {cls.__name__}. Give each optimizer its "
            "own state, from `opt.init(params)`."
        )


@torch.no_grad()
def step(recipe: Recipe, leaves: Sequence[Leaf], opt_state: dict[str, Any], donate: bool) -> None:
    """Point each leaf at its next parameter and state, and replace the extra state in `opt_state`.

    The leaves include those with no gradient, since the class would see those in its own loop too.
    """
    extra = opt_state.get(EXTRA)
    is_first = extra is None and not any(leaf.state for leaf in leaves)
    if extra:
        _check_leaves(recipe.cls, leaves, extra)
    stored = _own_copies(leaves, extra["entries"] if extra else {}, donate)
    live = _Instance(recipe, leaves, keep_random_state=not is_first)
    # What the constructor works out from the parameters, or draws at random, it would not find again.
    kept = live.snapshot().differences(_other_instance(recipe, leaves).snapshot()) if is_first else set()
    kept |= live.restore(stored)
    live.apply_schedule()

    # Without extra state, opt_state does not say which class made it. That is checked only in case of doubt.
    unverified = [] if extra else [dataclasses.replace(x, state=dict(x.state)) for x in leaves if x.state]
    before = live.snapshot()
    try:
        live.step()
    except Exception:
        _reject_foreign_state(recipe, unverified)
        raise
    after = live.snapshot()
    changed = after.differences(before)
    if changed:
        _reject_foreign_state(recipe, unverified)
    if deleted := before.keys() - after.keys() - kept:
        raise not_portable(recipe.cls, f"deletes {listing(name for _, name in deleted)}")
    if any(map(is_learning_rate, kept | changed)) and recipe.lr_scale != 1:
        raise UsageError(f"{recipe.cls.__name__} sets its own learning rate, so leave out lr_scale.")

    entries = after.export(kept | changed, stored)
    live.hand_back()
    if entries or extra:
        shapes = {leaf.path: list(leaf.param.shape) for leaf in leaves}
        opt_state[EXTRA] = {"class": recipe.cls.__name__, "shapes": shapes, "entries": entries}


@torch.no_grad()
def switch_to_eval(recipe: Recipe, leaves: Sequence[Leaf], opt_state: Mapping[str, Any]) -> None:
    """Point each leaf at a copy of its parameter, as the class's `eval()` leaves it."""
    stored = _own_copies(leaves, opt_state[EXTRA]["entries"] if EXTRA in opt_state else {}, donate=False)
    live = _Instance(recipe, leaves, keep_random_state=True)
    live.restore(stored)
    live.optimizer.eval()  # type: ignore[attr-defined]
    live.hand_back()


class _Instance:
    """A new instance of the class, over `nn.Parameter`s that share the leaves' memory."""

    def __init__(self, recipe: Recipe, leaves: Sequence[Leaf], keep_random_state: bool) -> None:
        self._recipe, self._leaves = recipe, leaves
        self._params = [nn.Parameter(leaf.param) for leaf in leaves]
        members: dict[int, list[Tensor]] = {group: [] for group in sorted({leaf.group for leaf in leaves})}
        for leaf, param in zip(leaves, self._params, strict=True):
            members[leaf.group].append(param)
        groups = [{**recipe.overrides[group], "params": params} for group, params in members.items()]

        writes, device = write_counts(self._params), leaves[0].param.device
        devices = [] if device.type in ("cpu", "meta") else [device]
        with torch.random.fork_rng(devices, keep_random_state, device_type=device.type if devices else "cpu"):
            self.optimizer = self._build(groups)
        if write_counts(self._params) != writes:
            raise not_portable(recipe.cls, "writes into the parameters in its constructor")
        if len(self.optimizer.param_groups) != len(groups):
            raise not_portable(recipe.cls, "rearranges its parameter groups")
        self._group_indices = list(members)
        if has_modes(recipe.cls):  # There is no state yet, so the switch moves no parameter.
            self.optimizer.train()  # type: ignore[attr-defined]

    @property
    def _groups(self) -> dict[int, dict[str, Any]]:
        """The instance's groups, by their index in the recipe."""
        return dict(zip(self._group_indices, self.optimizer.param_groups, strict=True))

    def _build(self, groups: list[dict[str, Any]]) -> Optimizer:
        """A step's hyperparameters go into the groups later, as a scheduler's would, if groups have them."""
        cls, hyper, step_hyper = self._recipe.cls, self._recipe.hyper, self._recipe.step_hyper
        optimizer = build(cls, [dict(group) for group in groups], hyper)
        if others := {name: x for name, x in step_hyper.items() if name not in optimizer.param_groups[0]}:
            return build(cls, groups, {**hyper, **others})
        return optimizer

    def _places(self) -> dict[str, dict[Any, Any]]:
        groups = {f"group {index}": group for index, group in self._groups.items()}
        return {"attributes": vars(self.optimizer), "state": self.optimizer.state, **groups}

    def snapshot(self) -> Snapshot:
        return Snapshot(self._recipe, self._places(), self._params)

    def restore(self, stored: Entries) -> set[Key]:
        """Put in the leaves' state and the extra state, and return the keys of the extra state."""
        for leaf, param in zip(self._leaves, self._params, strict=True):
            if leaf.state:
                self.optimizer.state[param] = leaf.state
        for name, place in self._places().items():
            place.update(stored.get(name, {}))
        return {(place, name) for place, entries in stored.items() for name in entries}

    def apply_schedule(self) -> None:
        recipe = self._recipe
        for index, group in self._groups.items():
            group.update({name: recipe.setting(index, name) for name in recipe.step_hyper if name in group})
            recipe.scale_rate(group)

    def step(self) -> None:
        groups = self._groups
        for leaf, param in zip(self._leaves, self._params, strict=True):
            if leaf.grad is not None:
                is_fused = groups[leaf.group].get("fused")
                if is_fused:
                    _fit_for_fused_kernel(leaf)
                # Many classes write into their gradients.
                param.grad = (laid_out_as_param(leaf) if is_fused else leaf.grad).detach().clone()
        self.optimizer.step()

    def states(self) -> list[dict[str, Any]]:
        return [self.optimizer.state.get(param, {}) for param in self._params]

    def hand_back(self) -> None:
        """Leave the results in the leaves."""
        for leaf, param, state in zip(self._leaves, self._params, self.states(), strict=True):
            leaf.state = state
            if param.data_ptr() != leaf.param.data_ptr():  # The class assigned to `param.data`.
                leaf.param.copy_(param)


def _own_copies(leaves: Sequence[Leaf], stored: Entries, donate: bool) -> Entries:
    """Point the leaves at what the step may write into, and return the same for the extra state."""
    if donate:
        for leaf in leaves:
            leaf.state = dict(leaf.state)
        return stored
    # One deep copy takes any object in a state, and keeps tensors that share memory together.
    states, stored = copy.deepcopy(([leaf.state for leaf in leaves], stored))
    for leaf, state in zip(leaves, states, strict=True):
        leaf.param, leaf.state = leaf.param if leaf.is_owned else leaf.param.clone(), state
    return stored


def _other_instance(recipe: Recipe, leaves: Sequence[Leaf]) -> _Instance:
    """An instance with no state, over parameters of other values."""
    others = [dataclasses.replace(leaf, param=leaf.param.mul(0.5).add_(0.25), state={}) for leaf in leaves]
    return _Instance(recipe, others, keep_random_state=True)


def _reject_foreign_state(recipe: Recipe, leaves: Sequence[Leaf]) -> None:
    """Raise if a trial first step leaves extra state, or names that the state of these leaves lacks."""
    leaves = [leaf for leaf in leaves if leaf.grad is not None]
    if not leaves:
        return
    trial = _other_instance(recipe, leaves)
    before = trial.snapshot()
    trial.step()
    has_extra = bool(trial.snapshot().differences(before))
    for leaf, state in zip(leaves, trial.states(), strict=True):
        if has_extra or not state.keys() <= leaf.state.keys():
            raise foreign_state(recipe.cls, leaf)


def _check_leaves(cls: type, leaves: Sequence[Leaf], extra: Mapping[str, Any]) -> None:
    """Raise if the leaves have changed since the last step in a way that the class cannot follow."""
    shapes = extra["shapes"]
    if list(shapes) != [leaf.path for leaf in leaves]:
        names = [
            name for place in extra["entries"].values() for name, x in place.items() if may_be_positional(x)
        ]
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


def _fit_for_fused_kernel(leaf: Leaf) -> None:
    """A subclass of a fused optimizer runs torch's kernels, which check neither shapes nor strides."""
    for name, value in leaf.state.items():
        if isinstance(value, Tensor) and value.ndim:
            check_shape(name, value, leaf)
            if value.stride() != leaf.param.stride():
                leaf.state[name] = torch.empty_like(leaf.param, dtype=value.dtype).copy_(value)
