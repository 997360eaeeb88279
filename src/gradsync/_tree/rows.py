"""Cutting a batch along dimension 0."""

from typing import Any

from torch import Tensor

from gradsync._errors import UsageError
from gradsync._tree.leaves import name_leaf, reject_hidden_tensors
from gradsync._tree.objects import leaves_within
from gradsync._tree.structure import Tree, flatten

# A list with more items than this holds the samples of a data set, and not the fields of a batch.
_MOST_FIELDS = 32
# A piece may be an object that holds others. Their references may go on without end, as in a graph.
_OBJECT_DEPTH = 3


class Rows:
    """A batch as rows. Arrays and lists of strings are cut; every other leaf goes whole into each part."""

    def __init__(self, batch: Tree, otherwise: str) -> None:
        """`otherwise` says what to do with a batch that has no single number of rows."""
        if type(batch) is list and len(batch) > _MOST_FIELDS and not _is_strings(batch):
            raise UsageError(
                f"The batch is a list of {len(batch)} items, and a list is not cut: only the tensors in it "
                f"are. If the items are a batch's fields, pass a tuple. Otherwise: {otherwise}"
            )
        self._leaves, self._structure = flatten(batch, _is_strings)
        reject_hidden_tensors(self._leaves, self._structure, "the batch")
        first: dict[int, str] = {}  # For each number of rows, the first leaf that has it.
        for path, leaf in zip(self._structure.paths, self._leaves, strict=True):
            if _has_rows(leaf):
                first.setdefault(len(leaf), path)
        if len(first) != 1:
            found = ", ".join(f"{path!r} has {rows}" for rows, path in first.items())
            problem = f"leaves disagree on the number of rows: {found}" if first else "leaves have no rows"
            raise UsageError(f"The batch cannot be cut along dimension 0, since its {problem}. {otherwise}")
        [self.count] = first
        nodes, structure = flatten(batch, self._is_left_uncut)
        for path, node in zip(structure.paths, nodes, strict=True):
            if self._is_left_uncut(node):
                raise UsageError(
                    f"{name_leaf(path, 'the batch')} is a {type(node).__name__} with one item for each row, "
                    "but only tensors, arrays and strings are cut. Make it a tensor or a NumPy array, or a "
                    "tuple if every part should get all of it."
                )

    def part(self, index: int, parts: int) -> tuple[Tree, int]:
        """Part `index` of `parts`, and its number of rows."""
        rows = rows_of_part(self.count, index, parts)
        leaves = [leaf[rows] if _has_rows(leaf) else leaf for leaf in self._leaves]
        return self._structure.unflatten(leaves), rows.stop - rows.start

    def _is_left_uncut(self, node: Any) -> bool:
        """Whether `node` may be a column, such as labels, though it would go whole into each part."""
        if type(node) not in (list, range) or not 0 < len(node) == self.count:
            return False
        return not any(map(_has_rows, flatten(node, _is_strings)[0]))


def shared_rows(piece: Tree) -> int | None:
    """The first dimension that the arrays in `piece` share, or its lists of strings if it has no array."""
    leaves = flatten(piece, _is_strings)[0]
    arrays = [x for leaf in leaves for x in leaves_within(leaf, _OBJECT_DEPTH) if getattr(x, "ndim", 0)]
    # A nested tensor has a size, but no shape.
    sizes = {x.size(0) if isinstance(x, Tensor) else x.shape[0] for x in arrays}
    sizes = sizes or {len(leaf) for leaf in leaves if _is_strings(leaf)}
    return sizes.pop() if len(sizes) == 1 else None


def rows_of_part(count: int, index: int, parts: int) -> slice:
    """Which of `count` rows go to part `index` of `parts`. It cuts as `torch.tensor_split` does."""
    size, extra = divmod(count, parts)
    return slice(index * size + min(index, extra), (index + 1) * size + min(index + 1, extra))


def _is_strings(node: Any) -> bool:
    return type(node) in (list, tuple) and len(node) > 0 and all(isinstance(item, str) for item in node)


def _has_rows(leaf: Any) -> bool:
    return _is_strings(leaf) or len(getattr(leaf, "shape", ())) > 0
