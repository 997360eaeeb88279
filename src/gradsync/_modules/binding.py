"""Running a module on other tensors than its own, and leaving it as it was."""

import collections
import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor, nn

from gradsync._autodiff.audit import functional_modules
from gradsync._autodiff.checkpoint import Restore, surroundings
from gradsync._autodiff.module_calls import ModuleCalls, at_exit_once
from gradsync._autodiff.scope import active_scopes
from gradsync._errors import UsageError
from gradsync._torch.func import func_level, is_tracked, without_dead_wrappers
from gradsync._torch.modules import BUFFERS, PARAMETERS, derived_attributes

Table: TypeAlias = dict[str, Any]


class Slot(NamedTuple):
    """The table in which one submodule looks up its parameters, or its buffers."""

    module: nn.Module
    kind: str
    own: Table
    names: dict[str, str]
    """Each entry's name in the whole module. Tied tensors share one."""

    def table(self, tensors: Mapping[str, Tensor]) -> Table:
        """A table like the module's own, with `tensors` wherever they have an entry's name."""
        table = self.own.copy()
        for entry, name in self.names.items():
            if name in tensors:
                table[entry] = tensors[name]
        return table


class Binding:
    """A module's slots, found once. Whole tables are swapped, so the module's own are never written."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        functional_modules.add(module)
        self.parameters, self.buffers = _slots(module, PARAMETERS), _slots(module, BUFFERS)
        self._slots = self.parameters + self.buffers
        self._modules = list(module.modules())
        self._derived = [(sub, name) for sub in self._modules for name in derived_attributes(sub)]

    def own_buffers(self) -> dict[str, Tensor]:
        return read(self.buffers, [slot.own for slot in self.buffers])

    @contextlib.contextmanager
    def swapped(self, parameters: list[Table], buffers: list[Table]) -> Iterator[None]:
        """Have each slot's module use the table given for it."""
        places = [(slot.module.__dict__, slot.kind) for slot in self._slots]
        before = [attributes[kind] for attributes, kind in places]
        derived = [getattr(module, name) for module, name in self._derived]
        try:
            for (attributes, kind), table in zip(places, parameters + buffers, strict=True):
                attributes[kind] = table
            yield
        finally:
            for (attributes, kind), table in zip(places, before, strict=True):
                attributes[kind] = table
            self._restore(derived)

    def _restore(self, derived: list[Any]) -> None:
        for (module, name), value in zip(self._derived, derived, strict=True):
            module.__dict__[name] = value

    @contextlib.contextmanager
    def announced(
        self, params: Mapping[str, Tensor], parameters: list[Table], buffers: list[Table], stateful: bool
    ) -> Iterator[None]:
        """Let the enclosing transforms, and any `gs.checkpoint` inside, know of this call."""
        scopes = active_scopes()
        if scopes:
            scopes[0].state(ModuleCalls).replaced.append(functools.partial(self._replaced, params))
            if self._derived:  # A recomputation derives them again.
                at_exit_once(
                    scopes[0], (self, "derived"), self._restore, [getattr(*place) for place in self._derived]
                )
            if func_level():
                at_exit_once(scopes[0], (self, "wrappers"), self._unwrap_attributes)
                scopes[0].state(ModuleCalls).seals.append(functools.partial(self._sealed, params))

        def snapshot() -> Restore:
            frozen = [copied(table) for table in buffers] if stateful else buffers
            return lambda: self._resumed(
                parameters, [copied(t) for t in frozen] if stateful else frozen, stateful
            )

        token = surroundings.set((*surroundings.get(), snapshot))
        try:
            yield
        finally:
            surroundings.reset(token)

    @contextlib.contextmanager
    def _resumed(self, parameters: list[Table], buffers: list[Table], stateful: bool) -> Iterator[None]:
        with self.swapped(parameters, buffers), self.announced({}, parameters, buffers, stateful):
            yield

    def _sealed(self, params: Mapping[str, Tensor]) -> contextlib.AbstractContextManager[None]:
        sealed: list[Any] = [_Sealed(slot, params) for slot in self.parameters]
        return self.swapped(sealed, [slot.own for slot in self.buffers])

    def _replaced(self, params: Mapping[str, Tensor]) -> list[tuple[str, Tensor]]:
        """The module's own parameters for which tracked ones stood in, under each of their names."""
        own = dict(self.module.named_parameters(remove_duplicate=False))
        replaced = {id(own[name]) for name, x in params.items() if name in own and is_tracked(x)}
        return [(name, x) for name, x in own.items() if id(x) in replaced]

    def _unwrap_attributes(self) -> None:
        """A tensor that `forward` kept on the module would be a dead wrapper, which cannot be copied."""
        for attributes in map(vars, self._modules):
            if Tensor in map(type, attributes.values()):
                attributes |= {
                    k: without_dead_wrappers(x) for k, x in attributes.items() if type(x) is Tensor
                }


class _Sealed(collections.UserDict[str, Any]):
    """A module's own table, which refuses the entries that `params` stood in for."""

    def __init__(self, slot: Slot, params: Mapping[str, Tensor]) -> None:
        self.data = self.own = slot.own
        self._names = {entry: name for entry, name in slot.names.items() if name in params}

    def __getitem__(self, entry: str) -> Any:
        if entry in self._names:
            raise UsageError(
                f"An autograd.Function's backward reads {self._names[entry]!r} from the module, which under "
                'torch.func has its own parameters back by then. Pass `engine="autograd"`, or use '
                "`gs.checkpoint` in its place."
            )
        return self.data[entry]


def read(slots: list[Slot], tables: list[Table]) -> dict[str, Tensor]:
    """The tensors in `tables`, by their names in the whole module."""
    pairs = (
        (slot.names.get(entry), x)
        for slot, table in zip(slots, tables, strict=True)
        for entry, x in table.items()
    )
    return {name: x for name, x in pairs if name is not None and x is not None}


def copied(tensors: Mapping[str, Any]) -> Table:
    return {name: x.clone() if isinstance(x, Tensor) else x for name, x in tensors.items()}


def _slots(module: nn.Module, kind: str) -> list[Slot]:
    slots, first_names = [], dict[int, str]()
    for prefix, sub in module.named_modules():
        own = sub.__dict__[kind]
        own = getattr(own, "own", own)  # Inside a transform, a `RecomputeParams` may stand in its place.
        names = {entry: f"{prefix}.{entry}" if prefix else entry for entry in own}
        names |= {
            entry: first_names.setdefault(id(x), names[entry]) for entry, x in own.items() if x is not None
        }
        if names:
            slots.append(Slot(sub, kind, own, names))
    return slots
