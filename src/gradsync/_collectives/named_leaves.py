"""A tree that is handed to a collective, as tensors by path."""

import numbers
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from gradsync._collectives.differentiable import CONSTANTS, run_collective
from gradsync._collectives.in_graph import check_compilable
from gradsync._errors import UsageError
from gradsync._guard.channels import channel_of
from gradsync._transport.world import Group, default_device
from gradsync._tree.distributed import is_distributed
from gradsync._tree.leaves import common_device, name_leaf, reject_arrays, reject_hidden_tensors
from gradsync._tree.structure import Tree, distinct_paths, flatten, path_order
from gradsync._values.mean import Mean
from gradsync._wire.tensors import Collective, Operation, Pairs, sum_with_flags


class NamedLeaves:
    """The leaves of a tree, in an order that all ranks share, and the device on which they meet."""

    def __init__(
        self, tree: Tree, call: str, group: Group, is_leaf: Callable[[Any], bool] | None = None
    ) -> None:
        check_compilable(call, group)
        self.channel, self._call = channel_of(group), call
        self._leaves, self._structure = flatten(tree, is_leaf)
        what = f"the tree given to {call}"
        given = dict(zip(distinct_paths(self._structure, what), self._leaves, strict=True))
        for path, leaf in given.items():
            if isinstance(leaf, Mean):
                raise UsageError(
                    f"{call} got a gs.Mean, which only gs.all_mean understands. Pass its `.total`."
                )
            if is_distributed(leaf):
                raise UsageError(
                    f"Found a DTensor for {name_leaf(path, what)}, which the ranks already hold together. "
                    "Leave it out, or pass its `.to_local()`; `gs.replicate` gives the whole tensor."
                )
        reject_hidden_tensors(self._leaves, self._structure, what)
        reject_arrays(self._leaves, self._structure, what)
        self.given = {path: given[path] for path in sorted(given, key=path_order)}
        self._tensors = {path: x for path, x in given.items() if isinstance(x, Tensor)}
        placed = [(path, x.device) for path, x in self._tensors.items() if x.ndim or not x.is_cpu]
        self.device = common_device(placed, what) or default_device()

    @property
    def widest_float(self) -> torch.dtype:
        """float64, unless the device may lack it, as MPS does, and no leaf shows that it has it."""
        has_double = self.device.type in ("cpu", "cuda") or any(
            x.dtype == torch.float64 and x.device == self.device for x in self._tensors.values()
        )
        return torch.float64 if has_double else torch.float32

    @property
    def scalar_dtype(self) -> torch.dtype:
        """The dtype for numbers and counts: as wide as costs no extra traffic."""
        sized = {
            x.dtype for x in self._tensors.values() if x.ndim and (x.is_floating_point() or x.is_complex())
        }
        return self.widest_float if not sized or sized & {torch.float64, torch.complex128} else torch.float32

    def summands(self) -> dict[str, Tensor]:
        """The tensors and numbers, all as tensors on the device. The host does not wait for a copy."""
        found = {}
        for path, leaf in self.given.items():
            if isinstance(leaf, Tensor):
                found[path] = leaf if leaf.ndim else leaf.to(self.device, non_blocking=True)
            elif isinstance(leaf, numbers.Real):
                dtype = torch.int64 if isinstance(leaf, numbers.Integral) else self.scalar_dtype
                found[path] = torch.full((), leaf, dtype=dtype, device=self.device)  # type: ignore[call-overload]
        return found

    def reduce(
        self,
        tensors: Mapping[str, Tensor],
        operation: Operation = sum_with_flags,
        handshake_fields: Pairs = (),
    ) -> dict[str, Tensor]:
        """The results of `operation` on `tensors`, by path."""
        names = tuple(path if path is CONSTANTS else repr(path) if path else "the tensor" for path in tensors)
        collective = Collective(
            self.channel, self._call, self.channel.wire_device(self.device), names, handshake_fields
        )
        return dict(zip(tensors, run_collective(collective, list(tensors.values()), operation), strict=True))

    def rebuild(self, results: Mapping[str, Any]) -> Tree:
        """The tree, with `results` in place of the leaves at their paths."""
        return self._structure.unflatten(map(results.get, self._structure.paths, self._leaves))
