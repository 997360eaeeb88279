"""Turning a module's BatchNorm layers into ones that normalise over all ranks.

A layer stays the same object, with the same parameters and buffers. Only its class changes, to a subclass of
the one that it had, as under `torch.nn.utils.parametrize`.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from gradsync._collectives import in_graph
from gradsync._errors import UsageError
from gradsync._guard.channel import Channel
from gradsync._guard.channels import channel_of, keeps_collectives
from gradsync._modules.batch_statistics import CALL, normalize, update_running
from gradsync._torch.autograd import running_node
from gradsync._torch.batchnorm import BatchNorm, check_dimensions
from gradsync._transport.world import Group, default_group

_M = TypeVar("_M", bound=nn.Module)


def sync_batchnorm(module: _M, *, group: Group = None) -> _M:
    """Make every BatchNorm layer in `module` normalise over all ranks' rows, as one process would.

    It works on CPUs and GPUs, in a transform and under plain `backward()`, with uneven and empty shards, and
    has a second derivative. Each layer makes one collective in each direction, so in training every rank must
    run the same layers in the same order. A layer that uses its running statistics sends nothing.

    Args:
        module: It is changed in place. Its parameters, buffers and `state_dict()` stay as they are.
        group: The process group. By default it is an `nn.SyncBatchNorm`'s own, or else the whole job.

    Returns:
        The module itself.

    Example:
        ```python
        model = gs.sync_batchnorm(torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4)))
        model(gs.shard(torch.randn(8, 3))).square().mean().backward()
        gs.sync_grads(model)
        ```
    """
    if not isinstance(module, nn.Module):
        raise UsageError(f"{CALL} takes an nn.Module, but got a {type(module).__name__}. Pass the model.")
    if group is not None:
        channel_of(group)  # This raises for anything but a group that this rank belongs to.
    named = {repr(path) if path else "the module": sub for path, sub in module.named_modules()}
    for name, sub in named.items():
        _check_convertible(name, sub)
    for name, layer in named.items():
        if isinstance(layer, BatchNorm):
            if not isinstance(layer, _Synced):
                original: type = type(layer)
                layer.__class__ = _synced_class(original)
            own_group = layer.process_group if isinstance(layer, nn.SyncBatchNorm) else None
            vars(layer)["_peers"] = _Peers(name, group or own_group)
    return module


def _check_convertible(name: str, module: nn.Module) -> None:
    """Raise if `module` would go on using this rank's statistics."""
    if isinstance(module, torch.jit.ScriptModule) and "BatchNorm" in module.original_name:
        reason = "it is TorchScript. Pass the original module"
    elif not isinstance(module, BatchNorm) or isinstance(module, _Synced):
        return
    elif isinstance(module, nn.modules.lazy.LazyModuleMixin):
        reason = "it is lazy, and has no parameters yet. Call the model once first"
    elif "forward" in vars(module):
        reason = f"its `forward` has been replaced. Call {CALL} before whatever wraps the layer"
    elif isinstance(module, nn.SyncBatchNorm) and _has_own_forward(type(module)):
        reason = "it overrides nn.SyncBatchNorm's `forward`. Derive it from nn.BatchNorm1d, 2d or 3d instead"
    else:
        return
    raise UsageError(f"{CALL} cannot convert {name}, a {type(module).__name__}: {reason}.")


def _has_own_forward(kind: type[BatchNorm]) -> bool:
    return kind.forward not in (BatchNorm.forward, nn.SyncBatchNorm.forward)


class _Peers:
    """The ranks that share a layer's statistics, and the name by which they know the layer."""

    def __init__(self, name: str, group: Group) -> None:
        self.name = name
        self._group = None if group is default_group() else group
        self._is_whole_job = self._group is None

    def is_whole_job(self) -> bool:
        return self._is_whole_job

    def channel(self) -> Channel:
        if self._group is None and not self._is_whole_job:
            raise UsageError(
                f"The BatchNorm layer {self.name} was pickled, and its process group could not be. Call "
                f"`{CALL}(module, group=...)` again."
            )
        return channel_of(self._group)

    def __deepcopy__(self, memo: Any) -> "_Peers":
        return self

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_group": None}


