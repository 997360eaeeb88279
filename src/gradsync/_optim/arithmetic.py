"""The update of SGD, Adam, AdamW, RMSprop and Adagrad as pure arithmetic, for autograd and for tracers.

[Note: The pure update] Nothing here writes into a tensor, reads one on the host, or branches on its values.
A hyperparameter, `lr_scale` and `skip` may each be a tensor. The results are torch's to rounding, and have
the shapes and dtypes of the inputs, so an allocated state keeps its form from step to step.

There are two entry points:

- `pure_step(opt, params, grads, opt_state, ...)` in `optimizer.py` takes trees, and checks them as `opt.step`
  does. It takes no module: pass the dict of its parameters, and copy the results into them.
- `updated(recipe, leaf, skip)` takes one parameter.

`has_arithmetic(cls)` says whether a class is covered. Results carry a graph if the inputs do, so a caller
that wants none uses `torch.no_grad()`. A step count stays on the device that it came on, unless `skip` is on
another.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor, optim

from gradsync._autodiff.tracing import tracing
from gradsync._optim.precise import is_current
from gradsync._optim.recipe import Leaf, Recipe, is_on
from gradsync._optim.torch_state import checked_state
from gradsync._torch.compiler import is_compiling
from gradsync._tree.state_keys import MASTER

_State: TypeAlias = dict[str, Tensor]
_Hyper: TypeAlias = Mapping[str, Any]
_Formula: TypeAlias = Callable[[_Hyper, Tensor, Tensor, _State], tuple[Tensor, _State]]
"""From the hyperparameters, the parameter, the gradient and the state, to the next parameter and state."""


def has_arithmetic(cls: type) -> bool:
    return cls in _FORMULAS


def updated(recipe: Recipe, leaf: Leaf, skip: Tensor | None = None) -> tuple[Tensor, _State]:
    """The next parameter and state of a leaf that has a gradient; the old values where `skip` is true."""
    old_state = checked_state(recipe, leaf)
    param, grad = leaf.param, leaf.grad.to_dense() if leaf.grad.is_sparse else leaf.grad
    hyper = {name: _as_scalars(value) for name, value in recipe.settings(leaf.group).items()}
    if skip is not None:
        # A skipped gradient may be infinite, which would turn the zero slope of its update into NaN.
        skip = skip.reshape(()).bool()
        grad = torch.where(skip, 0, grad)
    if MASTER in old_state:
        param, grad = _unrounded(param, old_state[MASTER]), grad.float()

    real_param, real_grad = _as_real(param), _as_real(-grad if hyper["maximize"] else grad)
    real_state = {name: _as_real(x) for name, x in old_state.items()}
    new_param, changed = _FORMULAS[recipe.cls](hyper, real_param, real_grad, real_state)
    if MASTER in old_state:
        changed[MASTER] = new_param

    def result(old: Tensor, new: Tensor) -> Tensor:
        new = (torch.complex(new[..., 0], new[..., 1]) if old.is_complex() else new).to(old.dtype)
        return new if skip is None else torch.where(skip, old, new)

    new_state = {name: result(old_state[name], new) for name, new in changed.items()}
    return result(leaf.param, new_param), {**old_state, **new_state}


def _sgd(hyper: _Hyper, param: Tensor, grad: Tensor, state: _State) -> tuple[Tensor, _State]:
    grad, momentum = _with_decay(hyper, param, grad), hyper["momentum"]
    new = {"step": torch.ones_like(state["step"])} if "step" in state else {}
    if is_on(momentum):
        damped = (1 - hyper["dampening"]) * grad if is_on(hyper["dampening"]) else grad
        if "step" in state:  # The first step is not damped.
            damped = torch.where(state["step"] == 0, grad, damped)
        buffer = new["momentum_buffer"] = momentum * state["momentum_buffer"] + damped
        grad = grad + momentum * buffer if hyper["nesterov"] else buffer
    return param - hyper["lr"] * grad, new


def _adam(hyper: _Hyper, param: Tensor, grad: Tensor, state: _State) -> tuple[Tensor, _State]:
    beta1, beta2 = hyper["betas"]
    if not hyper["decoupled_weight_decay"]:
        grad = _with_decay(hyper, param, grad)
    elif is_on(hyper["weight_decay"]):
        param = param * (1 - hyper["lr"] * hyper["weight_decay"])
    step = state["step"] + 1
    mean, square = _blend(state["exp_avg"], grad, beta1), _blend(state["exp_avg_sq"], grad * grad, beta2)
    new = {"step": step, "exp_avg": mean, "exp_avg_sq": square}
    if hyper["amsgrad"]:
        square = new["max_exp_avg_sq"] = torch.maximum(state["max_exp_avg_sq"], square)
    count = _count(step, param)
    divisor = _root(square) * _once(_one_minus_power(beta2, count).rsqrt()) + hyper["eps"]
    return param - _once(hyper["lr"] / _one_minus_power(beta1, count)) * (mean / divisor), new


def _rmsprop(hyper: _Hyper, param: Tensor, grad: Tensor, state: _State) -> tuple[Tensor, _State]:
    grad = _with_decay(hyper, param, grad)
    square = _blend(state["square_avg"], grad * grad, hyper["alpha"])
    new = {"step": state["step"] + 1, "square_avg": square}
    if hyper["centered"]:
        mean = new["grad_avg"] = _blend(state["grad_avg"], grad, hyper["alpha"])
        square = square - mean * mean
    update = grad / (_root(square) + hyper["eps"])
    if is_on(hyper["momentum"]):
        update = new["momentum_buffer"] = hyper["momentum"] * state["momentum_buffer"] + update
    return param - hyper["lr"] * update, new


def _adagrad(hyper: _Hyper, param: Tensor, grad: Tensor, state: _State) -> tuple[Tensor, _State]:
    grad, count = _with_decay(hyper, param, grad), _count(state["step"], param)
    total = state["sum"] + grad * grad
    if is_on(hyper["initial_accumulator_value"]):  # An allocated state starts from zeros.
        total = total + (count == 0).to(count.dtype) * hyper["initial_accumulator_value"]
    rate = hyper["lr"] / (1 + count * hyper["lr_decay"])
    return param - rate * (grad / (_root(total) + hyper["eps"])), {"step": state["step"] + 1, "sum": total}


_FORMULAS: dict[type, _Formula] = {
    optim.SGD: _sgd,
    optim.Adam: _adam,
    optim.AdamW: _adam,
    optim.RMSprop: _rmsprop,
    optim.Adagrad: _adagrad,
}


def _with_decay(hyper: _Hyper, param: Tensor, grad: Tensor) -> Tensor:
    decay: Tensor | float = hyper["weight_decay"]
    return grad + decay * param if is_on(decay) else grad


def _blend(average: Tensor, value: Tensor, keep: Tensor | float) -> Tensor:
    return keep * average + (1 - keep) * value


def _root(square: Tensor) -> Tensor:
    """The square root, with the slope 0 at 0. Its true slope there is infinite, and would give NaN."""
    is_zero = square <= 0
    return torch.where(is_zero, 0, torch.where(is_zero, 1, square).sqrt())


def _one_minus_power(beta: Tensor | float, count: Tensor) -> Tensor:
    """`1 - beta**count`. Written so, it would lose half of float32's digits for a beta near 1."""
    if isinstance(beta, Tensor) or beta == 0:
        return 1 - beta**count
    return -torch.expm1(count * math.log(beta))


def _once(scalar: Tensor) -> Tensor:
    """Have the compiler store a costly scalar. It would compute it again for every element of a leaf."""
    is_compiled = tracing.is_between_transforms() and is_compiling()
    return scalar.as_strided(scalar.shape, scalar.stride()) if is_compiled else scalar


def _count(step: Tensor, param: Tensor) -> Tensor:
    """The step count, in a dtype that is precise enough for the parameter."""
    return step.to(torch.promote_types(param.dtype, torch.float32))


def _unrounded(param: Tensor, master: Tensor) -> Tensor:
    """The float32 value that a 16-bit parameter stands for. Its slope belongs to the parameter."""
    rounded = param.float()
    return rounded + torch.where(is_current(master.detach(), param.detach()), master - rounded, 0).detach()


def _as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _as_scalars(value: Any) -> Any:
    """torch takes any tensor of one element as a hyperparameter."""
    if isinstance(value, tuple | list):
        return [_as_scalars(item) for item in value]
    return value.reshape(()) if isinstance(value, Tensor) and value.ndim else value
