"""Keeping a module and the tree that `gs.functional` made of it from describing two models.

[Note: one owner]
The tree starts in the module's memory, and from there a program goes one of two ways.

- A `torch.optim` optimizer writes that memory, and the tree follows. It is an error if the module is given
  other memory with other values, or if the tree is a copy that stands still while the module moves.
- `gs.optimizer` returns new trees. The module is then *left behind*: its parameters become stale
  (`stale.py`), and reading one is an error until `gs.assign_params` fills it. So does a buffer, once a
  transform has returned changed state for it.

If `opt.step` is given the module itself, the module first takes memory of its own and the tree keeps its
values, unless the gradient came from that tree.
"""

import collections
import weakref
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from gradsync._binding.stale import Stale, make_stale, refill
from gradsync._errors import UsageError, listing
from gradsync._torch.autograd import bypassing_modes, write_count
from gradsync._torch.dtensor import shards_of
from gradsync._torch.func import unwrapped
from gradsync._torch.modules import named_tensors
from gradsync._tree.distributed import addresses, is_distributed, local_of

CALL_AGAIN = (
    "Call `gs.functional` again after changing the module, and use the new `params`. Or pass the module "
    "itself to the transform, which always takes it as it is."
)


class _Copy(NamedTuple):
    """A leaf outside the module's memory, at which a parameter's gradient was taken."""

    storage: weakref.ref[torch.UntypedStorage]
    address: int
    writes: int


