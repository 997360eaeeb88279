"""Reading a checkpoint of `torch.distributed.checkpoint`, whether gs.save wrote it or not."""

import functools
import hashlib
import io
import itertools
import pathlib
import pickle
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import LoadPlan, ReadItem
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from gradsync._errors import UsageError
from gradsync._saving.folder import INDEX
from gradsync._saving.stored import Source, Stored, StoredContainer, StoredTensor, StoredValue, from_memory
from gradsync._saving.values import decode
from gradsync._torch.checkpoint import is_part_of_an_index

OUTLINE = "<gradsync>"
"""The entry in which gs.save keeps the form of the tree: `{"version": VERSION, "tree": outline}`.

An outline is `(kind, [(key, outline), ...])` for a container, `(name, was_distributed, was_on_cpu, strides)`
for a tensor, and `(name,)` for a plain value. Tied tensors have one name.
"""
VERSION = 1


class _IndexUnpickler(pickle.Unpickler):
    """torch's own reader would run any code that the index holds."""

    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("pathlib") and name.endswith("Path"):
            return pathlib.PurePath
        if not is_part_of_an_index(module, name):
            raise pickle.UnpicklingError(f"it refers to {module}.{name}, which no checkpoint needs")
        return super().find_class(module, name)


def read_index(file: pathlib.Path) -> Metadata:
    data = file.read_bytes()
    try:
        index = _IndexUnpickler(io.BytesIO(data)).load()
    except Exception as error:  # Damaged pickles raise errors of many kinds.
        raise UsageError(
            f"{file} is damaged, or is not a checkpoint's: {error}. Use another save."
        ) from error
    if not isinstance(index, Metadata):
        raise UsageError(f"{file} is not the index of a checkpoint. Use another save.")
    return index


def open_checkpoint(folder: pathlib.Path) -> Source:
    index = read_index(folder / INDEX)
    _check_sizes(folder, index)
    reader = _Reader(folder, index)
    identity = hashlib.sha256((folder / INDEX).read_bytes()).hexdigest()
    if OUTLINE not in index.state_dict_metadata:
        return Source(_from_paths(reader, index), identity)
    outline = reader.value(OUTLINE)
    if outline["version"] > VERSION:
        raise UsageError(f"A later release of gradsync wrote {folder}. Upgrade gradsync to load it.")
    return Source(_from_outline(reader, outline["tree"]), identity)


def _check_sizes(folder: pathlib.Path, index: Metadata) -> None:
    ends: dict[str, int] = {}
    for place in index.storage_data.values():
        ends[place.relative_path] = max(ends.get(place.relative_path, 0), place.offset + place.length)
    for name, end in ends.items():
        file = folder / name
        if not file.is_file() or file.stat().st_size < end:
            found = f"has {file.stat().st_size} of its {end} bytes" if file.is_file() else "is missing"
            raise UsageError(f"The save is damaged: {file} {found}. Copy it again, or use another save.")


class _Reader:
    def __init__(self, folder: pathlib.Path, index: Metadata) -> None:
        self._folder, self._index, self._files = folder, index, FileSystemReader(folder)
        self._files.set_up_storage_reader(index, is_coordinator=False)
        self._entries: dict[str, Stored] = {}

    def entry(self, name: str, *history: Any) -> Stored:
        """`history` is how a tensor was placed, if the save tells."""
        if name not in self._entries:
            described = self._index.state_dict_metadata[name]
            if isinstance(described, TensorStorageMetadata):
                read = functools.partial(self._read_rows, name, described)
                history = history or (len(described.chunks) > 1, not described.size)
                self._entries[name] = StoredTensor(described.size, described.properties.dtype, read, *history)
            else:
                try:
                    self._entries[name] = from_memory(self.value(name))
                except UsageError as error:
                    self._entries[name] = StoredValue(None, error)
        return self._entries[name]

    def value(self, name: str) -> Any:
        place = self._index.storage_data[MetadataIndex(name)]
        with (self._folder / place.relative_path).open("rb") as file:
            file.seek(place.offset)
            return decode(io.BytesIO(file.read(place.length)), f"{name!r} in the save")

    def _read_rows(self, name: str, described: TensorStorageMetadata, out: Tensor, start: int) -> None:
        wanted = ChunkStorageMetadata(torch.Size([start, *[0] * out.ndim][: out.ndim]), out.shape)
        items = create_read_items_for_chunk_list(name, described, [wanted])
        if sum(item.lengths.numel() for item in items) != out.numel():
            raise UsageError(f"The save is damaged: it lacks a part of {name!r}. Use another save.")
        self._files.read_data(LoadPlan(items), _Into(out)).wait()


class _Into(DefaultLoadPlanner):
    def __init__(self, out: Tensor) -> None:
        super().__init__()
        self._out = out

    def resolve_tensor(self, read_item: ReadItem) -> Tensor:
        box = zip(read_item.dest_offsets, read_item.lengths, strict=True)
        return self._out[tuple(slice(start, start + length) for start, length in box)]


def _from_outline(reader: _Reader, outline: Any) -> Stored:
    if isinstance(outline[0], str):
        return reader.entry(*outline)
    kind, children = outline
    return StoredContainer(kind, {key: _from_outline(reader, child) for key, child in children})


def _from_paths(reader: _Reader, index: Metadata) -> Stored:
    """The tree of a plain `dcp.save`, which notes the keys that lead to each entry: integers for a list."""
    paths = index.planner_data if isinstance(index.planner_data, Mapping) else {}
    root = StoredContainer(("dict",), {})
    for name in [
        name for name in {**paths, **index.state_dict_metadata} if name in index.state_dict_metadata
    ]:
        path, node = paths.get(name, (name,)), root
        for key, next_key in itertools.pairwise(path):
            empty = StoredContainer(("list" if isinstance(next_key, int) else "dict",), {})
            child = node.children.setdefault(key, empty)
            assert isinstance(child, StoredContainer)
            node = child
        node.children[path[-1]] = reader.entry(name)
    return root
