"""`torch.optim`'s classes as pure functions of pytrees."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from gradsync._autodiff.scope import is_differentiated
from gradsync._errors import UsageError, did_you_mean, listing
from gradsync._optim.groups import Groups
from gradsync._optim.skipping import step_unless
from gradsync._optim.torch_optim import Leaf, Recipe, check_class, check_hyper, check_names
from gradsync._tree.leaves import Spec, is_inexact, name_leaf, reject_hidden_tensors
from gradsync._tree.structure import Structure, Tree, distinct_paths, flatten

OptState: TypeAlias = dict[str, dict[str, Any]]


def optimizer(
    cls: type[torch.optim.Optimizer],
    *,
    groups: Iterable[tuple[Tree, Mapping[str, Any]]] | None = None,
    **hyper: Any,
) -> "Optimizer":
    """Turn a `torch.optim` class into an `init` and a `step` that take and return pytrees.

    torch's own code does the arithmetic, so the results are torch's, bit for bit.

    Args:
        cls: An optimizer class that needs no closure, such as `torch.optim.AdamW`.
        groups: Pairs of a mask of bools and the hyperparameters that differ for its leaves. No leaf may be
            in two groups.
        **hyper: The arguments of `cls`, other than the parameters.

    Returns:
        An object with `init(params)` and `step(params, grads, opt_state)`. It holds no state itself.

    Example:
        ```python
        params = {"weight": torch.ones(2), "bias": torch.ones(2)}
        no_decay = (gs.mask(params, only="bias"), {"weight_decay": 0.0})
        opt = gs.optimizer(torch.optim.AdamW, lr=0.1, groups=[no_decay])
        opt_state = opt.init(params)

        grads = {"weight": torch.ones(2), "bias": torch.ones(2)}
        params, opt_state = opt.step(params, grads, opt_state)
        assert torch.allclose(params["bias"], torch.tensor(0.9))
        ```
    """
    return Optimizer(cls, Groups(groups), hyper)


class Optimizer:
    """What `gs.optimizer` returns."""

    def __init__(self, cls: type[torch.optim.Optimizer], groups: Groups, hyper: dict[str, Any]) -> None:
        check_class(cls)
        for overrides in groups.overrides:
            check_hyper(cls, hyper | overrides)
        self._cls, self._groups, self._hyper = cls, groups, hyper

    def __repr__(self) -> str:
        settings = [f"{name}={value!r}" for name, value in self._hyper.items()]
        if overrides := self._groups.overrides[1:]:
            settings.append(f"groups=[{', '.join(f'(..., {group})' for group in overrides)}]")
        return f"gs.optimizer({', '.join([self._cls.__name__, *settings])})"

    def init(self, params: Tree) -> OptState:
        """The state before the first step.

        Args:
            params: Any pytree. Leaves that are not floating or complex tensors are never updated.

        Returns:
            A dict from each parameter's dotted path to torch's state for it, which is empty until that
            parameter's first gradient.
        """
        leaves, paths, _ = _flatten(params, "the parameters")
        self._groups.assign(paths, leaves, ())
        return {path: {} for path, leaf in zip(paths, leaves, strict=True) if is_inexact(leaf)}

    def step(
        self,
        params: Tree,
        grads: Tree,
        opt_state: OptState,
        *,
        lr_scale: float | Tensor = 1,
        hyper: Mapping[str, Any] | None = None,
        skip: bool | Tensor | None = None,
        donate: bool = False,
    ) -> tuple[Tree, OptState]:
        """Take one step.

        Args:
            params: The parameters.
            grads: A tree with the same paths. `None` leaves a parameter and its state as they are.
            opt_state: From `init` or the last step. Entries for other paths are carried along.
            lr_scale: Multiplies every group's learning rate, for this step.
            hyper: Replaces hyperparameters, for this step. A group's own still come first.
            skip: If true, nothing moves, not even the step count. A tensor on an accelerator is not read on
                the host once the state exists.
            donate: Write into `params` and `opt_state`, which saves a copy of both; use only the results
                afterwards. `grads` is never written.

        Returns:
            The new parameters and the new state. They hold no graph.
        """
        if is_differentiated():
            raise UsageError(
                "opt.step was called inside a transform, but no gradient passes through it. "
                "Write an inner update as arithmetic: `{k: p - lr * grads[k] for k, p in params.items()}`."
            )
        if not isinstance(opt_state, Mapping):
            raise UsageError(f"opt_state is a {type(opt_state).__name__}. Start from `opt.init(params)`.")
        if hyper:
            check_names(self._cls, hyper)
        values, paths, structure = _flatten(params, "the parameters")
        if donate:
            _reject_shared(values, paths)
        groups = self._groups.assign(paths, values, opt_state)
        values = [value.detach() if isinstance(value, Tensor) else value for value in values]

        leaves: dict[int, Leaf] = {}
        for index, (path, value, grad) in enumerate(zip(paths, values, _aligned(grads, paths), strict=True)):
            if grad is not None:
                _check_grad(path, value, grad)
                leaves[index] = Leaf(path, value, grad, _state_of(path, opt_state), groups[index])

        recipe = Recipe(self._cls, {**self._hyper, **(hyper or {})}, self._groups.overrides, lr_scale)
        step_unless(skip, recipe, list(leaves.values()), donate)
        new_state = dict(opt_state)
        for index, leaf in leaves.items():
            values[index], new_state[leaf.path] = leaf.param, leaf.state
        return structure.unflatten(values), new_state


def _flatten(tree: Tree, what: str) -> tuple[list[Any], tuple[str, ...], Structure]:
    leaves, structure = flatten(tree)
    reject_hidden_tensors(leaves, structure, what)
    return leaves, distinct_paths(structure, what), structure


def _aligned(grads: Tree, paths: tuple[str, ...]) -> list[Any]:
    """The leaves of `grads`, in the order of `paths`."""
    leaves, own_paths, _ = _flatten(grads, "the gradients")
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


def _check_grad(path: str, param: object, grad: object) -> None:
    if not (
        is_inexact(param)
        and isinstance(grad, Tensor)
        and (grad.shape, grad.dtype, grad.device) == (param.shape, param.dtype, param.device)
    ):
        found = [f"{Spec.of(x)} on {x.device}" if isinstance(x, Tensor) else repr(x) for x in (param, grad)]
        raise UsageError(
            f"Found {found[0]} for {name_leaf(path, 'the parameters')}, and {found[1]} for its gradient. "
            "A gradient is None, or has the shape, dtype and device of a floating or complex parameter."
        )


def _state_of(path: str, opt_state: OptState) -> dict[str, Any]:
    state = opt_state.get(path)
    if not isinstance(state, dict):
        raise UsageError(
            f"opt_state has no state for the parameter {path!r}. If that is new, start its state and keep "
            "the others': `opt_state = opt.init(params) | opt_state`."
        )
    return dict(state)


def _reject_shared(values: Sequence[Any], paths: Sequence[str]) -> None:
    owners: dict[int, str] = {}
    for path, value in zip(paths, values, strict=True):
        # Empty and meta tensors all have the address 0.
        if is_inexact(value) and (first := owners.setdefault(value.data_ptr() or id(value), path)) != path:
            raise UsageError(
                f"The parameters {first!r} and {path!r} share memory, so donate=True would write both "
                "updates into one tensor. Keep a tied parameter at one path, or clone it."
            )
