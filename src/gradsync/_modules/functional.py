"""Modules as pure functions of their parameters."""

import contextlib
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeAlias, TypeVar

import torch
from torch import Tensor, nn

from gradsync._autodiff.module_calls import ModuleCalls, ModuleRun
from gradsync._autodiff.scope import Scope, active_scopes, is_nested
from gradsync._autodiff.tracing import tracing
from gradsync._binding.binding import Binding, check_kinds, read
from gradsync._binding.handout import Handout, handouts
from gradsync._binding.recompute import copied, without_torch_checkpoints
from gradsync._binding.stale import Stale, copyable
from gradsync._binding.substitution import ModuleCall, ScopeCalls, StatefulCall, StatelessCall
from gradsync._errors import UsageError, listing
from gradsync._modules.checks import check_leaves, check_names, check_trainable, with_hooks
from gradsync._modules.distribute import replicate_frozen
from gradsync._torch.autograd import bypassing_modes
from gradsync._torch.clones import clone_each
from gradsync._torch.modules import flagged_aliases, posing_as_parameters

_T = TypeVar("_T")
Tensors: TypeAlias = dict[str, Tensor]


def functional(module: nn.Module) -> tuple[Tensors, "Apply"]:
    """Split a module into its trainable parameters and a pure function of them.

    Args:
        module: Its frozen parameters and its buffers stay with it. If its forward pass writes a buffer, as
            BatchNorm's does in training, use `gs.functional_with_state`.

    Returns:
        `(params, apply)`. `params` is a flat dict with the names and order of `named_parameters()`, and
        shares memory with the module. Once `opt.step` has returned new parameters, reading the module is an
        error until `gs.assign_params`. `apply(params, *args, **kwargs)` calls the module, and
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
    params = {name: x.detach() for name, x in module.named_parameters() if x.requires_grad}
    handouts.setdefault(module, Handout()).share(module, params)
    return params


class _Caller:
    """What both kinds of `apply` share. A copy of one takes only the module and the names along."""

    def __init__(self, module: nn.Module, names: set[str], state_names: Collection[str] = ()) -> None:
        self._module, self._names, self._state_names = module, names, set(state_names)
        self._binding: Binding | None = Binding(module)
        self._identity = torch.empty(0, device="cpu")
        """An input that tells a graph which module it runs. One graph serves all that are built alike."""

    def __getstate__(self) -> tuple[dict[str, Any], list[str]]:
        changed = self._handout().changed(dict(self._module.named_parameters()))
        return vars(self) | {"_binding": None, "_module": copyable(self._module, {id(self): self})}, changed

    def __setstate__(self, state: tuple[dict[str, Any], list[str]]) -> None:
        vars(self).update(state[0])
        with contextlib.suppress(AttributeError):  # A module that holds its own `apply` is still being built.
            self._handout().mark_changed(state[1])

    def _handout(self) -> Handout:
        if (handout := handouts.get(self._module)) is None:  # The module is a copy.
            handout = Handout()
            handout.share(self._module, self._names)
            handouts[self._module] = handout
        return handout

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
        key = id(self), id(params), torch.is_grad_enabled()
        with bypassing_modes():
            if key not in calls.checked or calls.checked[key][1] != len(params):
                self._checked(self._binding, params, scopes[0])
                calls.checked[key] = params, len(params)
                scopes[0].exits.enter_context(posing_as_parameters(params.values()))
            if torch.is_grad_enabled():  # fn may freeze a layer between two calls.
                check_trainable(params, self._binding.own_parameters, self._handout().names)
        return self._binding, params, calls

    def _current_binding(self) -> Binding:
        if self._binding is None or not self._binding.is_current():
            check_kinds(self._module)
            self._binding = Binding(self._module)
        return self._binding

    def _checked(self, binding: Binding, params: Tensors, scope: Scope | None) -> Mapping[str, Tensor]:
        own = binding.own_parameters
        check_names(params, self._names, own, "params")
        check_leaves(params, scope)
        if scope is not None:
            constants = {} if len(params) == len(own) else {n: x for n, x in own.items() if n not in params}
            run = ModuleRun(self._module, params, own, constants | self._own_buffers(binding))
            scope.state(ModuleCalls).runs.append(run)
        if not torch.is_grad_enabled():
            return params
        tracked = {name: x for name, x in params.items() if x is not None and x.requires_grad}
        if tracked:
            self._handout().check_unchanged(own, params)
        return with_hooks(params, tracked, own, scope)

    def _own_buffers(self, binding: Binding) -> Tensors:
        """The buffers that a call takes from the module."""
        return {}

    def _run(self, call: ModuleCall, fn: Callable[[Any], _T], is_whole: bool) -> _T:
        with call.running(is_whole), posing_as_parameters(call.unflagged_parameters()):
            is_outside = torch.is_grad_enabled() and not is_nested()
            try:
                output = (
                    without_torch_checkpoints(lambda: fn(self._module)) if is_outside else fn(self._module)
                )
            finally:
                if not active_scopes():  # A transform does this when it ends.
                    call.binding.drop_aliases()
        if names := call.replaced_parameters():
            raise UsageError(
                f"The module's forward pass assigns the parameter {listing(names, 3)}, which would last only "
                "until `apply` returns. Create parameters before gs.functional, keep a value that `forward` "
                "updates in a buffer, or pass the module itself to the transform."
            )
        return output

    def _traced(self, fn: Callable[[Any], _T], params: Tensors, buffers: Tensors) -> tuple[_T, Tensors]:
        """`fn(module)` and its buffers, in steps that the compiler follows. An eager run did the checks."""
        binding = self._binding
        if binding is None:
            raise UsageError("A copy of `apply` must run eagerly once before it is compiled.")
        tracing.applied.append(self._identity)
        loose = [name for name, x in params.items() if type(x) is Tensor]
        if loose:
            params = {
                **params,
                **dict(zip(loose, flagged_aliases([params[name] for name in loose]), strict=True)),
            }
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
        if tracing.is_active or tracing.is_inlining:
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

    def _own_buffers(self, binding: Binding) -> Tensors:
        return binding.own_buffers()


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
        if tracing.is_active or tracing.is_inlining:
            return self._traced(fn, params, copied(state))
        binding, leaves, calls = self._prepare(params)
        check_names(state, self._state_names, binding.buffer_names, "state")
        if len(state) < len(binding.buffer_names):  # A buffer that was added since joins the state.
            state = binding.own_buffers() | dict(state)
        tensors = {name: x for name, x in state.items() if isinstance(x, Tensor)}
        working = dict(state) | dict(zip(tensors, clone_each(list(tensors.values())), strict=True))
        call = StatefulCall(binding, leaves, calls, state, working)
        output = self._run(call, fn, is_whole)
        if calls is not None:
            with bypassing_modes():
                own = binding.own_buffers()
                changed = call.changed_buffers()
                live = {name for name in changed if tracing.is_trial or not isinstance(own.get(name), Stale)}
            active_scopes()[0].state(ModuleCalls).changed_buffers.setdefault(self._module, set()).update(live)
        return output, read((slot, call.table(slot)) for slot in binding.buffers)
