"""Tags, and the gates that let one loss pass a tensor while another stops at it."""

from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge

from gradsync._autodiff.scope import Phase, Scope, active_scopes
from gradsync._autodiff.tracing import tracing
from gradsync._errors import UsageError
from gradsync._torch.autograd import is_in_function_forward
from gradsync._torch.func import func_level, is_tracked
from gradsync._tree.structure import map_tensors

_T = TypeVar("_T")


class Tags:
    """The tags of one call of a transform. A gate is the graph node that a stopped tag adds to a tensor."""

    def __init__(self) -> None:
        self.stopped: frozenset[str] = frozenset()
        """The tags that some loss stops."""
        self.produced: set[str] = set()
        self.gates: list[tuple[str, GradientEdge | None]] = []
        """Each gate's tag and output. The edge is `None` where a pass cannot end at the gate."""
        self.closed: frozenset[str] = frozenset()
        """The tags that let no gradient through in the running pass."""
        self.substitutes: dict[int, Tensor | None] = {}
        """What some gates, by index, send on in the running pass in place of the gradient that they get."""
        self.on_other_threads: set[str] = set()
        """The stopped tags that a thread outside any transform has put on a tracked tensor meanwhile."""

    def stop(self, names: frozenset[str], scope: Scope) -> None:
        """Some loss of `scope` stops each of these tags."""
        self.stopped = names
        if names:
            _stopping.add(self)
            scope.exits.callback(_stopping.discard, self)

    def hide_gates(self, first: int = 0) -> None:
        """No pass can end at the gates from this index on."""
        self.gates[first:] = [(name, None) for name, _ in self.gates[first:]]

    def check_threads(self) -> None:
        if self.on_other_threads:
            raise UsageError(
                f"stop names the tag {min(self.on_other_threads)!r}, but a worker thread has used it, "
                "where it cannot be stopped. Tag the tensor on the thread that called the transform."
            )


_stopping: set[Tags] = set()
"""The tags of the running transforms that stop some, on all threads."""


def tag(x: _T, name: str) -> _T:
    """Name a tensor, so that `stop` can hold it constant for some losses. Otherwise the identity.

    It works anywhere in `fn` or in a module's `forward`, and outside any transform. For a loss that stops
    `name` it acts as `x.detach()`. One name may tag many tensors.

    Args:
        x: A tensor, or a pytree of them.
        name: The tag.

    Returns:
        The value of `x`. Use it in place of `x` from there on: it is a copy if some loss stops the tag, and
        only what is computed from it counts as having passed the tag.

    Example:
        ```python
        def losses(w):
            square = gs.tag(w, "left") * w
            return {"both": square, "right": square}

        assert gs.grad(losses, stop={"right": "left"})(torch.tensor(3.0)) == 6 + 3
        ```
    """
    if not isinstance(name, str):
        raise UsageError(f"A tag's name is a string, not a {type(name).__name__}. Call `gs.tag(x, 'name')`.")
    mark = tag_in_graph if tracing.is_active else _tag
    tagged: _T = mark(x, name) if isinstance(x, Tensor) else map_tensors(lambda leaf: mark(leaf, name), x)  # type: ignore[assignment]
    return tagged


def tag_in_graph(x: Tensor, name: str) -> Tensor:
    """Stands in a compiled graph as a call, to be run when the passes over that graph are planned."""
    return _tag(x, name).view_as(x)


def _tag(x: Tensor, name: str) -> Tensor:
    if not active_scopes() and x.requires_grad:
        for tags in _stopping.copy():
            tags.on_other_threads |= tags.stopped & {name}
    for scope in active_scopes():
        tags = scope.state(Tags)
        tags.produced.add(name)
        if name in tags.stopped and is_in_function_forward():
            tags.gates.append((name, None))  # The Function may run this code again in its backward.
        if name in tags.stopped and torch.is_grad_enabled() and is_tracked(x):
            is_recording = scope.phase is Phase.FORWARD
            x = _Gated.apply(x, _Gate(scope, name, len(tags.gates) if is_recording else -1))
            if is_recording:
                is_visible = func_level() == scope.level and x.requires_grad
                tags.gates.append((name, get_gradient_edge(x) if is_visible else None))
    return x


@dataclass(frozen=True)
class _Gate:
    scope: Scope
    name: str
    index: int
    """Its place among the scope's gates; -1 while a checkpoint recomputes."""

    def cross(self, grad: Tensor | None) -> Tensor | None:
        """What goes on from here. `None` cuts the path; zeros would turn an infinite slope into NaN."""
        if self.scope.phase is Phase.FORWARD:
            raise UsageError(
                f"stop names the tag {self.name!r}, but a derivative taken inside fn has crossed it, so it "
                "cannot be held constant for one loss alone. Use `masks`, or `.detach()` in a forward pass "
                "of that loss's own."
            )
        if self.scope.phase is Phase.ENDED:
            raise UsageError(
                f"A nested transform stops the tag {self.name!r}, and is itself being differentiated across "
                "it. Use `masks` there, or `.detach()`."
            )
        return None if self.passes_no_gradient else self.scope.state(Tags).substitutes.get(self.index, grad)

    @property
    def passes_no_gradient(self) -> bool:
        return (
            self.name in self.scope.state(Tags).closed
            or self.scope.state(Tags).substitutes.get(self.index, True) is None
        )


def passes_no_gradient(node: Node) -> bool:
    """Whether `node` is a gate that lets nothing through in the pass that is running."""
    gate = getattr(node, "gate", None)
    return isinstance(gate, _Gate) and gate.passes_no_gradient


def tag_of(node: Node) -> str | None:
    """The tag whose gate `node` is, if it is one."""
    gate = getattr(node, "gate", None)
    return gate.name if isinstance(gate, _Gate) else None


class _Gated(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, gate: _Gate) -> Tensor:
        return x.clone()  # Not a view, which autograd would forbid the caller to change in place.

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, _Gate], output: Tensor) -> None:
        ctx.gate = inputs[1]
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        return ctx.gate.cross(grad), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Any:
        return ctx.gate.cross(tangent)
