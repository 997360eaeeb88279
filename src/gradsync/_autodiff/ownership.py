"""Noticing when a module and the tree that `gs.functional` made of it stop describing one model.

[Note: who owns the parameters]

The tree starts out in the module's memory. From there, a program goes one of two ways:

- A `torch.optim` optimizer writes that memory, and the tree follows. This breaks if the module gets other
  memory (`.to()`, `vector_to_parameters`, a new layer), or if the tree is a copy.
- `gs.optimizer` makes new trees, and the module is *left behind* until `gs.assign_params`. This breaks if the
  program goes on using or editing the module.

Neither a reference model nor perturbed parameters are a fault, so a tree that merely differs from its module
gets no warning. On a steady step, each check compares two lists of addresses or write counts.
"""

import collections
import operator
import weakref
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradsync._errors import listing, warn
from gradsync._torch.autograd import write_count, write_counts
from gradsync._torch.func import unwrapped
from gradsync._tree.distributed import is_distributed, local_of

requires_grad = operator.attrgetter("requires_grad")
CALL_AGAIN = "Call `gs.functional` again after changing the module, and use the new `params`."


class WarnOnce(set[str]):
    """The subjects that have had their warning."""

    def give(self, message: str, subject: str = "") -> None:
        if (subject or message) not in self:
            self.add(subject or message)
            warn(message)


class _Copy(NamedTuple):
    """A leaf outside the module's memory, at which a gradient was taken."""

    name: str
    storage: weakref.ref[torch.UntypedStorage]
    writes: int


