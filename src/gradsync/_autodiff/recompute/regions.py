"""`gs.checkpoint` in a compiled loss.

Dynamo traces straight through the checkpointed function, between two markers. The nodes between those are a
*region*, which is then put under torch's checkpoint. As the compiler traces the backward passes, it therefore
traces the region a second time, and its graph keeps none of the first run's activations.
"""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, fx

from gradsync._autodiff.collective_log import CollectiveLog
from gradsync._autodiff.recompute.side_chains import unlinked
from gradsync._autodiff.scope import active_scopes
from gradsync._torch.compiler import tracing_saved_tensor_hooks
from gradsync._torch.draws import Draws


def begin_region() -> None:
    """A call that stays in the FX graph."""


def end_region() -> None:
    """A call that stays in the FX graph."""


def recompute_regions(module: fx.GraphModule) -> None:
    """Replace each region of the graph by one node, inner ones first."""
    open_regions = []
    for node in list(module.graph.nodes):
        if node.target is begin_region:
            open_regions.append(node)
        elif node.target is end_region:
            _replace(module, open_regions.pop(), node)
    module.recompile()


def _replace(module: fx.GraphModule, first: fx.Node, last: fx.Node) -> None:
    graph, nodes = module.graph, list(module.graph.nodes)
    inside = dict.fromkeys(nodes[nodes.index(first) : nodes.index(last) + 1])
    inputs = list(dict.fromkeys(x for node in inside for x in node.all_input_nodes if x not in inside))
    outputs = [node for node in inside if any(user not in inside for user in node.users)]

    own = fx.Graph()
    copies = {x: own.placeholder(f"input_{number}") for number, x in enumerate(inputs)}
    for node in inside:
        copies[node] = own.node_copy(node, copies.__getitem__)
    own.output(tuple(copies[node] for node in outputs))
    region = fx.GraphModule(module, own)

    def recomputed(*args: Any) -> Any:
        return _checkpointed(region, args)

    with graph.inserting_before(last.next):
        call = graph.call_function(recomputed, tuple(inputs))
        for number, node in enumerate(outputs):
            node.replace_all_uses_with(graph.call_function(operator.getitem, (call, number)))
    for node in reversed(inside):
        graph.erase_node(node)


def _checkpointed(region: fx.GraphModule, args: Sequence[Any]) -> Any:
    scopes, log, draws = active_scopes(), CollectiveLog(), Draws()
    before, runs, grads = _copies(args), itertools.count(), list[Tensor | None]()

    def run() -> Any:
        with tracing_saved_tensor_hooks():
            if next(runs) == 0:
                with log.running(), draws.recording():
                    return region(*args)
            with log.replaying(), unlinked(scopes), draws.replaying():
                return region(*_copies(_after(grads.pop() if grads else None, before)))

    outputs = torch.utils.checkpoint.checkpoint(
        run, use_reentrant=False, preserve_rng_state=False, determinism_check="none", early_stop=False
    )
    for x in outputs:
        if isinstance(x, Tensor) and x.requires_grad:
            x.register_hook(grads.append)
    return outputs


def _after(grad: Tensor | None, args: list[Any]) -> list[Any]:
    """`args` times a 1 that depends on `grad`. The compiler could otherwise fuse the two runs into one."""
    if grad is None:
        return args
    entry = grad.detach().reshape(-1)[:1].sum()
    one = (entry == entry) | entry.isnan()
    return [
        (x.detach() * one).requires_grad_(x.requires_grad)
        if isinstance(x, Tensor) and x.is_floating_point() and x.device == one.device
        else x
        for x in args
    ]


def _copies(args: Sequence[Any]) -> list[Any]:
    """An input may be written, as a buffer is. The compiler leaves out the copies of all that are not."""
    return [x.clone() if isinstance(x, Tensor) else x for x in args]
