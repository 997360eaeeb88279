"""Reading a stored tensor onto its device, and only this rank's rows of it if it is to be distributed."""

import collections

import torch
from torch import Tensor

from gradsync._saving.parts import Path, dotted
from gradsync._saving.stored import StoredTensor
from gradsync._torch.modules import point_shard
from gradsync._transport.world import own_device
from gradsync._tree.distributed import Placement, is_distributed, local_of, placement_of
from gradsync._tree.leaves import Spec
from gradsync._tree.replacing import successor
from gradsync._tree.unfilled import is_unfilled


def read_into(target: Tensor, stored: StoredTensor) -> Tensor:
    """`target`, with the values of `stored`."""
    local, placement = local_of(target).detach(), placement_of(target)
    if local.numel():
        stored.read(local, placement.local_rows(len(target)).start if placement and target.ndim else 0)
    torch.autograd.graph.increment_version(target)  # A write into a shard does not count for the `DTensor`.
    return target


def read_new(spec: Spec, stored: StoredTensor) -> Tensor:
    return read_into(spec.wrap(spec.empty()), stored)


def fill_module_tensor(own: Tensor, stored: StoredTensor) -> Tensor:
    """`own`, filled. A plain tensor that has no memory cannot be given any, so it gets a successor."""
    if not is_unfilled(own):
        return read_into(own, stored)
    value = read_new(Spec.of(own), stored)
    if not is_distributed(own):
        return successor(own, value)
    point_shard(own, local_of(value))
    return own


class Examples:
    """The tensors of `like`, which show where to put a saved tensor that `like` does not have.

    Such a tensor is usually a parameter's state, and then it has that parameter's path as one of its keys.
    """

    def __init__(self) -> None:
        self._by_ending: dict[str, list[Tensor]] = collections.defaultdict(list)
        self._first_distributed: Tensor | None = None

    def add(self, path: Path, tensor: Tensor) -> None:
        words = dotted(path).split(".")
        for start in range(len(words) + 1):
            self._by_ending[".".join(words[start:])].append(tensor)
        if self._first_distributed is None and is_distributed(tensor):
            self._first_distributed = tensor

    def spec_for(self, stored: StoredTensor, path: Path) -> Spec:
        """Placed like its parameter, or else as it was saved. The dtype is the one that was saved."""
        # A rule keeps a tensor under the parameter's path, and an optimizer one level below it. A step
        # count there is not placed like a 0-d parameter.
        may_be_state = len(path) > 1 and path[-1] != "step"
        for ending in (path, path[:-1], path[-2:-1], path[-1:]) if may_be_state else (path, path[-1:]):
            alike = [x for x in self._by_ending.get(dotted(ending), ()) if x.shape == stored.shape]
            if alike:
                example = min(alike, key=lambda x: is_distributed(x) != stored.was_distributed)
                spec = Spec.of(example)._replace(dtype=stored.dtype)
                return spec if spec.placement else spec._replace(strides=stored.strides or spec.strides)
        spec = Spec.of(torch.empty(stored.shape, dtype=stored.dtype, device="meta"))
        if stored.was_distributed and self._first_distributed is not None:
            first = Spec.of(self._first_distributed)
            assert first.placement is not None
            return spec._replace(
                device=first.device, placement=Placement(first.placement.mesh, bool(spec.shape))
            )
        device = torch.device("cpu") if stored.was_on_cpu else own_device()
        return spec._replace(device=device, strides=stored.strides or spec.strides)
