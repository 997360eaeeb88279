"""The distributed modules among a call's arguments: what is gathered at once, and what a block at a time."""

from collections.abc import Container, Sequence

from torch import Tensor

from gradsync._autodiff.scope import is_nested
from gradsync._blocks.gatherer import Gatherer
from gradsync._blocks.rounds import Rounds
from gradsync._blocks.units import find_units
from gradsync._collectives.shards import checked_shards, gather_tree
from gradsync._guard.channels import channel_of
from gradsync._step.arguments.modules import CallModules
from gradsync._step.arguments.options import Options
from gradsync._torch.subclasses import bypassing_subclasses
from gradsync._tree.distributed import is_distributed
from gradsync._tree.leaves import widest_real
from gradsync._tree.signature import Signature
from gradsync._tree.structure import join


def gather_modules(
    modules: CallModules,
    inputs: Sequence[Tensor],
    params: Signature,
    local: Container[int],
    options: Options,
    by_block: bool,
) -> Gatherer | None:
    """Give each distributed parameter its stand-in. `local` has the ids of those that are not gathered."""
    modules.is_substituted |= options.compile
    positions = {id(x): index for index, x in enumerate(inputs)}
    named = {id(x): (join(m.path, name), x) for m in modules.passed for name, x in m.parameters.items()}
    parameters = [(name, x) for name, x in named.values() if is_distributed(x)]
    gatherer, units, whole = None, None, {}
    with bypassing_subclasses():
        if by_block and _obstacle(modules, options) is None:
            units = find_units(modules.passed, parameters, positions, local, options.group)
        if units is not None:
            dtype = widest_real(spec.dtype for spec in params.input_specs)
            shards, channel = checked_shards(parameters, options.call), channel_of(options.group)
            gatherer = Gatherer(
                units, Rounds(units, shards, channel, options.call, dtype, options.wire_dtype)
            )
            whole = {id(parameters[position][1]): x for position, x in gatherer.stand_ins().items()}
        rest = [{name: x} for name, x in parameters if id(x) not in whole]
        for given, found in zip(rest, gather_tree(rest, options.call, kept=local), strict=True):
            whole.update(zip(map(id, given.values()), found.values(), strict=True))
        modules.stand_in(whole, positions)
    return gatherer


def describe_gathering(modules: CallModules, options: Options, gatherer: Gatherer | None) -> str:
    """How `step.explain` tells what `gather_modules` did."""
    if gatherer is None:
        reason = _obstacle(modules, options) or "they have no block that is sharded over the step's ranks"
        return f"gathered whole, since {reason}"
    units, sizes = gatherer.units, gatherer.units.sizes
    rest = sum(x.nbytes for x in modules.whole.values()) - sum(sizes)
    return (
        f"{units.blocks} blocks, gathered in {len(sizes)} units of at most {max(sizes):,} bytes; "
        f"{rest:,} bytes outside them are held for the whole call"
    )


def _obstacle(modules: CallModules, options: Options) -> str | None:
    """Why the call cannot go a block at a time, or `None` if it can."""
    if options.compile or any(
        modules.binding(x).has_compiled_part for x in modules.passed if modules.holds_shards(x)
    ):
        return "a compiled graph takes all its parameters at once"
    if not options.sync:
        return "with sync=False the gradient is whole"
    if modules.is_substituted or is_nested():
        return "torch.func returns all gradients at once"
    return None
