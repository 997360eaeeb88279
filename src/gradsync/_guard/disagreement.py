"""Explaining a disagreement: each rank posts a report on the call, and the coordinator compares them."""

from collections.abc import Collection, Mapping
from typing import Any

from gradsync._errors import GradSyncError, MismatchError, Quoted, ReplicaError, listing, name_ranks
from gradsync._guard.rank_store import RankStore

# The parts of a report, with the likeliest cause of the others first.
_SAME_OPTIONS = "Options must be the same on every rank; derive them from the step number or reduced values."
_FIXES = {
    "function": "Every rank must make the same gradsync calls in the same order, rank 0 included. If one ran "
    "out of data first, loop over `gs.lockstep(loader)`. With a collective inside a loss, all ranks need "
    "the same number of micro-batches.",
    "notes": "Return the same losses, of the same kind, on every rank, with None for one that is absent.",
    "options": _SAME_OPTIONS,
    "leaves": "Build one model on every rank, pass trees with the same leaves, shapes and dtypes, and take "
    "the same steps in the same order.",
    "wire": "Use the same dtypes, options and kind of device on every rank.",
    "masks": _SAME_OPTIONS,
}
_REDUCE_STATE = '`reduce_state={name: how}`, where `how` is "mean", "sum", "min", "max", "first" or "local"'


def _replica_remedy(report: Mapping[str, Any], names: Collection[str]) -> str:
    """The likeliest remedy, from the function that was called and how often it has seen these leaves."""
    [call] = report["function"].values()
    if call == "gs.check_replicas":
        if all(name.rstrip("'").endswith(("running_mean", "running_var")) for name in names):
            return "Each rank has kept its own running statistics. Call `gs.broadcast(model)` first."
        return (
            "If they should be equal, make them from one seed or file, or pass them through `gs.broadcast`."
        )
    if report["visit"] == 0:
        return (
            "This is the first call with them, so call `gs.broadcast(model)` after building or loading the "
            "model."
        )
    if report["visit"] == 1:
        synced = f", and change no gradient by a local value after {call}" if call == "gs.sync_grads" else ""
        return (
            "They were equal before their first update, so give every rank the same optimizer, state and "
            f"learning rate{synced}."
        )
    closure = ", and return the global loss from a closure for L-BFGS" if call == "gs.sync_grads" else ""
    return (
        "They were equal at first, so some ranks have since skipped an update, changed the rate or loaded a "
        f"checkpoint alone. Take such decisions from values that all ranks share{closure}."
    )


def _state_remedy(report: Mapping[str, Any], names: Collection[str]) -> str:
    return (
        f"Say how the ranks' values combine, with {_REDUCE_STATE}. For a queue, use `gs.all_gather` on what "
        "goes into it."
    )


def _module_remedy(report: Mapping[str, Any], names: Collection[str]) -> str:
    if "gs.sync_grads" in report["function"].values():
        return (
            "Call `gs.broadcast(model)` after building or loading the model, and update it alike on all "
            "ranks. If it is meant to differ, pass gs.sync_grads a list of the trainable parameters."
        )
    if report["visit"] == 0 and set(report["written"]).isdisjoint(names):
        return (
            "Call `gs.broadcast(model)` after building or loading the model. If the forward pass writes it, "
            f"or it is meant to differ, say so with {_REDUCE_STATE}."
        )
    return (
        "The ranks have written different values to it. Compute them with `gs.all_mean`, or keep them in a "
        f"buffer and say how they combine, with {_REDUCE_STATE}."
    )


# The parts of a report that hold hashes of values, each with the function that chooses its remedy.
_REMEDIES = {"replicas": _replica_remedy, "state": _state_remedy, "modules": _module_remedy}


def compare_reports(
    store: RankStore,
    call: int,
    report: Mapping[str, Any],
    seconds: float,
    if_silent: Mapping[str, Any] | None,
) -> GradSyncError:
    """The error that all ranks raise. A rank with no report after `seconds` is taken to say `if_silent`."""

    def decide() -> tuple[bool, str, int]:
        found: dict[int, Mapping[str, Any]] = {}
        for _ in store.polling(seconds):
            posted = store.read("report", [rank for rank in store.ranks if rank not in found])
            found |= {rank: theirs for rank, (number, theirs) in posted.items() if number == call}
            if len(found) == len(store.ranks):
                break
        assumed = dict.fromkeys(store.ranks, if_silent) if if_silent else {}
        error = explain(dict(sorted((assumed | found).items())))
        return isinstance(error, ReplicaError), str(error), len(found)

    store.post("report", [call, report])
    outcome = store.conclude("disagreement", call, decide, store.polling(2 * seconds))
    if outcome is None:
        return explain({store.rank: report})
    is_about_replicas, message, present = outcome
    store.linger(f"disagreement/{call}", present)
    return ReplicaError(message) if is_about_replicas else MismatchError(message)


def explain(reports: Mapping[int, Mapping[str, Any]]) -> GradSyncError:
    """The error for a disagreement, from each rank's report."""
    if raised := {rank: report["raised"] for rank, report in reports.items() if "raised" in report}:
        return MismatchError(
            f"{name_ranks(raised).capitalize()} raised {raised[min(raised)]} in the middle of the step, with "
            "a part of the gradient already sent, so the step has no result. Look at its output."
        )
    failures = {rank: report["failures"] for rank, report in reports.items() if "failures" in report}
    if ahead := [rank for rank, count in failures.items() if count > min(failures.values())]:
        return MismatchError(
            f"Ranks are out of step: on {name_ranks(ahead)} a call raised or was interrupted before it had "
            "finished, and the loop went on. Let the error end the job, or catch it inside the loss function "
            "and return None for the losses, so that every rank still takes part."
        )
    for part, fix in _FIXES.items():
        if found := _differences(reports, part):
            (subject, views), *others = found.items()
            more = f" They also disagree on {listing(map(Quoted, dict(others)), 4)}." if others else ""
            told = _first_few([f"{view} on {name_ranks(ranks)}" for view, ranks in views.items()])
            return MismatchError(f"Ranks disagree on {subject}: {told}.{more} {fix}")
    for part, remedy in _REMEDIES.items():
        if found := _differences(reports, part):
            first, *rest = map(name_ranks, next(iter(found.values())).values())
            values = _first_few([f"one value on {first}", *(f"another on {ranks}" for ranks in rest)])
            report = next(report for report in reports.values() if part in report)
            return ReplicaError(
                f"Replicas differ in {listing(map(Quoted, found))}: {values}. {remedy(report, found)}"
            )
    return MismatchError(
        f"Ranks disagree on this call, but only {name_ranks(reports)} reported in time. Look at the others' "
        "output; `gs.check_replicas(params)` compares the parameters."
    )


def _first_few(parts: list[str]) -> str:
    """The first few of `parts`, since a large job may have one for each rank."""
    return ", ".join(parts if len(parts) <= 8 else [*parts[:8], "..."])


def _differences(reports: Mapping[int, Mapping[str, Any]], part: str) -> dict[str, dict[str, list[int]]]:
    """For each subject of `part` that the ranks describe differently: each description, and who gave it."""
    parts = {rank: report[part] for rank, report in reports.items() if part in report}
    found = {}
    for subject in dict.fromkeys(subject for described in parts.values() for subject in described):
        views: dict[str, list[int]] = {}
        for rank, described in parts.items():
            if subject in described or part != "modules":  # Ranks may run different modules.
                views.setdefault(described.get(subject, "absent"), []).append(rank)
        if len(views) > 1:
            found[subject] = views
    return dict(sorted(found.items(), key=lambda item: "absent" not in item[1]))  # What is missing, first.
