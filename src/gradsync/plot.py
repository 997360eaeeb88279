"""Pictures of losses and their gradients. Needs matplotlib, which the extra `gradsync[plot]` installs.

Each function draws on `ax`, or on a new figure, and returns the axes. For a Jacobian of distributed
parameters, every rank must make the call.
"""

import itertools
import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from torch import Tensor

from gradsync._errors import UsageError, listing
from gradsync._jacobian.jacobian import Jacobian
from gradsync._tree.structure import Tree, flatten, path_order

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["conflict", "cosines", "layer_norms", "losses"]


def losses(
    history: Iterable[Tree],
    *,
    steps: Iterable[float] | None = None,
    log: bool = False,
    ax: "Axes | None" = None,
) -> "Axes":
    """Draw one curve for each loss.

    Args:
        history: The losses that a transform returned, step after step. A loss may be absent or `None` on
            some steps; its curve joins the others.
        steps: The step number of each entry. By default 0, 1, 2 and so on.
        log: Use a logarithmic axis.
        ax: Where to draw.

    Returns:
        The axes.

    Example:
        ```python
        history = [{"depth": 1 / step, "class": 0.9**step} for step in range(1, 50)]
        gs.plot.losses(history, log=True)
        ```
    """
    curves: dict[str, dict[float, float]] = {}
    for step, values in _numbered(history, steps):
        leaves, structure = flatten(values)
        for path, leaf in zip(structure.paths, leaves, strict=True):
            if isinstance(leaf, numbers.Real) or (isinstance(leaf, Tensor) and leaf.numel() == 1):
                value = leaf.item() if isinstance(leaf, Tensor) else float(leaf)
                curves.setdefault(path or "loss", {})[step] = value
            elif leaf is not None:
                raise UsageError(
                    f"The history has a {type(leaf).__name__} that is no scalar for {path or 'loss'!r} at "
                    f"step {step}. Keep only the losses, without aux or state."
                )
    ax = _axes(ax)
    # In a Jacobian's order, so that a loss has the colour of its bars in `layer_norms`.
    _draw_curves(ax, {name: curves[name] for name in sorted(curves, key=path_order)})
    ax.set(xlabel="step", ylabel="loss", yscale="log" if log else "linear")
    return ax


def cosines(jac: Jacobian, *, ax: "Axes | None" = None) -> "Axes":
    """Draw the cosine between each pair of gradients: red where two losses conflict, blue where they agree.

    Args:
        jac: The gradients of one step.
        ax: Where to draw.

    Returns:
        The axes.

    Example:
        ```python
        jac = gs.Jacobian.from_grads({"depth": torch.tensor([3.0, 4.0]), "class": torch.tensor([-1.0, 0.0])})
        gs.plot.cosines(jac)
        ```
    """
    _check_jacobian(jac)
    matrix, names = jac.cosines().tolist(), [_literal(name) for name in jac.names]
    side = max(3.2, min(0.55 * len(names), 7))
    ax = _axes(ax, (side + 1.8, side + 0.6))
    image = ax.imshow(matrix, cmap="RdBu", vmin=-1, vmax=1, aspect="auto")
    ax.figure.colorbar(image, ax=ax, label="cosine of the gradients", ticks=[-1, -0.5, 0, 0.5, 1])
    ax.set_xticks(range(len(names)), names, rotation=45, ha="right", rotation_mode="anchor")
    ax.set_yticks(range(len(names)), names)
    if len(names) <= 12:
        for row, column in itertools.product(range(len(names)), repeat=2):
            cosine = matrix[row][column]
            color = "white" if abs(cosine) > 0.6 else "black"
            ax.text(column, row, f"{cosine:.2f}", ha="center", va="center", color=color, size="small")
    return ax


def layer_norms(
    jac: Jacobian, *, depth: int | None = None, log: bool = True, ax: "Axes | None" = None
) -> "Axes":
    """Draw each loss's gradient norm in each layer, as bars. A loss has no bar where it has no gradient.

    Args:
        jac: The gradients of one step.
        depth: How many parts of a dotted path name a layer: with 1, `encoder.0.weight` is in `encoder`. By
            default all but the last.
        log: Use a logarithmic axis.
        ax: Where to draw.

    Returns:
        The axes.

    Example:
        ```python
        model = torch.nn.Sequential(torch.nn.Linear(2, 4), torch.nn.Linear(4, 1))
        rows = {name: {k: torch.randn_like(p) for k, p in model.named_parameters()} for name in ("a", "b")}
        gs.plot.layer_norms(gs.Jacobian.from_grads(rows))
        ```
    """
    _check_jacobian(jac)
    if depth is not None and (not isinstance(depth, int) or depth < 1):
        raise UsageError(f"depth is {depth!r}. Use a number of path parts, 1 or more.")
    layers = _norms_by_layer(jac, depth)
    ax = _axes(ax, (6.4, max(2.4, 1 + len(layers) * max(0.25, 0.12 * (len(jac) + 1)))))
    height = 0.8 / len(jac)
    for index, name in enumerate(jac.names):
        places = [place - 0.4 + (index + 0.5) * height for place in range(len(layers))]
        ax.barh(places, [norms.get(name, 0) for norms in layers.values()], height, label=_literal(name))
    ax.set_yticks(range(len(layers)), [_literal(layer) for layer in layers])
    ax.set(xlabel="gradient norm", ylim=(len(layers) - 0.5, -0.5))
    drawn = [norm for norms in layers.values() for norm in norms.values() if 0 < norm < math.inf]
    if log and drawn:
        ax.set(xscale="log", xlim=(min(drawn) / 4, max(drawn) * 2))
    ax.legend(loc="upper left", bbox_to_anchor=(1, 1))
    return ax


