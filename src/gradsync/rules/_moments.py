"""Running averages of gradients, as plain dicts by parameter path."""

import math
from collections.abc import Mapping
from typing import TypeAlias

from torch import Tensor

from gradsync._errors import UsageError
from gradsync._jacobian.jacobian import Jacobian
from gradsync._tree.leaves import Spec, widened
from gradsync.rules._from_gram import floats
from gradsync.rules._shared import Shared

Moment: TypeAlias = dict[str, Tensor]
"""A vector in parameter space, in single precision at least. A missing path stands for zeros."""


def live_rows(part: Shared) -> dict[str, Moment] | None:
    """The governed rows that are not zero; `None` if one is not finite."""
    norms = floats(part.jac.norms().detach().cpu())
    if not all(map(math.isfinite, norms)):
        return None
    return {
        name: {path: entry.detach() for path, entry in zip(part.paths, row, strict=True) if entry is not None}
        for (name, row), norm in zip(part.rows.items(), norms, strict=True)
        if norm > 0
    }


def blend(old: Moment, keep: float, new: Moment, add: float) -> Moment:
    """`keep * old + add * new`, in new memory, on the device of `new`."""
    device = next((tensor.device for tensor in new.values()), None)
    total = {path: tensor.to(device) * keep for path, tensor in old.items()}
    for path, tensor in new.items():
        if path not in total:
            total[path] = widened(tensor) * add
        elif total[path].shape == tensor.shape:
            total[path].add_(tensor, alpha=add)
        else:
            raise UsageError(
                f"The rule's state holds {Spec.of(total[path])} for {path!r}, but its gradient is "
                f"{Spec.of(tensor)}. After a change of parameters, start again from `init(names)`."
            )
    return total


def as_jacobian(moments: Mapping[str, Moment], part: Shared) -> Jacobian:
    """`moments` as rows, whose sums are lists in the order of `part.paths`."""
    return Jacobian.from_grads(
        {
            name: [moment[path].to(part.jac._device) if path in moment else None for path in part.paths]
            for name, moment in moments.items()
        }
    )
