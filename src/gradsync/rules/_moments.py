"""Running averages of gradients, as plain dicts by parameter path."""

import math
from collections.abc import Mapping
from typing import Any, TypeAlias

from torch import Tensor

from gradsync._errors import UsageError
from gradsync._jacobian.jacobian import Jacobian
from gradsync._tree.distributed import local_of, map_local, placement_of
from gradsync._tree.leaves import Spec, widened
from gradsync._tree.state_keys import SIZES
from gradsync.rules._from_gram import floats
from gradsync.rules._shared import Shared

Moment: TypeAlias = dict[str, Tensor]
"""A vector in parameter space, in single precision at least, placed like the parameters. A missing path
stands for zeros."""


def live_rows(part: Shared) -> dict[str, Moment] | None:
    """The governed rows that are not zero; `None` if one is not finite."""
    norms = floats(part.jac.norms().detach().cpu())
    if not all(map(math.isfinite, norms)):
        return None
    rows = {}
    for (name, row), norm in zip(part.rows.items(), norms, strict=True):
        if norm > 0:
            entries = zip(part.paths, row, part.specs, strict=True)
            rows[name] = {path: spec.wrap(x.detach()) for path, x, spec in entries if spec and x is not None}
    return rows


def sizes_of(moments: Mapping[str, Moment], part: Shared) -> dict[str, Any]:
    """What the state keeps for `check_loaded`: the number of tensors in each moment that lacks some leaf."""
    sizes = {name: len(moment) for name, moment in moments.items() if 0 < len(moment) < part.size}
    return {SIZES: sizes} if sizes else {}


def check_loaded(moments: Mapping[str, Moment], state: Mapping[str, Any]) -> None:
    """Raise if a moment has lost tensors, which `init` cannot make without the parameters."""
    for name, count in state.get("counts", {}).items():
        found = len(moments.get(name, {}))
        if count and found < state.get(SIZES, {}).get(name, 1):
            raise UsageError(
                f"The rule's state has taken {count} steps for {name!r}, but holds "
                f"{'too few tensors' if found else 'no tensor'} for it. `torch.distributed.checkpoint.load` "
                "fills only the tensors that exist, and `init` makes none. Load it with `gs.load`."
            )


def blend(old: Moment, keep: float, new: Moment, add: float) -> Moment:
    """`keep * old + add * new`, in new memory, on the device of `new`."""
    device = next((tensor.device for tensor in new.values()), None)
    total = {path: map_local(lambda x: x.to(device) * keep, tensor) for path, tensor in old.items()}
    for path, tensor in new.items():
        if path not in total:
            total[path] = map_local(lambda x: widened(x) * add, tensor)
        elif (total[path].shape, placement_of(total[path])) == (tensor.shape, placement_of(tensor)):
            local_of(total[path]).add_(local_of(tensor), alpha=add)
        else:
            raise UsageError(
                f"The rule's state holds {Spec.of(total[path])} for {path!r}, but its gradient is "
                f"{Spec.of(tensor)}. After a change of parameters, start again from `init(names)`. If they "
                "were only distributed, pass the state through `gs.distribute` too."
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
