"""Running a module on other tensors than its own, and leaving it as it was.

[Note: tables]

A submodule looks up its parameters in one dict and its buffers in another: its *tables*. A call puts other
tables in their place, so the module's own are never written.

Code may also read a module after `apply` has returned: `torch.utils.checkpoint`, a hook, or the backward of
an `autograd.Function`. With the module's own parameters it would give a wrong gradient and no error. So until
the transform ends, a `Lookup` stands in for each table. It looks at which autograd node is running, and
answers for the call that recorded that node. It also lets `apply.call` pay only for the submodules it uses.
"""

import contextlib
import copy
import functools
import threading
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

from torch import Tensor

from gradsync._autodiff.interrupts import repair_if_interrupted
from gradsync._autodiff.module_calls import ModuleCalls
from gradsync._autodiff.recompute.checkpoint import Restore, surroundings
from gradsync._autodiff.scope import Scope
from gradsync._binding.binding import Binding, Slot, Table, is_same, values_of
from gradsync._binding.recompute import Rewind, copied
from gradsync._errors import UsageError
from gradsync._torch.autograd import is_running_function, next_node_number, running_node, write_count
from gradsync._torch.clones import clone_on_write
from gradsync._torch.func import func_level, unwrapped
from gradsync._torch.modules import PARAMETERS
from gradsync._torch.transforms import OutsideTransforms
from gradsync._tree.leaves import have_same_values

_TWO_THREADS = (
    "Two threads are using one module through `apply` at once, so each would see the other's parameters. "
    "Give each thread a `copy.deepcopy(apply)`, or take turns with a lock."
)


class ModuleCall:
    """The tables of one call of a module on other parameters. Each is made when it is first needed."""

    def __init__(self, binding: Binding, params: Mapping[str, Tensor], calls: "ScopeCalls | None") -> None:
        self.binding, self.params, self._calls = binding, params, calls
        self.is_under_func = func_level() > 0
        self.buffers: dict[Slot, Table] = {}
        self._parameters: dict[Slot, Table] = {}
        self._rewinds: dict[Slot, Rewind] = {}
        self._placed: list[Any] = []
        """The entries of the parameter tables, as they were made."""
        for slot in binding.recurrent:
            # cuDNN's layers move the weights that they are given into one block of memory, with `set_`.
            self._place(slot, {name: params[name].clone() for name in slot.names.values() if name in params})

    def table(self, slot: Slot) -> Table:
        if slot.kind is PARAMETERS:
            return self._parameters[slot] if slot in self._parameters else self._place(slot, self.params)
        if slot not in self.buffers:
            self.buffers[slot] = self._buffer_table(slot)
        return self.buffers[slot]

    def backward_table(self, slot: Slot, node: tuple[int, int]) -> Table:
        """The table for code that runs in a backward pass, at one of this call's nodes."""
        return self.table(slot)

    @contextlib.contextmanager
    def running(self, is_whole: bool = False) -> Iterator[None]:
        """Have the module use this call's tables. With `is_whole` it is expected to use all of them."""
        binding, calls = self.binding, self._calls
        # Plain dicts are faster to read than a `Lookup`, and an enclosing call may have covered the lookups.
        # Dynamo would guard on a lookup's state, and compile again on every step.
        is_lazy = calls is not None and calls.is_idle and not is_whole and not binding.has_compiled_part
        slots = () if is_lazy else binding.slots.values()
        before, derived = [slot.attributes[slot.kind] for slot in slots], binding.derived()
        earlier_thread, thread = binding.thread, threading.get_ident()
        if earlier_thread not in (None, thread):
            raise UsageError(_TWO_THREADS)
        token = surroundings.set((*surroundings.get(), self.snapshot))
        try:
            binding.thread = thread
            for slot in slots:
                slot.attributes[slot.kind] = self.table(slot)
            with calls.running(self, is_lazy) if calls else contextlib.nullcontext():
                yield
        finally:
            for slot, table in zip(slots, before, strict=True):
                slot.attributes[slot.kind] = table
            binding.restore_derived(derived)
            surroundings.reset(token)
            binding.thread = earlier_thread

    def unflagged_parameters(self) -> list[Any]:
        """The stand-ins that must pose as parameters. A transform sees to all but the RNNs' clones."""
        recurrent = values_of(self._parameters[slot] for slot in self.binding.recurrent)
        return list(recurrent if self._calls else self._placed)

    def replaced_parameters(self) -> list[str]:
        """The parameters that `forward` assigned, which last only as long as this call."""
        if is_same(list(values_of(self._parameters.values())), self._placed):
            return []
        placed, tables = set(map(id, self._placed)), self._parameters.items()
        return [
            s.names.get(key, key) for s, table in tables for key, x in table.items() if id(x) not in placed
        ]

    def _place(self, slot: Slot, tensors: Mapping[str, Tensor]) -> Table:
        table = self._parameters[slot] = slot.table(tensors)
        self._placed += table.values()
        return table

    def _buffer_table(self, slot: Slot) -> Table:
        return slot.own

    def snapshot(self) -> Restore:
        """A way for `gs.checkpoint` to bring the module back to where it is now."""
        saved = {slot: copied(self.table(slot), clone_on_write) for slot in self.binding.buffers}

        def restore() -> contextlib.AbstractContextManager[None]:
            again = copy.copy(self)
            again.buffers = {slot: copied(table, clone_on_write) for slot, table in saved.items()}
            again._rewinds = {}
            return again.running()

        return restore


