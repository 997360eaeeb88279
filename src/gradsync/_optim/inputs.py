"""Reading and checking the parameters, the gradients and the state that an optimizer is given."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from gradsync._binding.handout import check_replaceable
from gradsync._errors import UsageError, did_you_mean, listing
from gradsync._optim.aliasing import overlapping
from gradsync._optim.groups import Groups
from gradsync._optim.recipe import Leaf, Recipe
from gradsync._tree.distributed import local_of
from gradsync._tree.leaves import Spec, is_inexact, name_leaf, reject_hidden_tensors
from gradsync._tree.modules import Parameters, flatten_parameters
from gradsync._tree.structure import Tree, distinct_paths, flatten


def read_parameters(params: Tree) -> tuple[Parameters, tuple[str, ...]]:
    tree = flatten_parameters(params)
    reject_hidden_tensors(tree.leaves, tree.structure, "the parameters")
    return tree, distinct_paths(tree.structure, "the parameters")


def aligned(grads: Tree, paths: tuple[str, ...]) -> list[Any]:
    """The leaves of `grads`, in the order of `paths`."""
    leaves, structure = flatten(grads)
    reject_hidden_tensors(leaves, structure, "the gradients")
    own_paths = distinct_paths(structure, "the gradients")
    if own_paths == paths:
        return leaves
    by_path = dict(zip(own_paths, leaves, strict=True))
    missing, strays = [path for path in paths if path not in by_path], sorted(by_path.keys() - set(paths))
    if strays:
        raise UsageError(
            f"The gradients have {listing(strays)}, but the parameters are {listing(paths)}. "
            "Pass two trees with the same paths." + did_you_mean(strays[0], missing)
        )
    if missing:
        raise UsageError(f"The gradients lack {listing(missing)}. Use None for a leaf that is not to move.")
    return [by_path[path] for path in paths]


def check_mapping(opt_state: object) -> None:
    if not isinstance(opt_state, Mapping):
        raise UsageError(f"opt_state is a {type(opt_state).__name__}. Start from `opt.init(params)`.")


def checked_leaves(
    groups: Groups,
    paths: tuple[str, ...],
    values: Sequence[Any],
    grads: Sequence[Any],
    opt_state: Mapping[str, Any],
    owned: frozenset[int],
) -> dict[int, Leaf]:
    """The floating and complex parameters, by their position in the tree."""
    check_mapping(opt_state)
    assigned = groups.assign(paths, values, opt_state)
    leaves = {}
    for index, (path, param, grad, group) in enumerate(zip(paths, values, grads, assigned, strict=True)):
        state = opt_state.get(path)
        if not is_inexact(param):
            if grad is not None:
                raise _wrong_grad(path, param, grad)
            continue
        if grad is not None and not (
            isinstance(grad, Tensor)
            and grad.shape == param.shape
            and grad.dtype is param.dtype
            and grad.device == param.device
        ):
            raise _wrong_grad(path, param, grad)
        if not isinstance(state, dict):
            if grad is not None:
                raise _missing_state(path)
            state = {}
        leaves[index] = Leaf(path, param, grad, state, group, index in owned)
    return leaves


def check_sharing(recipe: Recipe, leaves: Sequence[Leaf], donate: bool) -> None:
    """Raise if a leaf shares its values with a module or another leaf, and the step would go wrong for it."""
    if not donate:
        check_replaceable(leaf.param for leaf in leaves if not leaf.is_owned)
    written = [leaf for leaf in leaves if donate or leaf.is_owned]
    for pair in overlapping([local_of(leaf.param) for leaf in written]):
        first, second = (written[index] for index in sorted(pair))
        if not (first.is_owned and second.is_owned):
            fault, fix = "donate=True would write both updates into one tensor", "or clone it"
        elif recipe.needs_master(first.param):
            fault, fix = "each would round the other's updates away", "or use `precise=False`"
        else:
            first.is_aliased = second.is_aliased = True
            continue
        raise UsageError(
            f"The parameters {first.path!r} and {second.path!r} share memory, so {fault}. Keep a tied "
            f"parameter at one path, {fix}."
        )


def _wrong_grad(path: str, param: object, grad: object) -> UsageError:
    found = [f"{Spec.of(x)} on {x.device}" if isinstance(x, Tensor) else repr(x) for x in (param, grad)]
    return UsageError(
        f"Found {found[0]} for {name_leaf(path, 'the parameters')}, and {found[1]} for its gradient. "
        "A gradient is None, or has the shape, dtype and device of a floating or complex parameter."
    )


def _missing_state(path: str) -> UsageError:
    return UsageError(
        f"opt_state has no state for the parameter {path!r}. If that is new, start its state and keep "
        "the others': `opt_state = opt.init(params) | opt_state`."
    )
