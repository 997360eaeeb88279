"""Handing gradients over, bucket by bucket, while the backward pass is still running.

`torch.autograd.grad` keeps every gradient until it returns. So for the length of one pass, each of the
tracked stand-ins that gradsync made for the parameters gets a callback, which takes its gradient and leaves
autograd a placeholder of one element. The user's own tensors and modules are not touched.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from gradsync._autodiff.graph import leaves_among, reachable
from gradsync._torch.autograd import running_node
from gradsync._torch.func import without_dead_wrappers


class GradientStream:
    """Calls `deliver(bucket, grads)` once for each bucket, as soon as the pass has all of its gradients.

    `buckets` has the positions of each bucket's inputs, and `inputs` the targets of the pass by position.
    """

    def __init__(
        self,
        inputs: Mapping[int, Tensor],
        buckets: Mapping[int, Sequence[int]],
        deliver: Callable[[int, dict[int, Tensor]], None],
    ) -> None:
        self._inputs, self._deliver = inputs, deliver
        self._awaited = {bucket: inputs.keys() & members for bucket, members in buckets.items()}
        self._arrived: dict[int, dict[int, Tensor]] = {bucket: {} for bucket in buckets}
        self._pass_id: int | None = None

    def skip_unreachable(self, roots: Sequence[Tensor]) -> None:
        """Stop waiting for the inputs that `roots` do not depend on. This walks the whole graph."""
        reached = set(map(id, [*roots, *leaves_among(reachable(root.grad_fn for root in roots))]))
        for awaited in self._awaited.values():
            awaited -= {index for index in awaited if id(self._inputs[index]) not in reached}

    @contextlib.contextmanager
    def receiving(self) -> Iterator[Tensor]:
        """Enclose the pass, and deliver at its end the buckets that it left incomplete.

        It yields a marker, which must be an extra root and target of the pass. Autograd reaches it first, and
        its hook records the pass's id, so that `_take` can ignore a nested backward pass.
        """
        marker = torch.zeros((), device="cpu", requires_grad=True)
        handles = [marker.register_hook(self._note_pass)]
        try:
            for bucket, awaited in self._awaited.items():
                for index in awaited:
                    # It is made now, since small blocks among the freed gradients would fragment the heap.
                    x = without_dead_wrappers(self._inputs[index])
                    placeholder = torch.empty_strided(x.shape, [0] * x.ndim, dtype=x.dtype, device=x.device)
                    callback = functools.partial(self._take, bucket, index, placeholder)
                    handles.append(self._inputs[index].register_hook(callback))
                if not awaited:
                    self._deliver(bucket, self._arrived.pop(bucket))
            yield marker
        finally:
            for handle in handles:
                handle.remove()
        for bucket in list(self._arrived):
            self._deliver(bucket, self._arrived.pop(bucket))

    def _note_pass(self, _: Tensor) -> None:
        self._pass_id = _running_pass()

    def _take(self, bucket: int, index: int, placeholder: Tensor, grad: Tensor | None) -> Tensor | None:
        if self._pass_id not in (None, _running_pass()):
            return None  # An autograd.Function is running a backward pass of its own to this input.
        if grad is not None:
            grad = without_dead_wrappers(grad)
            self._arrived[bucket][index] = grad.to_dense()
        self._awaited[bucket].discard(index)
        if not self._awaited[bucket]:
            self._deliver(bucket, self._arrived.pop(bucket))
        # Autograd accepts no other layout in a gradient's place.
        return placeholder if grad is not None and grad.layout is torch.strided else None


def _running_pass() -> int | None:
    node = running_node()
    return None if node is None else node[0]
