"""From dynamo's graph of a function to one in which its transforms do their work."""

import contextlib
from collections.abc import Sequence
from typing import Any

from torch import Tensor, fx

from gradsync._autodiff.recompute.regions import recompute_regions
from gradsync._collectives import in_graph
from gradsync._context import Setting
from gradsync._errors import UsageError
from gradsync._guard.channel import Channel
from gradsync._step.compiled import backend
from gradsync._step.compiled.passes import check_derivatives
from gradsync._step.inlined.staging import Staging, plan_of
from gradsync._step.inlined.traced import Stage, begin, end, stages
from gradsync._step.inlined.trial import FunctionTrial
from gradsync._torch.compiler import calls_transform
from gradsync._torch.host_calls import HostFunction, Recording, recording
from gradsync._tree.traced import leaves_by_path


class InlinedGraph:
    """Rewrites `module`, which then has one more output: the token of its host calls.

    `channel` is the job's, or `None` in a world of one.
    """

    def __init__(self, module: fx.GraphModule, trial: FunctionTrial, channel: Channel | None) -> None:
        graph, transforms = module.graph, trial.transforms
        begins, ends = (graph.find_nodes(op="call_function", target=target) for target in (begin, end))
        if len(begins) != len(transforms):
            raise UsageError("Its graph does not call the transforms that its eager run did.")
        check_derivatives(graph, trial.has_functions)
        channels = [channel if tried.call.options.sync else None for tried in transforms]
        plans = list(map(plan_of, transforms, channels))
        has_collectives = any(node.target in in_graph.NODES for node in graph.nodes)
        self.is_synced = has_collectives or any(tried.call.options.sync for tried in transforms)
        self.calls_python = has_collectives or any(channels)
        self.host_functions: list[HostFunction] = []
        self.inputs: list[list[fx.Node]] = []
        """For each transform, the nodes that it differentiates."""
        for node, tried in zip(begins, transforms, strict=True):
            found, params = leaves_by_path(node.args[1]), tried.call.params
            self.inputs.append([found[path] for path in params.input_paths])
        self.identities: list[fx.Node] = [x for node in ends for x in node.args[4]]
        """The inputs that tell which modules `apply` runs."""
        self.has_state = [tried.call.options.has_state for tried in transforms]
        self._parts = list(zip(transforms, plans, channels, strict=True))

    def rewrite(self, module: fx.GraphModule, written_places: Sequence[int]) -> None:
        body = fx.Graph()
        results: Any = body.graph_copy(module.graph, {})
        body.output(results)
        _detach_what_leaves(body)
        function = fx.GraphModule(module, body)
        if not calls_transform(body):  # torch.func refuses the checkpoint's hooks.
            recompute_regions(function)

        def staged(*args: Any) -> tuple[Any, ...]:
            calls, written = Recording(), [args[place] for place in written_places]
            with contextlib.ExitStack() as exits:
                exits.enter_context(Setting(recording, calls))
                staging = [Staging(number, *part, written, exits) for number, part in enumerate(self._parts)]
                exits.enter_context(Setting[Sequence[Stage]](stages, staging))
                outputs = function(*args)
            self.host_functions = calls.functions
            return *outputs, calls.token if calls.functions else None

        backend.wrap_graph(module, staged, len(results) + 1)

    def forget_trial(self) -> None:
        """Once the graph is compiled, let go of the tensors of the call that it was made for."""
        del self._parts


def _detach_what_leaves(graph: fx.Graph) -> None:
    """Whatever `fn` hands out, in its aux or through a side effect, has no graph afterwards."""
    inside: dict[fx.Node, None] | None = None
    for node in list(graph.nodes):
        if node.target is begin:
            inside = {}
        elif node.target is end and inside is not None:
            for made in inside:
                value = made.meta.get("example_value")
                users = [user for user in made.users if user not in inside and user is not node]
                if users and isinstance(value, Tensor) and value.requires_grad:
                    with graph.inserting_before(node):
                        detached = graph.call_method("detach", (made,))
                    for user in users:
                        user.replace_input_with(made, detached)
            inside = None
        elif inside is not None:
            inside[node] = None
