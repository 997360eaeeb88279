"""Concatenating every rank's rows: tensors, and lists of plain values."""

import functools
import io
import numbers
import pickle
from typing import Any

import cloudpickle
import torch
from torch import Tensor

from gradsync._autodiff.tracing import tracing
from gradsync._collectives import in_graph
from gradsync._collectives.named_leaves import NamedLeaves
from gradsync._errors import UsageError
from gradsync._torch.transforms import OutsideTransforms
from gradsync._transport.world import Group, job_size
from gradsync._tree.leaves import name_leaf
from gradsync._tree.structure import Tree, flatten
from gradsync._wire.gather import gather_rows


def all_gather(tree: Tree, *, pad: float | None = None, group: Group = None) -> Tree:
    """Concatenate every rank's rows along dimension 0, in the order of the ranks.

    It is differentiable inside a loss, with the scale that gives the one-process gradient. The numbers of
    rows may differ, and may be 0.

    Args:
        tree: A pytree of tensors and of lists of plain values. A list that holds no tensor, or a tuple of
            strings or numbers, has a row for each item, and is pickled.
        pad: Lets tensors differ in their later dimensions, which are filled up at the end with this value.
        group: The process group; by default the whole job.

    Returns:
        A tree of the same structure, the same on every rank.

    Example:
        ```python
        mine = {"tokens": torch.ones(2, 5 + gs.init().rank), "texts": ["a cat", "a dog"]}
        everyone = gs.all_gather(mine, pad=0)
        assert len(everyone["tokens"]) == len(everyone["texts"]) == 2 * gs.init().size
        ```
    """
    if in_graph.is_in_graph() and group is None and pad is None:
        return in_graph.of_tree("gs.all_gather", tree)
    if pad is not None and not isinstance(pad, numbers.Real):
        raise UsageError(
            f"gs.all_gather got pad={pad!r}. Give one number, such as the id of the padding token."
        )
    leaves = NamedLeaves(tree, "gs.all_gather", group, _is_plain_rows)
    lists = {path: leaf for path, leaf in leaves.given.items() if isinstance(leaf, list | tuple)}
    rows = {path: _as_rows(leaf, path) for path, leaf in leaves.given.items() if leaf is not None}
    if lists or pad is not None:
        in_graph.check_compilable("gs.all_gather with `pad` or with lists", group)
    if tracing.is_trial:  # It runs on this rank alone, and the loss may index by rank.
        rows = {path: torch.cat([x] * job_size()) for path, x in rows.items()}
    handshake_fields = [
        (f"the kind of {name_leaf(path, 'the tree')}", "a list of plain values") for path in lists
    ]
    if pad is not None:
        handshake_fields.append(("pad", "given"))
    gathered: dict[str, Any] = leaves.reduce(
        rows, functools.partial(gather_rows, pad=pad), tuple(handshake_fields)
    )
    return leaves.rebuild(gathered | {path: type(x)(_unpickled(gathered[path])) for path, x in lists.items()})


in_graph.FUNCTIONS["gs.all_gather"] = all_gather


def gather_values(value: Any, group: Group, call: str) -> list[Any]:
    """Each rank's picklable `value`, for the public function `call`."""
    leaves = NamedLeaves(None, call, group)
    return _unpickled(leaves.reduce({"": _as_rows([value], "")}, gather_rows)[""])


def _is_plain_rows(node: Any) -> bool:
    if type(node) is tuple:  # Any other tuple is a container, as in `gs.all_gather((texts, labels))`.
        return all(isinstance(item, str | bytes | numbers.Number) for item in node)
    return type(node) is list and not any(isinstance(leaf, Tensor) for leaf in flatten(node)[0])


def _as_rows(leaf: Any, path: str) -> Tensor:
    """`leaf` as a tensor with a dimension 0. A list becomes the bytes of its pickle."""
    name = name_leaf(path, "its tree")
    if isinstance(leaf, list | tuple):
        try:
            return torch.frombuffer(bytearray(cloudpickle.dumps(leaf)), dtype=torch.uint8)
        except (pickle.PicklingError, TypeError) as error:
            raise UsageError(f"gs.all_gather cannot pickle {name}: {error}. Gather plain values.") from error
    if isinstance(leaf, Tensor) and leaf.ndim:
        return leaf
    if isinstance(leaf, Tensor):
        raise UsageError(f"gs.all_gather got a scalar for {name}. Pass `x[None]`.")
    raise UsageError(
        f"gs.all_gather takes tensors, and lists that hold no tensor, but {name} is a lone "
        f"{type(leaf).__name__}. Pass `[x]` to get one from each rank."
    )


def _unpickled(pickles: Tensor) -> list[Any]:
    """The items of all the lists whose pickles lie one after another in `pickles`."""
    data = bytearray(len(pickles))
    with OutsideTransforms():
        torch.frombuffer(data, dtype=torch.uint8).copy_(torch.func.debug_unwrap(pickles))
    stream, items = io.BytesIO(data), []
    while stream.tell() < len(data):
        items.extend(pickle.load(stream))
    return items
