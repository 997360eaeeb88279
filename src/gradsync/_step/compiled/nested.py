"""A transform that is called inside a compiled loss, as in MAML.

Dynamo traces its function between two nodes. The first makes the stand-ins, and the second takes the
gradient under plain autograd, with a graph of its own for the enclosing passes.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from gradsync._autodiff.engines import grad_of
from gradsync._autodiff.inner import track_in_graph
from gradsync._errors import UsageError
from gradsync._step.arguments.loss_options import LossOptions
from gradsync._step.arguments.options import StepConfig
from gradsync._step.losses.parse import parse
from gradsync._tree.leaves import is_inexact, widest_real
from gradsync._tree.structure import Tree, flatten
from gradsync._tree.traced import is_known, plain, refilled, tensors_in, thawed
from gradsync._values.microbatches import Microbatches

_LIMITS = (
    "A nested transform is compiled only as a gs.grad or gs.value_and_grad of a tree of floating tensors, "
    "with tensors for losses, and with no options but `weights` and `has_aux`. Give the outer one "
    "`compile=False`."
)


def check_compilable(config: StepConfig, arguments: list[Any]) -> None:
    options, by_loss = config.options, config.loss_options
    if (
        options.sync
        or options.per_loss
        or options.has_state
        or options.unused == "none"
        or options.loss_scale is not None
        or by_loss.masks
        or by_loss.stop
        or any(isinstance(x, Microbatches) for x in arguments)
    ):
        raise UsageError(_LIMITS)


def traced_call(config: StepConfig, with_values: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The result of the transform, in steps that dynamo can follow."""
    check_compilable(config, [*args, *kwargs.values()])
    argnums, has_aux, keeps_graph = config.options.argnums, config.options.has_aux, torch.is_grad_enabled()
    positions, given = [argnums] if isinstance(argnums, int) else list(argnums), list(args)
    trees = tuple([args[position] for position in positions])
    with torch.enable_grad(), sdpa_kernel(SDPBackend.MATH):  # The others have no second derivative.
        inputs = _track(plain(trees), keeps_graph)
        tracked = refilled(trees, iter(inputs))
        for number, position in enumerate(positions):
            given[position] = tracked[number]
        result = config.fn(*given, **kwargs)
        losses, aux = result if has_aux else (result, None)
        weights = config.loss_options.as_given_weights()
        found = differentiate(inputs, plain(losses), plain(aux), plain(weights), keeps_graph)
    grads, values, aux = refilled((trees, losses, aux), iter(found))
    grads = grads[0] if isinstance(argnums, int) else grads
    if with_values:
        return (values, aux) if has_aux else values, grads
    return (grads, aux) if has_aux else grads


def _track(trees: Tree, keeps_graph: bool) -> list[Tensor]:
    trees = thawed(trees)
    inputs, leaves = tensors_in(trees, trees), flatten(trees)[0]
    if len(inputs) != len(leaves) or not all(map(is_inexact, leaves)):
        raise UsageError(_LIMITS)
    return [track_in_graph(x, keeps_graph) for x in inputs]


def differentiate(
    inputs: list[Tensor], losses: Tree, aux: Tree, weights: Any, keeps_graph: bool
) -> list[Tensor]:
    """The gradients, the values of the losses, and the tensors in `aux`."""
    losses, aux, weights = thawed((losses, aux, weights))
    if not is_known(aux) or not all(isinstance(x, Tensor) for x in flatten(losses)[0]):
        raise UsageError(_LIMITS)
    leaves, structure = flatten(weights)
    options = LossOptions(structure.unflatten([x if isinstance(x, Tensor) else float(x) for x in leaves]))
    dtype, roots, seeds = widest_real([x.dtype for x in inputs]), [], []
    for name, loss in parse(losses, 1).values.items():
        if isinstance(loss, Tensor) and loss.requires_grad and not options.is_metric(name):
            roots.append(loss)
            seeds.append(torch.ones_like(loss) * options.weight(name))
    grads = grad_of(roots, seeds, list(inputs), retain=True, create_graph=keeps_graph)
    values = [(x if keeps_graph else x.detach()).reshape(()).to(dtype) for x in tensors_in(losses, losses)]
    filled = [torch.zeros_like(x) if grad is None else grad for x, grad in zip(inputs, grads, strict=True)]
    return [*filled, *values, *(x.detach() for x in tensors_in(aux, aux))]


NODES = [_track, differentiate]
