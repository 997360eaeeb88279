"""Saving a tree from all ranks, and loading it on any number of them."""

import contextlib
import os
from pathlib import Path
from typing import TypeVar

from gradsync._collectives.all_gather import gather_values
from gradsync._collectives.broadcast import broadcast_tree, check_tree
from gradsync._errors import GradSyncError, MismatchError, UsageError, name_ranks
from gradsync._guard.channels import channel_of
from gradsync._saving import folder
from gradsync._saving.matching import Load, match
from gradsync._saving.read_safetensors import find_safetensors, open_safetensors
from gradsync._saving.stored import Source, from_memory
from gradsync._saving.together import together
from gradsync._saving.values import decode
from gradsync._transport.world import Group
from gradsync._tree.structure import Tree

_T = TypeVar("_T")


def save(path: str | os.PathLike[str], tree: Tree, *, group: Group = None) -> None:
    """Save a tree, distributed or not, in place of the save that is at `path`. Call it on all ranks.

    It first checks that the ranks hold the same values. A crash at any moment leaves the previous save whole,
    and `path` is not created until it can be loaded.

    Args:
        path: A folder, on a file system that all ranks share. Other files in it are left alone.
        tree: A pytree of modules, tensors, plain values, and objects that have `state_dict` and
            `load_state_dict`, such as torch's optimizers and schedulers.
        group: The process group; by default the whole job.

    Example:
        ```python
        model = gs.broadcast(torch.nn.Linear(3, 1))
        gs.save("run", {"model": model, "step": 7})
        assert gs.load("run", {"model": model, "step": 0})["step"] == 7
        ```
    """
    from gradsync._saving.write_checkpoint import Entries, joined_index, write_chunks  # It takes a second.

    channel, path = channel_of(group), _as_path(path, "gs.save").resolve()
    failure, is_main = f"could not write {path}, where any previous save is still whole.", channel.rank == 0
    entries = together(lambda: Entries(tree), group, "gs.save", failure)
    channel.check_pending()
    check_tree(entries.to_compare, channel)

    plan = together(lambda: _prepare(path) if is_main else (False, ""), group, "gs.save", failure)
    is_first, name = broadcast_tree(plan, 0, channel, in_place=False)
    root = folder.root_of(path, is_first)

    def commit() -> None:
        folder.commit(root, name, joined_index(entries, root / name, channel.size), path)
        folder.remove_generations(path, set(folder.generations_in(path)) - {name})

    try:
        together(
            lambda: write_chunks(entries, root / name, channel.rank, channel.size), group, "gs.save", failure
        )
    except GradSyncError:
        if is_main:  # The disk may be full.
            folder.remove_generations(root, [name])
        raise
    together(lambda: commit() if is_main else None, group, "gs.save", failure)


def load(
    path: str | os.PathLike[str], like: _T, *, strict: bool = True, donate: bool = False, group: Group = None
) -> _T:
    """Load a save on any number of ranks, each of which reads only its own shards. Call it on all ranks.

    An entry that is missing, left over or of another shape is an error before anything is written. No code
    from the files is run.

    Args:
        path: A folder from `gs.save` or `torch.distributed.checkpoint`, a file from `torch.save`, or
            safetensors: one file, or a folder as Hugging Face writes it.
        like: The tree as a new run starts it. Its modules and other objects with `load_state_dict` are filled
            in place. Its tensors give the dtype, device and sharding of the new ones. A plain value, `None`
            or an empty dict stands for whatever was saved in its place.
        strict: If false, what is left over is ignored, and what is missing stays as it is in `like`.
        donate: Write into the tensors of `like` too, which saves a copy of them.
        group: The process group; by default the whole job.

    Returns:
        A tree like `like`, with the very same modules.

    Example:
        ```python
        gs.save("run", {"params": {"w": torch.arange(5.0)}, "step": 7})
        run = gs.load("run", {"params": gs.distribute({"w": torch.zeros(5)}), "step": 0})
        assert gs.replicate(run["params"])["w"][4] == 4
        ```
    """
    path = _as_path(path, "gs.load")

    def plan() -> tuple[str, Load]:
        source = _open(path)
        return source.identity, match(source.tree, like, f"The save at {path}", strict, donate)

    identity, read = together(plan, group, "gs.load", f"could not open {path}.")
    identities = gather_values(identity, group, "gs.load")
    if others := [rank for rank, theirs in enumerate(identities) if theirs != identities[0]]:
        raise MismatchError(
            f"gs.load found another save on {name_ranks(others)} than on rank 0. Pass every rank the same "
            "path, on a file system that they share."
        )
    result: _T = together(
        read, group, "gs.load", f"could not read {path}, and may have filled `like` in part."
    )
    return result


def _as_path(path: object, call: str) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        found = repr(path) if isinstance(path, str) else f"a {type(path).__name__}"
        raise UsageError(f"The first argument of {call} is the path, but it got {found}.")
    if "://" in os.fspath(path):
        raise UsageError(
            f"{call} takes a path on a file system, but got {path}. Mount it, or copy the files."
        )
    return Path(path).expanduser()


def _prepare(path: Path) -> tuple[bool, str]:
    """Whether this is the first save at `path`, and the name of its new, empty generation."""
    from gradsync._saving.read_checkpoint import read_index

    is_first = not path.exists()
    if not is_first and not path.is_dir():
        raise UsageError(f"{path} is a file, and gs.save writes a folder. Choose another path.")
    root = folder.root_of(path, is_first)
    unused = set(folder.generations_in(root)) if root.exists() else set()
    if not is_first and (path / folder.INDEX).exists():
        in_use = set(unused)
        with contextlib.suppress(UsageError):  # A damaged save may be replaced, but stays until then.
            places = read_index(path / folder.INDEX).storage_data.values()
            in_use = {place.relative_path.partition("/")[0] for place in places}
        if not in_use or not all(map(folder.is_generation, in_use)):
            raise UsageError(
                f"{path} holds a checkpoint that gs.save did not write, and so will not replace. Save to "
                "another folder."
            )
        unused -= in_use
    folder.remove_generations(root, unused)  # Saves that were interrupted have left these.
    return is_first, folder.new_generation(root)


def _open(path: Path) -> Source:
    if not path.exists():
        raise UsageError(
            f"gs.load found nothing at {path.absolute()}. Check that every rank can see that path. To resume "
            "only if there is a save, test `os.path.exists(path)`."
        )
    if (path / folder.INDEX).is_file():
        from gradsync._saving.read_checkpoint import open_checkpoint

        return open_checkpoint(path)
    if files := find_safetensors(path):
        return open_safetensors(files)
    if path.is_file():
        return Source(from_memory(decode(path, str(path))), str(path.stat().st_size))
    raise UsageError(
        f"{path} holds no finished save and no safetensors. Pass the folder that gs.save or "
        "`save_pretrained` was given, or the path of one file."
    )
