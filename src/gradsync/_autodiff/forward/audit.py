"""Finding the graphs whose gradient would be incomplete with no error from torch."""

import contextlib
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence

from torch import Tensor

from gradsync._autodiff.graph import Graph
from gradsync._autodiff.module_calls import ModuleCalls
from gradsync._autodiff.refusals import REENTRANT
from gradsync._errors import UsageError, listing
from gradsync._torch.autograd import write_counts
from gradsync._torch.func import unwrapped
from gradsync._tree.distributed import addresses


@contextlib.contextmanager
def strict_checkpoints() -> Iterator[None]:
    """Make an error of the reentrant checkpoint that records no graph; torch only warns."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "None of the inputs have requires_grad=True")
        yield


def check_differentiable(graph: Graph, allows_reentry: bool) -> None:
    """Raise if a backward pass could not get through `graph`."""
    if graph.has_reentrant_checkpoint and not allows_reentry:
        raise UsageError(REENTRANT)
    if graph.has_error_node:
        raise UsageError(
            "A loss depends on the gradient of an autograd.Function that is marked once_differentiable, so "
            "its second derivative would be left out. Write that function with differentiable operations."
        )


def check_direct_use(
    outsiders: Sequence[Tensor],
    calls: ModuleCalls,
    stand_ins: Mapping[str, Tensor],
    losses: Sequence[Tensor],
    handed_out: Iterable[tuple[str, Tensor]],
) -> None:
    """Raise if one of `outsiders`, the graph's other leaves, is a parameter for which an input stands.

    That is so if `apply` replaced it, if an input shares its memory, or if an input has its name and shape
    and the losses never use that input.
    """
    used = set(map(id, outsiders))
    names = {name for name, original in calls.replaced() if id(original) in used}
    places = {(at, leaf.shape) for at, leaf in zip(addresses(outsiders), outsiders, strict=True) if at}
    given = zip(stand_ins.items(), addresses(unwrapped(stand_ins.values())), strict=True)
    names |= {path for (path, x), at in given if (at, x.shape) in places}
    shapes = {name: x.shape for name, x in handed_out if id(x) in used}
    alike = {
        path: x
        for path, x in (stand_ins.items() if shapes else ())
        if any(shapes.get(path.split(".", n)[-1]) == x.shape for n in range(path.count(".") + 1))
    }
    reached = set(map(id, Graph(losses, 0).leaves())) if alike else set()
    names |= {path for path, x in alike.items() if id(x) not in reached}
    if names:
        raise UsageError(
            f"The loss uses {listing(sorted(names))} directly from the module, not from its `params` "
            "argument, so that part of the gradient would be lost. Call the module through "
            "`apply(params, ...)` or `apply.call(params, lambda m: m.head(x))`, or pass the module itself as "
            "the parameters. If no gradient is wanted there, use `torch.no_grad()`."
        )


def check_unwritten(inputs: Sequence[Tensor], counts: list[int], names: Sequence[str]) -> None:
    """Raise if an input has been written in place since it had these write counts."""
    now = write_counts(inputs)
    if now != counts:
        name = next(name for name, a, b in zip(names, now, counts, strict=True) if a != b)
        raise UsageError(
            f"fn changed {name} in place, as an Embedding with max_norm does, but a tree is a value. Compute "
            "a changed copy in fn, or change the parameters after the optimizer's step."
        )
