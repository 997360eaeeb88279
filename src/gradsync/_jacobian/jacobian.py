"""`Jacobian`: one gradient tree for each loss."""

import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import optree
import torch
from torch import Tensor

from gradsync._collectives.shards import sum_over_shards
from gradsync._errors import UsageError, did_you_mean, listing
from gradsync._jacobian.blocks import find_blocks
from gradsync._jacobian.gram import gram_of
from gradsync._tree.distributed import Placement, has_distributed, is_distributed, local_of, sharding_of
from gradsync._tree.leaves import Spec, common_device, is_inexact, reject_hidden_tensors, widened
from gradsync._tree.structure import (
    NAMESPACE,
    Structure,
    Tree,
    flatten,
    path_order,
    prefixes,
    sorted_positions,
)
from gradsync._values.table import Table

Row: TypeAlias = Sequence[Tensor | None]
Weights: TypeAlias = Mapping[Any, float | Tensor] | Sequence[float | Tensor] | Tensor


class Jacobian:
    """The gradient of each loss, as `value_and_jacobian` returns it and the rules take it.

    `jac["name"]` is that loss's gradient tree, which shares memory with the Jacobian. Iterating gives the
    names. It prints as a table of norms and cosines, in HTML in a notebook.

    The rows of distributed parameters are distributed too. Norms, cosines, printing, rules and plots then
    add up the ranks' shares in one small all-reduce, so every rank must make those calls.

    Example:
        ```python
        rows = {"depth": {"w": torch.tensor([3.0, 4.0])}, "class": {"w": torch.tensor([-1.0, 0.0])}}
        jac = gs.Jacobian.from_grads(rows)
        assert jac.names == ("class", "depth")
        assert jac.norms().tolist() == [1, 5]
        assert jac.combine({"class": 3, "depth": 1})["w"].tolist() == [0, 4]
        ```
    """

    def __init__(
        self,
        rows: Mapping[str, Row],
        structure: Structure,
        specs: Sequence[Spec | None],
        optional: frozenset[int] = frozenset(),
    ) -> None:
        # The leaves at the `optional` positions stay `None` where no row has them. Others get zeros.
        # Inside the class, and in the rules, a row holds this rank's parts as plain tensors.
        self._rows = {name: rows[name] for name in sorted(rows, key=path_order)}
        self._placements = list(dict.fromkeys(spec.placement for spec in specs if spec and spec.placement))
        if self._placements:
            self._rows = {
                name: [x if x is None else local_of(x) for x in row] for name, row in self._rows.items()
            }
        self._structure, self._specs, self._optional = structure, specs, optional
        self._device = next((spec.device for spec in specs if spec), torch.device("cpu"))
        self._blocks = find_blocks(list(self._rows.values()), specs, sorted_positions(structure.paths))

    @staticmethod
    def from_grads(grads: Mapping[Any, Tree]) -> "Jacobian":
        """Build a Jacobian from gradients that you already hold.

        Args:
            grads: Loss name to gradient tree. The trees have the same paths, in any key order. A leaf may be
                `None` where the loss does not reach it, and is `None` in a sum if it is `None` in every tree.
        """
        if not isinstance(grads, Mapping) or not grads:
            found = "an empty mapping" if isinstance(grads, Mapping) else f"a {type(grads).__name__}"
            raise UsageError(f"from_grads got {found}. Pass a dict from each loss's name to its gradient.")
        trees = {str(name): tree for name, tree in grads.items()}
        if len(trees) < len(grads):
            raise UsageError(f"from_grads got {listing(grads)}, of which two read the same. Rename one.")
        structure = flatten(trees[min(trees, key=path_order)])[1]
        rows = {name: _row_of(name, trees[name], structure) for name in sorted(trees, key=path_order)}
        specs = [_common_spec(rows, index, path) for index, path in enumerate(structure.paths)]
        places = ((path, spec.device) for path, spec in zip(structure.paths, specs, strict=True) if spec)
        common_device(places, "the gradients")
        rows = {
            name: [entry if spec else None for entry, spec in zip(row, specs, strict=True)]
            for name, row in rows.items()
        }
        return Jacobian(rows, structure, specs, frozenset(range(len(specs))))

    @property
    def names(self) -> tuple[str, ...]:
        """The losses that have a row, sorted. Every vector and matrix here is in this order."""
        return tuple(self._rows)

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[str]:
        return iter(self._rows)

    def __contains__(self, name: object) -> bool:
        return str(name) in self._rows

    def __getitem__(self, name: str | int) -> Tree:
        if name not in self:
            raise self._unknown(str(name))
        return self._tree(self._rows[str(name)])

    def gram(self) -> Tensor:
        """The inner products of the rows, in float64. A complex number counts as two real ones."""
        return self._over_all_ranks(
            lambda sharding: gram_of(
                [x for x in self._blocks if x.sharding == sharding], len(self), self._device
            ),
            "Jacobian.gram",
        )

    def norms(self) -> Tensor:
        """The Euclidean norm of each row, in float64."""
        return self.gram().diagonal().sqrt()

    def cosines(self) -> Tensor:
        """The cosine of the angle between each pair of rows, in float64; 0 for a row of zeros."""
        return _cosines(self.gram())

    def combine(self, weights: Weights) -> Tree:
        """The weighted sum of the rows, as a gradient tree.

        Args:
            weights: Numbers or 0-d tensors, as a transform's `weights` are: by name or prefix, with 1 where
                none is given, or as a sequence or 1-D tensor in the order of `names`. The Python number 0
                leaves a row out, even if it holds a NaN.
        """
        return self._tree(self._combined(self._in_order(weights)))

    def __repr__(self) -> str:
        return self._table().text()

    def _repr_html_(self) -> str:
        return self._table().html()

    def _over_all_ranks(self, share: Callable[[Placement | None], Tensor], call: str) -> Tensor:
        """A sum over all leaves. `share` gives this rank's terms, for one sharding or for whole leaves."""
        total = share(None)
        for sharding in filter(sharding_of, self._placements):
            total = total + sum_over_shards(share(sharding), sharding, call)
        return total

    def _leaf_norms(self) -> dict[str, list[float]]:
        """For the path of each leaf that can have a gradient, its norm in each row."""

        def squares(sharding: Placement | None) -> Tensor:
            table = torch.zeros(len(self._specs), len(self), dtype=torch.float64, device="cpu")
            for column, row in enumerate(self._rows.values()):
                for index, (entry, spec) in enumerate(zip(row, self._specs, strict=True)):
                    if entry is not None and spec and sharding_of(spec.placement) == sharding:
                        table[index, column] = torch.linalg.vector_norm(widened(entry)).item()
            return table.square()

        norms = self._over_all_ranks(squares, "plot.layer_norms").sqrt().tolist()
        return {
            path: x for path, x, spec in zip(self._structure.paths, norms, self._specs, strict=True) if spec
        }

    def _with_rows(self, rows: Mapping[str, Row]) -> "Jacobian":
        """A Jacobian of other rows for the same parameters."""
        return Jacobian(rows, self._structure, self._specs, self._optional)

    def _combined(self, weights: Sequence[float | Tensor]) -> list[Tensor | None]:
        """The leaves of the weighted sum; `None` for those that no row has."""
        sums = dict(pair for block in self._blocks for pair in block.combine(weights))
        return [sums.get(index) for index in range(len(self._specs))]

    def _placed(self, leaves: Row) -> Row:
        """This rank's parts, as leaves that are placed like the parameters."""
        if not self._placements:
            return leaves
        pairs = zip(leaves, self._specs, strict=True)
        return [leaf if leaf is None or spec is None else spec.wrap(leaf) for leaf, spec in pairs]

    def _tree(self, leaves: Row) -> Tree:
        return self._structure.unflatten(
            [
                spec.zeros() if leaf is None and spec and index not in self._optional else leaf
                for index, (leaf, spec) in enumerate(zip(self._placed(leaves), self._specs, strict=True))
            ]
        )

    def _in_order(self, weights: Weights) -> list[float | Tensor]:
        if isinstance(weights, Mapping):
            given = {str(name): weight for name, weight in weights.items()}
            known = {above for name in self for above in prefixes(name)}
            if unknown := [name for name in given if name not in known]:
                raise self._unknown(unknown[0])
            ordered = [next((given[above] for above in prefixes(name) if above in given), 1) for name in self]
        elif getattr(weights, "ndim", 1) == 1 and hasattr(weights, "__len__") and len(weights) == len(self):
            ordered = list(weights)
        else:
            raise UsageError(
                f"combine got {weights!r} for the rows {listing(self)}. "
                "Give one weight for each, in that order, or a dict by name."
            )
        return [self._checked(weight, name) for weight, name in zip(ordered, self, strict=True)]

    def _checked(self, weight: object, name: str) -> float | Tensor:
        if isinstance(weight, numbers.Real):
            return float(weight)
        if isinstance(weight, Tensor) and weight.ndim == 0 and not weight.is_complex():
            weight = local_of(weight)
            if self._device.type == "mps":  # It has no float64.
                weight = weight.float()
            return weight.to(self._device, non_blocking=weight.device.type == "cpu")
        raise UsageError(f"The weight of {name!r} is {weight!r}. Use a real number or a 0-d tensor.")

    def _unknown(self, name: str) -> UsageError:
        return UsageError(
            f"The Jacobian has no row {name!r}. It has {listing(self)}; a loss of weight 0 has no row."
            + did_you_mean(name, self)
        )

    def _table(self) -> Table:
        gram = self.gram().detach()
        lines = zip(self, gram.diagonal().sqrt().tolist(), _cosines(gram).tolist(), strict=True)
        rows = [[name, f"{norm:.4g}", *(f"{cosine:.3f}" for cosine in line)] for name, norm, line in lines]
        return Table("Jacobian: norms and cosines", ["loss", "norm", *self], rows)


