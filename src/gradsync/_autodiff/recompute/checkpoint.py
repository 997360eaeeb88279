"""Trading memory for a second forward pass, in both engines.

Note on recomputation. The *first run* of a checkpointed function gives its outputs. A *recomputation* runs it
again in a backward pass, perhaps on another thread or on one rank alone, and must see what the first run saw:

    arguments and closure                   `Replay`
    parameters and state of modules         the snapshots in `surroundings`
    random numbers, autocast, attention     `Settings`
    results of collectives                  `CollectiveLog`, so a recomputation sends nothing

Under plain autograd, torch's own checkpoint keeps the first run's graph and recomputes only its saved
tensors. torch.func refuses that, so there the first run's graph is dropped and one `_Recompute` node takes
its place. `Capture` finds that node's inputs, and its backward records a new graph and walks it. The tokens
of `chain.py` are inputs and outputs of the node too, so every rank still crosses every collective.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import torch
import torch.utils.checkpoint
from torch import Tensor

from gradsync._autodiff.backward.cuts import grad_through_gates
from gradsync._autodiff.chain import CollectiveChain
from gradsync._autodiff.collective_log import CollectiveLog
from gradsync._autodiff.engines import Grads, record
from gradsync._autodiff.recompute.capture import Capture
from gradsync._autodiff.recompute.regions import begin_region, end_region
from gradsync._autodiff.recompute.replay import Replay
from gradsync._autodiff.recompute.settings import Settings
from gradsync._autodiff.recompute.side_chains import extending, open_chains, unlinked
from gradsync._autodiff.scope import active_scopes, within
from gradsync._autodiff.tags import Tags
from gradsync._autodiff.tracing import tracing
from gradsync._errors import UsageError
from gradsync._torch.autograd import torch_checkpoints, write_counts
from gradsync._torch.func import func_level, is_tracked, without_dead_wrappers
from gradsync._torch.functions import apply
from gradsync._torch.transforms import is_forward_mode
from gradsync._tree.structure import flatten

_T = TypeVar("_T")
Restore: TypeAlias = Callable[[], contextlib.AbstractContextManager[Any]]

surroundings: ContextVar[tuple[Callable[[], Restore], ...]] = ContextVar("surroundings", default=())
"""For each module call in progress, a function that takes a snapshot of its parameters and state."""


def checkpoint(fn: Callable[..., _T], *args: Any) -> _T:
    """Call `fn(*args)`, keep none of its activations, and compute them again in the backward pass.

    The second run sees the parameters, state, autocast mode, attention back end and random numbers of the
    first, and its collectives return what they did then. `fn` may be a submodule or a closure, and the call
    may stand in a module's `forward`. Under a `jvp` it is a plain call.

    Args:
        fn: Returns a tensor or a pytree.
        *args: Its arguments.

    Returns:
        What `fn` returns.

    Example:
        ```python
        def loss(w, x):
            return gs.checkpoint(lambda h: torch.tanh(w * h), x).sum()

        assert gs.grad(loss)(torch.tensor(0.0), torch.ones(3)) == 3
        ```
    """
    if tracing.is_active and torch.is_grad_enabled():
        begin_region()
        output = fn(*args)
        end_region()
        return output
    # A graph recomputes nothing under a loss's own torch.func transform, so its trial need not either.
    is_watched = tracing.is_trial and func_level() > max([0, *(scope.level for scope in active_scopes())])
    if tracing.is_active or is_watched or is_forward_mode() or not torch.is_grad_enabled():
        return fn(*args)
    tensors: list[Tensor] = []
    replay = Replay(fn, args, tensors)
    # A derivative that `fn` takes must stay on this thread, where the log can see its collectives.
    with torch.autograd.set_multithreading_enabled(False):
        result: _T = (_under_func if func_level() else _under_autograd)(replay, tensors, _Snapshot())
    return result


class _Snapshot:
    """All that a recomputation must see, other than its arguments. Make it just before the first run."""

    def __init__(self) -> None:
        self.scopes, self.log = active_scopes(), CollectiveLog()
        self._settings = Settings()
        self._modules = [take() for take in surroundings.get()]

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(within(self.scopes))
            stack.enter_context(self._settings.restored())
            stack.enter_context(self.log.replaying())
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            for restore in self._modules:
                stack.enter_context(restore())
            yield


def _under_autograd(replay: Replay, tensors: list[Tensor], snapshot: _Snapshot) -> Any:
    def run(*saved: Tensor) -> Any:
        context = snapshot.restored() if replay.has_run else snapshot.log.running()
        links = unlinked(snapshot.scopes) if replay.has_run else contextlib.nullcontext()
        fn, args = replay.next(saved)
        with torch_checkpoints(refusal), context, links:
            return fn(*args)

    with torch_checkpoints(None) as refusal:
        return torch.utils.checkpoint.checkpoint(run, *tensors, use_reentrant=False, preserve_rng_state=False)


def _under_func(replay: Replay, tensors: list[Tensor], snapshot: _Snapshot) -> Any:
    """Run `fn`, drop its graph, and attach a `_Recompute` node to its outputs."""
    writes = write_counts(tensors)
    marks = [(tags := scope.state(Tags), len(tags.gates)) for scope in snapshot.scopes]
    tokens = {chain: chain.token for chain in open_chains(snapshot.scopes)}
    capture = Capture()
    with snapshot.log.running():
        leaves, structure = flatten(capture.run(*replay.next(tensors)))
    chains = [chain for chain, token in tokens.items() if chain.token is not token]
    places = [index for index, leaf in enumerate(leaves) if isinstance(leaf, Tensor) and is_tracked(leaf)]
    outputs = [*(leaves[index] for index in places), *_last_tokens(chains)]
    capture.check(outputs)
    for tags, mark in marks:  # These gates go with the graph.
        tags.hide_gates(mark)
    if not outputs:
        return structure.unflatten(leaves)

    first_tokens = [tokens[chain] for chain in chains]
    again = _Recomputation(replay, tensors, writes, snapshot, capture.originals, places, first_tokens)
    attached = apply(_Recompute, again, *(output.detach() for output in outputs), *capture.originals)
    for index, output in zip(places, attached, strict=False):
        leaves[index] = output
    for chain, token in zip(chains, attached[len(places) :], strict=True):
        chain.token = token
    return structure.unflatten(leaves)


def _last_tokens(chains: Sequence[CollectiveChain]) -> list[Tensor]:
    return [without_dead_wrappers(chain.token) for chain in chains if chain.token is not None]


@dataclass(frozen=True)
class _Recomputation:
    """Computes a `_Recompute` node's outputs again: the tracked leaves of the result, then the tokens."""

    replay: Replay
    tensors: list[Tensor]
    writes: list[int]
    snapshot: _Snapshot
    originals: list[Tensor]
    """The node's inputs. Keeping them alive keeps their ids, by which `Capture` knows them, their own."""
    places: list[int]
    """The positions of the tracked leaves in the function's result."""
    first_tokens: list[Tensor | None]
    """The token with which the first run began each chain that it extended."""

    @property
    def outputs(self) -> int:
        return len(self.places) + len(self.first_tokens)

    def run(self, stand_ins: list[Tensor]) -> list[Tensor]:
        if write_counts(self.tensors) != self.writes:
            raise UsageError(
                "A tensor that gs.checkpoint was given, or that its function closes over, has been modified "
                "by an inplace operation. Write `x = x + y` for `x += y`, or work on a clone."
            )
        capture = Capture(self.originals, stand_ins)
        chains = [CollectiveChain(token=token) for token in self.first_tokens]
        with self.snapshot.restored(), extending(chains):
            leaves, _ = flatten(capture.run(*self.replay.next(self.tensors)))
        capture.check_all_used()
        return [*(leaves[index] for index in self.places), *_last_tokens(chains)]


