"""The files of a save, and the order of steps that keeps the previous save whole.

[Note: the folder of a save]

    path/.metadata                        the index of all chunks
    path/gradsync-<id>/<rank>/*.distcp    each rank's chunks

That is a checkpoint of `torch.distributed.checkpoint`. Each save writes into a new *generation*, a folder
`gradsync-<id>`. Once that is on the disk, one rename puts its index in place, and then the older generations
go. The first save is built beside `path` and renamed, so `path` does not exist until it can be loaded.
"""

import contextlib
import os
import re
import uuid
from collections.abc import Collection
from pathlib import Path

INDEX = ".metadata"
_OWN_FILE = re.compile(r"__\d+_\d+\.distcp|\.metadata(\.tmp)?")


def root_of(path: Path, is_first: bool) -> Path:
    """The folder that gets the new generation."""
    return path.with_name(f".{path.name}.gradsync-partial") if is_first else path


def is_generation(name: str) -> bool:
    return re.fullmatch(r"gradsync-[0-9a-f]{32}", name) is not None


def generations_in(root: Path) -> list[str]:
    return [x.name for x in root.iterdir() if is_generation(x.name) and not x.is_symlink()]


def new_generation(root: Path) -> str:
    name = f"gradsync-{uuid.uuid4().hex}"
    (root / name).mkdir(parents=True)
    return name


def commit(root: Path, generation: str, index: bytes, path: Path) -> None:
    """Make `generation`, all of whose chunks are on the disk, the save at `path`."""
    draft = root / generation / INDEX
    with draft.open("wb") as file:
        file.write(index)
        file.flush()
        os.fsync(file.fileno())
    sync_folder(root / generation)
    sync_folder(root)
    draft.replace(root / INDEX)
    sync_folder(root)
    if root != path:
        root.rename(path)
        sync_folder(path.parent)


def remove_generations(root: Path, names: Collection[str]) -> None:
    """Remove what gs.save wrote there, as far as that works. Any other file stays, with its folder."""
    for name in names:
        for folder, _, files in os.walk(root / name, topdown=False):
            with contextlib.suppress(OSError):
                for file in filter(_OWN_FILE.fullmatch, files):
                    Path(folder, file).unlink()
                Path(folder).rmdir()


def sync_folder(folder: Path) -> None:
    """Have the names in `folder` survive a power cut. Windows and some network file systems cannot."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