def conflict(
    history: Iterable[Jacobian | Tensor],
    *,
    names: Sequence[str] | None = None,
    steps: Iterable[float] | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Draw the cosine of each pair of gradients over time. Below zero, a step for one loss harms the other.

    Args:
        history: `jac.cosines()`, step after step. Jacobians serve too, but each holds whole gradients.
        names: `jac.names`, for a history of matrices.
        steps: The step number of each entry. By default 0, 1, 2 and so on.
        ax: Where to draw.

    Returns:
        The axes.

    Example:
        ```python
        history = []
        for step in range(20):
            jac = gs.Jacobian.from_grads({"depth": torch.randn(10), "class": torch.randn(10)})
            history.append(jac.cosines())
        gs.plot.conflict(history, names=jac.names)
        ```
    """
    curves: dict[str, dict[float, float]] = {}
    for step, entry in _numbered(history, steps):
        matrix, rows = (entry.cosines(), entry.names) if isinstance(entry, Jacobian) else (entry, names)
        if rows is None or not isinstance(matrix, Tensor) or matrix.shape != (len(rows), len(rows)):
            found = (
                f"shape {list(matrix.shape)}" if isinstance(matrix, Tensor) else f"a {type(matrix).__name__}"
            )
            raise UsageError(
                f"The history has {found} at step {step}, and names has {listing(rows or ())}. "
                "Pass a list of `jac.cosines()`, with `names=jac.names`."
            )
        values = matrix.tolist()
        for (row, first), (column, second) in itertools.combinations(enumerate(rows), 2):
            curves.setdefault(f"{first} / {second}", {})[step] = values[row][column]
    if not curves:
        raise UsageError("The history has one loss only, and a conflict takes two. Return a dict of losses.")
    ax = _axes(ax)
    ax.axhspan(-1.05, 0, color="tab:red", alpha=0.07, linewidth=0)
    _draw_curves(ax, curves)
    ax.set(xlabel="step", ylabel="cosine of the gradients", ylim=(-1.05, 1.05))
    return ax


def _axes(ax: "Axes | None", size: tuple[float, float] = (6.4, 3.6)) -> "Axes":
    if ax is not None:
        return ax
    try:
        import matplotlib.pyplot as plt
    except ImportError as error:
        raise UsageError(
            "gradsync.plot needs matplotlib. Install it with `pip install matplotlib`."
        ) from error
    return plt.subplots(figsize=size, layout="constrained")[1]


def _check_jacobian(jac: object) -> None:
    if not isinstance(jac, Jacobian):
        raise UsageError(
            f"Found a {type(jac).__name__} where a Jacobian belongs. Take one from `gs.value_and_jacobian`, "
            "or build one with `gs.Jacobian.from_grads({name: grads})`."
        )


def _numbered(history: Iterable[Tree], steps: Iterable[float] | None) -> list[tuple[float, Tree]]:
    if isinstance(history, Mapping | Jacobian):
        raise UsageError(
            f"The history is a {type(history).__name__}. Pass a list with an entry for each step."
        )
    entries = list(history)
    if not entries:
        raise UsageError("The history is empty. Append to it on each step, and then draw it.")
    places = list(range(len(entries))) if steps is None else [float(step) for step in steps]
    if len(places) != len(entries) or len(set(places)) < len(places):
        raise UsageError(
            f"steps has {len(set(places))} different numbers for {len(entries)} entries. Give each its own."
        )
    return list(zip(places, entries, strict=True))


def _norms_by_layer(jac: Jacobian, depth: int | None) -> dict[str, dict[str, float]]:
    """Layer to loss to norm, with the layers in the order of the parameters."""
    layers: dict[str, dict[str, float]] = {}
    for path, by_row in jac._leaf_norms().items():
        norms = layers.setdefault(".".join(path.split(".")[: depth or -1]) or path or "parameters", {})
        for name, norm in zip(jac.names, by_row, strict=True):
            norms[name] = math.hypot(norms.get(name, 0), norm)
    return layers


def _draw_curves(ax: "Axes", curves: dict[str, dict[float, float]]) -> None:
    for name, curve in curves.items():
        marker = "." if len(curve) == 1 else ""
        ax.plot(list(curve), list(curve.values()), marker=marker, label=_literal(name))
    if ax.get_xscale() == "linear":
        ax.locator_params(axis="x", integer=True)
    if len(curves) > 4:
        ax.legend(loc="upper left", bbox_to_anchor=(1, 1))
    elif curves:
        ax.legend(loc="best")


def _literal(name: str) -> str:
    """`name`, kept from being read as mathematics, or hidden from a legend for its leading underscore."""
    return (" " if name.startswith("_") else "") + name.replace("$", r"\$")
