"""gradsync in place of DDP in Hugging Face's `Trainer`."""

from typing import Any

import gradsync as gs
from gradsync.integrations._accelerator import replace_ddp, sync_prepared_model
from gradsync.integrations._extras import needing_extra

with needing_extra("transformers"):
    import accelerate  # noqa: F401  (Without it, Trainer imports and fails only when it is made.)
    from transformers import Trainer

__all__ = ["GradSyncTrainer"]


class GradSyncTrainer(Trainer):
    """`transformers.Trainer`, with `gs.sync_grads` in place of DDP's wrapper. It takes the same arguments.

    Gradients are synced once for each optimizer step, before they are unscaled and clipped. To use another
    subclass of `Trainer`, inherit from both: `class Mine(GradSyncTrainer, Seq2SeqTrainer)`.
    """

    def create_accelerator_and_postprocess(self) -> None:
        """Make the `Accelerator`, through which `Trainer` wraps the model and runs each backward pass."""
        if getattr(self.model, "is_distributed_loading_by_transformers", False):
            raise gs.UsageError(
                "The model was loaded split over the ranks, but gradsync replaces plain DDP only. Load it "
                "without a `distributed_config`, or use `Trainer` itself."
            )
        super().create_accelerator_and_postprocess()
        replace_ddp(self.accelerator)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        """As `Trainer.train`."""
        # `Trainer` takes any wrapper for DDP's and does not prepare the model, but `torch_compile` leaves one
        # after `evaluate` too.
        if self.model_wrapped is not self.model:
            sync_prepared_model(self.accelerator, self.model_wrapped)
        return super().train(*args, **kwargs)
