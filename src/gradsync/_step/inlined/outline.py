"""The nodes of a transform while dynamo traces it, when only the shapes of their results matter."""

from typing import Any

import torch
from torch import SymInt, Tensor

from gradsync._autodiff.tracing import tracing
from gradsync._errors import UsageError
from gradsync._step.inlined.traced import MEAN, Keys, Stage
from gradsync._step.inlined.trial import FunctionTrial, TransformTrial
from gradsync._tree.leaves import is_inexact, widest_real
from gradsync._tree.structure import Tree, flatten
from gradsync._tree.traced import is_known, leaves_by_path, tensors_in

ABSENT = "A loss is absent, so the other ranks decide what the call returns."


class DynamoTrace:
    """Without a `trial` it only shows whether the function can be traced, and its graph is never built."""

    def __init__(self, trial: FunctionTrial | None, makes_leaves: bool) -> None:
        self.stages: list[Stage] = []
        self._trial, self._makes_leaves = trial, makes_leaves

    def restart(self) -> None:
        self.stages.clear()
        tracing.in_loss = False

    def add_transform(self) -> tuple[int, tuple[Keys, ...], bool]:
        number = len(self.stages)
        if self._trial is not None and number == len(self._trial.transforms):
            raise UsageError("Its graph calls more transforms than its eager run did.")
        tried = self._trial and self._trial.transforms[number]
        self.stages.append(_Outline(tried))
        return number, tried.places if tried else (), self._makes_leaves


class _Outline:
    def __init__(self, trial: TransformTrial | None) -> None:
        self._trial = trial

    def begin(self, params: Tree, state: Tree, modules: list[Any], settings: dict[str, Any]) -> list[Tensor]:
        if settings["obstacle"]:
            raise UsageError(settings["obstacle"])
        _check_plain((params, modules, settings), state)
        for x in flatten((params, state, modules))[0]:
            _fix_shape(x)
        weights, masks, _ = settings["loss_options"]
        for weight in flatten(weights)[0]:
            bool(not isinstance(weight, Tensor) and weight == 0)  # This guards whether it is a metric.
        for entry in flatten(masks)[0]:
            if not isinstance(entry, Tensor):
                float(entry)  # This guards its value.
        self._params = {path: x for path, x in leaves_by_path(params).items() if isinstance(x, Tensor)}
        tracing.in_loss = True
        return tensors_for_fn(params, state)

    def end(self, losses: Tree, state: Tree, modules: list[Any]) -> list[Tensor | None]:
        tracing.in_loss = False
        _check_plain((losses, modules), state)
        if any(x is None for x in flatten(losses)[0]):
            raise UsageError(ABSENT)
        for x in flatten((state, modules))[0]:
            _fix_shape(x)
        inputs = [x for x in self._params.values() if is_inexact(x)]
        dtype, absent = widest_real([x.dtype for x in inputs]), set[str]()
        if self._trial is not None:
            params = self._trial.call.params
            if self._params.keys() != {params.paths[index] for index in params.specs}:
                raise UsageError("Its modules share a parameter.")
            absent = {params.input_paths[index] for index in self._trial.absent}
        values = [inputs[0].new_empty((), dtype=dtype) for _ in leaves_by_path(without_counts(losses))]
        grads = [
            torch.empty_like(x) if is_inexact(x) and path not in absent else None
            for path, x in self._params.items()
        ]
        return [*values, *map(torch.empty_like, tensors_in(state, state)), *grads]


def tensors_for_fn(params: Tree, state: Tree) -> list[Tensor]:
    """A leaf of autograd's for each tensor of a tree, and a copy of the state, which `fn` may write."""
    leaves = [x.detach().requires_grad_() if is_inexact(x) else x for x in tensors_in(params, params)]
    return [*leaves, *(x.clone() for x in tensors_in(state, state))]


def without_counts(losses: Tree) -> Tree:
    """Plain losses in the shape of their values."""
    if isinstance(losses, dict):
        return losses[MEAN][0] if MEAN in losses else {key: without_counts(x) for key, x in losses.items()}
    return list(map(without_counts, losses)) if isinstance(losses, list) else losses


def _check_plain(trees: Tree, state: Tree) -> None:
    if not is_known(trees) or not all(isinstance(x, Tensor | None) for x in flatten(state)[0]):
        raise UsageError("It has something other than plain tensors in dicts, lists and tuples.")


def _fix_shape(leaf: Any) -> None:
    """A buffer's layout holds for one shape, so have dynamo guard it."""
    for size in (*leaf.shape, *leaf.stride()) if isinstance(leaf, Tensor) else ():
        if isinstance(size, SymInt):
            int(size)