class Ownership:
    """What is known about one module's parameters, and about the trees that have stood in for them."""

    events = 0
    """How many modules have been handed out or left behind. After each, a transform watches its next run."""

    def __init__(self) -> None:
        Ownership.events += 1
        self.parameters: Mapping[str, Tensor] = {}
        """The module's own, when it was last seen."""
        self.handed_out: set[str] = set()
        """The names that have been in a tree."""
        self.is_toggled = False
        """Whether a loss freezes and unfreezes the module, and so expects `apply` to follow that."""
        self.always_frozen: set[str] | None = None
        """The names that were frozen in every gradient since the last `assign_grads`."""
        self._addresses: dict[str, int] = {}
        self._writes: list[int] = []
        """The module's write counts at the last `assign_grads`, or since it has been left behind."""
        self._storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        """The memory that the module has shared with a tree, now or in the past."""
        self._tree: dict[str, int] = {}
        """The addresses of the latest tree that was shared or differentiated."""
        self._frozen: dict[int, str] = {}
        """The leaves of that tree, by address, whose parameters were frozen."""
        self._is_behind = False
        """Whether that tree is known to have left the module, as after `gs.optimizer` moves it."""
        self._takes_grads = False
        self._copy: _Copy | None = None
        """The first copy that was differentiated since the last `assign_grads`."""
        self._earlier_copy: _Copy | None = None
        self._was_shared = False
        """Whether the module's own memory was differentiated since the last `assign_grads`."""
        self._was_left_behind = False
        self._was_updated = False
        """Whether `gs.optimizer` has ever left the module behind."""
        self._norms: dict[str, Tensor] = {}
        """The parameters' norms when the module was first left behind, until the next call of `apply`.

        A write through `.data` is not counted, so only the values show it.
        """
        self._unshared: set[int] = set()
        """The addresses that `gs.distribute` or `gs.replicate` gave the module, until a tree has one."""
        self.warnings = WarnOnce()

    def share(self, parameters: Mapping[str, Tensor], names: Iterable[str]) -> None:
        """A tree with `names` now shares the module's memory."""
        self._see(parameters)
        self._tree = {name: self._addresses[name] for name in names if self._addresses[name]}
        self._storages.update(parameters[name].untyped_storage() for name in self._tree)
        self._is_behind, self._frozen, self.always_frozen = False, {}, None
        self._norms = {}
        self._unshared = set()

    def note_replaced(self, replacements: Iterable[Tensor]) -> None:
        """The module has these new parameters, whose memory no earlier tree shares."""
        if self.handed_out and (shards := list(map(local_of, replacements))):
            self._unshared = set(addresses(shards)) - {0}

    def note_read(self, leaves: Collection[Tensor]) -> None:
        """These plain tensors or shards are being differentiated or gathered."""
        if self._unshared and not self._unshared.isdisjoint(addresses(leaves)):
            self._unshared = set()

    def start_as_copy(self, parameters: Mapping[str, Tensor], edited: Iterable[str]) -> None:
        """The module is a copy, and shares memory with no tree. `edited` is the original's `edits`."""
        self._see(parameters)
        self._addresses.update(dict.fromkeys(self._addresses.keys() & edited, -1))
        self._is_behind = True

    def edits(self, parameters: Mapping[str, Tensor]) -> set[str]:
        """The parameters that have other memory than when last seen, or were written while left behind."""
        own = list(parameters.values())
        found = addresses(own)
        is_written = self._is_behind and write_counts(own) != self._writes
        if parameters is self.parameters and found == list(self._addresses.values()) and not is_written:
            return set()
        now = dict(zip(parameters, found, strict=True))
        edited = {name for name in now.keys() | self._addresses if now.get(name) != self._addresses.get(name)}
        if self._is_behind:
            counts = dict(zip(self._addresses, self._writes, strict=True))
            edited.update(name for name, x in parameters.items() if write_count(x) != counts.get(name))
        return edited

    def check_edits(self, parameters: Mapping[str, Tensor], params: Mapping[str, Tensor]) -> None:
        """Warn if the module was given values that `params` lacks, since it was last seen."""
        known, edited, self.parameters = self._addresses, self.edits(parameters), parameters
        if self._norms:
            norms, self._norms = self._norms, {}
            kept = norms.keys() - edited
            edited.update(n for n in kept if not _norm(parameters[n]).allclose(norms[n], equal_nan=True))
        if not edited:
            return
        self._see(parameters)
        names = [name for name in params if name in edited and name in known and self._addresses[name]]
        if lost := [name for name in names if not has_values(params[name], parameters[name])]:
            self.warnings.give(
                f"The module's {listing(lost, 3)} changed after gs.functional, but `params` still has other "
                f"values, so the change has no effect. {CALL_AGAIN} To put values into the module for "
                "sampling, use `gs.assign_params`.",
                subject="apart",
            )

    def note_gradient(self, tracked: Mapping[str, Tensor]) -> None:
        """A gradient is being taken at the leaves `tracked`."""
        leaves, own = unwrapped(tracked.values()), self.parameters
        self.note_read(leaves)
        self._tree = tree = dict(zip(tracked, addresses(leaves), strict=True))
        frozen = set()
        if not all(map(requires_grad, own.values())):
            frozen = {name for name in tree if not own[name].requires_grad}
        self._frozen = {tree[name]: name for name in frozen}
        self.always_frozen = frozen if self.always_frozen is None else frozen & self.always_frozen
        if tree.items() <= self._addresses.items():
            self._was_shared, self._is_behind = True, False
        elif self._copy is None:
            name, leaf = next(
                p for p in zip(tree, leaves, strict=True) if tree[p[0]] != self._addresses[p[0]]
            )
            if tree[name] and self._addresses[name]:
                self._copy = _Copy(name, weakref.ref(leaf.untyped_storage()), write_count(leaf))
                if not self._takes_grads:
                    self._announce()

    def note_assigned_grads(self, parameters: Mapping[str, Tensor]) -> None:
        """Warn if the gradients come from a tree that does not follow the module's optimizer."""
        copy, earlier, known, writes = self._copy, self._earlier_copy, self._addresses, self._writes
        was_shared, self._was_shared, self.always_frozen = self._was_shared, False, None
        self._earlier_copy, self._copy, self._takes_grads, self._is_behind = copy, None, True, False
        self._see(parameters)
        # A compiled step does not run `apply`, so only this check sees the module get other memory.
        stale = [name for name in self._tree if known.get(name) != self._addresses.get(name)]
        if copy and not was_shared and (storage := copy.storage()) is not None:
            stood_still = earlier and earlier.storage() is storage and earlier.writes == copy.writes
            if storage in self._storages or (stood_still and writes != self._writes):
                stale.append(copy.name)
        if self._unshared:
            self.warnings.give(
                "gs.distribute or gs.replicate gave the module new parameters after gs.functional, so "
                f"`params` will not follow the optimizer and the loss will not move. {CALL_AGAIN}",
                subject="apart",
            )
        if stale:
            self.warnings.give(
                f"These gradients were taken at a {stale[0]!r} that does not share memory with the module's, "
                "so it will not follow the optimizer and the loss will not move. `params` is a copy, or the "
                f"module was since moved, cast or pointed at other values. {CALL_AGAIN}",
                subject="apart",
            )

    @property
    def takes_grads(self) -> bool:
        """Whether `gs.assign_grads` has filled the module."""
        return self._takes_grads

    def note_update(self, grads: Mapping[int, Tensor | None], in_place: bool) -> None:
        """`gs.optimizer` is moving the leaves at these addresses."""
        if not self._tree or not all(self._tree.values()) or not grads.keys() >= set(self._tree.values()):
            return
        if not self._is_behind and not (in_place and self._tree.items() <= self._addresses.items()):
            self._leave_behind()
        if "frozen" in self.warnings:
            return
        frozen = {name: grads[address] for address, name in self._frozen.items()}
        if names := [name for name, grad in frozen.items() if grad is not None and _is_nonzero(grad)]:
            self.warnings.give(
                f"The module's {listing(names, 3)} was frozen after gs.functional, but it is still in "
                f"`params`, so the optimizer keeps training it. {CALL_AGAIN}",
                subject="frozen",
            )

    def check_direct_use(self, used: Mapping[int, bool]) -> None:
        """Warn if a loss computed with parameters that were left behind.

        `used` tells, by the id of each tensor, whether grad mode was on. A tree that is updated by hand
        looks like a perturbed one, so in that case a use under `no_grad` counts as a reference model.
        """
        seems_behind = not self._takes_grads and not self._tree.items() <= self._addresses.items()
        if not self._is_behind and not seems_behind:
            return
        pairs = ((name, id(x)) for name, x in self.parameters.items() if self._addresses[name])
        names = [n for n, key in pairs if n in self._tree and key in used and (self._is_behind or used[key])]
        if names:
            self.warnings.give(
                f"The loss uses {listing(names, 3)} directly from a module that still has its old values, "
                "since only `params` has been updated. Call `apply(params, ...)` in place of the module, or "
                "bring it up to date with `gs.assign_params`.",
                subject="behind",
            )

    def _leave_behind(self) -> None:
        if not self._was_updated:
            self._was_updated = True
            self._norms = {n: _norm(self.parameters[n]) for n in self._tree if self._addresses.get(n)}
            self._check_shared_memory()
        self._is_behind = True
        self._announce()
        self._writes = write_counts(list(self.parameters.values()))

    def _check_shared_memory(self) -> None:
        """Warn of separate parameters in one place in memory, which only an update in place keeps equal."""
        sharing = collections.defaultdict(list)
        for name, address in self._addresses.items():
            sharing[address].append(name)
        for address, names in sharing.items():
            if address and len(names) > 1 and not self._tree.keys().isdisjoint(names):
                self.warnings.give(
                    f"The module's {listing(names, 3)} are separate parameters that share memory, but "
                    "gs.optimizer gives each its own, so they come untied. Tie them as one parameter "
                    "(`b.weight = a.weight`), and transpose or reshape it in `forward`.",
                    subject="untied",
                )

    def _announce(self) -> None:
        if not self._was_left_behind:
            self._was_left_behind = True
            Ownership.events += 1

    def _see(self, parameters: Mapping[str, Tensor]) -> None:
        own = list(parameters.values())
        self.parameters, self._writes = parameters, write_counts(own)
        self._addresses = dict(zip(parameters, addresses(own), strict=True))


