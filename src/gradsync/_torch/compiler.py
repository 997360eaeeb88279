"""Dynamo and Inductor."""

import contextlib
import functools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.autograd.graph import Node

_T = TypeVar("_T")
_LOCAL = re.compile(r"L(\[[^]]*]|\.__closure__|\.cell_contents)+")  # No attribute leads to it.
_WEIGHT = re.compile(r"\._config\b.*\.(weights|scale)\b")  # It is a transform's weight or loss scale.
_FEW_INPUTS = 256  # A C++ wrapper is one function, which for a large model takes long to build.


_PIECEWISE_LINEAR = [
    "Threshold",
    "LeakyRelu",
    "Hardtanh",
    "MaxPool2DWithIndices",
    "AvgPool2D",
    "AdaptiveAvgPool2D",
]


_ZERO_SECOND_DERIVATIVES = {f"{name}BackwardBackward0" for name in _PIECEWISE_LINEAR}


def has_zero_second_derivative(node: Node) -> bool:
    """Whether `node` differentiates a slope such as ReLU's, and so sends only zeros to its second input."""
    return node.name() in _ZERO_SECOND_DERIVATIVES


def compile_graph(
    graph: torch.fx.GraphModule,
    inputs: list[Any],
    mode: str | None,
    is_deterministic: bool,
    calls_python: bool,
) -> Callable[..., Sequence[Any]]:
    """What `torch.compile` does with a graph from dynamo.

    If it `is_deterministic`, neither tuning nor fusion changes a bit, so ranks whose graphs are cut
    differently still agree.

    On a CPU, calling the kernels from C++ saves a tenth of a small step. That wrapper refuses some graphs,
    and may crash where it calls an operator through Python, so it is not tried if the graph `calls_python`.
    """
    from unittest import mock

    from torch._dynamo.exc import RestartAnalysis
    from torch._functorch import config
    from torch._inductor.codegen.cpp_wrapper_cpu import CppWrapperCpu
    from torch._inductor.compile_fx import compile_fx  # Importing the compiler takes seconds.

    # AOTAutograd's cache forgets that an operator has made a constant of a float, and so would freeze it.
    has_floats = any(isinstance(node.meta.get("example_value"), torch.SymFloat) for node in graph.graph.nodes)
    build: Callable[..., Callable[..., Sequence[Any]]] = cast(Any, compile_fx)
    if has_floats:
        build = cast(Any, config).patch(enable_autograd_cache=False)(build)
    # Dynamo's guards have checked the sizes of the inputs already.
    options = mode_options(mode) | {"size_asserts": False, "deterministic": is_deterministic}
    options["emulate_precision_casts"] = is_deterministic
    if (
        not calls_python
        and len(inputs) <= _FEW_INPUTS
        and all(x.is_cpu for x in inputs if isinstance(x, Tensor))
    ):
        try:
            with mock.patch.object(CppWrapperCpu, "load_custom_op_wrapper", side_effect=NotImplementedError):
                return build(graph, inputs, config_patches=options | {"cpp_wrapper": True})
        except RestartAnalysis:
            raise
        except Exception:
            pass
    return build(graph, inputs, config_patches=options)


def mode_options(mode: str | None) -> dict[str, Any]:
    """Inductor's options for a mode of `torch.compile`. An unknown one is a `RuntimeError`."""
    if mode is None:
        return {}
    from torch._inductor import list_mode_options

    return dict(list_mode_options(str(mode) or "''"))


def uses_cuda_graphs(mode: str | None) -> bool:
    return bool(mode_options(mode).get("triton.cudagraphs"))


def mark_static_address(tensor: Tensor) -> None:
    """Let a CUDA graph use `tensor` in place. It is recorded again if a later tensor lies elsewhere."""
    from torch._dynamo import mark_static_address

    mark_static_address(tensor, guard=False)


def compiler_settings(versions: int, static_ints: bool) -> contextlib.AbstractContextManager[Any]:
    """Let dynamo keep this many graphs of one function, trace `torch.autograd.grad`, and notice new hooks."""
    from torch._dynamo import config

    wanted = {"recompile_limit": versions, "specialize_int": static_ints, "trace_autograd_ops": True}
    wanted["skip_nnmodule_hook_guards"] = False
    known = {name: value for name, value in wanted.items() if hasattr(config, name)}
    return cast(contextlib.AbstractContextManager[Any], config.patch(known))


def is_compiling() -> bool:
    """Whether dynamo or a backend is at work. In torch 2.11 the public function is false for a backend."""
    return torch.compiler.is_compiling() or torch._guards.TracingContext.try_get() is not None


def is_turned_off() -> bool:
    """Whether the user has turned `torch.compile` off, as `TORCH_COMPILE_DISABLE=1` does.

    So does a forced backend, and a dispatch mode, such as a counter of FLOPs, which must see every operator.
    """
    from torch._dynamo import config, eval_frame

    is_disabled = config.disable or os.environ.get("TORCHDYNAMO_DISABLE") == "1"
    has_mode, stance = torch._C._len_torch_dispatch_stack() > 0, eval_frame._stance
    return bool(is_disabled or has_mode or stance.stance == "force_eager" or stance.backend)


