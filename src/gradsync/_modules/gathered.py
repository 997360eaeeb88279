"""A distributed module that is whole for a while."""

import contextlib
from collections.abc import Iterator
from typing import TypeVar

import torch
from torch import Tensor, nn

from gradsync._collectives.shards import gather_tree
from gradsync._errors import UsageError, listing
from gradsync._torch.autograd import write_count
from gradsync._tree.distributed import is_distributed, local_of, own_rows, placement_of
from gradsync._tree.replacing import replace_tensors, successor

_M = TypeVar("_M", bound=nn.Module)


@contextlib.contextmanager
def gathered(module: _M) -> Iterator[_M]:
    """A context in which a distributed module is whole on every rank, for `generate` or `save_pretrained`.

    All ranks enter it together. Inside it and on the way out they need not keep in step. The whole parameters
    are dropped at the end, so changing them is an error; for that, use `gs.replicate`.

    Args:
        module: The module, or the part of it that is needed. One that is not distributed is left as it is.

    Example:
        ```python
        model = gs.distribute(gs.broadcast(torch.nn.Linear(3, 4)))
        with gs.gathered(model):
            assert model(torch.ones(3)).shape == (4,)
        ```
    """
    if not isinstance(module, nn.Module):
        raise UsageError(
            f"gs.gathered takes a module, but got a {type(module).__name__}. For a tree, use `gs.replicate`."
        )
    sharded = {name: x for name, x in module.named_parameters() if is_distributed(x)}
    with torch.inference_mode(False):  # An inference tensor does not count its writes.
        values = gather_tree(sharded, "gs.gathered", copy=True)
        # Small leaves are views of one buffer, which `save_pretrained` would take for tied weights.
        whole = {name: successor(x, _in_own_memory(values.pop(name))) for name, x in sharded.items()}
    writes = {name: write_count(x) for name, x in whole.items()}
    replace_tensors(module, {id(sharded[name]): x for name, x in whole.items()})
    try:
        yield module
        changed = [
            name for name, x in whole.items() if write_count(x) != writes[name] or _differs(x, sharded[name])
        ]
    finally:
        replace_tensors(module, {id(x): sharded[name] for name, x in whole.items()})
        for name, x in whole.items():
            sharded[name].requires_grad_(x.requires_grad)
    if changed:
        raise UsageError(
            f"{listing(changed, 3)} got new values or a `.grad` inside gs.gathered, which the shards do not "
            "keep. To change a whole module, call `gs.replicate(module)`, and `gs.distribute` afterwards."
        )


def _in_own_memory(x: Tensor) -> Tensor:
    return x if x.untyped_storage().nbytes() == x.nbytes else x.clone()


def _differs(whole: Tensor, sharded: Tensor) -> bool:
    """Whether `whole` has a gradient, or was written through `.data`, which no write count shows."""
    if whole.grad is not None or (whole.shape, whole.dtype) != (sharded.shape, sharded.dtype):
        return True
    shard = local_of(sharded)
    rows = own_rows(whole.detach(), placement_of(sharded)).to(shard.device)
    return not torch.equal(rows.reshape(-1).view(torch.uint8), shard.reshape(-1).view(torch.uint8))
