"""Modules as pure functions of their parameters."""

import contextlib
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeAlias, TypeVar

import torch
from torch import Tensor, nn

from gradsync._autodiff.scope import active_scopes, is_nested
from gradsync._autodiff.tracing import tracing
from gradsync._errors import UsageError, listing
from gradsync._modules.binding import Binding, Table, copied, read
from gradsync._modules.recompute import Recalls, Rewind, unrecalled
from gradsync._torch.autograd import write_count
from gradsync._torch.func import func_level

_T = TypeVar("_T")
Tensors: TypeAlias = dict[str, Tensor]


def functional(module: nn.Module) -> tuple[Tensors, "Apply"]:
    """Split a module into its trainable parameters and a pure function of them.

    Args:
        module: Its frozen parameters and its buffers stay with it. If its forward pass writes a buffer, as
            BatchNorm's does in training, use `gs.functional_with_state`.

    Returns:
        `(params, apply)`. `params` is a flat dict with the names and order of `named_parameters()`, and
        shares memory with the module. `apply(params, *args, **kwargs)` calls the module, and
        `apply.call(params, lambda m: m.encode(x))` any part of it.

    Example:
        ```python
        params, apply = gs.functional(torch.nn.Linear(3, 1))
        grads = gs.grad(lambda params, x: apply(params, x).sum())(params, torch.ones(2, 3))
        assert grads["bias"] == 2
        ```
    """
    params = _trainable(module, "gs.functional")
    return params, Apply(module, params)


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
    return params, {name: x.detach() for name, x in module.named_buffers()}, ApplyWithState(module, params)


def _trainable(module: nn.Module, call: str) -> Tensors:
    if not isinstance(module, nn.Module):
        raise UsageError(f"{call} takes an nn.Module, but got a {type(module).__name__}.")
    for name, sub in module.named_modules():
        where = repr(name) if name else "The module"
        if isinstance(sub, nn.parallel.DistributedDataParallel | nn.DataParallel):
            raise UsageError(
                f"{where} is a {type(sub).__name__}, which gradsync replaces. Use its `.module`."
            )
        if isinstance(sub, torch.jit.ScriptModule):
            raise UsageError(
                f"{where} is TorchScript, which cannot run on other parameters. Use the original."
            )
        if any(map(nn.parameter.is_lazy, sub.parameters(recurse=False))):
            raise UsageError(
                f"{where} is a lazy module that has no parameters yet. Call the model once first."
            )
    return {name: x.detach() for name, x in module.named_parameters() if x.requires_grad}


class _Caller:
    def __init__(self, module: nn.Module, params: Tensors) -> None:
        self._binding = Binding(module)
        self._recalls = Recalls(self._binding.parameters + self._binding.buffers)
        self._needed, self._known = set(params), {name for name, _ in module.named_parameters()}

    def _run(
        self, fn: Callable[[Any], _T], params: Tensors, buffers: Tensors, stateful: bool
    ) -> tuple[_T, Tensors]:
        """`fn(module)`, and the buffers after it. With `stateful` it works on copies of them."""
        binding = self._binding
        check_names(params, self._needed, self._known, "params")
        parameters = [slot.table(params) for slot in binding.parameters]
        working = copied(buffers) if stateful else buffers
        tables = [slot.table(working) for slot in binding.buffers]
        if tracing.is_active:
            with binding.swapped(parameters, tables):
                return fn(binding.module), read(binding.buffers, tables)
        with (
            self._recalled(parameters, tables, buffers if stateful else None),
            binding.swapped(parameters, tables),
            binding.announced(params, parameters, tables, stateful),
        ):
            is_outside = torch.is_grad_enabled() and not is_nested()
            output = unrecalled(lambda: fn(binding.module)) if is_outside else fn(binding.module)
            return output, read(binding.buffers, tables)

    def _recalled(
        self, parameters: list[Table], buffers: list[Table], before: Tensors | None
    ) -> contextlib.AbstractContextManager[None]:
        scopes, binding = active_scopes(), self._binding
        if not scopes or func_level() or not torch.is_grad_enabled():
            return contextlib.nullcontext()
        if before is None:
            return self._recalls.recording(scopes[0], parameters, [])
        rewinds = [
            Rewind(slot, slot.table(before), t) for slot, t in zip(binding.buffers, buffers, strict=True)
        ]
        return self._recalls.recording(scopes[0], parameters, rewinds)