class _Synced(BatchNorm):
    """What all converted layers share. It takes the place of torch's `forward`."""

    _peers: _Peers
    _original_class: type[BatchNorm]

    def forward(self, input: Tensor) -> Tensor:
        check_dimensions(self, input)
        mean, variance = self.running_mean, self.running_var
        momentum: float | Tensor = self.momentum or 0.0
        uses_batch = self.training or mean is None
        if self.training and not self.track_running_stats:
            mean = variance = None
        elif self.training and mean is not None and (batches := self.num_batches_tracked) is not None:
            if not _is_recomputing():
                batches.add_(1)
            if self.momentum is None:
                momentum = 1 / batches.to(torch.promote_types(mean.dtype, torch.float32))
        return _batch_norm(
            self._peers, input, mean, variance, self.weight, self.bias, uses_batch, momentum, self.eps
        )

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # Pickle cannot find a class that was made at run time, so it stores the original one.
        return _new_layer, (self._original_class,), self.__getstate__()


class _SyncedSubclass(_Synced):
    """A converted layer with a `forward` of its own, whose calls of `F.batch_norm` are redirected."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with _Redirect(self._peers) as redirect:
            output = self._original_class.forward(self, *args, **kwargs)
        if self.training and not redirect.was_used:
            raise UsageError(
                f"{CALL} cannot sync {self._peers.name}: the `forward` of {self._original_class.__name__} "
                "called neither `super().forward` nor `F.batch_norm`. Use one of them, or take its "
                "statistics with `gs.all_sum` and convert only the other layers."
            )
        return output


class _Redirect(TorchFunctionMode):
    def __init__(self, peers: _Peers) -> None:
        super().__init__()
        self._peers, self.was_used = peers, False

    def __torch_function__(
        self, func: Callable[..., Any], kinds: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is F.batch_norm:
            func, self.was_used = functools.partial(_batch_norm, self._peers), True
        return func(*args, **(kwargs or {}))


@functools.cache
def _synced_class(original: type) -> type[BatchNorm]:
    mixin = _SyncedSubclass if _has_own_forward(original) else _Synced
    return type(f"Synced{original.__name__}", (mixin, original), {"_original_class": original})


def _new_layer(original: type) -> BatchNorm:
    """An empty converted layer. Pickles refer to this function and to `_Peers`, so their names must stay."""
    return object.__new__(_synced_class(original))


def _is_recomputing() -> bool:
    """Whether a checkpoint is running the layer again, for a batch that its buffers have already seen."""
    return not in_graph.is_in_graph() and running_node() is not None


def _batch_norm(
    peers: _Peers,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float | Tensor,
    eps: float,
) -> Tensor:
    """`F.batch_norm` over the rows of all `peers`. The momentum may be a tensor, and is then never read."""
    if not training:
        return F.batch_norm(input, running_mean, running_var, weight, bias, eps=eps)
    if in_graph.is_in_graph() and peers.is_whole_job():
        tensors = input, running_mean, running_var, weight, bias
        return cast(Tensor, in_graph.of_tensors(CALL, peers.name, *tensors, True, momentum, eps))
    if torch.compiler.is_dynamo_compiling():  # Tracing the collective would give dozens of graph breaks.
        eager = torch.compiler.disable(_batch_norm)
        return cast(Tensor, eager(peers, input, running_mean, running_var, weight, bias, True, momentum, eps))
    in_graph.check_compilable(CALL, None if peers.is_whole_job() else peers)
    if running_mean is not None and running_var is not None and _is_recomputing():
        running_mean, running_var = running_mean.clone(), running_var.clone()
    channel = peers.channel()
    if channel.size == 1 and not isinstance(momentum, Tensor) and not keeps_collectives.get():
        return F.batch_norm(input, running_mean, running_var, weight, bias, True, momentum, eps)
    for vector in (weight, running_mean):
        if vector is not None and len(vector) != input.shape[1]:  # A size of 1 would broadcast.
            raise UsageError(
                f"The BatchNorm layer {peers.name} has {len(vector)} channels, but got an input of the shape "
                f"{list(input.shape)}. Put the channels in dimension 1."
            )
    output, statistics = normalize(input, weight, bias, eps, channel, peers.name)
    if running_mean is not None and running_var is not None:
        update_running(running_mean, running_var, statistics, momentum)
    return output


in_graph.FUNCTIONS[CALL] = lambda name, *args: _batch_norm(_Peers(name, None), *args)
