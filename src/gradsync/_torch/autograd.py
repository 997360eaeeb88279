"""Autograd's version counters, node numbers and node types."""

import contextlib
import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from gradsync._torch.func import is_wrapper

_C: Any = torch._C


def write_count(tensor: Tensor) -> int:
    """How often `tensor` has been written in place."""
    return 0 if tensor.is_inference() else tensor._version


def write_counts(tensors: Sequence[Tensor]) -> list[int]:
    """`write_count` of each, in a fraction of the time."""
    try:
        return list(map(operator.attrgetter("_version"), tensors))
    except RuntimeError:
        return list(map(write_count, tensors))


def tensor_hooks(tensor: Tensor) -> list[Callable[[Tensor], Tensor | None]]:
    """What `register_hook` has put on `tensor`, in order."""
    return list((tensor._backward_hooks or {}).values())


def has_accumulation_hooks(tensor: Tensor) -> bool:
    """Whether `register_post_accumulate_grad_hook` has put a hook on `tensor`."""
    return bool(tensor._post_accumulate_grad_hooks)


def any_has_hooks(tensors: Collection[Tensor]) -> bool:
    """Whether one of `tensors` has a hook of either kind."""
    kinds = "_backward_hooks", "_post_accumulate_grad_hooks"
    return any(any(map(operator.attrgetter(kind), tensors)) for kind in kinds)


def bypassing_modes() -> contextlib.AbstractContextManager[None]:
    """Hide bookkeeping from any `TorchFunctionMode`, which would take it for part of the user's function."""
    bypass: contextlib.AbstractContextManager[None] = _C.DisableTorchFunction()
    return bypass


def next_node_number() -> int:
    """The number that autograd will give to the next node that this thread records."""
    return int(_C._autograd._get_sequence_nr())


def node_number(tensor: Tensor) -> int:
    """The number of the node that made `tensor`, at the innermost level that recorded one; -1 for a leaf."""
    with bypassing_modes():  # An active mode could swap in another tensor.
        while tensor.grad_fn is None and is_wrapper(tensor):
            tensor = _C._functorch.get_unwrapped(tensor)
        return -1 if tensor.grad_fn is None else number_of(tensor.grad_fn)


def number_of(node: Node) -> int:
    """The number that `node` was recorded under. A leaf's node has the highest there is."""
    return int(node._sequence_nr())


def running_node() -> tuple[int, int] | None:
    """Inside a backward pass: the pass's id, and the number of the node that it is running."""
    node = _C._current_autograd_node()
    return None if node is None else (_C._current_graph_task_id(), number_of(node))


def is_running_function() -> bool:
    """Whether the node that a backward pass is running stands for an `autograd.Function`."""
    return is_function(_C._current_autograd_node())


def is_in_function_forward() -> bool:
    """Whether the caller is in an `autograd.Function`'s forward, which turns off both kinds of gradient."""
    return not (torch.is_grad_enabled() or _C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def is_reentrant_checkpoint(node: Node) -> bool:
    return node.name() == "CheckpointFunctionBackward"


def is_view_or_cast(node: Node) -> bool:
    """Whether `node` is that of a transpose or a cast. Calling it applies it to a gradient."""
    return node.name() in ("TBackward0", "TransposeBackward0", "PermuteBackward0", "ToCopyBackward0")


def is_error_node(node: Node) -> bool:
    return type(node) is _C._functions.Error


def is_function(node: Node) -> bool:
    """Whether `node` stands for an `autograd.Function`, and so runs Python."""
    return isinstance(node, torch.autograd.function.BackwardCFunction)


@contextlib.contextmanager
def silenced(nodes: Sequence[Node]) -> Iterator[None]:
    """Make those of `nodes` that stand for an `autograd.Function` yield no gradient, and run no code."""
    functions: list[Any] = list(filter(is_function, nodes))
    for node in functions:
        nothing = (None,) * len(node.needs_input_grad)
        node.apply = node.apply_boxed = lambda *_, nothing=nothing: nothing
    try:
        yield
    finally:
        for node in functions:
            del node.apply, node.apply_boxed


@contextlib.contextmanager
def torch_checkpoints(refusal: str | None) -> Iterator[str | None]:
    """Make a `torch.utils.checkpoint` that starts inside raise `refusal`; with `None`, allow it again.

    It yields the refusal that held before.
    """
    hooks = _C._autograd

    def set_refusal(message: str | None) -> None:
        if message is None:
            hooks._saved_tensors_hooks_enable()
        else:
            hooks._saved_tensors_hooks_disable(message, False)

    before = hooks._saved_tensors_hooks_get_disabled_error_message()
    set_refusal(refusal)
    try:
        yield before
    finally:
        set_refusal(before)
