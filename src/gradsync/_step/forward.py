"""The forward pass of one piece, run eagerly."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gradsync._autodiff.chain import CollectiveChain
from gradsync._autodiff.forward.fallback import run_forward
from gradsync._autodiff.forward.run import ForwardRun, Task
from gradsync._autodiff.generators import keeping_generators
from gradsync._autodiff.refusals import advising
from gradsync._autodiff.release import release
from gradsync._autodiff.scope import Scope
from gradsync._autodiff.tags import Tags
from gradsync._guard.channels import alone
from gradsync._step.arguments.call import Call, Piece, split_result
from gradsync._step.losses.parse import Losses, parse
from gradsync._torch.autograd import write_counts
from gradsync._torch.func import func_level, without_dead_wrappers
from gradsync._torch.profiler import named_range
from gradsync._torch.writes import undoing_writes
from gradsync._transport.world import default_device
from gradsync._tree.scalars import Scalar, on_host
from gradsync._tree.structure import Tree, map_tensors


class Forward(NamedTuple):
    """What `fn` gave for one piece. Its tensors have a graph only if an enclosing transform needs that."""

    losses: Losses
    state: Tree
    aux: Tree
    tags: set[str]
    """The tags that `fn` produced."""
    has_own_collectives: bool = False
    """Whether its backward passes cross a collective of gradsync's."""
    has_user_collectives: bool = False
    """Whether `fn` called `torch.distributed` itself, which may be differentiable too."""
    run: ForwardRun | None = None
    """The eager run, which has the graph."""
    gradients: Mapping[tuple[str, str], Mapping[int, Tensor]] = {}
    """What a compiled graph has already computed instead, by row and kind."""

    @property
    def has_any_collectives(self) -> bool:
        return self.has_own_collectives or self.has_user_collectives

    @property
    def is_compiled(self) -> bool:
        return self.run is None


@contextlib.contextmanager
def run_eagerly(call: Call, piece: Piece, state: Tree) -> Iterator[Forward]:
    """Run `fn` on one piece. The backward passes belong inside the `with` block."""

    def call_fn(inputs: Sequence[Tensor]) -> tuple[Losses, Tree, Tree]:
        args, kwargs = call.arguments(inputs, state, piece)
        with named_range("forward", call.options.call):
            losses, new_state, aux = split_result(call.fn(*args, **kwargs), call.options)
        return parse(losses, piece.weight), new_state, aux

    if not call.options.differentiates:
        with advising(is_evaluating=True), Scope(piece.number) as scope, torch.no_grad():
            scope.level = func_level()
            losses, _, aux = call_fn([])
            tags = scope.state(Tags).produced
        yield Forward(losses.map(_released), None, release(aux), tags)
        return

    def trained(result: tuple[Losses, Tree, Tree]) -> dict[str, Tensor]:
        """The losses that will be differentiated. CPU counts can be read only now, outside torch.func."""
        losses = result[0]
        counts = losses._replace(values={}).map(_released)  # Only the counts need to be read here.
        return {
            name: x
            for name, x in losses.values.items()
            if isinstance(x, Tensor)
            and not (call.loss_options.is_metric(name) or counts.counts_nothing(losses.kinds[name]))
        }

    task = Task(
        call_fn,
        trained,
        call.inputs,
        write_counts(call.inputs),
        call.params,
        stopped=call.loss_options.stopped,
        piece=piece.number,
        fn=call.fn,
        batch=call.batch(piece),
        state=state,
        is_scaled=isinstance(call.scale, Tensor) or call.scale != 1,
        must_audit=call.is_first,
    )
    before = call.user_collectives()
    run = run_forward(task, call.cache.history)
    with run.differentiating():
        losses, new_state, aux = run.result
        scope = run.scope
        yield Forward(
            losses.map(without_dead_wrappers if run.is_differentiated else _released),
            map_tensors(without_dead_wrappers, new_state) if run.is_differentiated else release(new_state),
            release(aux),
            scope.state(Tags).produced,
            scope.state(CollectiveChain).has_collectives,
            call.user_collectives() != before,
            run,
        )


@contextlib.contextmanager
def dry_run(call: Call, piece: Piece, state: Tree, keep_collectives: bool = False) -> Iterator[Forward]:
    """An extra eager run, on this rank alone, that leaves the batch, tensors and generators as they were."""
    with (
        alone(keep_collectives),
        keeping_generators(call.params.device or default_device()),
        undoing_writes(),
        run_eagerly(*call.with_copies(piece), state) as forward,
    ):
        call.loss_options.check(forward.losses.kinds)
        yield forward


def _released(x: Tensor) -> Scalar:
    return on_host(without_dead_wrappers(x).detach())
