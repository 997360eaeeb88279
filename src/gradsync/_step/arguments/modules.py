"""The modules among a call's arguments.

Under plain autograd `fn` runs a module as it is, and its own parameters are differentiated. That does not
work under torch.func or inside another transform. There the call *substitutes*: other tensors stand in the
module's tables until the backward passes have ended. A distributed parameter always has such a stand-in,
which under plain autograd is differentiated as if it were the module's own.
"""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

import optree
import torch
from torch import Tensor, nn

from gradsync._autodiff.module_calls import ModuleCalls, ModuleRun
from gradsync._autodiff.recompute.checkpoint import Restore, surroundings
from gradsync._autodiff.scope import Scope
from gradsync._binding.binding import Binding, check_kinds
from gradsync._binding.substitution import ModuleCall, StatefulCall
from gradsync._blocks.deferred import write_error
from gradsync._context import Setting
from gradsync._errors import UsageError, listing
from gradsync._guard.channel import Channel
from gradsync._torch.autograd import tensor_hooks, write_counts
from gradsync._torch.clones import clone_each
from gradsync._torch.func import func_level, without_dead_wrappers
from gradsync._torch.modules import BUFFERS, named_tensors, posing_as_parameters
from gradsync._tree.distributed import has_distributed, local_of, own_rows, placement_of
from gradsync._tree.modules import PassedModule, modules_among
from gradsync._tree.scalars import vector
from gradsync._tree.structure import NAMESPACE, flatten


def modules_in(arguments: Mapping[int | str, Any]) -> list[PassedModule]:
    """The modules in these arguments, with their paths within each. An argument may be of any kind."""
    values: Any = list(arguments.values())
    try:
        kinds = set(map(type, optree.tree_leaves(values, namespace=NAMESPACE)))
        if not any(issubclass(kind, nn.Module | Mapping) or dataclasses.is_dataclass(kind) for kind in kinds):
            return []
        return [passed for value in values for passed in modules_among(*flatten(_with_fields(value)))]
    except (RecursionError, UsageError):  # An argument contains itself.
        return []


def _with_fields(tree: Any, outer: frozenset[int] = frozenset()) -> Any:
    """`tree`, with a dict of its fields for each dataclass that is not among the `outer` ones."""

    def opened(leaf: Any) -> Any:
        if isinstance(leaf, type | nn.Module) or not dataclasses.is_dataclass(leaf) or id(leaf) in outer:
            return leaf
        fields = {field.name: getattr(leaf, field.name, None) for field in dataclasses.fields(leaf)}
        return _with_fields(fields, outer | {id(leaf)})

    return optree.tree_map(opened, tree, namespace=NAMESPACE)


