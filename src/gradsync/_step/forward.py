"""The forward pass of one piece, run eagerly."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gradsync._autodiff.chain import CollectiveChain
from gradsync._autodiff.forward.fallback import run_forward
from gradsync._autodiff.forward.run import ForwardRun, Task
from gradsync._autodiff.generators import keeping_generators
from gradsync._autodiff.module_calls import ModuleCalls
from gradsync._autodiff.refusals import advising
from gradsync._autodiff.release import release
from gradsync._autodiff.scope import Scope, active_scopes
from gradsync._autodiff.tags import Tags
from gradsync._binding.handout import handed_out
from gradsync._blocks.deferred import with_values
from gradsync._guard.channels import alone
from gradsync._step.arguments.call import Call, Piece, split_result
from gradsync._step.arguments.modules import keeping_buffers
from gradsync._step.losses.parse import Losses, parse
from gradsync._step.state.applied import Applied, applied_modules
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
    applied: Sequence[Applied] = ()
    has_blocks: bool = False
    """Whether a distributed module was gathered a block at a time."""
    can_pause: bool = True
    """Whether the ranks can add up their counts between its forward pass and its backward passes."""
    totals: Mapping[str, Scalar] | None = None
    """The global counts, if a compiled graph has paused for them."""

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
        if call.modules:
            call.modules.enter(active_scopes()[-1], call.originals, inputs)
        with named_range("forward", call.options.call):
            losses, new_state, aux = split_result(call.fn(*args, **kwargs), call.options)
        call.modules.read_buffers()
        if call.blocks is not None:
            losses, new_state, aux = with_values((losses, new_state, aux))
        return parse(losses, piece.weight), new_state, aux

    if not call.options.differentiates:
        with advising(is_evaluating=True), Scope(piece.number) as scope, torch.no_grad():
            scope.level = func_level()
            losses, _, aux = call_fn([])
            tags, applied = scope.state(Tags).produced, applied_modules(scope.state(ModuleCalls), [])
        if call.modules.is_distributed:
            call.modules.check_stand_ins((), call.channel)
        yield Forward(losses.map(_released), None, release(aux), tags, applied=applied)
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
        own=frozenset() if call.modules.is_substituted else call.owned,
        module_parameters=call.modules.parameters
        if call.modules and not call.modules.is_substituted
        else None,
        handed_out=handed_out,
        stopped=call.loss_options.stopped,
        piece=piece.number,
        fn=call.fn,
        batch=functools.partial(call.batch, piece),
        is_scaled=isinstance(call.scale, Tensor) or call.scale != 1,
        is_first=call.cache.last_shape is None,
    )
    before = call.user_collectives()
    run = run_forward(task, call.cache.history)
    with run.differentiating():
        losses, new_state, aux = run.result
        scope = run.scope
        if call.modules.is_distributed:
            call.modules.check_stand_ins(run.leaves(), call.channel)
        if scope.level > 0:
            call.modules.store_buffers()
        yield Forward(
            losses.map(without_dead_wrappers if run.is_differentiated else _released),
            map_tensors(without_dead_wrappers, new_state) if run.is_differentiated else release(new_state),
            release(aux),
            scope.state(Tags).produced,
            scope.state(CollectiveChain).has_collectives,
            call.user_collectives() != before,
            run,
            applied=applied_modules(scope.state(ModuleCalls), run.inputs),
            has_blocks=call.blocks is not None,
        )


@contextlib.contextmanager
def dry_run(call: Call, piece: Piece, state: Tree, keep_collectives: bool = False) -> Iterator[Forward]:
    """An extra eager run, on this rank alone, that leaves the batch, tensors and generators as they were."""
    with (
        alone(keep_collectives),
        keeping_generators(call.params.device or default_device()),
        keeping_buffers(call.modules),
        undoing_writes(),
        run_eagerly(*call.with_copies(piece), state) as forward,
    ):
        call.loss_options.check(forward.losses.kinds)
        yield forward


def _released(x: Tensor) -> Scalar:
    return on_host(without_dead_wrappers(x).detach())
