"""The arguments of one call of a transform, and the parts of `fn`'s result."""

import copy
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from gradsync._autodiff.scope import is_differentiated
from gradsync._binding.handout import differentiated
from gradsync._blocks.gatherer import Gatherer
from gradsync._collectives.data import refuse_padding
from gradsync._collectives.shards import check_shards_within, gather_tree, holds_distributed
from gradsync._errors import UsageError
from gradsync._guard.channel import Channel
from gradsync._guard.channels import channel_of
from gradsync._recent import keep_recent
from gradsync._step.arguments.distributed import gather_modules
from gradsync._step.arguments.local import local_leaves
from gradsync._step.arguments.loss_options import LossOptions
from gradsync._step.arguments.modules import CallModules, modules_in
from gradsync._step.arguments.options import Options, StepConfig
from gradsync._step.losses.parse import Kinds
from gradsync._step.planning.cache import cache_of
from gradsync._step.planning.plan import Plan, make_plan
from gradsync._step.state.replicated import Replicated
from gradsync._step.state.transfer import StateLayout
from gradsync._torch.clones import clone_each
from gradsync._transport.world import default_device
from gradsync._tree.distributed import sharding_of
from gradsync._tree.modules import Parameters, flatten_parameters
from gradsync._tree.objects import copy_batch
from gradsync._tree.scalars import Scalar, on_host
from gradsync._tree.signature import Signature, signature_of
from gradsync._tree.structure import Tree, flatten
from gradsync._values.microbatches import Microbatches, rows_of, source_of
from gradsync._wire.buffer_layout import WireOptions

Arguments: TypeAlias = dict[int | str, Any]
"""Some of a call's arguments, by position or keyword."""
_END = object()
_NO_WIRE = WireOptions("", torch.device("cpu"), ranks=1)
_MANY_RANKS = 128


class Piece(NamedTuple):
    """One micro-batch, or the whole batch."""

    arguments: Arguments
    """The value of each `Microbatches` argument."""
    rows: int | None
    """`None` for the whole batch, and for a piece whose tensors share no first dimension."""
    number: int | None
    """`None` for the whole batch."""
    is_last: bool
    """Whether it is known to be the last."""

    @property
    def weight(self) -> int:
        """What it counts for in a plain loss."""
        return 1 if self.rows is None else self.rows


WHOLE_BATCH = Piece({}, None, None, True)


