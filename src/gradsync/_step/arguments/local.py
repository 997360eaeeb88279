"""The `local` option: the distributed leaves that `fn` sees as this rank's rows."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from gradsync._errors import UsageError, listing
from gradsync._tree.distributed import is_distributed
from gradsync._tree.masks import paths_picked_by
from gradsync._tree.modules import PassedModule
from gradsync._tree.structure import Tree, flatten, join


def checked_globs(local: Any) -> tuple[str, ...]:
    globs = () if local is None else tuple(local) if isinstance(local, list | tuple) else (local,)
    if not all(isinstance(glob, str) for glob in globs):
        raise UsageError(
            f"local is {local!r}. Give a glob on the parameters' dotted paths, such as '*.experts.*', or a "
            "list of them."
        )
    return globs


def local_leaves(
    globs: tuple[str, ...], trees: Iterable[Tree], modules: Sequence[PassedModule], has_peers: bool
) -> set[int]:
    """The ids of the distributed leaves that `globs` match, by their paths in `trees` or in `modules`."""
    named = list(_named(trees, modules))
    paths, found = tuple(path for path, _ in named), set[int]()
    for glob in globs:
        matches = _matches(glob, paths)
        ids = {id(x) for path, x in named if path in matches and is_distributed(x)}
        if has_peers and not ids:
            raise UsageError(
                f"local={glob!r} matches {listing(sorted(matches))}, of which none is distributed. Build the "
                "whole parameter on every rank, and let `gs.distribute` give each rank its rows."
            )
        found |= ids
    return found


@functools.lru_cache(maxsize=64)
def _matches(glob: str, paths: tuple[str, ...]) -> set[str]:
    return paths_picked_by(glob, paths, paths, "local")


def _named(trees: Iterable[Tree], modules: Sequence[PassedModule]) -> Iterator[tuple[str, Any]]:
    for leaves, structure in map(flatten, trees):
        yield from zip(structure.paths, leaves, strict=True)
    for passed in modules:
        for name, x in passed.parameters.items():
            yield from ((path, x) for path in dict.fromkeys([name, join(passed.path, name)]))
