"""`torch.optim`'s classes as pure functions of pytrees."""

import contextlib
import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from gradsync._autodiff.scope import is_differentiated, is_nested
from gradsync._autodiff.tracing import tracing
from gradsync._binding.handout import leave_behind, take_back
from gradsync._errors import UsageError
from gradsync._optim import in_graph, sharded, stored_state, third_party
from gradsync._optim.arguments import check_class, check_hyper
from gradsync._optim.arithmetic import has_arithmetic, updated
from gradsync._optim.groups import Groups
from gradsync._optim.inputs import aligned, checked_leaves, read_parameters
from gradsync._optim.plan import Planner
from gradsync._optim.recipe import Leaf, Recipe
from gradsync._optim.skipping import check_skip, step_unless
from gradsync._optim.third_party_sharded import Route, Routes, keeping_random_state, together
from gradsync._optim.torch_state import DEFAULTS, allocated_state, is_builtin
from gradsync._step.inlined.program import CannotInline
from gradsync._tree.distributed import has_distributed, like, local_of
from gradsync._tree.leaves import is_inexact
from gradsync._tree.modules import Parameters
from gradsync._tree.structure import Tree

OptState: TypeAlias = dict[str, dict[str, Any]]


def optimizer(
    cls: type[torch.optim.Optimizer],
    *,
    groups: Iterable[tuple[Tree, Mapping[str, Any]]] | None = None,
    precise: bool = True,
    **hyper: Any,
) -> "Optimizer":
    """Turn an optimizer class into an `init` and a `step` that take and return pytrees.

    The results are the class's own, bit for bit. A 16-bit parameter is the rounding of a float32 run.

    Args:
        cls: An optimizer class that needs no closure, from `torch.optim` or another package.
        groups: Pairs of a mask of bools and the hyperparameters that differ for its leaves. No leaf may be
            in two groups.
        precise: Step bfloat16 and float16 parameters in float32, and keep their unrounded values in the
            state, so that small updates add up. `False` gives the class's own 16-bit arithmetic.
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
    return Optimizer(cls, Groups(groups), hyper, precise)


class Optimizer:
    """What `gs.optimizer` returns."""

    def __init__(
        self, cls: type[torch.optim.Optimizer], groups: Groups, hyper: dict[str, Any], precise: bool
    ) -> None:
        check_class(cls)
        for overrides in groups.overrides:
            check_hyper(cls, hyper | overrides)
        if not isinstance(precise, bool):
            raise UsageError(f"precise is {precise!r}. Use True or False.")
        self._cls, self._groups, self._hyper, self._precise = cls, groups, hyper, precise
        self._defaults, self._planner, self._routes = DEFAULTS.get(cls, {}), Planner(groups), Routes()

    def __repr__(self) -> str:
        settings = [f"{name}={value!r}" for name, value in self._hyper.items()]
        if not self._precise:
            settings.append("precise=False")
        if overrides := self._groups.overrides[1:]:
            settings.append(f"groups=[{', '.join(f'(..., {group})' for group in overrides)}]")
        return f"gs.optimizer({', '.join([self._cls.__name__, *settings])})"

    def init(self, params: Tree, *, allocate: bool = True) -> OptState:
        """The state before the first step.

        Args:
            params: A pytree, a module, or a pytree with modules in it. A module stands for its trainable
                `named_parameters()`. Leaves that are not floating or complex tensors are never updated.
            allocate: Make the state's tensors now, so that any loader can fill them. For a class from
                outside torch that takes a trial step. Never load into a state made with `False`.

        Returns:
            A dict from each parameter's dotted path to the class's state for it.
        """
        tree, paths = read_parameters(params)
        groups, recipe = self._groups.assign(paths, tree.leaves, ()), self._recipe()
        leaves = [
            Leaf(path, value, None, {}, group)
            for path, value, group in zip(paths, tree.leaves, groups, strict=True)
            if is_inexact(value)
        ]
        if not (allocate and leaves):
            return {leaf.path: {} for leaf in leaves}
        if is_builtin(self._cls):
            return {leaf.path: allocated_state(recipe, leaf.group, leaf.param) for leaf in leaves}
        return self._placeholders(recipe, leaves)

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

        Inside a transform, or one of `torch.func`, a step of SGD, Adam, AdamW, RMSprop or Adagrad is
        differentiable in the parameters, the gradients, the state and any tensor among the hyperparameters.

        Args:
            params: The parameters. A module among them is updated in place, and its `.grad`s are left alone.
            grads: A tree with the same paths. `None` leaves a parameter and its state as they are.
            opt_state: From `init` or the last step. Entries for other paths are carried along.
            lr_scale: Multiplies every group's learning rate, for this step.
            hyper: Replaces hyperparameters, for this step. A group's own still come first.
            skip: If true, nothing moves, not even the step count. A tensor on an accelerator is not read on
                the host, if the class has a variant that counts there.
            donate: Write into `params` and `opt_state`, which saves a copy of both; use only the results
                afterwards. `grads` is never written.

        Returns:
            The new parameters and the new state. Outside a transform they hold no graph.
        """
        if in_graph.is_in_graph():
            settings = {"lr_scale": lr_scale, "hyper": hyper, "skip": skip}
            return in_graph.step(self._as_values() | settings, params, grads, opt_state, donate)
        if tracing.is_active or is_differentiated():
            return pure_step(self, params, grads, opt_state, lr_scale=lr_scale, hyper=hyper, skip=skip)
        # A trial needs only the structure of the result, so it skips the update rather than undo it.
        if tracing.is_trial and not is_nested():
            return params, opt_state
        if in_graph.is_left_out():
            with contextlib.suppress(CannotInline):
                arguments = params, grads, opt_state
                stepped: tuple[Tree, OptState] = in_graph.run_alone(
                    "opt.step",
                    self.step,
                    *arguments,
                    lr_scale=lr_scale,
                    hyper=hyper,
                    skip=skip,
                    donate=donate,
                )
                return stepped
        check_skip(skip)
        if hyper:
            check_hyper(self._cls, {**self._hyper, **hyper})
        tree, paths = read_parameters(params)
        values, grad_leaves = tree.leaves, aligned(grads, paths)
        recipe = self._recipe(hyper, lr_scale)
        take_back(values[index] for index in tree.owned)
        leaves, is_distributed = self._planner.leaves(recipe, tree, paths, grad_leaves, opt_state, donate)
        new_state = dict(opt_state)

        moving = [leaf for leaf in leaves.values() if leaf.grad is not None]
        with torch.no_grad():
            if is_builtin(self._cls):
                (sharded.step if is_distributed else step_unless)(skip, recipe, moving, donate)
            elif moving and not skip:
                self._run_class(third_party.step, recipe, list(leaves.values()), new_state, donate)

        # Fused kernels, and writes into a shard, do not advance a parameter's version counter.
        torch.autograd.graph.increment_version([values[i] for i in tree.owned if grad_leaves[i] is not None])
        given = [index for index in leaves if index not in tree.owned]
        leave_behind([values[index] for index in given], [leaves[index].param for index in given])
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
        tree, paths = read_parameters(params)
        values = list(tree.leaves)
        leaves = checked_leaves(self._groups, paths, values, [None] * len(paths), opt_state, frozenset())
        self._run_class(third_party.switch_to_eval, self._recipe(), list(leaves.values()), dict(opt_state))
        for index, leaf in leaves.items():
            values[index] = leaf.param
        return _with_copied_modules(tree, values)

    def _as_values(self) -> dict[str, Any]:
        """What `_step_of_values` makes this optimizer from again."""
        name = self._cls.__name__ if has_arithmetic(self._cls) else None
        return {"name": name, "groups": self._groups.pairs(), "own": self._hyper, "precise": self._precise}

    def _recipe(self, hyper: Mapping[str, Any] | None = None, lr_scale: float | Tensor = 1) -> Recipe:
        return Recipe(
            self._cls,
            self._hyper,
            hyper or {},
            self._groups.overrides,
            lr_scale,
            self._precise,
            self._defaults,
        )

    def _run_class(
        self,
        action: third_party.Action,
        recipe: Recipe,
        leaves: list[Leaf],
        opt_state: OptState,
        donate: bool = False,
    ) -> None:
        """Run a class from outside torch on the leaves, and replace the extra state in `opt_state`."""
        extra = stored_state.read(self._cls, leaves, opt_state)
        route: Route = together
        for leaf in leaves:
            leaf.param = leaf.param.detach()
        if has_distributed([x for leaf in leaves for x in (leaf.param, leaf.grad)]):
            for leaf in leaves:
                sharded.check_placement(leaf, [])
            route = self._routes.choose(recipe, leaves)
        stored_state.write(self._cls, leaves, route(action, recipe, leaves, extra, donate), opt_state)

    def _placeholders(self, recipe: Recipe, leaves: list[Leaf]) -> OptState:
        """See [Note: Placeholders] in `stored_state.py`."""
        trial: OptState = {leaf.path: {} for leaf in leaves}
        # If the trial fails, so does the first step, or else a resume: the state lacks what was saved.
        with keeping_random_state(leaves[0].param.device), contextlib.suppress(Exception):
            for leaf in leaves:
                leaf.param, leaf.grad = (like(torch.randn_like(local_of(x)), x) for x in [leaf.param] * 2)
            self._run_class(third_party.step, recipe, leaves, trial, donate=True)
            trial |= {leaf.path: leaf.state for leaf in leaves}
        return stored_state.placeholders(self._cls, trial)


