"""Refusing torch's own Muon on sharded parameters that `gs.assign_grads` has given gradients.

On `DTensor`s its bfloat16 iteration adds up the ranks' rounded products, so the result depends on the number
of ranks. The check is one hook on all torch optimizers, registered when it is first needed.
"""

import functools
import weakref
from collections.abc import Iterable
from typing import Any

from torch import Tensor, optim
from torch.optim.optimizer import register_optimizer_step_pre_hook

from gradsync._errors import UsageError
from gradsync._tree.distributed import placement_of, sharding_of

_assigned: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


def refuse_muon_on(parameters: Iterable[Tensor]) -> None:
    """Make `torch.optim.Muon.step` raise if it has a gradient for a sharded one of these."""
    if sharded := {id(x): x for x in parameters if sharding_of(placement_of(x))}:
        _assigned.update(sharded)
        _register()


@functools.cache
def _register() -> None:
    register_optimizer_step_pre_hook(_check)


def _check(optimizer: optim.Optimizer, *_: Any) -> None:
    if isinstance(optimizer, optim.Muon) and any(
        id(x) in _assigned and x.grad is not None for group in optimizer.param_groups for x in group["params"]
    ):
        raise UsageError(
            "torch.optim.Muon got distributed parameters, on which its result depends on the number of "
            "ranks. Use `gs.optimizer(torch.optim.Muon)`, which steps each matrix whole."
        )
