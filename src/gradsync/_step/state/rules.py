"""The `reduce_state` option: which reduction each leaf of the state gets."""

import fnmatch
import functools
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from gradsync._errors import UsageError, did_you_mean, listing
from gradsync._tree.masks import paths_picked_by

REDUCTIONS = ("mean", "sum", "min", "max", "first", "local")
_RUNNING_STATISTICS = {"running_mean": "mean", "running_var": "mean", "num_batches_tracked": "first"}
Rules: TypeAlias = tuple[tuple[str, str], ...]
"""Pairs of a glob and the name of a reduction."""


def checked_rules(reduce_state: Any) -> Rules:
    """The option in a form that can be hashed. Raises unless it is `None` or a valid dict."""
    if reduce_state is None:
        return ()
    if not isinstance(reduce_state, Mapping) or not all(isinstance(glob, str) for glob in reduce_state):
        raise UsageError(
            f"reduce_state is {reduce_state!r}. Pass a dict from globs on the state's dotted paths to "
            'reductions, such as `{"*": "sum"}`.'
        )
    for glob, how in reduce_state.items():
        if not isinstance(how, str) or how not in REDUCTIONS:
            raise UsageError(
                f"reduce_state has {how!r} for {glob!r}, but the reductions are {listing(REDUCTIONS)}."
                + did_you_mean(str(how), REDUCTIONS)
            )
    return tuple(sorted(reduce_state.items()))


def default_reduction(path: str) -> str | None:
    """Only a norm layer's running statistics are combined without being named."""
    return _RUNNING_STATISTICS.get(path.rpartition(".")[2])


def is_local(rules: Rules, names: Sequence[str]) -> bool:
    """Whether a rule exempts the parameter that has these names."""
    return bool(rules) and any(_matches(glob, tuple(names)) for glob, how in rules if how == "local")


def check_matched(rules: Rules, paths: tuple[str, ...], parameters: tuple[str, ...]) -> None:
    """Raise unless each glob matches one of `paths`. A "local" one may match one of `parameters` instead."""
    for glob, how in rules:
        if not _matches(glob, paths) and not (how == "local" and _matches(glob, parameters)):
            if not paths:
                raise UsageError(
                    f"reduce_state names {glob!r}, but the call has no state, and no module with buffers. "
                    "Pass `has_state=True`, or the module itself."
                )
            matching_paths(glob, paths)


@functools.lru_cache(maxsize=4096)
def _matches(glob: str, paths: tuple[str, ...]) -> bool:
    return any(fnmatch.fnmatchcase(path, glob) for path in paths)


def matching_paths(glob: str, paths: tuple[str, ...]) -> set[str]:
    """The paths that `glob` matches, as in `gs.mask`. Raises if there are none."""
    return paths_picked_by(glob, paths, paths, "reduce_state")


@functools.lru_cache(maxsize=128)
def reductions_of(rules: Rules, paths: tuple[str, ...]) -> tuple[str | None, ...]:
    """The reduction for each of `paths`, or `None` where no rule names it. The narrowest glob wins."""
    hows = {glob: how for glob, how in rules if _matches(glob, paths)}
    matches = {glob: matching_paths(glob, paths) for glob in hows}
    winners: dict[str, str] = {}
    for glob in sorted(hows, key=lambda glob: (len(matches[glob]), glob not in matches[glob])):
        for path in sorted(matches[glob]):
            winner = winners.setdefault(path, glob)
            if hows[winner] != hows[glob] and winner != path and not matches[winner] < matches[glob]:
                raise UsageError(
                    f"reduce_state gives {path!r} both {hows[winner]!r}, by {winner!r}, and {hows[glob]!r}, "
                    f"by {glob!r}. Narrow one of the globs, or name that leaf by its path."
                )
    return tuple(hows[winners[path]] if path in winners else None for path in paths)
