"""`torch.optim`'s classes as pure functions of pytrees."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from gradsync._autodiff.ownership import note_update
from gradsync._autodiff.scope import is_differentiated
from gradsync._errors import UsageError, did_you_mean, listing
from gradsync._optim import sharded, third_party
from gradsync._optim.arguments import check_class, check_hyper
from gradsync._optim.groups import Groups
from gradsync._optim.recipe import Leaf, Recipe
from gradsync._optim.skipping import check_skip, step_unless
from gradsync._optim.torch_state import allocated_state, is_builtin
from gradsync._tree.distributed import has_distributed, local_of
from gradsync._tree.leaves import Spec, is_inexact, name_leaf, reject_hidden_tensors
from gradsync._tree.modules import Parameters, flatten_parameters
from gradsync._tree.structure import Tree, distinct_paths, flatten

OptState: TypeAlias = dict[str, dict[str, Any]]


def optimizer(
    cls: type[torch.optim.Optimizer],
    *,
    groups: Iterable[tuple[Tree, Mapping[str, Any]]] | None = None,
    **hyper: Any,
) -> "Optimizer":
    """Turn an optimizer class into an `init` and a `step` that take and return pytrees.

    The results are the class's own, bit for bit.

    Args:
        cls: An optimizer class that needs no closure, from `torch.optim` or another package.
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

    def init(self, params: Tree, *, allocate: bool | None = None) -> OptState:
        """The state before the first step.

        Args:
            params: A pytree, a module, or a pytree with modules in it. A module stands for its trainable
                `named_parameters()`. Leaves that are not floating or complex tensors are never updated.
            allocate: Make the state's tensors now. `torch.distributed.checkpoint.load` needs that, since it
                fills only the tensors that it is given. It is the default if some leaf is distributed.

        Returns:
            A dict from each parameter's dotted path to the class's state for it. Unless it is allocated, an
            entry is empty until that parameter's first gradient.
        """
        tree, paths = _read(params)
        values = tree.leaves
        groups = self._groups.assign(paths, values, ())
        if has_distributed(values):
            sharded.check_class(self._cls)
        if allocate is None:
            allocate = has_distributed(values)
        return {
            path: allocated_state(self._recipe(), group, value) if allocate else {}
            for path, value, group in zip(paths, values, groups, strict=True)
            if is_inexact(value)
        }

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
            params: The parameters. A module among them is updated in place, and its `.grad`s are left alone.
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
        check_skip(skip)
        if hyper:
            check_hyper(self._cls, {**self._hyper, **hyper})
        tree, paths = _read(params)
        values, grad_leaves = tree.leaves, _aligned(grads, paths)
        leaves = self._leaves(paths, values, grad_leaves, opt_state, tree.owned)
        recipe, new_state = self._recipe(hyper, lr_scale), dict(opt_state)
        if donate:
            _reject_shared(leaves.values())
        note_update([values[index] for index in leaves], [leaf.grad for leaf in leaves.values()], donate)

        moving = [leaf for leaf in leaves.values() if leaf.grad is not None]
        if has_distributed([*values, *grad_leaves]):
            sharded.step(skip, recipe, list(leaves.values()), donate)
        elif is_builtin(self._cls):
            step_unless(skip, recipe, moving, donate)
        elif moving and not skip:
            third_party.step(recipe, list(leaves.values()), new_state, donate)

        # Fused kernels, and writes into a shard, do not advance a parameter's version counter.
        torch.autograd.graph.increment_version([values[i] for i in tree.owned if grad_leaves[i] is not None])
        for index, leaf in leaves.items():
            values[index] = leaf.param
            if leaf.state or leaf.path in new_state:
                new_state[leaf.path] = leaf.state
        return tree.rebuild(values), new_state

    def eval_params(self, params: Tree, opt_state: OptState) -> Tree:
        """The parameters to evaluate with, for a class that has `train()` and `eval()`, as schedulefree's do.

        `step` always runs such a class in train mode. Go on training from `params`, not from this result.

        Args:
            params: The parameters, from the last step.
            opt_state: The state, from the same step.

        Returns:
            A new tree, with what the class's `eval()` would leave in the model. In the place of a module it
            has a copy. For a class without modes it is `params` itself.
        """
        if not third_party.has_modes(self._cls):
            return params
        tree, paths = _read(params)
        values = list(tree.leaves)
        if has_distributed(values):
            sharded.check_class(self._cls)
        leaves = self._leaves(paths, values, [None] * len(paths), opt_state, frozenset())
        third_party.switch_to_eval(self._recipe(), list(leaves.values()), opt_state)
        for index, leaf in leaves.items():
            values[index] = leaf.param
        return _with_copied_modules(tree, values)

    def _recipe(self, hyper: Mapping[str, Any] | None = None, lr_scale: float | Tensor = 1) -> Recipe:
        return Recipe(self._cls, self._hyper, hyper or {}, self._groups.overrides, lr_scale)

    def _leaves(
        self,
        paths: tuple[str, ...],
        values: Sequence[Any],
        grads: Sequence[Any],
        opt_state: OptState,
        owned: frozenset[int],
    ) -> dict[int, Leaf]:
        """The floating and complex parameters, by their position in the tree."""
        if not isinstance(opt_state, Mapping):
            raise UsageError(f"opt_state is a {type(opt_state).__name__}. Start from `opt.init(params)`.")
        third_party.check_owner(self._cls, opt_state)
        groups = self._groups.assign(paths, values, opt_state)
        leaves = {}
        for index, (path, param, grad, group) in enumerate(zip(paths, values, grads, groups, strict=True)):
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
            if param.requires_grad:
                param = param.detach()
            leaves[index] = Leaf(path, param, grad, state, group, index in owned)
        return leaves


def _read(params: Tree) -> tuple[Parameters, tuple[str, ...]]:
    tree = flatten_parameters(params)
    reject_hidden_tensors(tree.leaves, tree.structure, "the parameters")
    return tree, distinct_paths(tree.structure, "the parameters")


def _with_copied_modules(tree: Parameters, values: Sequence[Any]) -> Tree:
    """The tree with `values` for its leaves. Its modules are copies, which share the frozen parameters."""
    memo: dict[int, Any] = {id(x): x for passed in tree.modules for x in passed.parameters.values()}
    memo |= {id(tree.leaves[index]): nn.Parameter(values[index]) for index in tree.owned}
    nodes = [node if isinstance(node, int) else copy.deepcopy(node, memo) for node in tree.nodes]
    return tree._replace(nodes=nodes).rebuild(values)


def _aligned(grads: Tree, paths: tuple[str, ...]) -> list[Any]:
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


def _reject_shared(leaves: Iterable[Leaf]) -> None:
    owners: dict[int, Leaf] = {}
    for leaf in leaves:
        # A DTensor has the address 0, and so has an empty or meta tensor.
        address = leaf.param.data_ptr() or local_of(leaf.param).data_ptr() or id(leaf.param)
        first = owners.setdefault(address, leaf)
        if first is not leaf and not (first.is_owned and leaf.is_owned):
            raise UsageError(
                f"The parameters {first.path!r} and {leaf.path!r} share memory, so donate=True would write "
                "both updates into one tensor. Keep a tied parameter at one path, or clone it."
            )
