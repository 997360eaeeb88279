"""Checking a step against one process on the whole batch."""

import dataclasses
import math
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gradsync._autodiff.generators import generator_states, keeping_generators
from gradsync._autodiff.interrupts import run_with_repairs
from gradsync._collectives.shards import gather_tree, holds_distributed
from gradsync._errors import UsageError
from gradsync._guard.channels import alone, channel_of
from gradsync._step.arguments.call import Call
from gradsync._step.arguments.modules import keeping_buffers
from gradsync._step.arguments.options import Options, StepConfig
from gradsync._step.losses.accumulator import Result
from gradsync._step.losses.parse import LONE, PLAIN
from gradsync._step.pipeline import run_call
from gradsync._step.step import Step, config_of
from gradsync._transport.world import default_device
from gradsync._tree.objects import copy_batch
from gradsync._tree.rows import Rows
from gradsync._tree.structure import Tree, join
from gradsync._values.table import Table


@dataclasses.dataclass(frozen=True, repr=False)
class Verification:
    """What `gs.verify` found. It prints as a table, in HTML in a notebook, and is true if `ok`.

    Attributes:
        ok: Whether every difference is within rounding.
        differences: For each leaf of the gradient, its largest absolute difference from one process.
        largest: The largest of those.
        causes: The likely reasons, if not `ok`.
    """

    ok: bool
    differences: dict[str, float]
    largest: float
    causes: tuple[str, ...]
    _table: Table

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return self._table.text()

    def _repr_html_(self) -> str:
        return self._table.html()


def verify(step: Step, *args: Any) -> Verification:
    """Run a step on this rank's shard, and alone on the whole batch, and compare the gradients.

    Call it on every rank. It changes nothing, not even the random generators.

    Args:
        step: A transform, such as `gs.value_and_grad(loss)`.
        *args: Its arguments, as in `gs.verify(step, params, batch)`. The last is the whole batch, the same
            on every rank, which `gs.shard` must be able to cut.

    Example:
        ```python
        step = gs.value_and_grad(lambda w, x: (x @ w).square().mean())
        assert gs.verify(step, torch.ones(3), torch.randn(8, 3))
        ```
    """
    if not isinstance(step, Step) or len(args) < 2:
        raise UsageError(
            "Call `gs.verify(step, params, batch)`, with a step from `gs.value_and_grad` or its kin."
        )
    return run_with_repairs(lambda: _verify(config_of(step), args))


def _verify(config: StepConfig, args: tuple[Any, ...]) -> Verification:
    options = config.options
    eager = config._replace(options=dataclasses.replace(options, compile=False))
    channel = channel_of(options.group)
    rows = Rows(args[-1], "gs.verify needs the whole batch as its last argument, as `gs.shard` takes it.")
    whole_args = gather_tree(args, "gs.verify") if holds_distributed(args) else args
    given = Call(config._replace(options=dataclasses.replace(options, local=None)), whole_args, {})
    device = given.params.device or default_device()
    shard, _ = rows.part(channel.rank, channel.size)
    with keeping_generators(device), keeping_buffers(given.modules):
        call, _, result, _ = run_call(config, copy_batch((*args[:-1], shard)), {})
    sharded = gather_tree(_measured(result, call), "gs.verify")
    with (
        keeping_generators(device),
        keeping_buffers(given.modules),
        given.modules.made_whole(),
        alone(),
        _PrecisionProbe() as probe,
    ):
        before = generator_states(device)
        call, _, result, _ = run_call(eager, copy_batch(whole_args), {})
        is_random = not all(map(torch.equal, before, generator_states(device)))
    whole = _measured(result, call)

    sizes = {name: _largest(x) for name, x in whole.items()}
    differences = {name: _largest(x - sharded.get(name, 0)) for name, x in whole.items()}
    # A gradient that should be zero is all rounding, so small leaves are measured against the largest.
    floor = 0.01 * max(sizes.values(), default=0)
    limits = {name: _tolerance(x, options, probe) * max(sizes[name], floor) for name, x in whole.items()}
    wrong = [name for name in whole if not differences[name] <= limits[name]]

    is_uneven = rows.count % channel.size != 0 and PLAIN in result.kinds.values()
    suspects = {
        "The step has sync=False, so each rank keeps its own gradient.": not options.sync,
        "The gradient is not finite, even in one process.": not all(map(math.isfinite, sizes.values())),
        f"The shards are uneven ({rows.count} rows on {channel.size} ranks), and a plain mean weighs every "
        "rank alike. Return `gs.Mean.of(loss, rows)`.": is_uneven,
        "BatchNorm in training sees only this rank's rows. Use `gs.sync_batchnorm`.": probe.batch_norm,
        "fn draws random numbers, as dropout does, so the two runs differ. Verify in eval mode.": is_random,
    }
    causes = [cause for cause, applies in suspects.items() if applies] or [
        "The loss is not a plain mean over rows. If it is a sum, or a mean over tokens or labels, return a "
        "gs.Mean; if rows interact, use gs.all_gather. Check too that every rank passed the same whole batch."
    ]
    worst = sorted(whole, key=lambda name: (name not in wrong, -differences[name]))
    title = (
        "1 rank against one process: " if channel.size == 1 else f"{channel.size} ranks against one process: "
    )
    title += f"{len(wrong)} of {len(whole)} leaves differ" if wrong else "equal, to rounding"
    cells = [
        [name or "(the gradient)", f"{differences[name]:.1e}", f"{sizes[name]:.1e}"] for name in worst[:10]
    ]
    largest = _largest(torch.tensor(list(differences.values()), dtype=torch.float64, device="cpu"))
    notes = tuple(causes) if wrong else ()
    table = Table(title, ["leaf", "largest difference", "largest entry"], cells, notes=notes)
    return Verification(not wrong, differences, largest, notes, table)


def _measured(result: Result, call: Call) -> dict[str, Tensor]:
    """Each leaf of each row; the values, for a step that takes no gradient."""
    if not call.inputs:
        return {name or LONE: value for name, value in result.values.items()}
    params, measured = call.params, {}
    for row, leaves in result.rows.items():
        for position, index in enumerate(params.inexact):
            name = join(row, params.paths[index]) if call.options.per_loss else params.paths[index]
            measured[name] = leaves[position] if position in leaves else params.specs[index].zeros()
    return measured


def _largest(x: Tensor) -> float:
    return float(x.abs().max()) if x.numel() else 0.0


def _tolerance(x: Tensor, options: Options, probe: "_PrecisionProbe") -> float:
    """The relative error that rounding explains, in the narrowest precision that the step used."""
    dtypes = {x.dtype, options.wire_dtype or x.dtype, *probe.dtypes}
    epsilon = max(torch.finfo(dtype).eps for dtype in dtypes)
    return min(4000 * epsilon, max(8 * epsilon, 1e-3))


class _PrecisionProbe(TorchFunctionMode):
    """Notes whether batch statistics are used, and in which precisions tracked tensors are computed."""

    def __init__(self) -> None:
        super().__init__()
        self.batch_norm = False
        self.dtypes: set[torch.dtype] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Tree:
        self.batch_norm |= func is torch.nn.functional.batch_norm and kwargs["training"]
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and result.requires_grad and result.ndim:
            self.dtypes.add(result.dtype)
        return result
