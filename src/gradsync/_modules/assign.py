"""Putting parameters, gradients and state back into a module."""

from collections.abc import Mapping
from typing import TypeAlias

import torch
from torch import Tensor, nn

from gradsync._binding.handout import handouts
from gradsync._binding.stale import refill
from gradsync._errors import UsageError
from gradsync._modules.checks import check_names
from gradsync._modules.torch_muon import refuse_muon_on
from gradsync._tree.distributed import local_of, own_rows, placement_of

_Pairs: TypeAlias = list[tuple[Tensor, Tensor]]


def assign_grads(
    module: nn.Module, grads: Mapping[str, Tensor | None], state: Mapping[str, Tensor] | None = None
) -> None:
    """Add gradients to a module's `.grad`, as `backward()` does, so that an existing optimizer can step.

    On this route `params` stays current, since it shares the memory that the optimizer updates.

    Args:
        module: The module that the gradients are for.
        grads: By parameter name. A `None` adds nothing, and a frozen parameter gets nothing. They are
            copied, so later changes to `.grad` leave them alone.
        state: New values for the module's buffers.

    Example:
        ```python
        model = torch.nn.Linear(3, 1)
        params, apply = gs.functional(model)
        opt = torch.optim.SGD(model.parameters(), lr=0.1)

        opt.zero_grad()
        gs.assign_grads(model, gs.grad(lambda p: apply(p, torch.ones(3)).sum())(params))
        opt.step()
        assert params["bias"] == model.bias
        ```
    """
    own = _parameters_of(module)
    pairs, buffers = _matched(own, grads, "grads"), _matched_state(module, state)
    if module in handouts:
        handouts[module].check_following(own)
    trainable = [(x, grad) for x, grad in pairs if x.requires_grad]
    if pairs and not trainable:
        raise UsageError(
            "All the parameters given to gs.assign_grads are frozen, so none would get a gradient. To train "
            "them, call `module.requires_grad_(True)`."
        )
    refuse_muon_on(parameter for parameter, _ in trainable)
    with torch.no_grad():
        for parameter, grad in trainable:
            if parameter.grad is None:
                parameter.grad = torch.empty_like(parameter).copy_(grad)
            else:
                parameter.grad += grad
    _point(buffers, copy=True)


def assign_params(
    module: nn.Module, params: Mapping[str, Tensor], state: Mapping[str, Tensor] | None = None
) -> None:
    """Point a module at these values, for sampling or `state_dict()`.

    A module that went through `gs.functional` then shares memory with `params`, until `opt.step` leaves it
    behind again. Any other, such as a target network, gets a copy. The module's old memory, which earlier
    `params` may share, is not written. Tied parameters stay tied.

    Args:
        module: The module that `params` came from.
        params: By parameter name.
        state: New values for the module's buffers. They are copied, since the module may write them.

    Example:
        ```python
        model = torch.nn.Linear(3, 1)
        params, _ = gs.functional(model)
        gs.assign_params(model, {name: torch.zeros_like(x) for name, x in params.items()})
        assert model(torch.ones(3)) == 0 and params["bias"] != 0
        ```
    """
    own = _parameters_of(module)
    pairs, buffers = _matched(own, params, "params"), _matched_state(module, state)
    _point(pairs, copy=module not in handouts)
    _point(buffers, copy=True)
    if module in handouts:
        handouts[module].share(module, ())


def _parameters_of(module: nn.Module) -> Mapping[str, Tensor]:
    if not isinstance(module, nn.Module):
        raise UsageError(f"The first argument is the nn.Module to fill, but it is a {type(module).__name__}.")
    return dict(module.named_parameters())


def _matched(own: Mapping[str, Tensor], values: Mapping[str, Tensor | None], what: str) -> _Pairs:
    """Each of the module's tensors with its value. All are checked before any is changed."""
    check_names(values, (), own, what)
    given = {name: value for name, value in values.items() if value is not None}
    for name, value in given.items():
        # A forward pass may resize a buffer, as per-channel quantization observers do.
        if not isinstance(value, Tensor) or (value.shape != own[name].shape and what != "state"):
            found = f"has shape {list(value.shape)}" if isinstance(value, Tensor) else f"is {value!r}"
            raise UsageError(
                f"{name!r} in {what} {found}, but the module's has shape {list(own[name].shape)}. "
                "Pass the module that it came from."
            )
    return [(own[name], _placed_like(own[name], value, name)) for name, value in given.items()]


def _matched_state(module: nn.Module, state: Mapping[str, Tensor] | None) -> _Pairs:
    return _matched(dict(module.named_buffers()), state, "state") if state else []


def _placed_like(own: Tensor, value: Tensor, name: str) -> Tensor:
    """`value`, cut into shards if the module's tensor is."""
    placement, given = placement_of(own, repr(name)), placement_of(value, repr(name))
    if placement == given:
        return value
    if placement is None or given is not None:
        raise UsageError(
            f"{name!r} is a DTensor, but the module's is not distributed in the same way. Make it whole with "
            "`gs.replicate`, or call `gs.distribute(module)` before gs.functional."
        )
    return placement.wrap(own_rows(value.detach(), placement).clone(), value.shape)


@torch.inference_mode(False)  # The module must be able to train afterwards.
def _point(pairs: _Pairs, copy: bool) -> None:
    for own, value in pairs:
        refill(own, local_of(value).detach().to(own.device, own.dtype, copy=copy))
