"""The warnings about what a run of fn did. Most come from a watched run."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from gradsync._autodiff.forward.probe import Storage, Watch, storage_of
from gradsync._autodiff.graph import leaves_among, reachable
from gradsync._autodiff.module_calls import ModuleCalls
from gradsync._autodiff.scope import Scope
from gradsync._autodiff.tags import Tags
from gradsync._errors import listing
from gradsync._torch.func import unwrapped
from gradsync._tree.structure import flatten


def repeated_effect(effect: str, reason: str) -> str:
    return (
        f"fn was run a second time, under plain autograd, so on this call {effect} twice. {reason}. To run "
        'it only once, pass `engine="autograd"`.'
    )


def lost_write(name: str) -> str:
    return (
        f"fn assigned to the `.data` of {name}, which is being differentiated, so that write is lost. Freeze "
        "a parameter that `forward` updates before gs.functional, or make it a buffer."
    )


def parameter_writes(watch: Watch, inputs: Sequence[Tensor], names: Sequence[str]) -> Iterator[str]:
    """A warning if fn wrote through `.data` to a leaf that it differentiates."""
    written = [name for name, x in zip(names, unwrapped(inputs), strict=True) if _is_in(x, watch.writes)]
    if written:
        yield (
            f"fn wrote to {written[0]} through `.data`, which changes the caller's parameters on each rank "
            "separately. Compute a changed copy in fn, or change them after the optimizer's step."
        )


def drifting_writes(
    watch: Watch, scope: Scope, replicated: Any, batch: Iterable[Tensor], reports_others: bool
) -> Iterator[str]:
    """A warning if fn wrote values from this rank's own data to a tensor that outlives the call.

    The tensors in the tree `replicated` are known to be equal on all ranks, and `batch` is fn's to change.
    Parameters and modules' buffers are always reported, and other tensors only with `reports_others`.
    """
    if not torch.distributed.is_available() or not torch.distributed.is_initialized():
        return
    if torch.distributed.get_world_size() == 1:
        return
    trees = scope.state(ModuleCalls).trees
    named = [pair for module, _ in trees for pair in (*module.named_parameters(), *module.named_buffers())]
    names = {storage_of(x): name for name, x in named}
    equal = _storages(flatten([replicated, [dict(params) for _, params in trees]])[0]) | names.keys() - {None}
    own = _storages(batch)
    for storage, sources in list(watch.writes.items()):
        is_reported = (
            storage in names or storage in watch.parameter_memory or (reports_others and storage not in own)
        )
        if is_reported and not sources <= equal:
            what = f"the module's {names[storage]!r}" if storage in names else "a tensor that it did not make"
            yield (
                f"fn writes values from this rank's own data or random numbers to {what}, so the ranks drift "
                "apart. Keep it in the state (`has_state=True`, and for a module a buffer with "
                "`gs.functional_with_state`), or compute the update with `gs.all_mean`."
            )


def hidden_parameters(
    watch: Watch, tracked: Sequence[Tensor], names: Sequence[str], losses: Sequence[Tensor]
) -> Iterator[str]:
    """A warning if an `autograd.Function` computed with leaves that the graph does not reach."""
    pairs = zip(names, tracked, strict=True)
    suspects = {
        id(x): n for n, x in pairs if watch.has_unrecorded_function or id(x) in watch.used_in_functions
    }
    if not suspects or not losses:
        return
    reached = set(map(id, (*leaves_among(reachable(loss.grad_fn for loss in losses)), *losses)))
    if hidden := [name for key, name in suspects.items() if key not in reached]:
        yield (
            f"An autograd.Function hides {hidden[0]} from the graph, as a reversible layer does, so it gets "
            "no gradient. Pass it to the Function as an argument, or use `gs.checkpoint` in its place."
        )


def threaded_tags(watch: Watch, scope: Scope) -> Iterator[str]:
    """A warning if a tag that some loss stops may have run where the transform cannot see it."""
    if watch.has_started_thread and (stopped := scope.state(Tags).stopped):
        yield (
            f"fn started a thread, where `gs.tag` does nothing. If {listing(sorted(stopped))} is tagged "
            "there, `stop` has no effect on it. Tag the tensor on the thread that called the transform."
        )


def _storages(leaves: Iterable[Any]) -> set[Storage | None]:
    return set(map(storage_of, unwrapped(x for x in leaves if isinstance(x, Tensor)))) - {None}


def _is_in(tensor: Tensor, storages: Any) -> bool:
    return (storage := storage_of(tensor)) is not None and storage in storages