def vary_local_floats(restarts: bool = True) -> None:
    """While dynamo traces: have it start again if it has made constants of floats in arguments or variables.

    By itself it would compile for the first value, and again once that has changed. A caller that ends this
    trace anyway needs no `restarts`.
    """
    from torch._dynamo.exc import TensorifyScalarRestartAnalysis
    from torch._dynamo.pgo import auto_dynamic, get_code_state
    from torch._dynamo.symbolic_convert import InstructionTranslator

    tracer = InstructionTranslator.current_tx()
    code = tracer.f_code
    constants = [
        entry
        for key, state in get_code_state().items()
        if (key.name, key.firstlineno) == (code.co_name, code.co_firstlineno)
        for source, entry in state.automatic_dynamic.items()
        if type(entry.scalar) is float and (_LOCAL.fullmatch(source) or _WEIGHT.search(source))
    ]
    for entry in constants:
        entry.scalar = auto_dynamic
    if constants and restarts:
        tracer.speculation_log.clear()  # The next trace takes other steps.
        raise TensorifyScalarRestartAnalysis


def keep_float_outputs_varying(module: torch.fx.GraphModule) -> None:
    """Dynamo returns a computed float through `scalar_tensor`, of which the compiler makes a constant."""
    for node in module.graph.find_nodes(op="call_function", target=torch.scalar_tensor):
        number = node.args[0].meta.get("example_value") if isinstance(node.args[0], torch.fx.Node) else None
        if isinstance(number, torch.SymFloat) and node.kwargs == {"dtype": torch.float64}:
            node.target, node.kwargs = number_as_tensor, {}
    module.recompile()


def number_as_tensor(number: Any) -> Tensor:
    """A number, which may vary from call to call, as a 0-d tensor. The compiler follows a product."""
    tensor: Tensor = torch.ones((), dtype=torch.float64, device="cpu") * number
    return tensor


def without_compiling(function: Callable[..., Any]) -> Callable[..., Any]:
    """Runs a graph that dynamo has for `function`, if one fits, and otherwise `function` itself."""
    from torch._dynamo import run

    return cast(Callable[..., Any], run(function))


def storage_ids(tensors: Iterable[Tensor]) -> Iterator[int]:
    """A number for each tensor's storage, which tensors share just when they share that storage."""
    return map(cast(Any, torch._C)._storage_id, tensors)


def run_while_tracing(function: _T) -> _T:
    """Dynamo calls `function` as it traces, and keeps the result with no guard.

    It is `torch.compiler.assume_constant_result`, which would import the compiler.
    """
    cast(Any, function)._dynamo_marked_constant = True
    return function


def never_compile(function: Any, callees: bool) -> None:
    """When `function` is called, dynamo leaves its frame alone, and with `callees` all frames beneath it."""
    frames: Any = torch._C._dynamo.eval_frame
    skip, default = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
    frames.set_code_exec_strategy(
        function.__code__, frames._FrameExecStrategy(skip, skip if callees else default)
    )


@functools.cache
def outside_dynamo() -> Callable[..., Any]:
    """Calls a function with dynamo's hook on Python's frames removed. Even unused, that slows every call."""
    return cast(Callable[..., Any], torch.compiler.disable(lambda function, *args: function(*args)))


def never_inline(function: Any, condition: Callable[[], bool], reason: str) -> None:
    """While `condition()` holds, dynamo ends its graph at a call of `function`, and quotes `reason`."""
    function._torchdynamo_disable, function._torchdynamo_disable_msg = _Condition(condition), reason


class _Condition:
    def __init__(self, holds: Callable[[], bool]) -> None:
        self._holds = holds

    def __bool__(self) -> bool:
        return self._holds()


def graph_breaks() -> dict[str, int]:
    """How often dynamo has ended a graph for each reason, in this process."""
    from torch._dynamo.utils import counters

    return dict(counters["graph_break"])


@contextlib.contextmanager
def tracing_saved_tensor_hooks() -> Iterator[None]:
    """Let saved-tensor hooks run while the compiler traces, which it turns off."""
    defer = torch._C._autograd._saved_tensors_hooks_set_tracing
    before = defer(False)
    try:
        yield
    finally:
        defer(before)


def as_parameter(tensor: Tensor) -> Tensor:
    """`nn.Parameter(tensor.detach())`, in a third of the time. Dynamo keeps a parameter's shape constant."""
    return Tensor._make_subclass(torch.nn.Parameter, tensor, True)


def calls_transform(graph: torch.fx.Graph) -> bool:
    """Whether a graph from dynamo enters a `torch.func` transform."""
    return any("_increment_nesting" in node.name for node in graph.nodes)


def is_under_func() -> bool:
    """Whether a `torch.func` transform encloses the caller, in a way that dynamo can follow."""
    return bool(torch._C._are_functorch_transforms_active())


def calls_function(graph: torch.fx.Graph) -> bool:
    """Whether a graph from dynamo holds an `autograd.Function`."""
    return any("autograd_function_apply" in node.name for node in graph.nodes)
