"""Gradients that are computed straight into the buffer that will carry them."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from gradsync._autodiff import passes
from gradsync._autodiff.chain import CollectiveChain
from gradsync._autodiff.scope import Scope
from gradsync._autodiff.tracing import tracing
from gradsync._step.call import Call
from gradsync._step.options import LossOptions, Options
from gradsync._step.route import layout_of
from gradsync._tree.leaves import widest_real
from gradsync._tree.structure import flatten
from gradsync._wire.memory import allocate

_LARGE = 2**23  # Elements. Below this, a CPU's allocator tends to keep the memory of the last gradients.


class Packed(NamedTuple):
    """A block's gradient, laid out as it is on the wire, in memory that nothing else holds."""

    flat: Tensor
    used: list[bool]


def room_after(call: Call) -> int:
    """Enough floats, as a rule, for what follows a lone block. If they are too few, the block is copied."""
    state = [x for x in flatten(call.state)[0] if isinstance(x, Tensor)]
    return 256 + len(call.inputs) + sum(1 + x.numel() * (1 if x.is_floating_point() else 8) for x in state)


def pays_to_pack(
    call: Call, options: Options, mix: LossOptions, plan: list[passes.Pass], scope: Scope
) -> bool:
    """Whether an eager call is one plain pass, to parameters so large that a CPU should not hold two copies.

    Memory of that size goes back to the system after each step, and returns one page fault at a time.
    """
    if len(plan) != 1 or not options.sync or options.wire_dtype or mix.masks:
        return False
    if tracing.is_trial:  # A trial watches for `torch.autograd.grad`.
        return False
    if call.in_pieces or mix.stopped or scope.state(CollectiveChain).has_collectives:
        return False
    layout = layout_of(call.params, None)
    return (
        layout.size >= _LARGE
        and layout.dtypes == {widest_real(layout.dtypes)}
        and all(x.is_cpu and x.is_contiguous() for x in call.inputs)
    )


def run_packed(call: Call, step: passes.Pass, scope: Scope, tracked: Sequence[Tensor]) -> Packed:
    """Run the pass so that each gradient is added to the buffer, and freed, as soon as it is known."""
    layout, first = layout_of(call.params, None), call.inputs[0]
    flat = allocate(layout.size + room_after(call), first.dtype, first.device, zeroed=True)[: layout.size]
    return Packed(flat, passes.run_into(step, scope, tracked, layout.views(flat)))
