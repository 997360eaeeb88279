"""The trial of a whole function, and what it shows of each transform in it."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

from torch import Tensor, nn

from gradsync._autodiff.forward.snapshot import Snapshot
from gradsync._autodiff.generators import devices_in_use, keeping_generators
from gradsync._collectives.shards import holds_distributed
from gradsync._context import Setting
from gradsync._errors import UsageError
from gradsync._guard.channels import alone
from gradsync._step.arguments.call import Call
from gradsync._step.arguments.options import StepConfig
from gradsync._step.compiled.trial import running_trial
from gradsync._step.inlined.traced import Keys
from gradsync._step.losses.parse import Kinds
from gradsync._step.pipeline import Finished, run_call
from gradsync._step.planning.plan import TOTAL
from gradsync._step.state.applied import Applied
from gradsync._torch.compiler import storage_ids
from gradsync._torch.writes import undoing_writes
from gradsync._transport.world import job_size
from gradsync._tree.objects import map_deep
from gradsync._tree.structure import Tree
from gradsync._tree.traced import mapped
from gradsync._values.microbatches import Microbatches


class TransformTrial(NamedTuple):
    """One transform's eager call."""

    call: Call
    kinds: Kinds
    state: Tree
    """What `fn` returned as its new state."""
    absent: frozenset[int]
    """The inputs whose gradient was `None`."""
    places: tuple[Keys, ...]
    """Where each of `call.modules` is in the arguments."""
    applied: Sequence[Applied]


class FunctionTrial(NamedTuple):
    transforms: list[TransformTrial]
    has_functions: bool
    """Whether it ran the backward of a user's own `autograd.Function`."""


_transforms: ContextVar[list[TransformTrial]] = ContextVar("transforms")


def try_function(fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> FunctionTrial:
    """Run `fn` on this rank alone, and undo what it changes. `opt.step` changes nothing there."""
    transforms: list[TransformTrial] = []
    snapshot = Snapshot(fn, [*args, *kwargs.values()], precedes_compiling=True)
    with contextlib.ExitStack() as stack:
        checks = stack.enter_context(running_trial(snapshot, is_optional=True))
        for device in devices_in_use():
            stack.enter_context(keeping_generators(device))
        with alone(keep_collectives=job_size() > 1), undoing_writes(), Setting(_transforms, transforms):
            fn(*args, **kwargs)
    return FunctionTrial(transforms, checks.has_functions)


def try_transform(config: StepConfig, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Finished:
    """A call of a transform during `try_function`."""
    if obstacle := obstacle_among(args, kwargs):
        raise UsageError(obstacle)
    if holds_distributed([args, kwargs]):
        raise UsageError("It takes distributed leaves.")
    finished = run_call(config, args, kwargs)
    call, accumulator, result, _ = finished
    found = dict(_modules_in((args, kwargs), ()))
    if any(passed.module not in found for passed in call.modules.passed) or call.modules.is_distributed:
        raise UsageError(
            "One of its modules is distributed, or is in something other than a dict, list or tuple."
        )
    hidden = _tensors_in_objects(accumulator.aux)
    if hidden and set(storage_ids(hidden)).intersection(storage_ids(call.modules.parameters)):
        raise UsageError("Its aux has a module's parameter in an object, where a graph cannot detach it.")
    absent = frozenset(call.optional).difference(result.rows.get(TOTAL, ()))
    places = tuple(found[passed.module] for passed in call.modules.passed)
    _transforms.get().append(
        TransformTrial(call, result.kinds, accumulator.state, absent, places, accumulator.applied)
    )
    return finished


def obstacle_among(args: Sequence[Any], kwargs: dict[str, Any]) -> str | None:
    """Why a call with these arguments cannot be inlined."""
    if Microbatches in map(type, [*args, *kwargs.values()]):
        return "It takes gs.Microbatches."
    return None


def _tensors_in_objects(tree: Tree) -> list[Tensor]:
    """The tensors that `mapped` does not reach, such as those in a dataclass."""
    leaves: list[Any] = []
    mapped(leaves.append, tree)
    found: list[Tensor] = []
    for leaf in leaves:
        if not isinstance(leaf, Tensor):
            map_deep(found.append, leaf)
    return found


def _modules_in(tree: Any, keys: Keys) -> Iterator[tuple[nn.Module, Keys]]:
    if isinstance(tree, nn.Module):
        yield tree, keys
    elif isinstance(tree, dict | list | tuple):
        for key, x in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from _modules_in(x, (*keys, key))
