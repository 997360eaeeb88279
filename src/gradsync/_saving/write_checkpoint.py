"""Writing a tree as a checkpoint of `torch.distributed.checkpoint`. See [Note: the folder of a save].

`dcp.save` would wait in collectives of its own, which cannot name a lost rank. So each rank writes its chunks
and their index alone, with torch's writer, and rank 0 joins the indexes.
"""

import dataclasses
import io
import pathlib
import pickle
import zlib
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemWriter
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType

from gradsync._collectives.broadcast import leaf_fingerprint
from gradsync._errors import UsageError
from gradsync._saving.folder import INDEX, sync_folder
from gradsync._saving.parts import Path, dotted, is_dense, is_stateful, name_entry, parts_of, state_of
from gradsync._saving.read_checkpoint import OUTLINE, VERSION, read_index
from gradsync._saving.stored import kind_of
from gradsync._saving.values import encode
from gradsync._tree.distributed import is_distributed, local_of, placement_of, sharding_of
from gradsync._tree.leaves import Spec
from gradsync._tree.state_keys import SIZE
from gradsync._tree.structure import Tree
from gradsync._tree.unfilled import check_filled

_FILE_BYTES = 2**28
"""torch's writer keeps a host copy of each tensor until the file ends, so files stay near this size."""


class Entries:
    """All that a save of `tree` holds, by name."""

    def __init__(self, tree: Tree) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.values: dict[str, bytes] = {}
        self.paths: dict[str, Path] = {OUTLINE: (OUTLINE,)}
        self.to_compare: dict[str, Any] = {}
        """What all ranks must have alike: the tensors, and a hash of each plain value."""
        self._names: dict[int, str] = {}
        outline = {"version": VERSION, "tree": self._add(tree, ())}
        self.values[OUTLINE] = encode(outline, "A key of a dict")

    def _add(self, node: Any, path: Path, is_open: bool = False) -> Any:
        """Returns the outline of `node`. In an open place, `like` will have no object to fill."""
        node = state_of(node, path) if is_stateful(node) and not is_open else node
        if parts := parts_of(node):
            is_open = is_open or SIZE in parts.children
            children = parts.children.items()
            return kind_of(node), [(key, self._add(x, (*path, key), is_open)) for key, x in children]
        name = self._names.get(id(node))
        if name is None:
            name = dotted(path)
            if name in self.paths:
                raise UsageError(f"Two leaves of the tree have the dotted path {name!r}. Rename one of them.")
            self.paths[name] = tuple(map(str, path))
        if not is_dense(node):
            self.values[name] = encode(node, name_entry(path))
            self.to_compare[name] = zlib.crc32(ascii(leaf_fingerprint(node)).encode())
            return (name,)
        check_filled(node)
        if node.is_meta:
            raise UsageError(f"gs.save got {name_entry(path)} on the meta device, where it has no values.")
        self._names[id(node)], self.tensors[name], self.to_compare[name] = name, node, node
        return name, is_distributed(node), node.is_cpu, Spec.of(node).strides


class _Chunks(DefaultSavePlanner):
    """The chunks that this rank writes, and their index."""

    def __init__(self, entries: Entries, rank: int, size: int) -> None:
        super().__init__()
        self.index = Metadata({})
        self.files: list[list[WriteItem]] = [[]]
        self._data: dict[str, Tensor | io.BytesIO] = {}
        self._bytes = 0
        for name, data in entries.values.items() if rank == 0 else ():
            self.index.state_dict_metadata[name], self._data[name] = BytesStorageMetadata(), io.BytesIO(data)
            self.files[0].append(WriteItem(MetadataIndex(name), WriteItemType.BYTE_IO))
        for number, (name, x) in enumerate(sorted(entries.tensors.items())):
            sharding, local = sharding_of(placement_of(x, repr(name))), local_of(x).detach()
            if sharding is None or not x.numel():
                if number % size == rank:  # The ranks take turns with what they all hold.
                    self._add(name, x.shape, local if x.numel() else local.new_empty(x.shape), 0)
            elif len(local) and (sharding.mesh.ndim == 1 or sharding.mesh.get_local_rank(0) == 0):
                self._add(name, x.shape, local, sharding.local_rows(len(x)).start)

    def resolve_data(self, write_item: WriteItem) -> Tensor | io.BytesIO:
        return self._data[write_item.index.fqn]

    def _add(self, name: str, shape: torch.Size, local: Tensor, start: int) -> None:
        chunk = ChunkStorageMetadata(torch.Size([start, *[0] * local.ndim][: local.ndim]), local.shape)
        properties = TensorProperties(local.dtype)
        self.index.state_dict_metadata[name] = TensorStorageMetadata(properties, shape, [chunk])
        self._data[name] = local
        if self._bytes > _FILE_BYTES:
            self.files.append([])
            self._bytes = 0
        self._bytes += local.nbytes
        described = TensorWriteData(chunk, properties, shape)
        self.files[-1].append(
            WriteItem(MetadataIndex(name, chunk.offsets), WriteItemType.SHARD, tensor_data=described)
        )


def write_chunks(entries: Entries, generation: pathlib.Path, rank: int, size: int) -> None:
    """Write this rank's part of the save."""
    if not generation.is_dir():
        raise UsageError(
            f"gs.save cannot see {generation}, which rank 0 has made. Pass every rank the same path, on a "
            "file system that they share."
        )
    chunks, folder = _Chunks(entries, rank, size), generation / str(rank)
    folder.mkdir()
    writer = FileSystemWriter(folder)
    plans = writer.prepare_global_plan([SavePlan(items) for items in chunks.files])
    writer.finish(chunks.index, [writer.write_data(plan, chunks).wait() for plan in plans])
    sync_folder(folder)


def joined_index(entries: Entries, generation: pathlib.Path, size: int) -> bytes:
    """The index of all ranks' chunks."""
    index = Metadata({}, planner_data=entries.paths, storage_data={})
    for rank in range(size):
        part = read_index(generation / str(rank) / INDEX)
        index.version = part.version
        for key, place in part.storage_data.items():
            if key in index.storage_data:  # Several groups may each hold all the shards.
                continue
            file = f"{generation.name}/{rank}/{place.relative_path}"
            index.storage_data[key] = dataclasses.replace(place, relative_path=file)
            own = part.state_dict_metadata[key.fqn]
            first = index.state_dict_metadata.setdefault(key.fqn, own)
            if first is not own and isinstance(first, TensorStorageMetadata):
                first.chunks += own.chunks  # type: ignore[union-attr]
    for name, x in entries.tensors.items():
        chunks = getattr(index.state_dict_metadata.get(name), "chunks", [])
        if sum(chunk.sizes.numel() for chunk in chunks) != x.numel():
            raise UsageError(
                f"The ranks that call gs.save do not hold each row of {name!r} once. Pass a `group` that has "
                "all ranks of its mesh."
            )
    return pickle.dumps(index)
