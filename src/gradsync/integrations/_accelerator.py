"""Taking DDP out of one `Accelerator`, whether the user made it or Hugging Face's `Trainer` did.

Accelerate has no extension point for the sync, and both make the object themselves. So a few public methods
are overridden on that one object. Its class is left alone.

DDP's wrapper goes on syncing after `free_memory`, which loops call to empty the GPU's cache and `Trainer`
calls at the start of `train`. So a *freed* model is remembered weakly, and is synced again from the first
`backward` that reaches it. Being alive is not enough: each rank collects its garbage in its own time.
"""

import contextlib
import weakref
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

from torch import nn

import gradsync as gs
from gradsync.integrations import _replicas

if TYPE_CHECKING:
    from accelerate import Accelerator

_freed: weakref.WeakKeyDictionary[nn.Module, bool] = weakref.WeakKeyDictionary()
"""The freed models of all accelerators, each with whether its buffers are broadcast."""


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
    if size > 1 and _overrides_of(accelerator) is None:
        overrides = _Overrides(accelerator)
        for name in ("prepare_model", "backward", "no_sync", "join_uneven_inputs", "free_memory"):
            setattr(accelerator, name, getattr(overrides, name))


def sync_prepared_model(accelerator: "Accelerator", model: nn.Module) -> None:
    """Make `accelerator` sync a model that it has prepared already, perhaps only for evaluation."""
    if overrides := _overrides_of(accelerator):
        overrides.register(model)


def _overrides_of(accelerator: "Accelerator") -> "_Overrides | None":
    owner = getattr(accelerator.backward, "__self__", None)
    return owner if isinstance(owner, _Overrides) else None


@contextlib.contextmanager
def _noting_gradients(models: Iterable[nn.Module]) -> Iterator[set[nn.Module]]:
    """Yield a set that collects those of `models` that get a gradient inside the block."""
    reached: set[nn.Module] = set()
    with contextlib.ExitStack() as hooks:
        for model in models:
            for x in filter(lambda x: x.requires_grad, model.parameters()):
                hooks.enter_context(x.register_post_accumulate_grad_hook(lambda _, m=model: reached.add(m)))
        yield reached


class _Overrides:
    """Each public method but `register` stands in for the `Accelerator` method of its name."""

    def __init__(self, accelerator: "Accelerator") -> None:
        self._accelerator = accelerator
        self._prepare_model = accelerator.prepare_model
        self._backward = accelerator.backward
        self._no_sync = accelerator.no_sync
        self._free_memory = accelerator.free_memory
        self._models: dict[nn.Module, bool] = {}
        """The models to sync, each with whether its buffers are broadcast."""
        self._accumulating: list[nn.Module] = []

    def register(self, model: nn.Module) -> None:
        if model not in self._models:
            broadcasts_buffers = getattr(self._accelerator.ddp_handler, "broadcast_buffers", True)
            _replicas.register(model, buffers_after_step=broadcasts_buffers)
            self._models[model] = broadcasts_buffers
            _freed.pop(model, None)

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> nn.Module:
        # Evaluation mode leaves out the wrapper, and keeps placement, autocast, compilation and saving.
        model = self._prepare_model(model, device_placement=device_placement, evaluation_mode=True)
        if not evaluation_mode:
            self.register(model)
        return model

    def backward(self, loss: Any, **kwargs: Any) -> None:
        with _noting_gradients(_freed) as reached:
            self._backward(loss, **kwargs)
        self._models |= {model: _freed.pop(model) for model in list(_freed) if model in reached}
        for model, broadcasts_buffers in self._models.items():
            sync = model not in self._accumulating
            _replicas.after_backward(model, sync=sync, buffers_after_step=broadcasts_buffers)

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
        _freed.update(self._models)
        while self._models:
            _replicas.unregister(self._models.popitem()[0])
        return self._free_memory(*objects)
