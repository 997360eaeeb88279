"""Taking DDP out of one `Accelerator`, whether the user made it or Hugging Face's `Trainer` did.

Accelerate has no extension point for the sync, and both make the object themselves. So a few public methods
are overridden on that one object. Its class is left alone.
"""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NoReturn

from torch import nn

import gradsync as gs
from gradsync.integrations import _replicas

if TYPE_CHECKING:
    from accelerate import Accelerator


def replace_ddp(accelerator: "Accelerator") -> None:
    """Make `accelerator` sync with gradsync the models that it prepares from now on."""
    kind, parallelism = accelerator.distributed_type.value, accelerator.parallelism_config
    if parallelism is not None and parallelism.total_size != parallelism.dp_replicate_size:
        kind = "a parallelism_config that splits the model or the sequence"
    if kind != "NO" and not kind.startswith("MULTI_"):
        raise gs.UsageError(
            f"Accelerate is set up for {kind}, but gradsync replaces plain DDP only. Turn that off, or use "
            "the framework without gradsync."
        )
    size = gs.init(device=accelerator.device).size
    if size != accelerator.num_processes:
        raise gs.UsageError(
            f"The job has {size} ranks, but Accelerate counts {accelerator.num_processes}, so it would not "
            "split the data. On CPUs, pass `Accelerator(cpu=True)` or `TrainingArguments(use_cpu=True)`."
        )
    if size > 1 and not isinstance(getattr(accelerator.backward, "__self__", None), _Overrides):
        overrides = _Overrides(accelerator)
        for name in ("prepare_model", "backward", "no_sync", "join_uneven_inputs", "free_memory"):
            setattr(accelerator, name, getattr(overrides, name))


class _Overrides:
    """Each method stands in for the `Accelerator` method of its name."""

    def __init__(self, accelerator: "Accelerator") -> None:
        self._prepare_model = accelerator.prepare_model
        self._backward = accelerator.backward
        self._no_sync = accelerator.no_sync
        self._free_memory = accelerator.free_memory
        self._broadcasts_buffers = getattr(accelerator.ddp_handler, "broadcast_buffers", True)
        self._models: list[nn.Module] = []
        self._accumulating: list[nn.Module] = []

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> nn.Module:
        # Evaluation mode leaves out the wrapper, and keeps placement, autocast, compilation and saving.
        model = self._prepare_model(model, device_placement=device_placement, evaluation_mode=True)
        if not evaluation_mode and model not in self._models:
            _replicas.register(model, buffers_after_step=self._broadcasts_buffers)
            self._models.append(model)
        return model

    def backward(self, loss: Any, **kwargs: Any) -> None:
        self._backward(loss, **kwargs)
        for model in self._models:
            _replicas.after_backward(model, sync=model not in self._accumulating)

    @contextlib.contextmanager
    def no_sync(self, model: nn.Module) -> Iterator[None]:
        before = self._accumulating
        self._accumulating = [*before, *model.modules()]  # `model` may wrap the one that was prepared.
        try:
            with self._no_sync(model):
                yield
        finally:
            self._accumulating = before

    def join_uneven_inputs(self, joinables: Any, even_batches: bool | None = None) -> NoReturn:
        raise gs.UsageError(
            "`join_uneven_inputs` needs DDP's wrapper, which gradsync replaces. Loop over "
            "`gs.lockstep(loader)`, which stops every rank when the first runs out."
        )

    def free_memory(self, *objects: Any) -> Any:
        while self._models:
            _replicas.unregister(self._models.pop())
        return self._free_memory(*objects)
