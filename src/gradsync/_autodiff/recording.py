"""Running a loss function under an engine, and checking the graph that it recorded."""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge
from torch.nn.attention import SDPBackend, sdpa_kernel

from gradsync._autodiff.audit import audit, check_unwritten, strict_checkpoints
from gradsync._autodiff.chain import CollectiveChain
from gradsync._autodiff.engines import advising, is_autocasting, record
from gradsync._autodiff.reentry import refusing_reentry
from gradsync._autodiff.scope import Scope, is_differentiated
from gradsync._autodiff.tags import Tags
from gradsync._recent import keep_recent
from gradsync._torch.autograd import next_node_number, write_counts
from gradsync._torch.func import func_level, without_dead_wrappers
from gradsync._tree.signature import Signature

_T = TypeVar("_T")


class EngineHistory:
    """What earlier calls have shown about one function. It is cached with that function's plans."""

    def __init__(self, engine: str) -> None:
        self.engine = "func" if engine == "auto" else engine
        """The engine that the next call starts with."""
        self.reason = ""
        """Why `engine="auto"` left torch.func, as `step.explain` shows it."""
        self.passed: dict[Hashable, None] = {}
        """The graphs that have passed the checks, known by their size and their losses."""


class Recording(NamedTuple):
    """A recorded forward pass, ready for its backward passes."""

    result: Any
    scope: Scope
    inputs: list[Tensor]
    """The tracked stand-ins that the function was given."""
    extra_targets: Sequence[GradientEdge]
    """Extra targets for every pass, which force custom Functions to run so that they can be checked."""
    is_differentiated: bool
    """Whether an enclosing transform may differentiate the results."""
    create_graph: bool


@contextlib.contextmanager
def recording(
    run: Callable[[list[Tensor]], _T],
    losses_of: Callable[[_T], Mapping[str, Tensor]],
    inputs: Sequence[Tensor],
    params: Signature,
    history: EngineHistory,
    stopped: frozenset[str],
    piece: int | None,
    must_audit: bool,
) -> Iterator[Recording]:
    """Call `run` on tracked stand-ins for `inputs`. The backward passes belong inside the `with` block.

    `losses_of` picks from its result the losses that will be differentiated, and `stopped` has the tags that
    some loss stops. With `must_audit`, a graph that has passed before is audited again.
    """
    keep = is_differentiated()
    create_graph = keep and torch.is_grad_enabled()
    is_first = history.engine == "autograd" and not history.passed
    scope = Scope(piece)
    scope.state(Tags).stopped = stopped
    chain = scope.state(CollectiveChain)

    def forward(tracked: list[Tensor]) -> tuple[list[Tensor], _T]:
        chain.anchor = chain.token = tracked.pop()
        scope.level = func_level()
        with sdpa_kernel(SDPBackend.MATH) if create_graph else contextlib.nullcontext():
            result = run(tracked)
        chain.token = without_dead_wrappers(chain.token)
        return tracked, result

    with advising(), scope:
        device = inputs[0].device
        if is_autocasting(device.type):  # Its cache would keep every step's stand-ins, and their casts.
            scope.exits.callback(torch.clear_autocast_cache)
        writes = write_counts(inputs)
        with strict_checkpoints() if is_first else contextlib.nullcontext():
            engine: Any = history.engine
            tracked, result = record(forward, [*inputs, torch.zeros((), device=device)], engine, keep)
        nodes = next_node_number() - scope.first_node
        check_unwritten(inputs, writes, params)
        losses = losses_of(result)
        graph, values = (nodes, *losses), list(losses.values())
        is_new = not keep and graph not in history.passed
        if not keep and (is_new or must_audit or scope.level):  # Under torch.func an audit is free.
            audit(scope, values, tracked, params)
        guard = refusing_reentry(graph, scope, values, tracked, params) if is_new else None
        with guard or contextlib.nullcontext(()) as extra_targets:
            yield Recording(result, scope, tracked, extra_targets, keep, create_graph)
        if is_new:
            keep_recent(history.passed, graph, None, 64)


@contextlib.contextmanager
def evaluating(piece: int | None) -> Iterator[Scope]:
    """Enclose a call of a function of which no gradient is taken."""
    with advising(), Scope(piece) as scope, torch.no_grad():
        scope.level = func_level()
        yield scope
