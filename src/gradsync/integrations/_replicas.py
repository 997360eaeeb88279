"""The work of DDP's wrapper, done for a model that is not wrapped.

A *replica* is a model that has been given to `register`. The integrations call `after_backward` where the
framework ends a backward pass, so the gradient is synced before anything clips, unscales or logs it, as
under DDP.

A plain `loss.backward()` bypasses the framework, and no hook on a tensor sees it. So torch calls
`_after_step` after every optimizer's step. If a replica has stepped on gradients that did not come from a
sync, the ranks compare them. They may well be equal, as after `gs.assign_grads`.
"""

import functools
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

import gradsync as gs

_replicas: weakref.WeakKeyDictionary[nn.Module, bool] = weakref.WeakKeyDictionary()
"""For each replica, whether its buffers are broadcast after an optimizer's step."""

_synced_grads: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
"""The `.grad` tensors that a sync has left, by their ids."""

_stepped_since_sync: weakref.WeakSet[Optimizer] = weakref.WeakSet()


def register(model: nn.Module, *, buffers_after_step: bool) -> None:
    """Give `model` rank 0's parameters and buffers, and watch the optimizers that train it."""
    if any(isinstance(module, nn.parallel.DistributedDataParallel) for module in model.modules()):
        raise gs.UsageError(
            "The model is already wrapped in DistributedDataParallel, which gradsync replaces. Pass the "
            "model itself, and prepare it only once."
        )
    if any(isinstance(parameter, DTensor) for parameter in model.parameters()):
        raise gs.UsageError(
            "The model has DTensor parameters, but this integration needs the whole model on every rank. "
            "Remove the sharding, or train with `gs.distribute` and `gs.value_and_grad`."
        )
    if getattr(model, "_ddp_params_and_buffers_to_ignore", None):
        raise gs.UsageError(
            "The model has parameters or buffers that DDP is told to ignore, but this integration syncs all "
            "of them. Write the loop yourself, and give `gs.sync_grads` the shared parameters only."
        )
    _broadcast(model)
    _replicas[model] = buffers_after_step
    _watch_optimizers()


def unregister(model: nn.Module) -> None:
    """Let each rank train `model` on its own again."""
    _replicas.pop(model, None)


def after_backward(model: nn.Module, *, sync: bool, buffers_after_step: bool) -> None:
    """Average a replica's gradients over the ranks or, while they accumulate, note that they are local."""
    _replicas[model] = buffers_after_step  # Another trainer that used the model may have unregistered it.
    trainable = {name: x for name, x in model.named_parameters() if x.requires_grad}
    if not trainable:
        return
    if sync:
        gs.sync_grads(trainable)
        _synced_grads.update({id(x.grad): x.grad for x in trainable.values() if x.grad is not None})
        _stepped_since_sync.clear()
    else:
        for x in trainable.values():
            _synced_grads.pop(id(x.grad), None)


def broadcast_buffers(model: nn.Module) -> None:
    """Overwrite the buffers with rank 0's. No backward pass that needs them may be still to come."""
    holder = nn.Module()  # gs.broadcast writes in place only when it is given a module.
    for name, buffer in model.named_buffers():
        holder.register_buffer(f"/{name.replace('.', '/')}", buffer)
    if not list(holder.buffers()):
        return
    try:
        _broadcast(holder)
    except gs.MismatchError as error:
        raise gs.MismatchError(
            f"{error} This call copies rank 0's buffers after a step. If they are meant to differ, pass "
            "`broadcast_buffers=False` as you would for DDP."
        ) from None


def _broadcast(model: nn.Module) -> None:
    with torch.inference_mode():  # A buffer that was cached during validation can be written only here.
        gs.broadcast(model)


@functools.cache
def _watch_optimizers() -> None:
    hook = torch.compiler.disable(lambda optimizer, args, kwargs: _after_step(optimizer))
    register_optimizer_step_post_hook(hook)


def _after_step(optimizer: Optimizer) -> None:
    parameters = [x for group in optimizer.param_groups for x in group["params"]]
    ids = set(map(id, parameters))
    stepped = [model for model in _replicas if any(id(x) in ids for x in model.parameters())]
    if not stepped:
        return
    grads = [x.grad for x in parameters if x.grad is not None]
    # A gradient that is zeroed in place keeps its id, so a second step on one sync is suspect too.
    if optimizer in _stepped_since_sync or any(id(grad) not in _synced_grads for grad in grads):
        _compare_ranks(optimizer, parameters + grads)
    _stepped_since_sync.add(optimizer)
    for model in stepped:
        if _replicas[model]:
            broadcast_buffers(model)


def _compare_ranks(optimizer: Optimizer, tensors: Sequence[Tensor]) -> None:
    # gs.check_replicas would copy the tensors to the host, and shake hands in every step. A wrapping sum of
    # their bits is taken on the device, and does not depend on the order of the additions.
    bits = (x.detach().to_dense().contiguous().view(-1).view(torch.int16) for x in tensors)
    checksum = hash(tuple(int(words.sum(dtype=torch.int16)) for words in bits))
    [everyones] = gs.all_gather({"the optimizer's step": [checksum]}).values()
    if len(set(everyones)) > 1:
        raise gs.ReplicaError(
            f"{type(optimizer).__name__} stepped on gradients that were not synced, so the ranks now differ. "
            "Replace `loss.backward()` with `accelerator.backward(loss)`, or in Lightning with "
            "`self.manual_backward(loss)`, and run the last one before a step outside `no_sync`. Every "
            "parameter of the optimizer must belong to the model."
        )
