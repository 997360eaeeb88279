"""A batch that is fed to the loss piece by piece."""

from collections.abc import Collection, Iterable, Iterator, Mapping

from torch import Tensor

from gradsync._errors import UsageError
from gradsync._tree.rows import Rows, shared_rows
from gradsync._tree.structure import Tree


class Microbatches:
    """An argument that a transform feeds to `fn` one piece at a time, for one gradient and one all-reduce.

    A plain loss is a mean over the rows of all pieces of all ranks, where a piece's rows are the first
    dimension that its tensors share. Pieces with none count equally. To weigh by tokens, return a `gs.Mean`.
    Ranks may have different numbers of pieces, or none. Several such arguments are stepped through together.

    Args:
        pieces: Any iterable. It is read lazily, so memory does not grow with its length.

    Example:
        ```python
        step = gs.value_and_grad(lambda w, x: (w * x).mean())
        value, grad = step(torch.tensor(1.0), gs.Microbatches.split(torch.arange(5.0), 2))
        assert value == grad == 2
        ```
    """

    def __init__(self, pieces: Iterable[Tree]) -> None:
        if isinstance(pieces, Tensor | Mapping) or not hasattr(pieces, "__iter__"):
            raise UsageError(
                f"gs.Microbatches takes an iterable of pieces, but got a {type(pieces).__name__}. "
                "To cut one batch into pieces, use `gs.Microbatches.split(batch, n)`."
            )
        self._pieces = pieces
        self._rows: list[int] | None = None
        self._is_spent = False

    @classmethod
    def split(cls, batch: Tree, n: int) -> "Microbatches":
        """Cut a pytree into `n` pieces along dimension 0, dropping empty ones.

        Every tensor in the tree is cut, so a list with a tensor for each image needs pieces made by hand.
        """
        if not isinstance(n, int) or n < 1:
            raise UsageError(f"gs.Microbatches.split got n={n!r}. Give the number of pieces, 1 or more.")
        rows = Rows(batch, "Cut it yourself, and pass `gs.Microbatches([piece, ...])`.")
        parts = [rows.part(index, n) for index in range(min(n, rows.count))]
        result = cls([piece for piece, _ in parts])
        result._rows = [count for _, count in parts]
        return result

    def __iter__(self) -> Iterator[Tree]:
        if self._is_spent:
            raise UsageError(
                "This gs.Microbatches wraps an iterator that an earlier call used up. "
                "Make a new one for each step, or wrap a list."
            )
        self._is_spent = isinstance(self._pieces, Iterator)
        return iter(self._pieces)


def rows_of(arguments: Collection[Microbatches], number: int, pieces: Tree) -> int | None:
    """The rows of piece `number`: what `split` gave it, or else what the arguments' `pieces` share."""
    cut = next((batches._rows for batches in arguments if batches._rows is not None), None)
    return shared_rows(pieces) if cut is None else cut[number]


def source_of(batches: Microbatches) -> Iterable[Tree]:
    """The iterable that `batches` wraps."""
    return batches._pieces
