"""Clipping and `opt.step` as one node each in a graph of `gs.jit`.

Dynamo traces only the short functions here that walk the arguments, and so guards all of them. The node
itself is the usual code, which the compiler runs on fake tensors. A node that cannot be compiled says why,
and dynamo then runs the public function eagerly, which also raises the usual errors.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, fx

from gradsync._autodiff.scope import is_nested
from gradsync._autodiff.tracing import tracing
from gradsync._errors import UsageError
from gradsync._step.compiled.handouts import Stepped
from gradsync._step.inlined.program import CannotInline, Invocation, program_of
from gradsync._torch.compiler import is_compiling, number_as_tensor, outside_dynamo, uses_cuda_graphs
from gradsync._tree.structure import Tree, flatten, map_tensors
from gradsync._tree.traced import MODULE, is_known, plain, refilled, tensors_in, thawed

REFUSAL = "gradsync runs eagerly: "
"""How a node's reason begins, so that it can be found among dynamo's words."""
FUNCTIONS: dict[str, Callable[..., Any]] = {}
"""What the nodes run, by the names that messages give them."""


def is_in_graph() -> bool:
    """Whether dynamo is tracing the caller for `gs.jit`."""
    return torch.compiler.is_dynamo_compiling() and tracing.is_between_transforms()


def is_left_out() -> bool:
    """Whether the caller runs under `gs.jit`, but untraced, as in a loop with a graph break."""
    is_outside = tracing.is_jitting and not (tracing.is_trial or is_compiling())
    return is_outside and tracing.is_between_transforms() and not is_nested()


def run_alone(name: str, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call `function` as a graph of its own, or raise `CannotInline`.

    A rank whose step is one graph gets the compiled bits, and the eager ones could differ from those.
    """
    program = program_of((name, tracing.report), find_steps)
    try:
        return outside_dynamo()(program.run, Invocation(function, args, kwargs))
    except CannotInline as error:
        program.obstacle = str(error)
        tracing.report.eager.setdefault(name, program.obstacle)
        raise


def measure(name: str, tree: Tree) -> Tensor:
    """The function called `name`, which takes a tree to one tensor."""
    return _measure(name, plain(tree))


def clip(grads: Tree, max_norm: float) -> Tree:
    return refilled(grads, iter(_clip(plain(grads), plain(max_norm))))


def step(
    recipe: Mapping[str, Any], params: Tree, grads: Tree, opt_state: Tree, donate: bool
) -> tuple[Tree, Tree]:
    """`opt.step`. `recipe` has the optimizer's settings and those of this step."""
    new = _step(plain(recipe), plain(params), plain(grads), plain(opt_state), donate)
    if new:
        params, opt_state = refilled((params, opt_state), iter(new))
    return params, opt_state


def _measure(name: str, tree: Tree) -> Tensor:
    tree = thawed(tree)
    with _refusing(name, tree, allows_modules=False):
        result: Tensor = FUNCTIONS[name](tree)
    return result


def _clip(grads: Tree, max_norm: Any) -> list[Tensor]:
    grads = thawed(grads)
    with _refusing("gs.clip_by_global_norm", grads, allows_modules=False):
        if not isinstance(max_norm, int | float | torch.SymInt | torch.SymFloat) or not max_norm >= 0:
            raise UsageError("max_norm is not a Python number, 0 or more.")
        return tensors_in(FUNCTIONS["gs.clip_by_global_norm"](grads, _as_input(max_norm)), grads)


def _step(recipe: dict[str, Any], params: Tree, grads: Tree, opt_state: Tree, donate: bool) -> list[Tensor]:
    """The new tensors of the parameters and the state, or none if it has updated all of them in place."""
    recipe, params, grads, opt_state = thawed((recipe, params, grads, opt_state))
    with _refusing("opt.step", (recipe, params, grads, opt_state), allows_modules=True), torch.no_grad():
        owned: dict[int, Tensor] = {}
        tree = _opened(params, owned)
        settings = {name: _with_inputs(value, name) for name, value in recipe.items()}
        state = _with_counts_on_device(tree, opt_state) if uses_cuda_graphs(tracing.mode) else opt_state
        new = FUNCTIONS["opt.step"](tree, grads, state, **settings)
        old = tree, opt_state
        if _form(new[1]) != _form(opt_state):
            raise UsageError("It changes the form of the state. Start from `opt.init(params)`.")
        pairs = list(zip(tensors_in(old, old), tensors_in(new, old), strict=True))
        # A step count that has moved to a device stays there, since a copy back would make the host wait.
        staying = [(x, value) for x, value in pairs if value.device == x.device]
        written = [(x, value) for x, value in staying if value is not x and (donate or id(x) in owned)]
        if len({x.untyped_storage() for x, _ in written}) < len(written):
            raise UsageError("Some tensors that it updates in place lie in one storage.")
        for x, value in written:
            x.copy_(value)
        if donate and len(staying) == len(pairs):
            return []
        in_place = {id(value): x for x, value in written}
        return [in_place.get(id(x), x) for x in tensors_in(new, (params, opt_state))]


