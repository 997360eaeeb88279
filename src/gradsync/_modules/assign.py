"""Putting parameters, gradients and state back into a module."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from gradsync._errors import UsageError
from gradsync._modules.functional import check_names


def assign_grads(
    module: nn.Module, grads: Mapping[str, Tensor | None], state: Mapping[str, Tensor] | None = None
) -> None:
    """Add gradients to a module's `.grad`, as `backward()` does, so that an existing optimizer can step.

    On this route `params` stays current, since it shares the memory that the optimizer updates.

    Args:
        module: The module that `params` came from.
        grads: By parameter name. A `None` adds nothing. They are copied, so later changes to `.grad`
            leave them alone.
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
    pairs = _matched(_checked(module).named_parameters(), grads, "grads")
    buffers = _matched(module.named_buffers(), state or {}, "state")
    with torch.no_grad():
        for parameter, grad in pairs:
            if parameter.grad is None:
                parameter.grad = torch.empty_like(parameter).copy_(grad)
            else:
                parameter.grad += grad
    _point(buffers, copy=True)


def assign_params(
    module: nn.Module, params: Mapping[str, Tensor], state: Mapping[str, Tensor] | None = None
) -> None:
    """Point a module at these values, for sampling or `state_dict()`.

    The module then shares memory with `params`. Its old memory, which earlier `params` may share, is not
    written. Tied parameters stay tied.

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
    pairs = _matched(_checked(module).named_parameters(), params, "params")
    buffers = _matched(module.named_buffers(), state or {}, "state")
    _point(pairs, copy=False)
    _point(buffers, copy=True)


def _checked(module: nn.Module) -> nn.Module:
    if not isinstance(module, nn.Module):
        raise UsageError(f"The first argument is the nn.Module to fill, but it is a {type(module).__name__}.")
    return module


def _matched(
    named: Iterable[tuple[str, Tensor]], values: Mapping[str, Tensor | None], what: str
) -> list[tuple[Tensor, Tensor]]:
    """Each of the module's tensors with its value. All are checked before any is changed."""
    own = dict(named)
    check_names(values, (), own, what)
    given = {name: value for name, value in values.items() if value is not None}
    for name, value in given.items():
        if not isinstance(value, Tensor) or value.shape != own[name].shape:
            found = f"has shape {list(value.shape)}" if isinstance(value, Tensor) else f"is {value!r}"
            raise UsageError(
                f"{name!r} in {what} {found}, but the module's has shape {list(own[name].shape)}. "
                "Pass the module that it came from."
            )
    return [(own[name], value) for name, value in given.items()]


def _point(pairs: list[tuple[Tensor, Tensor]], copy: bool) -> None:
    for own, value in pairs:
        own.data = value.detach().to(own.device, own.dtype, copy=copy)
