"""Loss names and loss values, as the rules with memory take them."""

import math
import numbers
from collections.abc import Collection, Iterable, Mapping
from typing import Any, TypeAlias

from torch import Tensor

from gradsync._errors import UsageError, did_you_mean, listing
from gradsync._tree.structure import Tree, flatten, path_order

State: TypeAlias = dict[str, Any]
"""A rule's memory. `init` makes every number in it, since `torch.distributed.checkpoint` loads only the
entries that exist. A loss of 0 stands for one that has not been seen."""


def sorted_names(names: Iterable[str | int]) -> list[str]:
    """`names` as strings, in the order of a Jacobian's."""
    given = [] if isinstance(names, str) or not isinstance(names, Iterable) else list(names)
    are_names = all(isinstance(name, str | int) for name in given)
    if not (given and are_names and len(set(map(str, given))) == len(given)):
        raise UsageError(
            f"Found names={names!r}. Pass a list with each loss's name once, such as `jac.names`."
        )
    return sorted(map(str, given), key=path_order)


def check_state(state: State, key: str, names: Iterable[str] = ()) -> None:
    """Raise unless `state[key]` is a dict by loss name that has all of `names`."""
    if not isinstance(state, Mapping) or not isinstance(state.get(key), Mapping):
        found = f"the keys {listing(state)}" if isinstance(state, Mapping) else f"a {type(state).__name__}"
        raise UsageError(f"Found {found} for the rule's state. Start from this rule's `init(names)`.")
    if unknown := [name for name in names if name not in state[key]]:
        raise UsageError(
            f"The Jacobian has {listing(unknown)}, but the state is for {listing(state[key])}. "
            "Give `init` the name of every loss." + did_you_mean(unknown[0], state[key])
        )


def by_name(losses: Tree) -> dict[str, Any]:
    """The leaves of a nest of losses, under the names that a transform gives them."""
    leaves, structure = flatten(losses)
    return {path or "loss": leaf for path, leaf in zip(structure.paths, leaves, strict=True)}


def read_values(values: Tree, names: Collection[str]) -> dict[str, float]:
    """The losses called `names`, on the host. Whatever else `values` holds, such as metrics, is ignored."""
    given, found = by_name(values), {}
    for name in names:
        if name not in given:
            raise UsageError(
                f"The values lack the loss {name!r}; they are {listing(given)}. Pass the losses as the "
                "transform returned them, without aux or state." + did_you_mean(name, given)
            )
        value = 0 if given[name] is None else given[name]
        if isinstance(value, Tensor) and value.numel() == 1:
            value = value.item()
        if not isinstance(value, numbers.Real):
            raise UsageError(f"The value of {name!r} is {value!r}. Use a number or a 0-d tensor.")
        found[name] = float(value)
        if -math.inf < found[name] < 0:
            raise UsageError(
                f"The loss {name!r} is {value}, but this rule takes ratios of losses, which must not be "
                "negative. Subtract a lower bound from it in `fn`; that leaves its gradient as it is."
            )
    return found


def informative(values: Mapping[str, float]) -> dict[str, float]:
    """`values` without those of absent tasks, which are 0, and those that are not finite."""
    return {name: value for name, value in values.items() if 0 < value < math.inf}


def softmax(logits: Mapping[str, float]) -> dict[str, float]:
    top = max(logits.values(), default=0)
    shares = {name: math.exp(logit - top) for name, logit in logits.items()}
    total = math.fsum(shares.values())
    return {name: share / total for name, share in shares.items()}
