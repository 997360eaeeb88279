"""What an exchange carries, and how to say in which way the ranks' accounts of it differ."""

import functools
import hashlib
import itertools
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from gradsync._errors import GradSyncError, MismatchError, ReplicaError, listing, name_ranks

_CPU = torch.device("cpu")


def digest(value: Any) -> str:
    """A short hash of anything that JSON can hold, whatever the order of its keys."""
    return hashlib.blake2b(json.dumps(value, sort_keys=True).encode(), digest_size=8).hexdigest()


@dataclass(frozen=True, eq=False)
class Manifest:
    """All that the ranks must agree on before they may reduce a buffer together."""

    call: str
    """The public function, as messages name it."""
    leaves: Mapping[str, str]
    """A description of each leaf, by the name that messages give it."""
    buffers: tuple[tuple[int, torch.dtype], ...] = ()
    device: torch.device = _CPU
    notes: Mapping[str, str] = field(default_factory=dict)
    """What a rank that is unsure may copy from its peers: the kind of each loss."""
    collectives: tuple[tuple[str, int, torch.dtype], ...] = ()
    """The operation, input length and dtype of each collective, in order. The operations are "all_reduce",
    "reduce_scatter" and "all_gather"."""

    def __post_init__(self) -> None:
        if self.buffers:
            object.__setattr__(self, "collectives", tuple(("all_reduce", *kind) for kind in self.buffers))

    @functools.cached_property
    def account(self) -> dict[str, Any]:
        runs = [(kind, len(list(repeats))) for kind, repeats in itertools.groupby(self.collectives)]
        wire = ", ".join(
            f"{count} x {operation} of {size} {dtype}" for (operation, size, dtype), count in runs
        )
        return {
            "function": {"which call comes next": self.call},
            "notes": {f"the loss {name!r}": kind for name, kind in self.notes.items()},
            "leaves": dict(self.leaves),
            "wire": {"the buffer": f"{wire} on {self.device.type}"},
        }

    @functools.cached_property
    def digest(self) -> str:
        return digest(self.account)


# The parts of a report, with the likeliest cause of the others first.
_SAME_OPTIONS = "Options must be the same on every rank; derive them from the step number or reduced values."
_FIXES = {
    "function": "Every rank must make the same gradsync calls in the same order, rank 0 included. If one ran "
    "out of data first, loop over `gs.lockstep(loader)`.",
    "notes": "Return the same losses, of the same kind, on every rank, with None for one that is absent.",
    "options": _SAME_OPTIONS,
    "leaves": "Build one model on every rank, pass trees with the same leaves, shapes and dtypes, and take "
    "the same steps in the same order.",
    "wire": "Use the same dtypes, options and kind of device on every rank.",
    "masks": _SAME_OPTIONS,
}


def explain(reports: Mapping[int, Mapping[str, Any]]) -> GradSyncError:
    """The error for a disagreement, from each rank's report. Every rank that has them says the same."""
    if raised := {rank: report["raised"] for rank, report in reports.items() if "raised" in report}:
        return MismatchError(
            f"{name_ranks(raised).capitalize()} raised {raised[min(raised)]} in the middle of the step, with "
            "a part of the gradient already sent, so the step has no result. Look at its output."
        )
    failures = {rank: report["failures"] for rank, report in reports.items() if "failures" in report}
    if ahead := [rank for rank, count in failures.items() if count > min(failures.values())]:
        return MismatchError(
            f"Ranks are out of step: on {name_ranks(ahead)} a call raised before it synced, and the loop "
            "went on to the next. Let the error end the job, or catch it inside the loss function and "
            "return None for the losses, so that every rank still takes part."
        )
    for part, fix in _FIXES.items():
        if found := _differences(reports, part):
            (subject, views), *others = found.items()
            more = f" They also disagree on {listing(map(_Bare, dict(others)), 4)}." if others else ""
            told = _some([f"{view} on {name_ranks(ranks)}" for view, ranks in views.items()])
            return MismatchError(f"Ranks disagree on {subject}: {told}.{more} {fix}")
    if found := _differences(reports, "replicas"):
        first, *rest = map(name_ranks, next(iter(found.values())).values())
        camps = _some([f"one value on {first}", *(f"another on {ranks}" for ranks in rest)])
        return ReplicaError(
            f"Replicas differ in {listing(map(_Bare, found))}: {camps}. Start from `gs.broadcast(model)`, "
            "load a checkpoint on every rank, sync every gradient, and give every rank the same optimizer "
            "and learning rate. Inputs that are meant to differ need a transform with `sync=False`."
        )
    return MismatchError(
        f"Ranks disagree on this call, but only {name_ranks(reports)} reported in time. Look at the others' "
        "output; `gs.check_replicas(params)` compares the parameters."
    )


def _some(parts: list[str]) -> str:
    """The first few of `parts`, since a large job may have one for each rank."""
    return ", ".join(parts if len(parts) <= 8 else [*parts[:8], "..."])


class _Bare(str):
    """A name that is already quoted."""

    __repr__ = str.__str__


def _differences(reports: Mapping[int, Mapping[str, Any]], part: str) -> dict[str, dict[str, list[int]]]:
    """For each subject of `part` that the ranks describe differently: each description, and who gave it."""
    accounts = {rank: report[part] for rank, report in reports.items() if part in report}
    found = {}
    for subject in dict.fromkeys(subject for account in accounts.values() for subject in account):
        views: dict[str, list[int]] = {}
        for rank, account in accounts.items():
            views.setdefault(account.get(subject, "absent"), []).append(rank)
        if len(views) > 1:
            found[subject] = views
    return dict(sorted(found.items(), key=lambda item: "absent" not in item[1]))  # What is missing, first.
