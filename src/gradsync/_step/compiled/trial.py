"""The eager run before a compilation, which raises the usual errors and shows what tracing cannot."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gradsync._autodiff.forward.snapshot import Snapshot
from gradsync._autodiff.graph import Graph, user_function_name
from gradsync._autodiff.scope import Phase, active_scopes
from gradsync._autodiff.tracing import tracing
from gradsync._errors import UsageError
from gradsync._torch.autograd import next_node_number
from gradsync._torch.interception import BeforeCollectives

HOOK = "A hook on a parameter cannot be compiled. Use `masks`, or `compile=False`."


class TrialChecks(TorchFunctionMode):
    """Watches the trial for what the compiler would get wrong with no error."""

    def __init__(self) -> None:
        super().__init__()
        self.has_functions = False
        """Whether it ran the backward of a user's own `autograd.Function`."""
        self._first_node = next_node_number()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.autograd.grad or func is torch.autograd.backward:
            graph = Graph(args[0], self._first_node)
            self.has_functions |= any(map(user_function_name, graph.nodes))
            if graph.has_older_nodes():  # The real call has yet to go through those.
                kwargs |= {"retain_graph": True}
        # A backward pass puts hooks of gradsync's own on the leaves.
        is_forward = all(scope.phase is Phase.FORWARD for scope in active_scopes())
        if func is Tensor.register_hook and args[0].is_leaf and is_forward:
            raise UsageError(HOOK)
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def running_trial(snapshot: Snapshot, is_optional: bool) -> Iterator[TrialChecks]:
    """Enclose a trial, and restore `snapshot` afterwards.

    If compiling `is_optional`, it raises rather than leave a trace, here or on the other ranks.
    """
    if is_optional and snapshot.obstacle:
        raise UsageError(f"The trial before a compilation could not be undone: {snapshot.obstacle}.")
    with contextlib.ExitStack() as stack:
        stack.callback(snapshot.restore)
        if is_optional:
            stack.enter_context(BeforeCollectives(_refuse_collective))
        stack.enter_context(tracing.trial())
        yield stack.enter_context(TrialChecks())


def _refuse_collective(group_name: str) -> None:
    raise UsageError("fn calls a collective of torch.distributed, which a trial on one rank cannot repeat.")
