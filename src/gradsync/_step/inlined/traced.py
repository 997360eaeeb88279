"""What dynamo traces for a transform that it inlines: `fn`, between the nodes `begin` and `end`.

Dynamo guards all that it reads, so the nodes are given every option and tensor that their work depends on.
"""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any, Protocol, TypeAlias

import torch
from torch import Tensor, nn

from gradsync._autodiff.tracing import tracing
from gradsync._step.arguments.call import split_result
from gradsync._step.arguments.options import Options, StepConfig
from gradsync._step.compiled.entry import detached, made_in_graph
from gradsync._torch.compiler import run_while_tracing
from gradsync._tree.structure import Tree
from gradsync._tree.traced import mapped, plain, refilled, thawed
from gradsync._values.mean import Mean, as_given

MEAN = "<mean>"
"""In plain losses, a `gs.Mean` is a dict with this one key, which holds its nest, count and kind of value."""
Keys: TypeAlias = tuple[Any, ...]
"""The indices and keys that lead from `(args, kwargs)` to one of the things in them."""


class Stage(Protocol):
    """What the two nodes of one transform do. Their arguments are plain trees."""

    def begin(self, params: Tree, state: Tree, modules: list[Any], settings: dict[str, Any]) -> list[Tensor]:
        """The tensors for `fn`: those of `params` that are outside modules, and then those of `state`."""

    def end(self, losses: Tree, state: Tree, modules: list[Any]) -> list[Tensor | None]:
        """Each loss's value, each tensor of the new `state`, and each parameter's gradient."""


class Trace(Protocol):
    """One run of dynamo's through the function. It adds a transform's `Stage` as it meets that."""

    def restart(self) -> None: ...

    def add_transform(self) -> tuple[int, tuple[Keys, ...], bool]:
        """Its number, the places of its modules, and whether `fn` may call `requires_grad_()`."""


trace: ContextVar[Trace] = ContextVar("trace")
stages: ContextVar[Sequence[Stage]] = ContextVar("stages")
"""By the number of their transform. Dynamo and the compiler each have their own."""


def inlined_call(config: StepConfig, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Tree, ...]:
    """The values, the new state, the aux and the gradients."""
    options, (number, places, makes_leaves) = config.options, _add_transform()
    modules = [_at((args, kwargs), keys) for keys in places]
    positions = [options.argnums] if isinstance(options.argnums, int) else list(options.argnums)
    trees = tuple([args[position] for position in positions])
    params, state = trees[0] if isinstance(options.argnums, int) else trees, None
    given, keywords = mapped(made_in_graph, (list(args), kwargs)) if makes_leaves else (list(args), kwargs)
    if options.has_state:
        state = args[1]
    first = len(tracing.applied)
    with torch.enable_grad():
        tensors = iter(begin(number, plain(params), plain(state), _tensors_of(modules), _settings(config)))
        for position in positions:
            given[position] = refilled(args[position], tensors)
        if options.has_state:
            given[1] = refilled(state, tensors)
        losses, state, aux = split_result(config.fn(*given, **keywords), options)
        marked, applied = plain(mapped(_marked, losses)), tracing.applied[first:]
        results: Any = iter(end(number, marked, plain(state), _tensors_of(modules), applied))
    values = refilled(mapped(_without_count, losses), results, with_numbers=True)
    state = refilled(state, results)
    return values, state, mapped(detached, aux), mapped(lambda leaf: _gradient(leaf, results), params)


def begin(number: int, *arguments: Tree) -> list[Tensor]:
    return stages.get()[number].begin(*thawed(arguments))


def end(number: int, losses: Tree, state: Tree, modules: Tree, applied: list[Tensor]) -> list[Tensor | None]:
    """`applied` is passed only so that each `apply`'s identity becomes an input of the graph."""
    return stages.get()[number].end(*thawed((losses, state, modules)))


@run_while_tracing
def _add_transform() -> tuple[int, tuple[Keys, ...], bool]:
    return trace.get().add_transform()


def obstacle_in(options: Options) -> str | None:
    """Why a transform with these options cannot be inlined."""
    if not options.differentiates:
        return "It takes no gradient."
    if options.per_loss:
        return "It returns a Jacobian."
    if options.group is not None or options.local_globs:
        return "It has `group=` or `local=`."
    return None


def _settings(config: StepConfig) -> Tree:
    options, by_loss = config.options, config.loss_options
    flags = options.has_aux, options.has_state, options.sync, options.overlap, options.unused, options.engine
    stop = {name: sorted(tags) for name, tags in by_loss.stop.items()}
    return plain(
        {
            "obstacle": obstacle_in(options),
            "scale": options.scale if options.has_scale else 1.0,
            "loss_options": (by_loss.as_given_weights(), by_loss.masks, stop),
            "guarded": (options.call, options.argnums, flags, str(options.wire_dtype), options.state_rules),
        }
    )


def _at(tree: Any, keys: Keys) -> Any:
    for key in keys:
        tree = tree[key]
    return tree


def _tensors_of(modules: list[nn.Module]) -> Tree:
    return plain([(dict(module.named_parameters()), dict(module.named_buffers())) for module in modules])


def _marked(loss: Any) -> Any:
    if not isinstance(loss, Mean):
        return loss
    given, is_total = as_given(loss)
    return {MEAN: (given, loss.count, is_total)}


def _without_count(loss: Any) -> Any:
    return as_given(loss)[0] if isinstance(loss, Mean) else loss


def _gradient(leaf: Any, results: Any) -> Any:
    if isinstance(leaf, nn.Module):
        tracing.differentiated.append(leaf)
        return {name: next(results) for name, x in leaf.named_parameters() if x.requires_grad}
    return next(results) if isinstance(leaf, Tensor) else None