def _cosines(gram: Tensor) -> Tensor:
    norms = torch.where(gram.diagonal() == 0, 1, gram.diagonal()).sqrt()
    return (gram / (norms[:, None] * norms)).clamp(-1, 1)


def _row_of(name: str, tree: Tree, structure: Structure) -> Row:
    """The tensors in `tree`, made dense, in the order of the leaves of `structure`."""
    leaves, own = flatten(tree)
    reject_hidden_tensors(leaves, own, f"the gradient of {name!r}")
    if own.paths != structure.paths:
        by_path = dict(zip(own.paths, leaves, strict=True))
        if odd := sorted(by_path.keys() ^ set(structure.paths)):
            raise UsageError(
                f"The gradient of {name!r} differs from the first in having or lacking {listing(odd)}. "
                "Give every tree the same paths, with None where a loss does not reach."
            )
        leaves = [by_path[path] for path in structure.paths]
    if torch.is_grad_enabled() and any(is_distributed(leaf) and leaf.requires_grad for leaf in leaves):
        raise UsageError(
            f"The gradient of {name!r} has distributed leaves that require grad, but no derivative passes "
            "through a distributed Jacobian. Detach them."
        )
    return [leaf.to_dense() if isinstance(leaf, Tensor) else None for leaf in leaves]


