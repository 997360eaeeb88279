"""Modules as pure functions of their parameters."""

import contextlib
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeAlias, TypeVar

import torch
from torch import Tensor, nn

from gradsync._autodiff.module_calls import ModuleCalls
from gradsync._autodiff.ownership import CALL_AGAIN, Ownership, ownership_of
from gradsync._autodiff.scope import Scope, active_scopes, is_nested
from gradsync._autodiff.tracing import tracing
from gradsync._errors import UsageError, listing
from gradsync._modules.binding import Binding, check_kinds, read
from gradsync._modules.call import ModuleCall, ScopeCalls, StatefulCall, StatelessCall
from gradsync._modules.checks import check_leaves, check_names, with_hooks
from gradsync._modules.distribute import replicate_frozen
from gradsync._modules.loaded_statistics import check_loaded_statistics
from gradsync._modules.recompute import copied, without_torch_checkpoints
from gradsync._torch.autograd import bypassing_modes
from gradsync._torch.clones import clone_each
from gradsync._torch.modules import posing_as_parameters

_T = TypeVar("_T")
Tensors: TypeAlias = dict[str, Tensor]


def functional(module: nn.Module) -> tuple[Tensors, "Apply"]:
    """Split a module into its trainable parameters and a pure function of them.

    Args:
        module: Its frozen parameters and its buffers stay with it. If its forward pass writes a buffer, as
            BatchNorm's does in training, use `gs.functional_with_state`.

    Returns:
        `(params, apply)`. `params` is a flat dict with the names and order of `named_parameters()`, and
        shares memory with the module until the module's tensors are replaced, as by a cast or by
        `load_state_dict(assign=True)`. `apply(params, *args, **kwargs)` calls the module, and
        `apply.call(params, lambda m: m.encode(x))` any part of it.

    Example:
        ```python
        params, apply = gs.functional(torch.nn.Linear(3, 1))
        grads = gs.grad(lambda params, x: apply(params, x).sum())(params, torch.ones(2, 3))
        assert grads["bias"] == 2
        ```
    """
    params = _trainable(module, "gs.functional")
    return params, Apply(module, set(params))


def functional_with_state(module: nn.Module) -> tuple[Tensors, Tensors, "ApplyWithState"]:
    """Like `gs.functional`, for a module whose forward pass writes its buffers: BatchNorm, spectral norm.

    Returns:
        `(params, state, apply)`. `state` is a flat dict of the buffers. `apply(params, state, *args)` and
        `apply.call(params, state, lambda m: ...)` return `(output, new_state)`.

    Example:
        ```python
        params, state, apply = gs.functional_with_state(torch.nn.BatchNorm1d(3))

        def loss(params, state, x):
            y, state = apply(params, state, x)
            return y.square().mean(), state

        (value, state), grads = gs.value_and_grad(loss, has_state=True)(params, state, torch.randn(8, 3))
        assert state["num_batches_tracked"] == 1
        ```
    """
    params = _trainable(module, "gs.functional_with_state")
    state = {name: x.detach() for name, x in module.named_buffers()}
    return params, state, ApplyWithState(module, set(params), set(state))


def _trainable(module: nn.Module, call: str) -> Tensors:
    if not isinstance(module, nn.Module):
        raise UsageError(f"{call} takes an nn.Module, but got a {type(module).__name__}.")
    check_kinds(module)
    replicate_frozen(module, call)
    own = dict(module.named_parameters())
    params = {name: x.detach() for name, x in own.items() if x.requires_grad}
    ownership = ownership_of(module)
    ownership.share(own, params)
    ownership.handed_out.update(params)
    return params