class Call:
    """The parameters, state and micro-batches among a call's arguments.

    The *inputs* are the floating and complex leaves of the parameters, sorted by path, and gathered if they
    are distributed. A module among the parameters stands for its trainable parameters.
    """

    blocks: Gatherer | None = None
    """What gathers the blocks of the distributed modules, if they go a block at a time."""
    unbuffered: frozenset[int] = frozenset()
    """The inputs whose gradients stay out of the buffer: those of blocks, and the local ones."""

    def __init__(
        self,
        config: StepConfig,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        channel: Channel | None = None,
        is_first: bool = True,
        by_block: bool = False,
    ) -> None:
        """With `by_block` the caller can run distributed modules a block at a time, in `blocks.running`."""
        self.fn, self.options, self.loss_options = config
        if self.options.differentiates and torch.is_inference_mode_enabled():
            raise UsageError(
                f"{self.options.call} cannot run under torch.inference_mode(). Use `gs.evaluate` there."
            )
        self.channel = channel
        self._positions = _positions(self.options.argnums, self.options.has_state, len(args))
        self._positional_count, self._given = len(args), _by_key(args, kwargs)
        self.batches = {key: x for key, x in self._given.items() if isinstance(x, Microbatches)}
        if not self.batches.keys().isdisjoint(self._positions):
            raise UsageError(
                "argnums points to a gs.Microbatches, which has no single gradient. For gradients of "
                "activations, loop over the pieces with `sync=False`."
            )
        if not self.options.differentiates:
            for batches in self.batches.values():
                refuse_padding(source_of(batches))

        self._tree, others = self._parameters(), self._without(self._positions)
        self.structure = self._tree.structure
        self.modules = CallModules(
            [*self._tree.modules, *modules_in(others)],
            needs_substitution=self.options.engine == "func" or is_differentiated(),
        )
        if is_first:
            self.modules.check()
        for passed in self._tree.modules:
            differentiated.add(passed.module)
        self.params = signature_of(self._tree.leaves, self.structure, "the parameters")
        self.originals: list[Tensor] = [self._tree.leaves[index] for index in self.params.inexact]
        """The inputs as they were given."""
        self.inputs = self.originals
        is_distributed = self.params.is_distributed or self.modules.is_distributed
        if is_distributed or self.options.local_globs or holds_distributed([*others.values()]):
            self._gather(by_block)
        self.owned = _among_inputs(self.params, self._tree.owned)
        """The inputs that are modules' parameters."""
        if self.options.differentiates and not self.inputs:
            raise UsageError(
                f"Argument {self.options.argnums} has no floating or complex tensor to differentiate. Pass "
                "the parameters there, or point `argnums` to them."
            )
        self.state: Tree = self._given[1] if self.options.has_state else None
        self.bound = self.loss_options.bound_to(self.params)
        self.cache = cache_of(config, self.bound, bool(self.modules), self.owned)
        self.dtype = self.cache.dtype
        self.scale = self.as_scalar(self.options.scale)
        unused = self.options.unused
        self.optional = self.owned if unused is None else range(len(self.inputs) if unused == "none" else 0)
        """The inputs whose gradient is `None` if no rank used them. The others then get zeros."""
        self.replicated = Replicated(
            self.state, self.options.has_state, self.modules, self.originals, self.options.state_rules
        )

    def _gather(self, by_block: bool) -> None:
        """Make the distributed leaves of all arguments whole, but for the local ones and those of blocks."""
        options, local = self.options, set[int]()
        if options.local_globs:
            trees = [self._tree.structure.unflatten(self._tree.leaves), *self._given.values()]
            has_peers = options.sync and channel_of(options.group).size > 1
            local = local_leaves(options.local_globs, trees, self.modules.passed, has_peers)
        if holds_distributed(list(self._given.values())):
            self._given = gather_tree(self._given, options.call, kept=local)
            self._tree = self._parameters()
        if self.modules.is_distributed:
            self.blocks = gather_modules(self.modules, self.originals, self.params, local, options, by_block)
        leaves = [self.modules.whole.get(id(x), x) for x in self._tree.leaves]
        self.inputs = [leaves[index] for index in self.params.inexact]
        if options.sync:
            specs = enumerate(zip(self.originals, self.params.input_specs, strict=True))
            own = [index for index, (x, spec) in specs if id(x) in local and sharding_of(spec.placement)]
            self.unbuffered = frozenset([*own, *(self.blocks.units.unit_of if self.blocks else ())])
        else:  # This rank's own gradient is whole.
            self.params = signature_of(leaves, self.structure, "the parameters")

    def as_scalar(self, scalar: Scalar) -> Scalar:
        """A 0-d CPU tensor as a Python number, and any other in the dtype of the losses' values."""
        scalar = on_host(scalar)
        return scalar.to(self.dtype) if isinstance(scalar, Tensor) else scalar

    def as_scalars(self, counts: Mapping[str, Scalar]) -> dict[str, Scalar]:
        return {kind: self.as_scalar(count) for kind, count in counts.items()}

    def seed(self, name: str) -> Scalar:
        """What the backward pass starts from at the mean of the loss called `name`."""
        return self.as_scalar(self.loss_options.weight(name)) * self.scale

    def plan(self, kinds: Kinds, state: StateLayout | None = None, wire: WireOptions | None = None) -> Plan:
        """The plan for these losses. A call that sends nothing needs no `wire`."""
        key, plans = (tuple(kinds.items()), state, wire, self.unbuffered), self.cache.plans
        if (plan := plans.get(key)) is None:
            wire, function = wire or _NO_WIRE, self.cache.function
            plan = make_plan(
                self.options,
                self.bound,
                kinds,
                state,
                wire,
                self.dtype,
                self.optional,
                function,
                self.unbuffered,
            )
            keep_recent(plans, key, plan, 32)
        return plan

    def wire_options(self, channel: Channel) -> WireOptions:
        options, device = self.options, channel.wire_device(self.params.device or default_device())
        if self.params.is_distributed:
            check_shards_within(self.params, options.group, options.call)
        if options.wire_dtype == torch.bfloat16 and channel.size >= _MANY_RANKS:
            raise UsageError(
                f"wire_dtype is bfloat16 on {channel.size} ranks. The sum is rounded to 8 bits each time "
                "that a rank's part is added, so its error would be several percent. Leave out `wire_dtype`, "
                "and use `overlap=True` or more micro-batches if the network is slow."
            )
        return WireOptions(options.call, device, channel.size, options.wire_dtype, options.overlap)

    def user_collectives(self) -> int:
        """A number that grows whenever the user's code runs a collective on this call's group."""
        return 0 if self.channel is None else self.channel.user_collectives()

    def pieces(self) -> Iterator[Piece]:
        if not self.batches:
            yield WHOLE_BATCH
            return
        # Only a sequence tells its length for sure. An iterator cannot be read ahead, as it may reuse memory.
        sources = [source_of(batches) for batches in self.batches.values()]
        length = max(len(source) if isinstance(source, list | tuple) else math.inf for source in sources)
        for number, values in enumerate(itertools.zip_longest(*self.batches.values(), fillvalue=_END)):
            if any(value is _END for value in values):
                raise UsageError(
                    f"One gs.Microbatches argument ended after {number} pieces, and another went on. "
                    "Put their data in one: `gs.Microbatches.split((x, y), n)`."
                )
            rows = rows_of(self.batches.values(), number, values)
            yield Piece(dict(zip(self.batches, values, strict=True)), rows, number, number + 1 == length)

    def arguments(
        self, inputs: Sequence[Tensor], state: Tree, piece: Piece
    ) -> tuple[list[Any], dict[Any, Any]]:
        """What to call `fn` with."""
        leaves = list(self._tree.leaves)
        for index, x in zip(self.params.inexact, inputs, strict=True):
            leaves[index] = x
        chosen = self._tree.rebuild(leaves)
        trees = [chosen] if isinstance(self.options.argnums, int) else chosen
        given = self._given | dict(zip(self._positions, trees, strict=True)) | piece.arguments
        if self.options.has_state:  # fn may update it in place, and the old one must still show what changed.
            given[1] = _cloned(state)
        return [given.pop(position) for position in range(self._positional_count)], given

    def batch(self, piece: Piece) -> list[Any]:
        """The arguments that `fn` gets as they are: all but the parameters and the state."""
        others = self._without((*self._positions, 1) if self.options.has_state else self._positions)
        return list((others | piece.arguments).values())

    def with_copies(self, piece: Piece) -> tuple["Call", Piece]:
        """This call and piece, for an extra run of `fn` that must not change the caller's arguments."""
        duplicate = copy.copy(self)
        duplicate._given = self._given | copy_batch(self._without(self._positions))
        return duplicate, piece._replace(arguments=copy_batch(piece.arguments))

    def with_tensors(
        self, inputs: list[Tensor], state: Tree, modules: Sequence[Any], by_loss: LossOptions, scale: Scalar
    ) -> "Call":
        """This call on the compiler's fake tensors. `modules` has each one's parameters and buffers."""
        twin = copy.copy(self)
        twin.inputs = twin.originals = inputs
        twin.options, twin.scale = dataclasses.replace(self.options, loss_scale=scale), self.as_scalar(scale)
        twin.loss_options, twin.bound, twin.state = by_loss, by_loss.bound_to(self.params), state
        pairs = zip(self.modules.passed, modules, strict=True)
        passed = [x._replace(parameters=tensors[0], buffers=tensors[1]) for x, tensors in pairs]
        twin.modules = CallModules(passed, needs_substitution=False)
        twin.replicated = Replicated(
            state, self.options.has_state, twin.modules, inputs, self.options.state_rules
        )
        return twin

    def _without(self, positions: Sequence[int]) -> Arguments:
        return {key: x for key, x in self._given.items() if key not in positions}

    def _parameters(self) -> Parameters:
        chosen = tuple(map(self._given.get, self._positions))
        return flatten_parameters(chosen[0] if isinstance(self.options.argnums, int) else chosen)


