"""Where a module and its submodules look up their tensors."""

import itertools
import operator
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from gradsync._errors import UsageError
from gradsync._torch.func import without_dead_wrappers
from gradsync._torch.modules import (
    BUFFERS,
    PARAMETERS,
    SUBMODULES,
    derived_attributes,
    is_compiled,
    is_fully_sharded,
)

Table: TypeAlias = dict[str, Any]


class Slot:
    """The table in which one submodule looks up its parameters, or its buffers."""

    def __init__(self, module: nn.Module, kind: str, own: Table, names: dict[str, str]) -> None:
        self.module, self.attributes, self.kind, self.own = module, vars(module), kind, own
        self.names = names
        """Each entry's name in the whole module. Tied tensors share one."""
        self.written: dict[bool, set[str]] = {}
        """For each value of `module.training` tried so far, the buffers whose values a call changed."""

    def table(self, tensors: Mapping[str, Tensor]) -> Table:
        """A table like the module's own, with `tensors` wherever they have an entry's name."""
        table = self.own.copy()
        for entry, name in self.names.items():
            if name in tensors:
                table[entry] = tensors[name]
        return table


class Binding:
    """A module's slots. It is valid until a submodule, parameter or buffer is added, removed or replaced."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self._modules = module, list(module.modules())
        self.attributes = list(map(vars, self._modules))
        self.parameters, self.buffers = _slots(module, PARAMETERS), _slots(module, BUFFERS)
        self.slots = {id(slot.own): slot for slot in self.parameters + self.buffers}
        self.recurrent = [slot for slot in self.parameters if isinstance(slot.module, nn.RNNBase)]
        self.has_compiled_part = any(map(is_compiled, self._modules))
        self.own_parameters = read((slot, slot.own) for slot in self.parameters)
        self.buffer_names = dict.fromkeys(name for slot in self.buffers for name in slot.names.values())
        self.thread: int | None = None
        """The thread that is calling the module through this binding."""
        self._derived = [(sub, name) for sub in self._modules for name in derived_attributes(sub)]
        tables = [_own(sub, kind) for sub in self._modules for kind in (PARAMETERS, BUFFERS)]
        self._empty_tables = [table for table in tables if not table]
        self._without_parameters = [table for table in tables[::2] if not table]
        self._parameter_tables = [slot.own for slot in self.parameters]
        self._buffer_tables = [slot.own for slot in self.buffers]
        self._submodules = [attributes[SUBMODULES].copy() for attributes in self.attributes]
        self._parameter_entries = list(values_of(self._parameter_tables))
        self._buffer_entries = list(map(list, self._buffer_tables))

    def is_current(self) -> bool:
        return (
            not any(self._empty_tables)
            and list(map(operator.itemgetter(SUBMODULES), self.attributes)) == self._submodules
            and list(map(list, self._buffer_tables)) == self._buffer_entries
            and is_same(list(values_of(self._parameter_tables)), self._parameter_entries)
        )

    def own_buffers(self) -> dict[str, Tensor]:
        return read((slot, slot.own) for slot in self.buffers)

    def derived(self) -> list[Any]:
        """The attributes that torch derives from parameters, which a call overwrites."""
        return [getattr(module, name, None) for module, name in self._derived]

    def restore_derived(self, values: list[Any]) -> None:
        for (module, name), value in zip(self._derived, values, strict=True):
            module.__dict__[name] = value

    def drop_aliases(self) -> None:
        """Take back the stand-ins that `self.alias = weight` has registered with submodules that had none."""
        for table in filter(None, self._without_parameters):
            for name in [name for name, x in table.items() if type(x) is Tensor]:
                del table[name]

    def unwrap_attributes(self) -> None:
        """A tensor that `forward` kept under torch.func would be a dead wrapper, which cannot be copied."""
        if Tensor not in set(map(type, values_of(self.attributes))):
            return
        for attributes in self.attributes:
            attributes |= {k: without_dead_wrappers(x) for k, x in attributes.items() if type(x) is Tensor}


def read(tables: Iterable[tuple[Slot, Table]]) -> dict[str, Tensor]:
    """The tensors in each slot's table, by their names in the whole module."""
    pairs = ((slot.names.get(entry), x) for slot, table in tables for entry, x in table.items())
    return {name: x for name, x in pairs if name is not None and x is not None}


def values_of(tables: Iterable[Table]) -> Iterable[Any]:
    return itertools.chain.from_iterable(map(dict.values, tables))


def is_same(first: list[Any], second: list[Any]) -> bool:
    """Whether two lists hold the very same objects."""
    return len(first) == len(second) and all(map(operator.is_, first, second))


def _own(module: nn.Module, kind: str) -> Table:
    table = vars(module)[kind]
    own: Table = getattr(table, "own", table)  # Inside a transform, a `Lookup` may stand in its place.
    return own


def _slots(module: nn.Module, kind: str) -> list[Slot]:
    slots, first_names = [], dict[int, str]()
    for prefix, sub in module.named_modules():
        own = _own(sub, kind)
        names = {entry: f"{prefix}.{entry}" if prefix else entry for entry in own}
        names |= {
            entry: first_names.setdefault(id(x), names[entry]) for entry, x in own.items() if x is not None
        }
        if names:
            slots.append(Slot(sub, kind, own, names))
    return slots


def check_kinds(module: nn.Module, is_substituted: bool = True) -> None:
    """Raise if a submodule cannot be differentiated, or if `is_substituted` cannot run on other tensors."""
    for name, sub in module.named_modules():
        where = repr(name) if name else "The module"
        if isinstance(sub, nn.parallel.DistributedDataParallel | nn.DataParallel):
            raise UsageError(
                f"{where} is a {type(sub).__name__}, which gradsync replaces. Use its `.module`."
            )
        if is_fully_sharded(sub):
            raise UsageError(
                f"{where} is under `fully_shard`, whose hooks gather its parameters and reduce its "
                "gradients. Leave that out, and shard the parameters with `gs.distribute`."
            )
        if is_substituted and isinstance(sub, torch.jit.ScriptModule):
            raise UsageError(
                f"{where} is TorchScript, which cannot run on other parameters. Use the original."
            )
        if any(map(nn.parameter.is_lazy, sub.parameters(recurse=False))):
            raise UsageError(
                f"{where} is a lazy module that has no parameters yet. Call the model once first."
            )