class _Caller:
    """What both kinds of `apply` share. A copy of one takes only the module and the names along."""

    def __init__(self, module: nn.Module, names: set[str], state_names: Collection[str] = ()) -> None:
        self._module, self._names, self._state_names = module, names, set(state_names)
        self._binding: Binding | None = Binding(module)

    def __getstate__(self) -> tuple[dict[str, Any], set[str]]:
        edited = ownership_of(self._module).edits(dict(self._module.named_parameters()))
        return vars(self) | {"_binding": None}, edited

    def __setstate__(self, state: tuple[dict[str, Any], set[str]]) -> None:
        vars(self).update(state[0])
        with contextlib.suppress(AttributeError):  # A module that holds its own `apply` is still being built.
            own, ownership = dict(self._module.named_parameters()), ownership_of(self._module)
            ownership.handed_out.update(self._names)
            if not ownership.parameters:
                ownership.start_as_copy(own, state[1])

    def _prepare(self, params: Tensors) -> tuple[Binding, Mapping[str, Tensor], ScopeCalls | None]:
        """Check `params` against the module as it is now. Within a transform, once is enough for a tree."""
        scopes = active_scopes()
        if not scopes:
            binding = self._current_binding()
            with bypassing_modes():
                return binding, self._checked(binding, params, None), None
        calls = scopes[0].state(ScopeCalls)
        if self._binding is None or self._binding not in calls.bindings:
            self._binding = self._current_binding()
            calls.admit(self._binding, scopes[0])
        params = _following_toggles(params, self._binding, scopes[0])
        key = id(self), id(params), torch.is_grad_enabled()
        if key not in calls.checked or calls.checked[key][1] != len(params):
            with bypassing_modes():
                self._checked(self._binding, params, scopes[0])
            calls.checked[key] = params, len(params)
            scopes[0].exits.enter_context(posing_as_parameters(params.values(), self._note_type_test))
        return self._binding, params, calls

    def _current_binding(self) -> Binding:
        if self._binding is None or not self._binding.is_current():
            check_kinds(self._module)
            self._binding = Binding(self._module)
        return self._binding

    def _checked(self, binding: Binding, params: Tensors, scope: Scope | None) -> Mapping[str, Tensor]:
        own, ownership = binding.own_parameters, ownership_of(self._module)
        check_names(params, self._names, own, "params")
        check_leaves(params, scope)
        ownership.check_edits(own, params)
        if scope is not None:
            scope.state(ModuleCalls).trees.append((self._module, params))
        if not torch.is_grad_enabled():
            return params
        tracked = {name: x for name, x in params.items() if x is not None and x.requires_grad}
        if tracked and scope is not None:
            ownership.note_gradient(tracked)
            _check_complete(ownership, params)
        return with_hooks(params, tracked, ownership, scope)

    def _run(self, call: ModuleCall, fn: Callable[[Any], _T], is_whole: bool) -> _T:
        with call.running(is_whole), posing_as_parameters(call.unflagged_parameters(), self._note_type_test):
            is_outside = torch.is_grad_enabled() and not is_nested()
            output = without_torch_checkpoints(lambda: fn(self._module)) if is_outside else fn(self._module)
        if names := call.replaced_parameters():
            ownership_of(self._module).warnings.give(
                f"The module's forward pass assigns the parameter {listing(names, 3)}, which lasts only "
                "until `apply` returns. Create parameters before gs.functional, and keep a value that "
                "`forward` updates in a buffer, with `gs.functional_with_state`.",
                subject="replaced",
            )
        return output

    def _note_type_test(self) -> None:
        if tracing.is_trial:
            ownership_of(self._module).warnings.give(
                "fn tests `isinstance(x, nn.Parameter)`, which under `compile=True` is false for a trainable "
                "parameter, so it may take another branch. Test `x is not None`, or leave out `compile`.",
                subject="type test",
            )

    def _traced(self, fn: Callable[[Any], _T], params: Tensors, buffers: Tensors) -> tuple[_T, Tensors]:
        """`fn(module)` and its buffers, in steps that the compiler follows. An eager run did the checks."""
        binding = self._binding
        if binding is None:
            raise UsageError("A copy of `apply` must run eagerly once before it is compiled.")
        tables = [(slot, slot.table(buffers)) for slot in binding.buffers]
        swaps = [(slot, slot.table(params)) for slot in binding.parameters] + tables
        before, derived = [slot.module.__dict__[slot.kind] for slot, _ in swaps], binding.derived()
        try:
            for slot, table in swaps:
                slot.module.__dict__[slot.kind] = table
            return fn(self._module), read(tables)
        finally:
            for (slot, _), table in zip(swaps, before, strict=True):
                slot.module.__dict__[slot.kind] = table
            binding.restore_derived(derived)


