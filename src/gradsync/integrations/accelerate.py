"""gradsync in place of DDP in Hugging Face's Accelerate."""

from typing import Any

from torch import nn

import gradsync as gs
from gradsync.integrations._extras import needing_extra

with needing_extra("accelerate"):
    from accelerate import Accelerator

from gradsync.integrations._accelerator import replace_ddp

__all__ = ["prepare"]


def prepare(accelerator: Accelerator, model: nn.Module, *others: Any, **options: Any) -> Any:
    """`accelerator.prepare(model, *others)`, with `gs.sync_grads` in place of DDP's wrapper.

    `accelerator.backward` then syncs the gradients, except while they accumulate. Models that this
    accelerator prepares later are treated in the same way.

    Args:
        accelerator: One that is set up for plain data parallelism, or for one process.
        model: The module to train.
        *others: More modules, optimizers, data loaders and schedulers.
        **options: As for `accelerator.prepare`.

    Returns:
        What `accelerator.prepare` returns: the model alone, or a tuple in the order given.
    """
    if not isinstance(accelerator, Accelerator):
        raise gs.UsageError(
            f"prepare got a {type(accelerator).__name__} as its first argument. "
            "Call `prepare(accelerator, model)`."
        )
    replace_ddp(accelerator)
    return accelerator.prepare(model, *others, **options)
