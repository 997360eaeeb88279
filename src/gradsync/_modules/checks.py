"""Checking a tree that is to stand in for a module's tensors, and giving it the module's hooks."""

from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor

from gradsync._autodiff.module_calls import ModuleCalls
from gradsync._autodiff.ownership import Ownership
from gradsync._autodiff.refusals import Refusal
from gradsync._autodiff.scope import Scope
from gradsync._errors import UsageError, listing
from gradsync._torch.autograd import any_has_hooks, has_accumulation_hooks, tensor_hooks
from gradsync._torch.func import func_level, level_of
from gradsync._tree.distributed import is_distributed


def check_names(given: Any, needed: Collection[str], known: Mapping[str, Any], what: str) -> None:
    """Raise unless `given` is a dict with none but `known` names, and all the `needed` ones among them."""
    if type(given) is dict and given.keys() == needed == known.keys():
        return
    if not isinstance(given, Mapping):
        raise UsageError(
            f"Expected the module's {what}, a dict by name, but got a {type(given).__name__}. "
            f"Pass the `{what}` that gs.functional or gs.functional_with_state returned."
        )
    names = set(given)
    missing, strays = set(needed).difference(names).intersection(known), names.difference(known)
    problems = []
    if missing:
        problems.append(f"lacks {listing(sorted(missing))}")
    if strays:
        problems.append(f"has {listing(sorted(strays, key=str))}, which the module does not")
    if problems:
        raise UsageError(
            f"{what} {' and '.join(problems)}. Pass this module's own dict; if a tree holds several modules, "
            "pass the right part of it. If the module has changed, call `gs.functional` again."
        )


def check_leaves(params: Mapping[str, Any], scope: Scope | None) -> None:
    """Raise if a module cannot compute with these leaves here."""
    if set(map(type, params.values())) != {Tensor}:
        for name, leaf in params.items():
            if is_distributed(leaf):
                raise UsageError(
                    f"{name!r} in params is a DTensor, of which this rank has only a part. Call "
                    "`apply(gs.replicate(params), ...)`, or pass `params` as an argument of a transform "
                    "such as `gs.evaluate`, which gathers it."
                )
            if leaf is not None and not isinstance(leaf, Tensor):
                raise UsageError(f"{name!r} in params is a {type(leaf).__name__}. Pass a tensor there.")
    if scope is None and not func_level() and any(level_of(x) for x in params.values() if x is not None):
        raise Refusal("torch.func records nothing on the worker thread that called `apply`")


def with_hooks(
    params: Mapping[str, Tensor], tracked: Mapping[str, Tensor], ownership: Ownership, scope: Scope | None
) -> Mapping[str, Tensor]:
    """`params`, whose `tracked` leaves run the hooks that are on the module's own parameters."""
    own = ownership.parameters
    if not any_has_hooks(own.values()):
        return params
    stand_ins = {name: x for name, x in tracked.items() if x is not own[name]}
    if names := [name for name in stand_ins if has_accumulation_hooks(own[name])]:
        ownership.warnings.give(
            f"The module's {listing(names, 3)} has a post-accumulate-grad hook, which will not run, since a "
            "transform accumulates nothing into `.grad`. Do that work on the gradients that it returns.",
            subject="hooks",
        )
    hooked = {name: x for name, x in stand_ins.items() if tensor_hooks(own[name])}
    if scope is None:  # Nothing would take the hooks off the caller's tensors again, so they go on views.
        views = {name: x.view_as(x) for name, x in hooked.items()}
        for name, view in views.items():
            ModuleCalls().copy_hooks(own[name], view)
        return {**params, **views}
    for name, leaf in hooked.items():
        for handle in scope.state(ModuleCalls).copy_hooks(own[name], leaf):
            scope.exits.callback(handle.remove)
    return params