class CallModules:
    """The modules that a call was given. One that was given twice counts once."""

    def __init__(self, passed: Sequence[PassedModule], needs_substitution: bool) -> None:
        self.passed = list({id(x.module): x for x in reversed(passed)}.values())[::-1]
        self.parameters = [x for module in self.passed for x in module.parameters.values()]
        self.buffers = [module.buffers for module in self.passed]
        """Each module's buffers, as the latest run of fn left them."""
        self.is_distributed = has_distributed(self.parameters)
        self.whole: dict[int, Tensor] = {}
        """For each distributed parameter, by its id, the tensor that fn sees."""
        self.is_substituted = bool(self.passed) and needs_substitution
        self._bindings: dict[int, Binding] = {}

    def __bool__(self) -> bool:
        return bool(self.passed)

    def check(self) -> None:
        for passed in self.passed:
            check_kinds(passed.module, self.is_substituted or self.holds_shards(passed))

    def binding(self, passed: PassedModule) -> Binding:
        """The pieces of a call share one, for as long as they leave the module's structure alone."""
        known = self._bindings.get(id(passed.module))
        if known is None or not known.is_current():
            known = self._bindings[id(passed.module)] = Binding(passed.module)
        return known

    def stand_in(self, whole: dict[int, Tensor], inputs: Container[int]) -> None:
        """Have fn see `whole` for the distributed parameters. `inputs` has the ids of the differentiated."""
        self.whole = whole
        for x in self.parameters:
            if id(x) in whole and id(x) in inputs and not self.is_substituted:
                leaf = whole[id(x)].requires_grad_()
                for hook in tensor_hooks(x):
                    leaf.register_hook(hook)
        self._writes = write_counts(list(whole.values()))

    def check_stand_ins(self, leaves: Sequence[Tensor], channel: Channel | None) -> None:
        """Raise if fn wrote to a stand-in, or if a distributed parameter is among its graph's `leaves`."""
        counts = zip(self.whole, write_counts(list(self.whole.values())), self._writes, strict=True)
        if written := {key for key, now, before in counts if now != before}:
            raise write_error(min(map(self._names.__getitem__, written)))
        # A write through `.data` is not counted, so each rank compares its own rows.
        copies = [(x, y) for x in self.parameters if type(y := self.whole.get(id(x))) is Tensor]
        if changes := {id(x): _has_changed(y, x) for x, y in copies if y.shape == x.shape}:
            names = [self._names[key] for key in changes]
            flags = vector(list(changes.values()), torch.float32, copies[0][1].device)
            (channel or Channel(None)).check(flags, functools.partial(_first_write, names))
        if direct := self.whole.keys() & map(id, leaves):
            raise UsageError(
                f"The loss uses the shards of {listing(sorted(self._names[key] for key in direct))}, through "
                "a reference from outside the call, so that part of the gradient would be lost. Read the "
                "parameter from the module that fn is given."
            )

    @functools.cached_property
    def _names(self) -> dict[int, str]:
        return {id(x): name for passed in self.passed for name, x in passed.parameters.items()}

    def holds_shards(self, passed: PassedModule) -> bool:
        return self.is_distributed and has_distributed(list(passed.parameters.values()))

    def enter(self, scope: Scope, originals: Sequence[Tensor], tracked: Sequence[Tensor]) -> None:
        """Make the modules ready for a run of fn, in which `tracked` stand for `originals`."""
        if self.is_substituted:
            stand_ins = self.whole | dict(zip(map(id, originals), tracked, strict=True))
            for passed in self.passed:
                params = _substitute(passed, self.binding(passed), stand_ins, scope)
                scope.state(ModuleCalls).runs.append(ModuleRun(passed.module, params, passed.parameters, {}))
        elif self.is_distributed or any(self.buffers):
            snapshots = []
            for passed in self.passed:
                if self.holds_shards(passed):
                    _substitute(passed, self.binding(passed), self.whole, scope)
                elif passed.buffers:
                    snapshots.append(_Buffers(passed.module).snapshot)
            scope.exits.enter_context(Setting(surroundings, (*surroundings.get(), *snapshots)))

    @contextlib.contextmanager
    def substituted(self, originals: Sequence[Tensor], tracked: Sequence[Tensor]) -> Iterator[None]:
        """`enter`, for a compiled run."""
        scope = Scope()
        with scope.exits:
            if self.is_substituted:
                self.enter(scope, originals, tracked)
            yield

    @contextlib.contextmanager
    def made_whole(self) -> Iterator[None]:
        """Inside it the modules have plain parameters, for another call that runs on this rank alone."""
        scope = Scope()
        own = {id(x): x for x in self.parameters}
        whole = {key: nn.Parameter(x.detach(), own[key].requires_grad) for key, x in self.whole.items()}
        with scope.exits:
            for passed in filter(self.holds_shards, self.passed):
                _substitute(passed, self.binding(passed), whole, scope)
            yield

    def read_buffers(self) -> None:
        """Call it as soon as fn returns, since a forward pass may put a new tensor in a buffer's place."""
        self.buffers = [named_tensors(x.module)[1] if x.buffers else {} for x in self.passed]

    @torch.no_grad()
    def store_buffers(self) -> None:
        """After a run under torch.func, which worked on copies: write those into the modules' own buffers."""
        for passed, found in zip(self.passed, self.buffers, strict=True):
            for name, own in passed.buffers.items():
                new = without_dead_wrappers(found.get(name, own))
                if new.shape == own.shape:
                    own.copy_(new)
                else:
                    own.data = new.detach()
        self.buffers = [module.buffers for module in self.passed]


def _has_changed(whole: Tensor, parameter: Tensor) -> Tensor:
    shard, rows = local_of(parameter), own_rows(whole.detach(), placement_of(parameter))
    return ((rows != shard) & (shard == shard)).any()


def _first_write(names: Sequence[str], flags: Sequence[float]) -> UsageError | None:
    return next(map(write_error, itertools.compress(names, flags)), None)


class _Buffers:
    """Lets `gs.checkpoint` recompute with the buffers that a module had at the first run."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module

    @functools.cached_property
    def _binding(self) -> Binding:
        return Binding(self._module)

    def snapshot(self) -> Restore:
        return ModuleCall(self._binding, {}, None).snapshot()


def _substitute(
    passed: PassedModule, binding: Binding, stand_ins: Mapping[int, Tensor], scope: Scope
) -> dict[str, Tensor]:
    params = {name: stand_ins[id(x)] for name, x in passed.parameters.items() if id(x) in stand_ins}
    call = ModuleCall(binding, params, None)
    if func_level():  # It refuses a write to a tensor from outside.
        copies = dict(zip(passed.buffers, clone_each(list(passed.buffers.values())), strict=True))
        call = StatefulCall(binding, params, None, passed.buffers, copies)
    scope.exits.callback(binding.unwrap_attributes)
    scope.exits.callback(binding.drop_aliases)
    scope.exits.enter_context(call.running(is_whole=True))
    scope.exits.enter_context(posing_as_parameters(call.unflagged_parameters()))
    return params


@contextlib.contextmanager
def keeping_buffers(modules: CallModules) -> Iterator[None]:
    """Enclose a run of fn that must leave the modules' buffers as they were."""
    tables = [
        vars(sub)[BUFFERS] for passed in modules.passed if passed.buffers for sub in passed.module.modules()
    ]
    entries = [(table, dict(table.items())) for table in tables]
    values = [(x, x.detach().clone()) for passed in modules.passed for x in passed.buffers.values()]
    try:
        yield
    finally:
        for table, before in entries:
            for name, x in before.items():
                table[name] = x
        for x, old in values:
            x.data = x.data.copy_(old) if x.shape == old.shape else old
        modules.read_buffers()