class StatelessCall(ModuleCall):
    """A call that uses the module's own buffers, and must not write them.

    Some writes, such as BatchNorm's, leave no mark. So a submodule's first call in each mode works on copies.
    """

    def __init__(self, binding: Binding, params: Mapping[str, Tensor], calls: "ScopeCalls | None") -> None:
        super().__init__(binding, params, calls)
        self._before: dict[Slot, tuple[bool, dict[str, tuple[Tensor, int]]]] = {}
        """For each slot, its module's mode, and each buffer with its write count."""

    def written_buffers(self) -> list[str]:
        written = []
        for slot, (mode, before) in self._before.items():
            names = [
                slot.names.get(entry, entry)
                for entry, x in self.buffers[slot].items()
                if x is not None and _is_written(x, before.get(entry), slot.own.get(entry))
            ]
            slot.written[mode] = set(names)
            written += names
        return written

    def _buffer_table(self, slot: Slot) -> Table:
        mode = slot.module.training
        table = slot.own.copy() if slot.written.get(mode) == set() else copied(slot.own)
        self._before[slot] = mode, {entry: (x, write_count(x)) for entry, x in table.items() if x is not None}
        return table

    def snapshot(self) -> Restore:
        return self.running


class StatefulCall(ModuleCall):
    """A call that works on `working`, a copy of `state`."""

    def __init__(
        self,
        binding: Binding,
        params: Mapping[str, Tensor],
        calls: "ScopeCalls | None",
        state: Mapping[str, Tensor],
        working: Mapping[str, Tensor],
    ) -> None:
        super().__init__(binding, params, calls)
        self._state, self._working = state, working
        self._writes = {name: write_count(x) for name, x in working.items() if isinstance(x, Tensor)}

    def changed_buffers(self) -> set[str]:
        """The buffers that this call changed. Some writes leave no mark, so a first call compares values."""
        changed: set[str] = set()
        for slot, table in self.buffers.items():
            named = [(slot.names[key], x) for key, x in table.items() if slot.names.get(key) in self._writes]
            if (mode := slot.module.training) not in slot.written:
                slot.written[mode] = {name for name, x in named if _differs(x, self._state[name])}
            changed |= slot.written[mode]
            changed.update(
                n for n, x in named if x is not self._working[n] or write_count(x) != self._writes[n]
            )
        return changed

    def backward_table(self, slot: Slot, node: tuple[int, int]) -> Table:
        if slot.kind is PARAMETERS:
            return self.table(slot)
        if slot not in self._rewinds:
            self._rewinds[slot] = Rewind(slot, slot.table(self._state), self.table(slot))
            if self._calls:
                self._calls.at_exit(self._rewinds[slot].check)
        return self._rewinds[slot].table_for(node)

    def _buffer_table(self, slot: Slot) -> Table:
        return slot.table(self._working)