def _common_spec(rows: Mapping[str, Row], index: int, path: str) -> Spec | None:
    specs = {name: Spec.of(entry) for name, row in rows.items() if (entry := row[index]) is not None}
    if len({(spec.shape, spec.dtype, spec.device, spec.placement) for spec in specs.values()}) > 1:
        found = ", ".join(f"{spec} on {spec.device} for {name!r}" for name, spec in specs.items())
        raise UsageError(f"The gradients disagree on {path!r}: {found}. Take all for the same parameters.")
    return next((spec for name, spec in specs.items() if is_inexact(rows[name][index])), None)


def _as_node(jac: Jacobian) -> tuple[list[Tree], Any, tuple[str, ...]]:
    trees = [jac._structure.unflatten(jac._placed(row)) for row in jac._rows.values()]
    return trees, (jac.names, jac._structure, tuple(jac._specs), jac._optional), jac.names


def _from_node(metadata: Any, trees: Iterable[Tree]) -> Jacobian:
    names, structure, specs, optional = metadata
    rows = {name: flatten(tree)[0] for name, tree in zip(names, trees, strict=True)}
    return Jacobian(rows, structure, _with_placements(specs, list(rows.values())), optional)


def _with_placements(specs: Sequence[Spec | None], rows: Sequence[Row]) -> Sequence[Spec | None]:
    """`specs`, placed as `rows` are now, which `gs.distribute` or `gs.replicate` may have changed."""
    if not any(map(has_distributed, rows)):
        return [spec and spec._replace(placement=None) for spec in specs]
    entries = [next((x for x in column if x is not None), None) for column in zip(*rows, strict=True)]
    return [
        Spec.of(entry)._replace(dtype=spec.dtype) if spec and entry is not None else spec
        for spec, entry in zip(specs, entries, strict=True)
    ]


# So that `gs.all_finite`, `gs.all_mean` and the rest see its rows.
optree.register_pytree_node(Jacobian, _as_node, _from_node, namespace=NAMESPACE)  # type: ignore[arg-type]