@functools.lru_cache(maxsize=128)
def _among_inputs(params: Signature, leaves: frozenset[int]) -> frozenset[int]:
    return frozenset(params.input_positions[index] for index in leaves)


def _by_key(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
    return dict([*enumerate(args), *kwargs.items()])


def _cloned(state: Tree) -> Tree:
    leaves, structure = flatten(state)
    clones = iter(clone_each([leaf for leaf in leaves if isinstance(leaf, Tensor)]))
    return structure.unflatten([next(clones) if isinstance(leaf, Tensor) else leaf for leaf in leaves])


@functools.lru_cache
def _positions(argnums: int | tuple[int, ...], has_state: bool, count: int) -> tuple[int, ...]:
    given = [argnums] if isinstance(argnums, int) else argnums
    if not all(-count <= position < count for position in given):
        raise UsageError(
            f"argnums is {argnums!r}, but the call has {count} positional arguments. Pass the "
            "parameters by position, and give their position, or a tuple of positions."
        )
    positions = tuple(position % count for position in given)
    if len(set(positions)) < len(positions):
        raise UsageError(f"argnums is {argnums!r}, which names an argument twice. Name each once.")
    if has_state and (count < 2 or 1 in positions):
        fault = "the call does not pass it by position" if count < 2 else f"argnums={argnums!r} points to it"
        raise UsageError(
            f"With has_state=True, argument 1 is the state, but {fault}. "
            "Call `step(params, state, ...)`, and leave the state out of argnums."
        )
    return positions


def split_result(result: Any, options: Options) -> tuple[Tree, Tree, Tree]:
    """The losses, the new state and the aux in what `fn` returned."""
    if not (options.has_state or options.has_aux):
        return result, None, None
    extras = {"has_state": "new_state", "has_aux": "aux"}
    given = {flag: part for flag, part in extras.items() if getattr(options, flag)}
    if not isinstance(result, tuple | list) or len(result) != 1 + len(given):
        flags = " and ".join(f"{flag}=True" for flag in given)
        size = f" of {len(result)}" if isinstance(result, tuple | list) else ""
        raise UsageError(
            f"With {flags}, fn must return `(losses, {', '.join(given.values())})`, "
            f"but it returned a {type(result).__name__}{size}."
        )
    return result[0], result[1] if options.has_state else None, result[-1] if options.has_aux else None