class ScopeCalls:
    """The calls of `apply` within the outermost transform."""

    def __init__(self) -> None:
        self.checked: dict[tuple[int, int, bool], tuple[Mapping[str, Tensor], int]] = {}
        """The trees that have passed the checks, and their sizes, by `apply`, tree and grad mode."""
        self.is_idle = False
        """Whether the lookups are in place, with no call in progress."""
        self.lazy: ModuleCall | None = None
        """The call in progress that the lookups answer for."""
        self.finished: list[tuple[range, ModuleCall]] = []
        """Each call with the numbers of the autograd nodes that it recorded."""
        self.bindings: set[Binding] = set()
        self._has_wrappers = False
        self._exits = contextlib.ExitStack()

    def admit(self, binding: Binding, scope: Scope) -> None:
        """Put lookups in place of the module's tables, until `scope` ends."""
        tables = (slot.attributes[slot.kind] for slot in binding.slots.values())
        if any(type(table) is Lookup and table.calls is not self for table in tables):
            raise UsageError(_TWO_THREADS)
        if not self.bindings:
            self.is_idle = True
            scope.exits.callback(self._close)
        if (listener := scope.state(ModuleCalls).before_first_call) is not None:
            listener(binding.module)
        self.bindings.add(binding)
        release = functools.partial(self._release, binding, binding.derived())
        repair_if_interrupted(release)
        self._exits.callback(release)
        for slot in binding.slots.values():
            if slot.attributes[slot.kind] is slot.own:
                slot.attributes[slot.kind] = Lookup(slot.own, self)

    def at_exit(self, callback: Callable[[], None]) -> None:
        self._exits.callback(callback)

    @contextlib.contextmanager
    def running(self, call: ModuleCall, is_lazy: bool) -> Iterator[None]:
        before, first = (self.is_idle, self.lazy), next_node_number()
        self.is_idle, self.lazy = False, call if is_lazy else self.lazy
        self._has_wrappers |= call.is_under_func
        try:
            yield
        finally:
            self.is_idle, self.lazy = before
        self.finished.append((range(first, next_node_number()), call))

    def _release(self, binding: Binding, derived: list[Any]) -> None:
        for slot in binding.slots.values():
            slot.attributes[slot.kind] = slot.own
        binding.thread = None
        binding.drop_aliases()
        binding.restore_derived(derived)  # A recomputation has derived them again.
        if self._has_wrappers:
            binding.unwrap_attributes()

    def _close(self) -> None:
        try:
            self._exits.close()
        finally:
            self.is_idle, self.finished, self.checked = False, [], {}


class Lookup(MutableMapping[str, Any]):
    """Stands in for one of a module's tables while a transform runs. See [Note: tables]."""

    __slots__ = ("calls", "own")

    def __init__(self, own: Table, calls: ScopeCalls) -> None:
        self.own, self.calls = own, calls

    def _table(self, entry: str | None = None) -> Table:
        call, key = self.calls.lazy, id(self.own)
        if call is not None and key in call.binding.slots:
            return call.table(call.binding.slots[key])
        node = running_node()
        if node is None:
            return self.own
        for nodes, call in self.calls.finished:
            if node[1] in nodes and key in call.binding.slots:
                slot = call.binding.slots[key]
                if call.is_under_func and entry is not None:
                    _refuse_in_function(slot.names.get(entry), call)
                return call.backward_table(slot, node)
        return self.own

    def __getitem__(self, entry: str) -> Any:
        return self._table(entry)[entry]

    def __contains__(self, entry: object) -> bool:
        return entry in self._table()

    def __setitem__(self, entry: str, value: Any) -> None:
        self._table()[entry] = value

    def __delitem__(self, entry: str) -> None:
        del self._table()[entry]

    def __iter__(self) -> Iterator[str]:
        return iter(self._table())

    def __len__(self) -> int:
        return len(self._table())

    def copy(self) -> Table:
        return self._table().copy()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the module gets a plain table."""
        return dict, (self._table(),)


def _refuse_in_function(name: str | None, call: ModuleCall) -> None:
    if name in call.params and is_running_function():
        raise UsageError(
            f"An autograd.Function's backward reads {name!r} from the module, but torch.func has stopped "
            'tracking it by then. Pass `engine="autograd"`, or use `gs.checkpoint` in its place.'
        )


def _is_written(now: Tensor, before: tuple[Tensor, int] | None, own: Tensor | None) -> bool:
    if before is None or own is None or now is not before[0] or write_count(now) != before[1]:
        return True
    return _differs(now, own)


def _differs(now: Tensor | None, before: Tensor) -> bool:
    """Whether two tensors have other values. This reads the host."""
    if now is None or now is before or now.is_meta:
        return now is None
    with OutsideTransforms():
        now, before = (x.to_dense() for x in unwrapped([now, before]))
        return not have_same_values(now, before)
