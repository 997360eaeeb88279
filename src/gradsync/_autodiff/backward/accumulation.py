"""The backward passes of a function that was given a module.

They run as `loss.backward()` does, into `.grad`, and the gradients are taken from there. So code that runs a
backward pass of its own, as a reentrant checkpoint or a reversible layer does, adds to the same gradient.
"""

import collections
import contextlib
import functools
import operator
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node

from gradsync._autodiff.backward.cuts import through_gates
from gradsync._autodiff.engines import backward_settings
from gradsync._autodiff.graph import Graph
from gradsync._autodiff.interrupts import repair_if_interrupted
from gradsync._errors import UsageError

ONE_BY_ONE = -1
"""The number of a bucket whose gradients are each wanted as soon as they arrive, even in parts."""
_get_grad = operator.attrgetter("grad")


@contextlib.contextmanager
def keeping_grads(leaves: Sequence[Tensor]) -> Iterator[None]:
    """Start `leaves` with no `.grad`, and end them with the ones that they had."""
    before = list(map(_get_grad, leaves))

    def put(grads: Sequence[Tensor | None]) -> None:
        if not all(map(operator.is_, map(_get_grad, leaves), grads)):
            for leaf, grad in zip(leaves, grads, strict=True):
                leaf.grad = grad

    repair_if_interrupted(functools.partial(put, before))
    try:
        put([None] * len(leaves))
        yield
    finally:
        put(before)


class Accumulation:
    """Runs passes over `graph` to the leaves `inputs`.

    `reentering` says, for each class of Function that a pass has crossed, whether it may add to a leaf again.
    """

    def __init__(self, inputs: Sequence[Tensor], graph: Graph, reentering: dict[str, bool]) -> None:
        self._inputs, self._graph, self._reentering = inputs, graph, reentering

    @property
    def nodes(self) -> Collection[Node]:
        return self._graph.nodes

    def run(
        self,
        roots: Sequence[Tensor],
        seeds: Sequence[Tensor],
        anchors: Sequence[Tensor],
        buckets: Mapping[int, Sequence[int]],
        deliver: Callable[[int, dict[int, Tensor]], None],
        *,
        retain: bool,
        is_sending: bool,
    ) -> None:
        """Run one pass, and call `deliver(bucket, grads)` for each of `buckets`, as soon as it is complete.

        Unless `is_sending`, a bucket is delivered again if a nested pass adds to it later.
        """
        inputs, graph, delivered = self._inputs, self._graph, set[int]()

        def take(bucket: int, only: Sequence[int] = (), *_: object) -> None:
            grads = {i: grad for i in only or buckets[bucket] if (grad := inputs[i].grad) is not None}
            for index, grad in grads.items():
                inputs[index].grad = None
                if grad.layout is not torch.strided:
                    grads[index] = grad.to_dense()
            if grads and is_sending and bucket in delivered and bucket != ONE_BY_ONE:
                raise UsageError(
                    "An autograd.Function ran a backward pass of its own to a parameter whose gradient had "
                    "already been sent. Leave out `overlap=True`."
                )
            if grads or bucket not in delivered:
                delivered.add(bucket)
                deliver(bucket, grads)

        wanted = [inputs[index] for members in buckets.values() for index in members]
        with contextlib.ExitStack() as stack:
            # A pass inside fn, or a short pass, may have set a `.grad`.
            stack.enter_context(keeping_grads(inputs))
            kept = stack.enter_context(through_gates(roots, wanted)).values()
            # A Function may hide parameters, so it runs even if none lies behind it in the graph.
            targets: list[Any] = [
                *(x for x in kept if x.requires_grad),
                *anchors,
                *(GradientEdge(f, 0) for f in graph.functions),
            ]
            if graph.has_reentrant_checkpoint:
                # Such a checkpoint refuses a pass that has targets, so this one reaches every leaf.
                stack.enter_context(keeping_grads(graph.leaves()))
                retain = retain or graph.has_older_nodes()
            elif len(buckets) > 1:
                self._take_when_complete(buckets, take, stack)
            for index in buckets.get(ONE_BY_ONE, ()):
                if (leaf := inputs[index]).requires_grad:  # It is a stand-in, and none of the user's tensors.
                    callback = functools.partial(take, ONE_BY_ONE, [index])
                    stack.callback(leaf.register_post_accumulate_grad_hook(callback).remove)
            if roots and targets:
                with backward_settings(roots[0]):
                    chosen = None if graph.has_reentrant_checkpoint else targets
                    torch.autograd.backward(roots, seeds, retain, inputs=chosen)
            for bucket in buckets:
                take(bucket)

    def _take_when_complete(
        self, buckets: Mapping[int, Sequence[int]], take: Callable[[int], None], stack: contextlib.ExitStack
    ) -> None:
        """Put callbacks on the graph's nodes for the leaves, for the length of one pass."""
        nodes = {id(leaf): node for node, leaf in self._graph.leaf_nodes().items()}
        classes, arrivals = set(self._graph.functions.values()), collections.Counter[int]()
        # Until its Functions are known to be plain, only the end of the pass completes a bucket.
        is_plain = not any(self._reentering.get(name, True) for name in classes)

        def arrive(bucket: int, awaited: set[int], index: int, *_: object) -> None:
            arrivals[index] += 1
            awaited.discard(index)
            if is_plain and not awaited:
                take(bucket)

        def learn() -> None:
            if max(arrivals.values(), default=0) > 1:
                self._reentering.update(dict.fromkeys(classes, True))
            for name in classes if arrivals else ():
                self._reentering.setdefault(name, False)

        stack.callback(learn)
        for bucket, members in buckets.items():
            if bucket == ONE_BY_ONE:
                continue
            awaited = {index for index in members if id(self._inputs[index]) in nodes}
            if len(awaited) < len(members) and classes:
                continue  # A Function may hide the others.
            for index in awaited:
                callback = functools.partial(arrive, bucket, awaited, index)
                stack.callback(nodes[id(self._inputs[index])].register_hook(callback).remove)
            if not awaited:
                take(bucket)
