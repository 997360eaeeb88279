"""Treating the tensors that a function closes over as its inputs."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

from torch import Tensor, enable_grad
from torch.overrides import TorchFunctionMode

from gradsync._autodiff.graph import leaves_among, reachable
from gradsync._context import Setting
from gradsync._errors import UsageError
from gradsync._torch.autograd import next_node_number, node_number
from gradsync._torch.func import at_level, func_level, is_tracked, level_of
from gradsync._tree.structure import flatten

_enclosing: ContextVar[tuple["Capture", ...]] = ContextVar("captures", default=())


class Capture(TorchFunctionMode):
    """Runs a function with a stand-in for each tracked tensor that it uses and did not make.

    Given no stand-ins, it finds those tensors, lists them in `originals`, and uses a view of each.
    """

    def __init__(self, originals: Sequence[Tensor] = (), stand_ins: Sequence[Tensor] | None = None) -> None:
        super().__init__()
        self.originals = list(originals)
        self._stand_ins = dict(zip(map(id, originals), stand_ins or (), strict=True))
        self._is_searching = stand_ins is None
        self._made: set[int] = set()
        self._unused = set(self._stand_ins)
        self._level, self._first_node = func_level(), next_node_number()
        self._outer = _enclosing.get()

    def run(self, fn: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        args = self._swapped(args)
        with Setting(_enclosing, (*self._outer, self)), self:
            result = fn(*args)
        return self._swapped(result)

    def check(self, outputs: Sequence[Tensor]) -> None:
        """Raise if `outputs` depend on something tracked other than through a stand-in."""
        barriers = {x.grad_fn for x in self._stand_ins.values() if x.grad_fn is not None}
        if leaves_among(reachable((output.grad_fn for output in outputs), barriers)):
            raise UsageError(
                "The function given to gs.checkpoint uses a tensor from outside in a way that cannot be "
                "followed. Pass that tensor as an argument: `gs.checkpoint(fn, x, tensor)`."
            )

    def check_all_used(self) -> None:
        """Raise if this run did not use the tensors that the first one did."""
        if self._unused:
            raise UsageError(
                "The function given to gs.checkpoint used other tensors on its second run, perhaps through "
                "a global variable that has changed. Pass them as arguments: `gs.checkpoint(fn, x, tensor)`."
            )

    def __torch_function__(self, func: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = self._swapped((args, kwargs or {}))
        result = func(*args, **kwargs)
        if self._is_searching:
            self._made.update(id(leaf) for leaf in flatten(result)[0] if isinstance(leaf, Tensor))
        return result

    def _swapped(self, tree: Any) -> Any:
        leaves, structure = flatten(tree)
        swapped = [self._stand_in(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        is_same = all(new is old for new, old in zip(swapped, leaves, strict=True))
        return tree if is_same else structure.unflatten(swapped)

    def _stand_in(self, x: Tensor) -> Tensor:
        is_new = self._is_searching and id(x) not in self._stand_ins and id(x) not in self._made
        if is_new and is_tracked(x) and level_of(x) <= self._level and self._is_older(x):
            with enable_grad():
                view = at_level(x.view_as(x), self._level)
            self.originals.append(x)
            self._stand_ins[id(x)] = view
            self._made.add(id(view))
        self._unused.discard(id(x))
        return self._stand_ins.get(id(x), x)

    def _is_older(self, x: Tensor) -> bool:
        """Whether `x` was made before this run.

        Each thread numbers its nodes by itself, and a recomputation may be on another thread than the first
        run. Whatever it uses from that thread is an original of its own `Capture`.
        """
        return node_number(x) < self._first_node or any(id(x) in outer._stand_ins for outer in self._outer)