class _Recompute(torch.autograd.Function):
    """Takes the finished outputs and then the inputs, and passes on the first as if made from the second."""

    generate_vmap_rule = True

    @staticmethod
    def forward(again: _Recomputation, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(output.clone() for output in tensors[: again.outputs])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.again = inputs[0]
        ctx.save_for_backward(*inputs[1 + ctx.again.outputs :])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        again, keep = ctx.again, torch.is_grad_enabled()
        saved = [without_dead_wrappers(x) for x in ctx.saved_tensors]
        found: Grads = [None] * len(saved)
        # The peers wait for this rank in each collective, even if it has no gradient of its own.
        if again.first_tokens or any(grad is not None for grad in grads):
            # With `keep`, a later pass walks the recomputed graph, and must cross its collectives too.
            with contextlib.nullcontext() if keep else unlinked(again.snapshot.scopes):
                inputs, outputs = record(lambda xs: (xs, again.run(xs)), saved, "func", keep)
            count = len(again.places)
            seeds = [*grads[:count], *map(torch.ones_like, outputs[count:])]
            pairs = [(y, g) for y, g in zip(outputs, seeds, strict=True) if g is not None and y.requires_grad]
            with within(again.snapshot.scopes):
                found = grad_through_gates(
                    [y for y, _ in pairs], [g for _, g in pairs], inputs, retain=False, create_graph=keep
                )
        return *[None] * (1 + again.outputs), *found