def pure_step(
    opt: Optimizer,
    params: Tree,
    grads: Tree,
    opt_state: OptState,
    *,
    lr_scale: float | Tensor = 1,
    hyper: Mapping[str, Any] | None = None,
    skip: bool | Tensor | None = None,
) -> tuple[Tree, OptState]:
    """`opt.step` for autograd or a tracer. See [Note: The pure update] in `arithmetic.py`."""
    if not has_arithmetic(opt._cls):
        raise UsageError(
            f"opt.step was called inside a transform, but no gradient passes through {opt._cls.__name__}. "
            "Use SGD, Adam, AdamW, RMSprop or Adagrad, or write the inner update as arithmetic."
        )
    check_skip(skip)
    if hyper:
        check_hyper(opt._cls, {**opt._hyper, **hyper})
    tree, paths = read_parameters(params)
    if tree.modules:
        raise UsageError(
            "opt.step got a module inside a transform, but no gradient passes through an update in place. "
            "Step the tree from `gs.functional(module)`."
        )
    values, recipe = list(tree.leaves), opt._recipe(hyper, lr_scale)
    leaves = checked_leaves(opt._groups, paths, values, aligned(grads, paths), opt_state, tree.owned)
    new_state, flag = dict(opt_state), skip if isinstance(skip, Tensor) else None
    for index, leaf in leaves.items():
        if leaf.grad is not None and skip is not True:
            values[index], new_state[leaf.path] = updated(recipe, leaf, flag)
    return tree.rebuild(values), new_state


def _step_of_values(
    *trees: Tree, name: str | None, groups: Any, own: dict[str, Any], precise: bool, **settings: Any
) -> tuple[Tree, OptState]:
    """`pure_step` for a node of a graph, which can be given only plain values."""
    if name is None:
        raise UsageError("Only SGD, Adam, AdamW, RMSprop and Adagrad are compiled.")
    return pure_step(Optimizer(getattr(torch.optim, name), Groups(groups), own, precise), *trees, **settings)


in_graph.FUNCTIONS["opt.step"] = _step_of_values


def _with_copied_modules(tree: Parameters, values: Sequence[Any]) -> Tree:
    """The tree with `values` for its leaves. Its modules are copies, which share the frozen parameters."""
    memo: dict[int, Any] = {id(x): x for passed in tree.modules for x in passed.parameters.values()}
    memo |= {id(tree.leaves[index]): nn.Parameter(values[index]) for index in tree.owned}
    nodes = [node if isinstance(node, int) else copy.deepcopy(node, memo) for node in tree.nodes]
    return tree._replace(nodes=nodes).rebuild(values)
