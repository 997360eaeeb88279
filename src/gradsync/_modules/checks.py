"""Checking a tree that is to stand in for a module's tensors, and giving it the module's hooks."""

import operator
from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor

from gradsync._autodiff.module_calls import ModuleCalls
from gradsync._autodiff.refusals import Refusal
from gradsync._autodiff.scope import Scope
from gradsync._binding.handout import CALL_AGAIN
from gradsync._errors import UsageError, listing
from gradsync._torch.autograd import any_has_hooks, has_accumulation_hooks, tensor_hooks
from gradsync._torch.func import func_level, level_of
from gradsync._tree.distributed import is_distributed

_requires_grad = operator.attrgetter("requires_grad")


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


def check_trainable(
    params: Mapping[str, Tensor], own: Mapping[str, Tensor], handed_out: Collection[str]
) -> None:
    """Raise if `params` is being differentiated, and the module's trainable parameters are no longer its."""
    if len(params) == len(own) and all(map(_requires_grad, own.values())):
        return
    tracked = [name for name, x in params.items() if x is not None and x.requires_grad]
    if frozen := [name for name in tracked if name in handed_out and not own[name].requires_grad]:
        raise UsageError(
            f"The module's {listing(frozen, 3)} was frozen after gs.functional, but it is still in `params`, "
            f"and would get a gradient. {CALL_AGAIN}"
        )
    new = [
        name for name, x in own.items() if x.requires_grad and name not in params and name not in handed_out
    ]
    if tracked and new:
        raise UsageError(
            f"The module's {listing(new, 3)} was added or unfrozen after gs.functional, so it is not in "
            f"`params` and would get no gradient. {CALL_AGAIN}"
        )


def with_hooks(
    params: Mapping[str, Tensor],
    tracked: Mapping[str, Tensor],
    own: Mapping[str, Tensor],
    scope: Scope | None,
) -> Mapping[str, Tensor]:
    """`params`, whose `tracked` leaves run the hooks that are on the module's `own` parameters."""
    if not any_has_hooks(own.values()):
        return params
    stand_ins = {name: x for name, x in tracked.items() if x is not own[name]}
    if names := [name for name in stand_ins if has_accumulation_hooks(own[name])]:
        raise UsageError(
            f"The module's {listing(names, 3)} has a post-accumulate-grad hook, which would not run, since a "
            "tree's gradient never goes into `.grad`. Remove it, or pass the module itself to the transform."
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