class Apply(_Caller):
    """A module as a function of its parameters, as `gs.functional` returns it."""

    def __call__(self, params: Tensors, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(params, lambda module: module(*args, **kwargs), is_whole=True)

    def call(self, params: Tensors, fn: Callable[[Any], _T]) -> _T:
        """`fn(module)`, with `params` in place of the module's own."""
        return self._call(params, fn, is_whole=False)

    def _call(self, params: Tensors, fn: Callable[[Any], _T], is_whole: bool) -> _T:
        if tracing.is_active:
            return self._traced(fn, params, {})[0]
        call = StatelessCall(*self._prepare(params))
        output = self._run(call, fn, is_whole)
        if written := call.written_buffers():
            raise UsageError(
                f"The module's forward pass writes the buffer {listing(written, 3)}, and that update would "
                "be lost. Use `params, state, apply = gs.functional_with_state(module)` with "
                "`has_state=True`, or put the module in eval mode."
            )
        return output


class ApplyWithState(_Caller):
    """A module as a function of its parameters and buffers, as `gs.functional_with_state` returns it."""

    def __call__(self, params: Tensors, state: Tensors, /, *args: Any, **kwargs: Any) -> tuple[Any, Tensors]:
        return self._call(params, state, lambda module: module(*args, **kwargs), is_whole=True)

    def call(self, params: Tensors, state: Tensors, fn: Callable[[Any], _T]) -> tuple[_T, Tensors]:
        """`fn(module)` and the new state, with `params` and `state` in place of the module's own."""
        return self._call(params, state, fn, is_whole=False)

    def _call(
        self, params: Tensors, state: Tensors, fn: Callable[[Any], _T], is_whole: bool
    ) -> tuple[_T, Tensors]:
        if tracing.is_active:
            return self._traced(fn, params, copied(state))
        binding, leaves, calls = self._prepare(params)
        check_names(state, self._state_names, binding.buffer_names, "state")
        if len(state) < len(binding.buffer_names):  # A buffer that was added since joins the state.
            state = binding.own_buffers() | dict(state)
        check_loaded_statistics(binding, state)
        tensors = {name: x for name, x in state.items() if isinstance(x, Tensor)}
        working = dict(state) | dict(zip(tensors, clone_each(list(tensors.values())), strict=True))
        call = StatefulCall(binding, leaves, calls, state, working)
        output = self._run(call, fn, is_whole)
        return output, read((slot, call.table(slot)) for slot in binding.buffers)


def _following_toggles(params: Tensors, binding: Binding, scope: Scope) -> Tensors:
    """`params`, with no gradient for the parameters that fn itself has frozen for this call."""
    own, ownership = binding.own_parameters, ownership_of(binding.module)
    if toggled := scope.state(ModuleCalls).toggled:
        ownership.is_toggled |= not toggled.isdisjoint(map(id, own.values()))
    if not ownership.is_toggled or not isinstance(params, Mapping):
        return params
    frozen = [name for name, x in params.items() if name in own and not own[name].requires_grad]
    return {**params, **{name: params[name].detach() for name in frozen}} if frozen else params


def _check_complete(ownership: Ownership, params: Tensors) -> None:
    """Warn of trainable parameters that no tree has, since nothing would train them."""
    own = ownership.parameters
    if len(params) == len(own):
        return
    names = [name for name, x in own.items() if x.requires_grad and name not in params]
    if names := [name for name in names if name not in ownership.handed_out]:
        ownership.warnings.give(
            f"The module's {listing(names, 3)} was added or unfrozen after gs.functional, so it is not in "
            f"`params` and gets no gradient. {CALL_AGAIN}",
            subject="incomplete",
        )