class Handout:
    """The parameters of one module that trees stand for. It does not keep the module alive."""

    def __init__(self) -> None:
        self.names: set[str] = set()
        """The names that have been in a tree."""
        self.tensor_names: tuple[str, ...] = ()
        """The names of all the module's parameters and buffers."""
        self.parameters: Mapping[str, Tensor] = {}
        self._live: dict[str, int] = {}
        """The address of each of `names` that is not stale, as it was when a tree last had its values."""
        self._writes: dict[str, int] = {}
        """Their write counts, until the first gradient. From then on an optimizer may write them."""
        self._copies: dict[str, _Copy] = {}
        """The leaves of the latest gradient that were not in the module's memory."""
        self._memory: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        """All the memory that the module has had. A leaf there may still share its write count."""
        self._was_shared = False
        """Whether a gradient has been taken in the module's memory since the last `gs.assign_grads`."""
        self._taken: set[int] = set()
        """The ids of the parameters that `take_back` has given memory of their own."""
        self._assigned: tuple[_Copy | None, int] = None, 0
        """At the last `gs.assign_grads`: one of the copies, and the write count of its parameter."""

    @property
    def is_left_behind(self) -> bool:
        return not self._live

    @property
    def has_copies(self) -> bool:
        """Whether the latest gradient was taken outside the module's memory."""
        return bool(self._copies)

    def share(self, module: nn.Module, names: Collection[str]) -> None:
        """A tree with `names` now has the module's values."""
        parameters, buffers = named_tensors(module)
        self.names.update(names)
        self.tensor_names = (*parameters, *buffers)
        self._copies, self._taken, self._was_shared = {}, set(), False
        self._see(parameters)
        # A distributed tree is seen only once gathered, so its values could not be compared.
        plain = (name for name in names if name in self._live and not is_distributed(parameters[name]))
        self._writes = {name: write_count(parameters[name]) for name in plain}

    def changed(self, parameters: Mapping[str, Tensor]) -> list[str]:
        """The parameters that were replaced, given other memory or written since a tree had them."""
        live = self._live_among(parameters)
        now = dict(zip(live, addresses(list(live.values())), strict=True))
        if now == self._live and not self._writes:
            return []
        written = {
            name for name, count in self._writes.items() if name in live and write_count(live[name]) != count
        }
        return [name for name in now if now[name] != self._live.get(name) or name in written]

    def mark_changed(self, names: Iterable[str]) -> None:
        """The module is a copy of one whose `changed` parameters had these names."""
        self._live.update(dict.fromkeys(names, -1))

    def check_unchanged(self, parameters: Mapping[str, Tensor], params: Mapping[str, Tensor] | None) -> None:
        """Raise if the module has been given values that `params` lacks. With `None`, if it has changed."""
        if changed := self.changed(parameters):
            if lost := [
                n for n in changed if params is None or not _has_values(params.get(n), parameters[n])
            ]:
                raise UsageError(
                    f"The module's {listing(lost, 3)} changed after gs.functional, as by a cast or "
                    f"`vector_to_parameters`, and `params` did not follow. {CALL_AGAIN}"
                )
            self._see(parameters)
        self._writes = {}

    def note_gradient(self, leaves: Mapping[str, Tensor]) -> None:
        """A transform has differentiated these leaves of its arguments in place of the parameters."""
        found = dict(zip(leaves, addresses(list(leaves.values())), strict=True))
        elsewhere = (
            ()
            if found == self._live
            else [n for n, at in self._live.items() if found.get(n) not in (None, 0, at)]
        )
        self._copies = {name: _copy_of(leaves[name], found[name]) for name in elsewhere}
        self._was_shared |= not self._copies

    def check_following(self, parameters: Mapping[str, Tensor]) -> None:
        """For `gs.assign_grads`: raise if the gradients come from a tree that does not follow the module."""
        self._writes = {}
        self.check_unchanged(parameters, None)
        name, copy = next(iter(() if self._was_shared else self._copies.items()), ("", None))
        (earlier, writes), self._was_shared, self._copies = self._assigned, False, {}
        self._assigned = copy, write_count(parameters[name]) if copy else 0
        if (
            copy is None
            or earlier is None
            or (storage := copy.storage()) is None
            or writes == self._assigned[1]
        ):
            return
        if copy == earlier or (storage is earlier.storage() and storage in self._memory):
            raise UsageError(
                f"The module's {name!r} has moved since the last gs.assign_grads, but these gradients were "
                f"taken at the same copy of it as then, so the loss would never fall. {CALL_AGAIN}"
            )

    def take_back(self, written: Collection[int]) -> None:
        """The parameters with these ids are about to be updated in place."""
        if self._was_shared:
            return
        for name in self._live:
            if id(parameter := self.parameters[name]) in written and id(parameter) not in self._taken:
                self._taken.add(id(parameter))
                refill(parameter, local_of(parameter).detach().clone())

    def names_by_address(self) -> dict[int, str]:
        """The parameters that still have a tree's values."""
        return {at: name for name, at in self._live.items()}

    def leave_behind(self, moves: Mapping[int, int]) -> None:
        """An optimizer has stepped the leaves at these addresses, and returned leaves at those."""
        left = [name for name, at in self._live.items() if moves.get(at, at) != at]
        self._check_untied(left)
        left += [
            n for n, copy in self._copies.items() if copy.address in moves and copy.storage() is not None
        ]
        for name in left:
            parameter, address = self.parameters[name], self._live.pop(name, None)
            self._copies.pop(name, None)
            if not isinstance(parameter, Stale) and addresses([parameter]) == [address]:
                make_stale(parameter, f"the module's {name!r}")

    def _check_untied(self, left: Sequence[str]) -> None:
        if not left:
            return
        others = {name: x for name, x in self.parameters.items() if not isinstance(x, Stale)}
        first: dict[int, str] = {}
        for name, at in zip(others, addresses(list(others.values())), strict=True):
            if at and first.setdefault(at, name) != name and (name in left or first[at] in left):
                raise UsageError(
                    f"The module's {first[at]!r} and {name!r} are separate parameters that share memory, but "
                    "opt.step gives each its own, so they would come untied. Tie them as one parameter "
                    "(`b.weight = a.weight`), or pass the module itself to the transform and to opt.step."
                )

    def _see(self, parameters: Mapping[str, Tensor]) -> None:
        self.parameters, live = parameters, self._live_among(parameters)
        self._live = dict(zip(live, addresses(list(live.values())), strict=True))
        self._memory.update(_storage_of(live[name]) for name, at in self._live.items() if at)

    def _live_among(self, parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {n: x for n, x in parameters.items() if n in self.names and not isinstance(x, Stale)}


handouts: weakref.WeakKeyDictionary[nn.Module, Handout] = weakref.WeakKeyDictionary()
"""The modules that have gone through `gs.functional`."""
differentiated: weakref.WeakSet[nn.Module] = weakref.WeakSet()
"""The modules that a transform has been given as its parameters."""
_stepped: weakref.WeakValueDictionary[tuple[int, str], torch.UntypedStorage] = weakref.WeakValueDictionary()
"""The memory that an optimizer has stepped and several modules shared, by its address and name."""


def handed_out() -> list[tuple[str, Tensor]]:
    """The parameters that trees stand for, with their names in their modules."""
    return [pair for handout in list(handouts.values()) for pair in handout.parameters.items()]


def check_replaceable(leaves: Iterable[Tensor]) -> None:
    """Raise if one of `leaves`, for which `opt.step` returns new memory, is trained as a module's own."""
    loose = {id(x) for x in leaves if isinstance(x, nn.Parameter)}
    for module in list(differentiated) if loose else ():
        if name := next((name for name, x in module.named_parameters() if id(x) in loose), None):
            raise UsageError(
                f"opt.step got {name!r} of a {type(module).__name__} that a transform has differentiated. It "
                "would return a new tensor, and the module would never move. Pass `donate=True` to update it "
                "in place, or start from `gs.functional(module)` to train a tree."
            )


def take_back(parameters: Iterable[Tensor]) -> None:
    """Tell the modules that `opt.step` is about to write these parameters of theirs."""
    if current := [handout for handout in list(handouts.values()) if not handout.is_left_behind]:
        written = set(map(id, parameters))
        for handout in current if written else ():
            handout.take_back(written)


def leave_behind(old: Sequence[Tensor], new: Sequence[Tensor]) -> None:
    """Tell the modules that a functional optimizer has returned the leaves `new` for the leaves `old`."""
    current = [handout for handout in list(handouts.values()) if not handout.is_left_behind]
    if current or _stepped:
        before, after = addresses(old), addresses(new)
        if before == after and not any(handout.has_copies for handout in current):
            return
        moves = {at: to for at, to in zip(before, after, strict=True) if at}
        if len(current) > 1 or _stepped:
            _check_stepped_once(
                [(at, x) for at, x in zip(before, old, strict=True) if moves.get(at, at) != at], current
            )
        for handout in current:
            handout.leave_behind(moves)


def _check_stepped_once(leaves: Sequence[tuple[int, Tensor]], current: Sequence[Handout]) -> None:
    """Raise if the trees of two modules that share a parameter both step it."""
    pairs = [pair for handout in current for pair in handout.names_by_address().items()]
    owners = collections.Counter(at for at, _ in pairs)
    shared, stepped = {at: name for at, name in pairs if owners[at] > 1}, dict(_stepped.keys())
    for at, _ in leaves:
        if at in stepped:
            raise UsageError(
                f"Two modules that went through gs.functional share {stepped[at]!r}, and opt.step gives each "
                "of their trees its own, so it would come untied. Call gs.functional once, on an "
                "`nn.ModuleDict` of both, or pass the modules themselves to the transform and to opt.step."
            )
        if at in shared:
            stepped[at] = shared[at]
    _stepped.update({(at, shared[at]): _storage_of(leaf) for at, leaf in leaves if at in shared})


def leave_buffers_behind(module: nn.Module, names: Iterable[str]) -> None:
    """A transform has returned changed state for these buffers."""
    buffers = named_tensors(module)[1]
    for name in names:
        if name in buffers and not isinstance(buffers[name], Stale) and not buffers[name].is_meta:
            make_stale(buffers[name], f"the module's {name!r}")


def _copy_of(leaf: Tensor, address: int) -> _Copy:
    return _Copy(weakref.ref(_storage_of(leaf)), address, write_count(leaf))


def _storage_of(tensor: Tensor) -> torch.UntypedStorage:
    storage: torch.UntypedStorage = shards_of([tensor])[0].untyped_storage()
    return storage


def _has_values(leaf: Tensor | None, parameter: Tensor) -> bool:
    """Whether `leaf`, cast to match, equals the parameter. This reads the host."""
    if leaf is None or is_distributed(parameter) or parameter.is_meta:
        return leaf is None
    with bypassing_modes():
        [leaf] = unwrapped([leaf])
        return leaf.shape == parameter.shape and torch.equal(leaf.detach().to(parameter), parameter.detach())