owners: weakref.WeakKeyDictionary[nn.Module, Ownership] = weakref.WeakKeyDictionary()
"""The modules whose parameters have been handed out as a tree."""


def ownership_of(module: nn.Module) -> Ownership:
    if module not in owners:
        owners[module] = Ownership()
    return owners[module]


def note_update(params: Sequence[Tensor], grads: Sequence[Tensor | None], in_place: bool) -> None:
    """Tell the modules that a functional optimizer is about to move `params` by `grads`."""
    by_address = dict(zip(addresses(params), grads, strict=True))
    for ownership in list(owners.values()):
        ownership.note_update(by_address, in_place)


def note_replaced(replacements: Iterable[Tensor]) -> None:
    """Tell the modules that hold some of these new parameters."""
    new = set(map(id, replacements))
    for module, ownership in list(owners.items()):
        ownership.note_replaced(x for x in module.parameters() if id(x) in new)


def note_gathered(shards: Collection[Tensor]) -> None:
    """Tell the modules which shards are being gathered, since `apply` sees only the whole copies."""
    for ownership in list(owners.values()):
        ownership.note_read(shards)


def check_direct_use(used: Mapping[int, bool]) -> None:
    """`Ownership.check_direct_use` for every module."""
    for ownership in list(owners.values()):
        ownership.check_direct_use(used)


def addresses(tensors: Collection[Any]) -> list[int]:
    """Where each tensor's values start in memory. It is 0 if they have no one place, as in a `DTensor`."""
    try:
        return list(map(Tensor.data_ptr, tensors))
    except (RuntimeError, TypeError):
        return [0] if len(tensors) == 1 else [address for x in tensors for address in addresses([x])]


def has_values(leaf: Tensor, parameter: Tensor) -> bool:
    """Whether `leaf`, cast to match, equals the module's tensor. This reads the host."""
    [leaf] = unwrapped([leaf])
    return leaf.shape == parameter.shape and torch.equal(leaf.detach().to(parameter), parameter.detach())


def _norm(parameter: Tensor) -> Tensor:
    [values] = unwrapped([parameter.detach()])
    norm: Tensor = torch.linalg.vector_norm(values, dtype=torch.promote_types(values.dtype, torch.float32))
    return norm


def _is_nonzero(grad: Tensor) -> bool:
    return not is_distributed(grad) and bool(grad.any())
