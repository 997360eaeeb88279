"""How a step's results lie in its one buffer."""

import functools
from collections.abc import Sequence

import torch

from gradsync._step.call import Call
from gradsync._step.losses import UNKNOWN, Kinds
from gradsync._step.options import LossOptions, Options
from gradsync._tree.layout import Layout
from gradsync._tree.leaves import Spec, widest_real
from gradsync._tree.signature import Signature
from gradsync._wire.exchange import Exchange

Subset = tuple[int, ...] | None
"""The positions of some inputs; `None` is all of them."""


class Route:
    """The blocks, state and scalars of one kind of step.

    The scalars are: each loss's total; two parts of each count; how many ranks had a piece, and how many of
    those weighed by rows; a flag for each floating leaf of the state; and, with `flags`, one for each leaf of
    each block.
    """

    def __init__(
        self,
        call: str,
        params: Signature,
        state: Signature | None,
        kinds: tuple[tuple[str, str], ...],
        blocks: tuple[tuple[str, Subset], ...],
        flags: bool,
        wire_dtype: torch.dtype | None,
        device: torch.device,
    ) -> None:
        self.kinds = dict(kinds)
        self.counted = sorted({*self.kinds.values()} - {UNKNOWN})
        everything = range(len(params.inexact))
        self.blocks = {block: everything if subset is None else subset for block, subset in blocks}
        layouts = {subset: layout_of(params, subset) for _, subset in blocks}
        leaves = params.describe(params.inexact)
        side, changes = Layout([]), 0
        if state is not None:
            # Sums of half-precision state are read in single precision, and rounded once they are means.
            specs = [_widened(state.specs[index]) for index in state.inexact]
            side, changes = Layout([*specs, *(state.specs[index] for index in state.exact)]), len(specs)
            leaves |= state.describe([*state.inexact, *state.exact], "the state's ")
        leaves["the gradients on the wire"] = "; ".join(
            f"{len(subset)} leaves ({hash(tuple(subset)) % 10**6}) for {block}"
            for block, subset in self.blocks.items()
        )
        self.sizes = [
            len(kinds),
            2 * len(self.counted),
            2,
            changes,
            flags * sum(map(len, self.blocks.values())),
        ]
        dtypes = [params.specs[index].dtype for index in params.inexact]
        self.value_dtype = widest_real(dtypes or [torch.float64])
        self.packet = Exchange(
            call,
            leaves,
            device,
            blocks=[layouts[subset] for _, subset in blocks],
            side=side,
            scalars=sum(self.sizes),
            at_least=self.value_dtype,
            wire_dtype=wire_dtype,
            notes=self.kinds,
        )


_route = functools.lru_cache(maxsize=128)(Route)


def route_of(
    kinds: Kinds,
    call: Call,
    state: Signature | None,
    options: Options,
    mix: LossOptions,
    device: torch.device,
) -> Route:
    blocks = tuple(subsets_of(kinds, call.params, options, mix).items())
    flags = options.unused == "none"
    return _route(
        options.call, call.params, state, tuple(kinds.items()), blocks, flags, options.wire_dtype, device
    )


def subsets_of(kinds: Kinds, params: Signature, options: Options, mix: LossOptions) -> dict[str, Subset]:
    """Each block, and the inputs that it carries. Leaves that masks exclude stay off the wire."""
    if not options.differentiates:
        return {}
    trained = [name for name in kinds if not mix.is_metric(name)]
    known = [name for name in trained if kinds[name] != UNKNOWN]
    if options.per_loss:
        return {name: _kept([name], params, mix) for name in known}
    # The blocks of a sum are alike, so that they add up in one operation.
    return dict.fromkeys(sorted({kinds[name] for name in known}), _kept(trained, params, mix))


def _kept(names: Sequence[str], params: Signature, mix: LossOptions) -> Subset:
    masks = [mask for name in names if (mask := mix.mask(name, params))] if mix.masks else []
    if len(masks) < len(names):
        return None
    return tuple(sorted({i for mask in masks for i, leaf in enumerate(mask.leaves) if leaf is not False}))


@functools.lru_cache(maxsize=256)
def layout_of(params: Signature, subset: Subset) -> Layout:
    return params.layout(params.inexact if subset is None else [params.inexact[index] for index in subset])


def _widened(spec: Spec) -> Spec:
    return spec._replace(dtype=torch.promote_types(spec.dtype, torch.float32))
