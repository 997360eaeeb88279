"""Finding the graphs whose gradient would be incomplete with no error from torch."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence

from torch import Tensor, nn

from gradsync._autodiff.chain import CollectiveChain
from gradsync._autodiff.graph import leaves_among, reachable
from gradsync._autodiff.module_calls import ModuleCalls
from gradsync._autodiff.ownership import addresses, check_direct_use, owners
from gradsync._autodiff.refusals import REENTRANT
from gradsync._autodiff.scope import Scope
from gradsync._errors import UsageError, listing
from gradsync._torch.autograd import is_reentrant_checkpoint, write_counts
from gradsync._torch.func import unwrapped, without_dead_wrappers
from gradsync._tree.signature import Signature


@contextlib.contextmanager
def strict_checkpoints() -> Iterator[None]:
    """Make an error of the reentrant checkpoint that records no graph; torch only warns."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "None of the inputs have requires_grad=True")
        yield


def audit(scope: Scope, losses: Sequence[Tensor], tracked: Sequence[Tensor], params: Signature) -> None:
    """Raise if `losses` depend on the parameters by a way that differentiating `tracked` would miss.

    Under torch.func this sees the graph beneath the transform, which is empty unless fn used a tensor from
    outside that requires grad. There it costs nothing.
    """
    roots = [without_dead_wrappers(loss) for loss in losses]
    nodes = reachable(root.grad_fn for root in roots)
    if any(map(is_reentrant_checkpoint, nodes)):
        raise UsageError(REENTRANT)
    if any(node.name() == "torch::autograd::Error" for node in nodes):
        raise UsageError(
            "A loss depends on the gradient of an autograd.Function that is marked once_differentiable, so "
            "its second derivative would be left out. Write that function with differentiable operations."
        )
    ends = [leaf for leaf in (*leaves_among(nodes), *roots) if leaf.is_leaf and leaf.requires_grad]
    ours = {id(scope.state(CollectiveChain).anchor), *map(id, tracked)} if ends else set()
    outsiders = [leaf for leaf in ends if id(leaf) not in ours]
    if not outsiders:
        return
    inputs = {params.paths[index]: x for index, x in zip(params.inexact, tracked, strict=True)}
    if names := _originals(scope, outsiders, inputs) or _lookalikes(outsiders, inputs, losses):
        raise UsageError(
            f"The loss uses {listing(names)} directly from the module, not from its `params` argument, so "
            "that part of the gradient would be lost. Call the module through `apply(params, ...)`, or a "
            "part of it through `apply.call(params, lambda m: m.head(x))`. If no gradient is wanted there, "
            "use `torch.no_grad()`."
        )
    check_direct_use(dict.fromkeys(map(id, outsiders), True))


def _originals(scope: Scope, outsiders: list[Tensor], inputs: dict[str, Tensor]) -> list[str]:
    """The names of the outsiders that `apply` replaced with inputs, or that share an input's memory."""
    used = set(map(id, outsiders))
    names = {name for name, original in scope.state(ModuleCalls).replaced() if id(original) in used}
    places = {(at, leaf.shape) for at, leaf in zip(addresses(outsiders), outsiders, strict=True) if at}
    given = zip(inputs.items(), addresses(unwrapped(inputs.values())), strict=True)
    names |= {path for (path, x), at in given if (at, x.shape) in places}
    return sorted(names)


def _lookalikes(outsiders: list[Tensor], inputs: dict[str, Tensor], losses: Sequence[Tensor]) -> list[str]:
    """The inputs that the losses never use, and that seem to be copies of parameters that they do use."""
    reached = set(map(id, (*leaves_among(reachable(loss.grad_fn for loss in losses)), *losses)))
    idle = {path: x.shape for path, x in inputs.items() if id(x) not in reached}
    shapes = {leaf.shape for leaf in outsiders if isinstance(leaf, nn.Parameter)}
    if len(idle) == len(inputs) and shapes <= set(idle.values()):
        return sorted(path for path, shape in idle.items() if shape in shapes)
    used = set(map(id, outsiders))
    modules = list(owners) if idle else []
    named = {(name, x.shape) for module in modules for name, x in module.named_parameters() if id(x) in used}
    return sorted(
        path
        for path in idle
        for name, shape in named
        if shape == idle[path] and f".{path}".endswith(f".{name}")
    )


def check_unwritten(inputs: Sequence[Tensor], counts: list[int], params: Signature) -> None:
    """Raise if an input has been written in place since it had these write counts."""
    now = write_counts(inputs)
    if now != counts:
        name = next(name for name, a, b in zip(params.names, now, counts, strict=True) if a != b)
        raise UsageError(
            f"fn changed {name} in place, as an Embedding with max_norm does, so replicas would drift. "
            "Compute a changed copy in fn, or change the parameters after the optimizer's step."
        )
