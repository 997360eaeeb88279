"""Filling a distributed module with `init`, one submodule at a time.

Every rank runs `init` on whole tensors, with the same random numbers, and keeps its rows. A tensor becomes
whole when `init` first touches it, since a parent's `init` may write the weights of its children. Until it is
written it holds a marker, which shows afterwards whether `init` has filled it.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import optree
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gradsync._autodiff.generators import generator_states, keeping_generators, set_generators
from gradsync._collectives.broadcast import broadcast_tree
from gradsync._collectives.distribute import channels_of, check_on_mesh, cut
from gradsync._collectives.shards import gather_tree
from gradsync._errors import UsageError
from gradsync._guard.hashes import fingerprint
from gradsync._torch.modules import point_shard
from gradsync._tree.distributed import Placement, is_distributed, local_of, own_rows
from gradsync._tree.leaves import is_inexact
from gradsync._tree.replacing import all_tensors, replace_tensors, successor
from gradsync._tree.unfilled import Unfilled, is_unfilled

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

_MARKER = 0xA5
"""Each byte of an integer tensor that was not written. A floating one holds NaN."""
_SAMPLE_SIZE = 4096
_TRAITS = (
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "requires_grad")),
    *(Tensor.dim, Tensor.size, Tensor.numel),
)


def unfilled_like(name: str, tensor: Tensor, mesh: "DeviceMesh", device: torch.device) -> Tensor:
    """What takes the place of a module's tensor on the meta device. Only a floating parameter is sharded."""
    if not (isinstance(tensor, nn.Parameter) and is_inexact(tensor)):
        return Unfilled(name, tensor, device)
    placement = Placement(mesh, is_sharded=tensor.ndim > 0)
    return placement.wrap(Unfilled(name, own_rows(tensor, placement), device), tensor.shape)


def initialize(
    module: nn.Module, init: Callable[[nn.Module], object], mesh: "DeviceMesh", device: torch.device
) -> None:
    """`module.apply(init)`, for a module that is distributed over `mesh`."""
    own = start = generator_states(device)
    for channel in channels_of(mesh):
        start = broadcast_tree(start, 0, channel, in_place=False)
    tensors = _WholeTensors(module, mesh, device)

    def fill(sub: nn.Module) -> None:
        with tensors:
            init(sub)
        tensors.keep_rows()

    with keeping_generators(device, start), torch.no_grad():
        module.apply(fill)
        end = generator_states(device)
    if all(map(torch.equal, own, start)):  # Ranks that were seeded alike stay so, and the others stay apart.
        set_generators(device, end)
    tensors.finish()


class _WholeTensors(TorchFunctionMode):
    """Inside it, an operator gets a whole tensor in place of a sharded or an unfilled one of the module."""

    def __init__(self, module: nn.Module, mesh: "DeviceMesh", device: torch.device) -> None:
        super().__init__()
        self._module, self._mesh, self._device = module, mesh, device
        self._parameters = dict(module.named_parameters())
        held = all_tensors(module).items()
        self._tensors = {name: x for name, x in held if is_distributed(x) or is_unfilled(x)}
        self._names = {id(x): name for name, x in self._tensors.items()}
        self._whole: dict[str, Tensor] = {}
        """The sharded tensors that the current call has touched, and the others that any call has."""
        self._partly_filled: set[str] = set()
        self._samples: dict[str, str] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _TRAITS:
            given: Any = args, kwargs
            args, kwargs = optree.tree_map(self._as_whole, given, is_leaf=_is_size)
        return func(*args, **kwargs or {})

    def keep_rows(self) -> None:
        """Put this rank's rows of the whole tensors into the module, and free the rest."""
        for name in [name for name in self._whole if is_distributed(self._tensors[name])]:
            whole, parameter = self._whole.pop(name), self._tensors[name]
            if (whole.shape, whole.dtype) != (parameter.shape, parameter.dtype):
                raise UsageError(f"init changed the shape or dtype of {name!r}. Write into it with `copy_`.")
            missing = whole.isnan()
            if is_unfilled(parameter) and missing.any():
                self._partly_filled.add(name)
            elif not missing.any():
                self._partly_filled.discard(name)
            if is_unfilled(parameter) and whole.numel() and missing.all():
                self._partly_filled.discard(name)
                continue
            self._samples[name] = _sample(whole)
            point_shard(parameter, local_of(cut(whole, self._mesh)))

    def finish(self) -> None:
        """Give the module its filled buffers, and raise unless all ranks have computed the same."""
        now = dict(self._module.named_parameters())
        if replaced := [name for name, x in now.items() if x is not self._parameters.get(name)]:
            raise UsageError(
                f"init assigned a new parameter to {replaced[0]!r}. Write into the one that is there, as "
                "`nn.init` does. Add and tie parameters before gs.distribute."
            )
        if self._partly_filled:
            raise UsageError(
                f"init filled only a part of {min(self._partly_filled)!r}, which had no values. "
                "Fill all of it, or none and leave it to `gs.load`."
            )
        filled = {name: x for name, x in self._whole.items() if _is_filled(x)}
        old = self._tensors
        replace_tensors(self._module, {id(old[name]): successor(old[name], x) for name, x in filled.items()})
        check_on_mesh(self._samples | {name: _sample(x) for name, x in filled.items()}, self._mesh)

    def _as_whole(self, arg: Any) -> Any:
        name = self._names.get(id(arg))
        if name is None:
            return arg
        if name not in self._whole:
            if not is_unfilled(arg):
                self._whole[name] = gather_tree({name: arg}, "gs.distribute", copy=True)[name]
            elif is_inexact(arg):
                self._whole[name] = torch.full(arg.shape, torch.nan, dtype=arg.dtype, device=self._device)
            else:
                self._whole[name] = torch.empty(arg.shape, dtype=arg.dtype, device=self._device)
                self._whole[name].view(-1).view(torch.uint8).fill_(_MARKER)
        return self._whole[name]


def _is_size(node: Any) -> bool:
    return isinstance(node, torch.Size)


def _is_filled(x: Tensor) -> bool:
    if is_inexact(x):
        return not x.isnan().any()
    return not x.numel() or bool((x.reshape(-1).view(torch.uint8) != _MARKER).any())


def _sample(x: Tensor) -> str:
    """A hash of some of the elements, which shows random numbers that did not come from torch."""
    return fingerprint(x.reshape(-1)[:: x.numel() // _SAMPLE_SIZE + 1])
