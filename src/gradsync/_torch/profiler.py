"""Named ranges for `torch.profiler`."""

import contextlib

import torch

_NO_RANGE = contextlib.nullcontext()


def named_range(stage: str, subject: str) -> contextlib.AbstractContextManager[object]:
    """A range in the profiler's trace. `record_function` costs two operators even with no profiler on."""
    if not torch._C._autograd._profiler_enabled():
        return _NO_RANGE
    return torch.profiler.record_function(f"gradsync {stage}: {subject}")
