"""The arguments of one call of a transform, and the parts of `fn`'s result."""

import copy
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from gradsync._errors import UsageError
from gradsync._step.options import Options
from gradsync._tree.objects import spare_copy
from gradsync._tree.signature import signature_of
from gradsync._tree.structure import Tree, flatten, map_tensors
from gradsync._values.microbatches import Microbatches, rows_of

_END = object()


class Piece(NamedTuple):
    """One micro-batch: the value of each `Microbatches` argument, by position or keyword."""

    arguments: dict[int | str, Tree]
    weight: int


class Call:
    """The parameters, state and micro-batches among a call's arguments."""

    def __init__(self, options: Options, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._options, self._args, self._kwargs = options, args, kwargs
        self._is_single = isinstance(options.argnums, int)
        self.positions = _positions(options, len(args))
        everything = itertools.chain(enumerate(args), kwargs.items())
        self._batches: dict[Any, Microbatches] = {k: v for k, v in everything if isinstance(v, Microbatches)}
        if self._batches.keys() & set(self.positions):
            raise UsageError(
                "argnums points to a gs.Microbatches, which has no single gradient. For gradients of "
                "activations, loop over the pieces with `sync=False`."
            )
        chosen = tuple(args[position] for position in self.positions)
        self._leaves, self.structure = flatten(chosen[0] if self._is_single else chosen)
        self.params = signature_of(self._leaves, self.structure, "the parameters")
        self.inputs: list[Tensor] = [self._leaves[index] for index in self.params.inexact]
        if options.differentiates and not self.inputs:
            raise UsageError(
                f"Argument {options.argnums} has no floating or complex tensor to differentiate. Pass the "
                "parameters there, or point `argnums` to them."
            )
        self.state: Tree = args[1] if options.has_state else None
        self.in_pieces = bool(self._batches)
        self.rows = next((rows for b in self._batches.values() if (rows := rows_of(b)) is not None), None)

    def pieces(self) -> Iterator[Piece]:
        if not self._batches:
            yield Piece({}, 1)
            return
        for index, values in enumerate(itertools.zip_longest(*self._batches.values(), fillvalue=_END)):
            if any(value is _END for value in values):
                raise UsageError(
                    f"One gs.Microbatches argument ended after {index} pieces, and another went on. "
                    "Put their data in one: `gs.Microbatches.split((x, y), n)`."
                )
            yield Piece(dict(zip(self._batches, values, strict=True)), self.rows[index] if self.rows else 1)

    def arguments(
        self, inputs: Sequence[Tensor], state: Tree, piece: Piece
    ) -> tuple[list[Any], dict[str, Any]]:
        """What to call `fn` with."""
        args, kwargs = list(self._args), dict(self._kwargs)
        if self._options.has_state:  # fn may update it in place; the old one must still show what changed.
            state = map_tensors(Tensor.clone, state)
        chosen = self.structure.unflatten(self.scatter(inputs, self._leaves))
        given = dict(zip(self.positions, [chosen] if self._is_single else chosen, strict=True))
        for key, value in (given | piece.arguments | ({1: state} if self._options.has_state else {})).items():
            if isinstance(key, str):
                kwargs[key] = value
            else:
                args[key] = value
        return args, kwargs

    def rehearsal(self, piece: Piece) -> tuple["Call", Piece]:
        """This call and piece, for an extra run of `fn` that must leave no trace on the arguments."""
        spare = copy.copy(self)
        spare._args = tuple(x if n in self.positions else spare_copy(x) for n, x in enumerate(self._args))
        spare._kwargs = spare_copy(self._kwargs)
        return spare, piece._replace(arguments=spare_copy(piece.arguments))

    def scatter(self, values: Sequence[Any], others: Sequence[Any] | None = None) -> list[Any]:
        """A list with all the leaves, from one with a value for each input."""
        leaves = [None] * len(self._leaves) if others is None else list(others)
        for index, value in zip(self.params.inexact, values, strict=True):
            leaves[index] = value
        return leaves


def _positions(options: Options, count: int) -> list[int]:
    given = [options.argnums] if isinstance(options.argnums, int) else options.argnums
    if not all(-count <= position < count for position in given):
        raise UsageError(
            f"argnums is {options.argnums!r}, but the call has {count} positional arguments. Pass the "
            "parameters by position, and give their position, or a tuple of positions."
        )
    positions = [position % count for position in given]
    if len(set(positions)) < len(positions):
        raise UsageError(f"argnums is {options.argnums!r}, which names an argument twice. Name each once.")
    if options.has_state and (count < 2 or 1 in positions):
        raise UsageError(
            "With has_state=True, argument 1 is the state and is not differentiated. "
            "Call `step(params, state, ...)`."
        )
    return positions


def split_result(result: Any, has_state: bool, has_aux: bool) -> tuple[Tree, Tree, Tree]:
    """The losses, the new state and the aux in what `fn` returned."""
    parts = ["losses", *["new_state"] * has_state, *["aux"] * has_aux]
    if len(parts) == 1:
        return result, None, None
    if not isinstance(result, tuple | list) or len(result) != len(parts):
        flags = " and ".join(["has_state=True"] * has_state + ["has_aux=True"] * has_aux)
        size = f" of {len(result)}" if isinstance(result, tuple | list) else ""
        raise UsageError(
            f"With {flags}, fn must return `({', '.join(parts)})`, "
            f"but it returned a {type(result).__name__}{size}."
        )
    return result[0], result[1] if has_state else None, result[-1] if has_aux else None
