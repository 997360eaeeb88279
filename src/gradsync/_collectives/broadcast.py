"""Making a tree the same on every rank, and checking that it still is."""

import pickle
import re
import zlib
from collections.abc import Sequence
from typing import Any

import cloudpickle
import torch
from torch import Tensor

from gradsync._autodiff.refusals import refuse_unlogged
from gradsync._collectives.shard_hashes import shard_verdicts
from gradsync._errors import UsageError
from gradsync._guard.channel import Channel
from gradsync._guard.hashes import fingerprint
from gradsync._tree.distributed import is_distributed
from gradsync._tree.leaves import reject_hidden_tensors
from gradsync._tree.structure import Structure, Tree, distinct_paths, flatten, path_order
from gradsync._wire.copies import copy_bytes, copy_tensors
from gradsync._wire.exchange import barrier_and_compare


def broadcast_tree(tree: Tree, src: int, channel: Channel, *, in_place: bool) -> Tree:
    """Rank `src`'s tree: in new tensors, or written into this rank's."""
    refuse_unlogged()
    if not isinstance(src, int) or not 0 <= src < channel.size:
        raise UsageError(f"src is {src!r}, but the ranks of the group are 0 to {channel.size - 1}.")
    leaves, structure = flatten(tree)
    positions = _positions(leaves, structure, "gs.broadcast")
    for name, index in positions.items():
        if torch.nn.parameter.is_lazy(leaves[index]):
            raise UsageError(
                f"gs.broadcast got {name}, which is lazy and has no value yet. Call the model once first."
            )
        if is_distributed(leaves[index]):
            raise UsageError(
                f"gs.broadcast got a DTensor for {name}, of which no one rank need hold the whole. Broadcast "
                "first, and then call `gs.distribute`."
            )
    tensors = [index for index in positions.values() if isinstance(leaves[index], Tensor)]
    others = {name: index for name, index in positions.items() if not isinstance(leaves[index], Tensor)}
    # Whatever may raise on the source alone comes before the ranks commit to the copies.
    data = _pickled({name: leaves[index] for name, index in others.items()}) if channel.rank == src else b""
    described = {name: _describe(leaves[index]) for name, index in positions.items()}
    with channel.synced_call(), channel.reserved(), torch.no_grad():
        barrier_and_compare(channel, f"gs.broadcast(src={src})", described)
        values = copy_tensors(channel, [leaves[index] for index in tensors], src)
        for index, value in zip(tensors, values, strict=True):
            leaves[index] = _received(leaves[index], value, in_place, is_source=channel.rank == src)
        if others:
            data = bytes(copy_bytes(channel, data, src))
    if others and channel.rank != src:
        for name, other in pickle.loads(data).items():
            leaves[others[name]] = other
    return structure.unflatten(leaves)


def _received(own: Tensor, value: Tensor, in_place: bool, is_source: bool) -> Tensor:
    """The source's `value` with the device, layout and strides of `own`, and with `in_place` its memory."""
    if own.layout != torch.strided:
        value = value.to(own.device).to_sparse(layout=own.layout)
        return own.copy_(value) if in_place else value
    if not in_place:
        return torch.empty_like(own).copy_(value)
    if not is_source:
        with torch.inference_mode(own.is_inference()), torch.no_grad():  # Only that mode may write its own.
            _unexpanded(own, own).copy_(_unexpanded(value, own))
    return own


def check_tree(tree: Tree, channel: Channel) -> None:
    """Raise unless every rank has the same leaves. A shard is compared with other copies of that shard."""
    refuse_unlogged()
    leaves, structure = flatten(tree)
    named = {name: leaves[i] for name, i in _positions(leaves, structure, "gs.check_replicas").items()}
    described = {name: _describe(leaf) for name, leaf in named.items()}
    named |= shard_verdicts(named, channel)
    hashes = {name: leaf_fingerprint(leaf) for name, leaf in named.items()} if channel.size > 1 else {}
    barrier_and_compare(channel, "gs.check_replicas", described, hashes)


def _positions(leaves: Sequence[Any], structure: Structure, call: str) -> dict[str, int]:
    """Each leaf's position, by the name that messages give it, in an order that all ranks share."""
    what = f"the tree given to {call}"
    reject_hidden_tensors(leaves, structure, what)
    paths = {path: index for index, path in enumerate(distinct_paths(structure, what))}
    return {repr(path) if path else "the tree": paths[path] for path in sorted(paths, key=path_order)}


def _pickled(named: dict[str, Any]) -> bytes:
    try:
        return bytes(cloudpickle.dumps(named))
    except (pickle.PicklingError, TypeError) as error:
        raise UsageError(
            f"gs.broadcast cannot pickle a leaf: {error}. Leave it out, and make it on each rank."
        ) from error


def _describe(leaf: Any) -> str:
    if not isinstance(leaf, Tensor):
        return "not a tensor"
    return f"{str(leaf.dtype).removeprefix('torch.')}{list(leaf.shape)} ({leaf.device.type})"


def leaf_fingerprint(leaf: Any) -> str:
    """Arrays are compared by their bits, and other objects by their text, less any address in it."""
    if isinstance(leaf, Tensor):
        return fingerprint(leaf)
    if hasattr(leaf, "tobytes"):
        return f"{getattr(leaf, 'shape', '')} {zlib.crc32(leaf.tobytes()):08x}"
    if isinstance(leaf, set | frozenset):  # Their order differs from process to process.
        return repr(sorted(map(leaf_fingerprint, leaf)))
    return repr(leaf) if isinstance(leaf, str) else re.sub(r" at 0x\w+", "", repr(leaf))


def _unexpanded(tensor: Tensor, like: Tensor) -> Tensor:
    """`tensor`, cut to one entry along each dimension that `like` repeats, since those cannot be written."""
    return tensor[tuple(slice(0, 1 if stride == 0 else None) for stride in like.stride())]
