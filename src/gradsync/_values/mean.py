"""A loss that knows how many things it is a mean of."""

import numbers
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor

from gradsync._errors import UsageError
from gradsync._torch.autograd import write_count
from gradsync._tree.scalars import Scalar
from gradsync._tree.structure import Tree, flatten, map_leaves


class Mean:
    """A mean that stays exact when ranks or micro-batches hold different numbers of things.

        global loss = (sum of all totals) / (sum of all counts)

    A piece whose count is 0 adds nothing, even if its loss is NaN, and a global count of 0 gives 0.

    Args:
        total: A summed loss, or a nest of them that share the count.
        count: How many things were summed: a number or a 0-d tensor. It may be fractional, and may not
            depend on the parameters.

    Example:
        ```python
        def loss(w, tokens, keep):
            return gs.Mean((w * tokens * keep).sum(), keep.sum())

        tokens, keep = torch.tensor([2.0, 4.0, 99.0]), torch.tensor([1, 1, 0])
        value, grad = gs.value_and_grad(loss)(torch.tensor(1.0), tokens, keep)
        assert value == grad == 3
        ```
    """

    def __init__(self, total: Tree, count: Scalar) -> None:
        # The caller may go on with `total += ...` or `count += ...`, which must not change this value.
        self.count = count.clone() if isinstance(count, Tensor) else count
        self._writes: dict[int, int] = {}
        """By its id, how often each tensor that was too large to copy had been written."""
        self._given, self._is_total = self._snapshot(total), True

    @classmethod
    def of(cls, mean: Tree, count: Scalar) -> "Mean":
        """The same, from a loss that is already a mean over `count` things."""
        result = cls(mean, count)
        result._is_total = False
        return result

    @property
    def total(self) -> Tree:
        """The summed loss."""
        given, is_total = as_given(self)
        if is_total:
            return given
        if isinstance(given, Tensor):  # Not every version of dynamo can trace the flattening of a tree.
            return given * self.count
        return map_leaves(lambda mean: None if mean is None else mean * self.count, given)

    def __repr__(self) -> str:
        return f"Mean{'' if self._is_total else '.of'}({self._given!r}, {self.count!r})"

    def _snapshot(self, tree: Any) -> Tree:
        """A copy of the containers and scalars. A whole gradient, as `gs.all_mean` takes, is not copied."""
        if isinstance(tree, Tensor):
            if tree.numel() == 1 or torch.compiler.is_compiling():
                return tree.clone()
            self._writes[id(tree)] = write_count(tree)
            return tree
        if tree is None or isinstance(tree, (int, float)):
            return tree
        if type(tree) in (dict, OrderedDict):  # The usual containers are written out, for dynamo.
            items = {key: self._snapshot(item) for key, item in tree.items()}
            return items if type(tree) is dict else OrderedDict(items)
        if type(tree) in (list, tuple):
            return type(tree)([self._snapshot(item) for item in tree])
        if isinstance(tree, tuple) and hasattr(tree, "_fields"):
            return type(tree)(*[self._snapshot(item) for item in tree])
        return map_leaves(lambda leaf: self._snapshot(leaf) if isinstance(leaf, Tensor) else leaf, tree)


def as_given(mean: Mean) -> tuple[Tree, bool]:
    """What `mean` was made from, and whether that is a total.

    A mean is multiplied by its count only after the backward pass, where half precision cannot overflow.
    """
    if mean._writes:
        for leaf in flatten(mean._given)[0]:
            if id(leaf) in mean._writes and write_count(leaf) != mean._writes[id(leaf)]:
                raise UsageError(
                    f"A tensor of the shape {list(leaf.shape)} was changed in place after it went into a "
                    "gs.Mean. Make the gs.Mean after the last change, or give it a clone."
                )
    return mean._given, mean._is_total


def checked_count(mean: Mean, name: str) -> Scalar:
    """The count of the `Mean` called `name`, as a float or a 0-d tensor."""
    count: object = mean.count
    if isinstance(count, Tensor) and count.numel() == 1 and not count.is_complex():
        if count.requires_grad:
            raise UsageError(
                f"The count of {name!r} depends on the parameters, but counts are constants. Detach it, or "
                "divide by `gs.all_sum(count)` inside fn if the gradient should pass through it."
            )
        return count.reshape(()) if count.ndim else count
    if isinstance(count, numbers.Real) and 0 <= float(count) < torch.inf:
        return float(count)
    found = f"has shape {list(count.shape)}" if isinstance(count, Tensor) else f"is {count!r}"
    raise UsageError(f"The count of {name!r} {found}. Give one real number, 0 or more, such as `keep.sum()`.")