NODES = [_measure, _clip, _step]


def find_steps(module: fx.GraphModule) -> Stepped:
    """The parameters that `opt.step` updates in place in a graph of dynamo's, and those that it replaces."""
    stepped, replaced = set(), set()
    for node in module.graph.find_nodes(op="call_function", target=_step):
        given = fx.node.map_arg(node.args[1], lambda x: x.meta["example_value"])
        stepped |= {x.untyped_storage() for x in flatten(given)[0] if isinstance(x, Tensor)}
        if results := node.meta["example_value"]:
            outside_modules = {x.untyped_storage() for x in tensors_in(given, given)}
            replaced |= outside_modules - {x.untyped_storage() for x in results}
    return Stepped(frozenset(stepped - replaced), frozenset(replaced))


@contextlib.contextmanager
def _refusing(name: str, arguments: Tree, allows_modules: bool) -> Iterator[None]:
    """Turn each error into the kind at which dynamo ends its graph."""
    try:
        has_modules = any(MODULE in path for path in flatten(arguments)[1].paths)
        if not is_known(arguments) or (has_modules and not allows_modules):
            raise UsageError("It got something other than plain tensors in dicts, lists and tuples.")
        if is_nested():
            raise UsageError("It is inside a transform that runs eagerly.")
        yield
    except UsageError as error:
        raise NotImplementedError(f"{REFUSAL}{name}: {error}<end>") from None


def _opened(tree: Tree, owned: dict[int, Tensor]) -> Tree:
    """`tree` with each module's parameters in its place, which join `owned`. A shared one comes once."""
    if isinstance(tree, dict) and MODULE in tree:
        own = {name: x for name, x in tree[MODULE].items() if id(x) not in owned}
        owned |= {id(x): x for x in own.values()}
        return own
    if isinstance(tree, dict):
        return {key: _opened(x, owned) for key, x in tree.items()}
    return [_opened(x, owned) for x in tree] if isinstance(tree, list | tuple) else tree


def _with_counts_on_device(params: Tree, opt_state: Tree) -> Tree:
    """`opt_state`, with each parameter's state on its device. A CUDA graph cannot count on the host."""
    leaves, structure = flatten(params)
    devices = {
        path: x.device for path, x in zip(structure.paths, leaves, strict=True) if isinstance(x, Tensor)
    }
    return {
        path: map_tensors(functools.partial(Tensor.to, device=devices.get(path), non_blocking=True), state)
        for path, state in opt_state.items()
    }


def _form(opt_state: Tree) -> dict[str, Any]:
    leaves, structure = flatten(opt_state)
    return {path: getattr(x, "dtype", None) for path, x in zip(structure.paths, leaves, strict=True)}


def _with_inputs(value: Any, name: str) -> Any:
    """The hyperparameter `name`, with tensors for the numbers that vary from call to call.

    A tensor is never checked, and counts as switched on, so only a value that is valid and on becomes one.
    """
    if isinstance(value, dict):
        return {key: _with_inputs(x, key) for key, x in value.items()}
    if isinstance(value, list | tuple):
        return tuple(_with_inputs(x, name) for x in value)
    if not isinstance(value, torch.SymFloat | torch.SymInt):
        return value
    if name == "lr_scale" or (value >= 0 if name == "lr" else value > 0 and value < 1):
        return _as_input(value)
    return float(value)


def _as_input(number: Any) -> Any:
    """A number that varies as a 0-d tensor. The compiler would make a constant of it in most other uses."""
    return number_as_tensor(number) if isinstance(number, torch.SymFloat | torch.SymInt) else number
