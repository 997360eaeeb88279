"""Tensors that have given up their values, and raise when they are read. See `handout.py`.

A stale tensor stays the same object, so whatever holds it finds it filled again later. Only its class and its
memory change.
"""

import copy
import functools
from typing import Any

import torch
from torch import Tensor, nn

from gradsync._errors import UsageError
from gradsync._torch.autograd import bypassing_modes
from gradsync._torch.modules import point_shard
from gradsync._tree.distributed import is_distributed, local_of

_RECORD = "_gradsync_stale"
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
_VALUE_ATTRIBUTES = {"data", "T", "mT", "H", "mH", "real", "imag", "__cuda_array_interface__"}
_METADATA = {
    *("size", "dim", "ndimension", "numel", "nelement", "element_size", "stride", "__len__", "__hash__"),
    *("is_floating_point", "is_complex", "is_inference", "get_device", "requires_grad_", "register_hook"),
    *("new_empty", "new_zeros", "new_ones", "new_full", "new_tensor", "__set__"),
}
_TAKING_A_TEMPLATE = {"to", "type_as", "view_as", "expand_as", "reshape_as"}


class Stale:
    """What the classes of all stale tensors share."""

    __slots__ = ()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, is_first = getattr(func, "__name__", ""), bool(args) and isinstance(args[0], Stale)
        if is_first and (func == _SET_DATA or func is Tensor.copy_) and not isinstance(args[1], Stale):
            refill(args[0])  # All of it is overwritten, as by `load_state_dict`.
        elif name == "__get__" and getattr(func.__self__, "__name__", "") not in _VALUE_ATTRIBUTES:
            pass
        elif name not in (_METADATA if is_first else _TAKING_A_TEMPLATE):
            raise _unreadable(_first_stale([*args, *(kwargs or {}).values()]))
        with bypassing_modes():
            return func(*args, **(kwargs or {}))

    def __repr__(self) -> str:
        return f"<{vars(self)[_RECORD][0]}, which has no values until gs.assign_params>"

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise _unreadable(self)

    def __deepcopy__(self, memo: Any) -> Any:
        raise _unreadable(self)


def make_stale(tensor: Tensor, name: str) -> Tensor:
    """Free the memory of `tensor`, which messages call `name`, and refuse to read it from now on."""
    local = local_of(tensor)
    vars(tensor)[_RECORD] = name, type(tensor), torch.empty_like(local, device="meta").stride()
    # Code that goes around Python's dispatch, such as TorchScript, finds NaN.
    filler = torch.nan if tensor.is_floating_point() or tensor.is_complex() else 0
    torch.autograd.graph.increment_version(tensor)  # A graph that has saved it must not use the filler.
    _point(tensor, local.new_full((), filler).expand(local.shape))
    tensor.__class__ = _stale_class(type(tensor))
    return tensor


@torch.inference_mode(False)
def refill(tensor: Tensor, values: Tensor | None = None) -> None:
    """Point `tensor`, stale or not, at `values`, this rank's part. `None` leaves it uninitialised."""
    if isinstance(tensor, Stale):
        _, tensor.__class__, strides = vars(tensor).pop(_RECORD)
        if values is None:
            local = local_of(tensor)
            values = local.new_empty_strided(local.shape, strides)
    if values is not None:
        _point(tensor, values)


def copyable(module: nn.Module, memo: dict[int, Any]) -> nn.Module:
    """A module that can be pickled or copied in place of `module`. Its stale tensors come out stale again."""
    tensors = [*module.parameters(), *module.buffers()]
    if not any(isinstance(x, Stale) for x in tensors):
        return module
    return copy.deepcopy(module, memo | {id(x): _Recipe(x) if isinstance(x, Stale) else x for x in tensors})


class _Recipe:
    """Pickles as a stale tensor like the one that it is given."""

    def __init__(self, tensor: Tensor) -> None:
        seed = torch.empty((), dtype=tensor.dtype, device=tensor.device)
        needs_grad = tensor.requires_grad if isinstance(tensor, nn.Parameter) else None
        self._arguments = seed, tensor.shape, needs_grad, vars(tensor)[_RECORD][0]

    def __reduce__(self) -> tuple[Any, ...]:
        return _new_stale, self._arguments


def _new_stale(seed: Tensor, shape: torch.Size, needs_grad: bool | None, name: str) -> Tensor:
    values = seed.expand(shape)
    return make_stale(values.detach() if needs_grad is None else nn.Parameter(values, needs_grad), name)


def _point(tensor: Tensor, values: Tensor) -> None:
    if is_distributed(tensor):
        point_shard(tensor, values)
    else:
        tensor.data = values


@functools.cache
def _stale_class(kind: type) -> type:
    # Python changes an object's class only to one with the same first base, so `Stale` comes second.
    methods = {name: vars(Stale)[name] for name in ("__torch_function__", "__repr__", "__reduce_ex__")}
    members = {"__slots__": (), "__deepcopy__": Stale.__deepcopy__, **methods}
    return type(f"Stale{kind.__name__}", (kind, Stale), members)


def _first_stale(items: list[Any]) -> Any:
    flat = (x for item in items for x in (item if isinstance(item, list | tuple) else [item]))
    return next(x for x in flat if isinstance(x, Stale))


def _unreadable(tensor: Any) -> UsageError:
    is_parameter = isinstance(tensor, nn.Parameter)
    mover, arguments = ("opt.step", "params") if is_parameter else ("A transform", "params, state")
    return UsageError(
        f"{mover} has returned new values for {vars(tensor)[_RECORD][0]}, so the module no longer has any. "
        f"Call `gs.assign_params(model, {arguments})` before you call, save or copy the module. Or pass the "
        "module itself to the transform and to opt.step, which then update it in place."
    )
