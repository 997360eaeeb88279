"""One step of an optimizer class from outside torch, on an instance that lives for that step alone.

Such a class may remember things outside `self.state[param]`: a step count in its groups, a running sum in an
attribute. These are its *extra state*, which is put into each new instance. `extra_state.py` finds it, and
`stored_state.py` keeps it in `opt_state`.
"""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gradsync._errors import UsageError, listing
from gradsync._optim.extra_state import Entries, Key, Snapshot, is_learning_rate, not_portable
from gradsync._optim.precise import as_float32
from gradsync._optim.recipe import Leaf, Recipe, build
from gradsync._optim.torch_state import check_shape, fitted, foreign_state, laid_out_as_param
from gradsync._torch.autograd import write_counts
from gradsync._tree.state_keys import MASTER
from gradsync._tree.structure import Tree, map_tensors

Around: TypeAlias = Callable[[], contextlib.AbstractContextManager[Any]]
"""Makes the context in which the class's own code runs."""
Action: TypeAlias = Callable[[Recipe, Sequence[Leaf], Entries | None, bool, Around], Entries]
"""`step` or `switch_to_eval`."""


def has_modes(cls: type) -> bool:
    """Whether `cls` holds other parameters for training than for evaluation."""
    return callable(getattr(cls, "train", None)) and callable(getattr(cls, "eval", None))


def step(
    recipe: Recipe, leaves: Sequence[Leaf], extra: Entries | None, donate: bool, around: Around
) -> Entries:
    """Point each leaf at its next parameter and state, and return the next extra state.

    The leaves include those with no gradient, since the class would see those in its own loop too. `extra`
    is `None` if `opt_state` does not say that this class has stepped.
    """
    with _writable(recipe, leaves, extra or {}, donate) as (wide, stored):
        return _step_in_place(recipe, wide, stored, extra is not None, around)


def switch_to_eval(
    recipe: Recipe, leaves: Sequence[Leaf], extra: Entries | None, donate: bool, around: Around
) -> Entries:
    """Point each leaf at its parameter as the class's `eval()` leaves it."""
    with _writable(recipe, leaves, extra or {}, donate) as (wide, stored):
        live = _Instance(recipe, wide, keep_random_state=True, around=around)
        live.restore(stored)
        with around():
            live.optimizer.eval()  # type: ignore[attr-defined]
        live.hand_back()
    return stored


def _step_in_place(
    recipe: Recipe, leaves: Sequence[Leaf], stored: Entries, is_known: bool, around: Around
) -> Entries:
    is_first = not is_known and not any(leaf.state for leaf in leaves)
    live = _Instance(recipe, leaves, keep_random_state=not is_first, around=around)
    # What the constructor works out from the parameters, or draws at random, it would not find again.
    kept = live.snapshot().differences(_other_instance(recipe, leaves).snapshot()) if is_first else set()
    kept |= live.restore(stored)
    live.apply_schedule()

    # If opt_state does not say which class made it, that is checked only in case of doubt.
    unverified = [] if is_known else [dataclasses.replace(x, state=dict(x.state)) for x in leaves if x.state]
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
    return entries


class _Instance:
    """A new instance of the class, over `nn.Parameter`s that share the leaves' memory."""

    def __init__(
        self,
        recipe: Recipe,
        leaves: Sequence[Leaf],
        keep_random_state: bool,
        around: Around = contextlib.nullcontext,
    ) -> None:
        self._recipe, self._leaves, self._around = recipe, leaves, around
        self._params = [nn.Parameter(leaf.param) for leaf in leaves]
        members: dict[int, list[Tensor]] = {group: [] for group in sorted({leaf.group for leaf in leaves})}
        for leaf, param in zip(leaves, self._params, strict=True):
            members[leaf.group].append(param)
        groups = [{**recipe.overrides[group], "params": params} for group, params in members.items()]

        writes, device = write_counts(self._params), leaves[0].param.device
        devices = [] if device.type in ("cpu", "meta") else [device]
        kind = device.type if devices else "cpu"
        with torch.random.fork_rng(devices, keep_random_state, device_type=kind), around():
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
        with self._around():
            self.optimizer.step()

    def states(self) -> list[dict[str, Any]]:
        return [self.optimizer.state.get(param, {}) for param in self._params]

    def hand_back(self) -> None:
        """Leave the results in the leaves."""
        for leaf, param, state in zip(self._leaves, self._params, self.states(), strict=True):
            leaf.state = state
            if param.data_ptr() != leaf.param.data_ptr():  # The class assigned to `param.data`.
                leaf.param.copy_(param)


@contextlib.contextmanager
def _writable(
    recipe: Recipe, leaves: Sequence[Leaf], stored: Entries, donate: bool
) -> Iterator[tuple[list[Leaf], Entries]]:
    """The leaves and the extra state as the class may write into them, with 16-bit leaves in float32."""
    with torch.no_grad():
        states = [dict(leaf.state) for leaf in leaves]
        if not donate:
            # One deep copy takes any object in a state, and keeps tensors that share memory together.
            states, stored = copy.deepcopy((states, stored))
        for leaf, state in zip(leaves, states, strict=True):
            leaf.param, leaf.state = leaf.param if donate or leaf.is_owned else leaf.param.clone(), state
            param = leaf.param
            if recipe.needs_master(param) and MASTER in state:
                state[MASTER] = fitted(MASTER, state[MASTER], leaf, torch.float32)
            elif recipe.needs_master(param):
                if state:  # The class has stepped in 16 bits so far.
                    stored = _recast(stored, param.dtype, torch.float32)
                leaf.state = _recast(state, param.dtype, torch.float32) | {MASTER: param.float()}
            elif state.pop(MASTER, None) is not None:
                leaf.state = _recast(state, torch.float32, param.dtype)
        with as_float32(leaves) as wide:
            yield wide, stored


def _recast(state: Tree, old: torch.dtype, new: torch.dtype) -> Tree:
    """`state` with the dtype `new` in the place of `old`. A scalar, such as a count, is never narrowed."""
    return map_tensors(lambda x: x.to(new) if x.dtype == old and (x.ndim or old.itemsize < 4) else x, state)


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


def _fit_for_fused_kernel(leaf: Leaf) -> None:
    """A subclass of a fused optimizer runs torch's kernels, which check neither shapes nor strides."""
    for name, value in leaf.state.items():
        if isinstance(value, Tensor) and value.ndim:
            check_shape(name, value, leaf)
            if value.stride() != leaf.param.stride():
                leaf.state[name] = torch.empty_like(leaf.param, dtype=value.dtype).copy_(value)
