"""The class of a distributed module's parameters, which explains why the module cannot be called as it is.

Importing `DTensor` takes a second, so other files import this one only when they need it.
"""

import copy
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from gradsync._errors import UsageError
from gradsync._torch.dtensor import allow_foreach, dtensor_like
from gradsync._torch.modules import point_shard
from gradsync._torch.subclasses import bypassing_subclasses
from gradsync._tree.distributed import local_of, own_rows, placement_of

_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
_SLICING = {"__getitem__", "__setitem__", "select", "narrow", "split", "chunk", "unbind"}
_RANDOM_FILLS = {"normal_", "uniform_", "kaiming_uniform_", "bernoulli_", "exponential_", "log_normal_"}


def _trait(name: str) -> Any:
    """A tensor's attribute, read without `__torch_function__`. A step reads a dozen of each parameter."""
    read = getattr(Tensor, name).__get__

    def get(self: Tensor) -> Any:
        with bypassing_subclasses():
            return read(self)

    return property(get)


class ShardedParameter(DTensor):
    """A `DTensor` that names `gs.gathered` when it meets a plain tensor, as do its views and casts."""

    # It has no `__slots__` of its own, since `dcp.async_save` copies only those that the attribute lists.
    shape, dtype, device, layout, ndim = map(_trait, ["shape", "dtype", "device", "layout", "ndim"])

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        try:
            with bypassing_subclasses():
                if func == _SET_DATA:
                    return _set_data(*args)
                if name in _RANDOM_FILLS:
                    return _fill_randomly(func, args, kwargs)
                is_slicing = name in _SLICING and args and isinstance(args[0], cls)
                if is_slicing and name == "__setitem__":
                    _check_slice(args[0], args[0][args[1]])
                result = func(*args, **kwargs)
                if is_slicing and name != "__setitem__":
                    _check_slice(args[0], result)
        except RuntimeError as error:
            if "mixed torch.Tensor and DTensor" not in str(error):
                raise
            raise UsageError(
                "A parameter of a distributed module was used with a plain tensor, but this rank has only "
                "some of its rows. Use the module inside `with gs.gathered(module):`, or pass it as an "
                "argument to a transform such as `gs.value_and_grad` or `gs.evaluate`."
            ) from None
        if type(result) is DTensor and args and isinstance(args[0], cls) and not _is_unrelated(func):
            result.__class__ = ShardedParameter
        return result

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return as_sharded_parameter(copy.deepcopy(self._as_dtensor(), memo))

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A file holds a plain `DTensor`, which `torch.load` knows."""
        return self._as_dtensor().__reduce_ex__(protocol)

    def _as_dtensor(self) -> Tensor:
        plain = dtensor_like(local_of(self), self).requires_grad_(self.requires_grad)
        vars(plain).update(vars(self))
        return plain


allow_foreach(ShardedParameter)


def as_sharded_parameter(tensor: Tensor) -> Tensor:
    """`tensor` itself, which changes its class if it is a `DTensor`."""
    if type(tensor) is DTensor:
        tensor.__class__ = ShardedParameter
    return tensor


def _set_data(own: Tensor, values: Tensor) -> None:
    """A `DTensor` would keep its old shard."""
    if (own.shape, own.dtype, placement_of(own)) != (values.shape, values.dtype, placement_of(values)):
        raise UsageError(
            "A distributed parameter's `.data` can only be exchanged for a tensor of its own shape, dtype "
            "and sharding. Make other changes before `gs.distribute`, or after `gs.replicate(module)`."
        )
    point_shard(own, local_of(values))


def _fill_randomly(func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
    """Draw the whole tensor, since ranks with one seed would otherwise all draw the same rows."""
    own: Tensor = args[0] if args else kwargs["tensor"]
    shard = local_of(own)
    whole = func(shard.new_empty(own.shape), *args[1:], **{k: x for k, x in kwargs.items() if k != "tensor"})
    shard.copy_(own_rows(whole, placement_of(own)))
    torch.autograd.graph.increment_version(own)
    return own


def _check_slice(own: Any, result: Any) -> None:
    """A `DTensor` gathers a copy to cut its rows, and a write to that would be lost."""
    part: Any = result if isinstance(result, Tensor) else result[0]
    if own.placements[-1].is_shard() and not part.placements[-1].is_shard():
        raise UsageError(
            "Some rows of a distributed parameter were taken, but each rank has only its own. Read them "
            "inside `with gs.gathered(module):`. To change them, use `init=` or `gs.replicate(module)`."
        )


def _is_unrelated(func: Any) -> bool:
    """Whether the result of `func` is a gradient or a new tensor, such as an optimizer's state."""
    return func == Tensor.grad.__get__ or getattr(func, "__name__", "").endswith("_like")  # type: ignore[union-attr]