class Apply(_Caller):
    """A module as a function of its parameters."""

    def __init__(self, module: nn.Module, params: Tensors) -> None:
        super().__init__(module, params)
        self._harmless_modes: list[list[bool]] = []

    def __call__(self, params: Tensors, /, *args: Any, **kwargs: Any) -> Any:
        return self.call(params, lambda module: module(*args, **kwargs))

    def call(self, params: Tensors, fn: Callable[[Any], _T]) -> _T:
        """`fn(module)`, with `params` in place of the module's own."""
        if not self._binding.buffers:
            return self._run(fn, params, {}, False)[0]
        own = self._binding.own_buffers()
        modes = [slot.module.training for slot in self._binding.buffers]
        is_trial = modes not in self._harmless_modes
        if tracing.is_active:
            if is_trial:
                raise UsageError("A module with buffers must run eagerly once in each mode.")
            return self._run(fn, params, own, False)[0]

        # Some writes, such as BatchNorm's, leave no mark. So the first call in each mode works on copies.
        counts = {name: write_count(x) for name, x in own.items()}
        output, after = self._run(fn, params, own, is_trial)
        if is_trial:
            written = [name for name, x in after.items() if name not in own or _differs(x, own[name])]
        else:
            written = [
                name for name, x in after.items() if x is not own.get(name) or write_count(x) != counts[name]
            ]
        if written:
            raise UsageError(
                f"The module's forward pass writes the buffer {listing(written, 3)}, and that update would "
                "be lost. Use `params, state, apply = gs.functional_with_state(module)` with "
                "`has_state=True`, or put the module in eval mode."
            )
        self._harmless_modes += [modes] * is_trial
        return output


class ApplyWithState(_Caller):
    """A module as a function of its parameters and buffers, which returns its new buffers too."""

    def __init__(self, module: nn.Module, params: Tensors) -> None:
        super().__init__(module, params)
        self._state_needed = set(self._binding.own_buffers())
        self._state_known = {name for slot in self._binding.buffers for name in slot.names.values()}

    def __call__(self, params: Tensors, state: Tensors, /, *args: Any, **kwargs: Any) -> tuple[Any, Tensors]:
        return self.call(params, state, lambda module: module(*args, **kwargs))

    def call(self, params: Tensors, state: Tensors, fn: Callable[[Any], _T]) -> tuple[_T, Tensors]:
        """`fn(module)` and the new state, with `params` and `state` in place of the module's own."""
        check_names(state, self._state_needed, self._state_known, "state")
        return self._run(fn, params, state, True)


def check_names(given: Any, needed: Collection[str], known: Collection[str], what: str) -> None:
    """Raise unless `given` is a dict with all the `needed` names, and none but `known` ones."""
    if not isinstance(given, Mapping):
        raise UsageError(
            f"Expected the module's {what}, a dict by name, but got a {type(given).__name__}. "
            f"Pass the `{what}` that gs.functional or gs.functional_with_state returned."
        )
    names = set(given)
    if names == needed:
        return
    missing, strays = sorted(set(needed) - names), sorted(names - set(known), key=str)
    if missing or strays:
        problems = [f"lacks {listing(missing)}"] * bool(missing)
        problems += [f"has {listing(strays)}, which the module does not"] * bool(strays)
        raise UsageError(
            f"{what} {' and '.join(problems)}. Pass this module's own dict; if a tree holds several modules, "
            "pass the right part of it."
        )


def _differs(copy: Tensor, original: Tensor) -> bool:
    if write_count(copy) or copy.shape != original.shape:
        return True
    if copy.is_meta:
        return False
    copy, original = torch.func.debug_unwrap(copy).to_dense(), original.to_dense()
    return not bool(((copy == original) | (copy.isnan() & original.isnan())).all())
