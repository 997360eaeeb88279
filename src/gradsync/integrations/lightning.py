"""gradsync in place of DDP in Lightning's `Trainer`."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

import gradsync as gs
from gradsync._errors import listing
from gradsync.integrations import _replicas
from gradsync.integrations._extras import needing_extra

with needing_extra("lightning"):
    from lightning.pytorch.strategies import DDPStrategy

__all__ = ["GradSyncStrategy"]

_OPTIONS = (
    "accelerator",
    "checkpoint_io",
    "cluster_environment",
    "parallel_devices",
    "precision_plugin",
    "process_group_backend",
    "start_method",
    "timeout",
)


class GradSyncStrategy(DDPStrategy):
    """Lightning's `DDPStrategy`, with `gs.sync_grads` in place of the wrapper.

    Gradients are synced after each backward pass that Lightning runs, `manual_backward` included, except
    while they accumulate. Unused parameters, several optimizers and gradient penalties need no option.

    Args:
        broadcast_buffers: Whether every rank takes rank 0's buffers after each step.
        **options: Those of `DDPStrategy` that do not configure the wrapper, such as `start_method`,
            `process_group_backend` and `timeout`.
    """

    def __init__(self, *, broadcast_buffers: bool = True, **options: Any) -> None:
        if unknown := [name for name in options if name not in _OPTIONS]:
            raise gs.UsageError(
                f"GradSyncStrategy got {listing(unknown)}, but takes only 'broadcast_buffers', "
                f"{listing(_OPTIONS)}. Delete the options of DDP's wrapper: there is none."
            )
        super().__init__(**options)
        self._broadcasts_buffers = broadcast_buffers
        self._is_accumulating = False
        self._has_replica = False

    def configure_ddp(self) -> None:
        """Start from rank 0's model, and leave it unwrapped."""
        if gs.init(device=self.root_device).size > 1:
            _replicas.register(self.model, buffers_after_step=self._buffers_follow_optimizer)
            self._has_replica = True

    @property
    def _buffers_follow_optimizer(self) -> bool:
        return bool(self._broadcasts_buffers and self.lightning_module.automatic_optimization)

    @contextlib.contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        """Keep the gradients of the backward passes inside on this rank."""
        before, self._is_accumulating = self._is_accumulating, True
        try:
            yield
        finally:
            self._is_accumulating = before

    def backward(self, closure_loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any) -> Any:
        """Run the backward pass, and sync."""
        # `post_backward` would be too late for the sync: it follows `on_after_backward`, where users clip.
        precision, module = self.precision_plugin, self.lightning_module
        self.pre_backward(closure_loss)
        closure_loss = precision.pre_backward(closure_loss, module)
        precision.backward(closure_loss, module, optimizer, *args, **kwargs)
        if self._has_replica:
            _replicas.after_backward(
                self.model, sync=not self._is_accumulating, buffers_after_step=self._buffers_follow_optimizer
            )
        closure_loss = precision.post_backward(closure_loss, module)
        self.post_backward(closure_loss)
        return closure_loss

    def post_training_step(self) -> None:
        """Under manual optimization, broadcast the buffers now: a graph may outlive one optimizer's step."""
        super().post_training_step()
        if self._broadcasts_buffers and not self.lightning_module.automatic_optimization:
            _replicas.broadcast_buffers(self.model)

    def teardown(self) -> None:
        """Hand the model back as an ordinary one."""
        if self._has_replica:
            _replicas.unregister(self.model)
            self._has_replica = False
        super().teardown()
