"""Pairing each place in `like` with what a save holds for it. Nothing is written until all have been paired.

A tensor in `like` is read with its shape, dtype and placement. Some places are *open*, and take whatever was
saved there, since the state of a rule or an optimizer grows as it steps:

- a plain value, an empty dict, or a list that holds no tensor;
- an object with a `state_dict()`, other than a module;
- a dict with the key `"<size>"`, which is what `opt.init` makes for a class from outside torch.

The keys in `_OPTIONAL` belong to gs.optimizer and the rules, and depend on the release and the run. Either
side may lack them.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from gradsync._errors import UsageError, listing
from gradsync._saving.parts import Path, dotted, is_dense, is_stateful, name_entry, parts_of, state_of
from gradsync._saving.placing import Examples, fill_module_tensor, read_into, read_new
from gradsync._saving.stored import Stored, StoredContainer, StoredTensor, StoredValue, builder_of, walk
from gradsync._torch.modules import named_tensors
from gradsync._tree.distributed import local_of
from gradsync._tree.leaves import Spec, have_same_values
from gradsync._tree.replacing import replace_tensors
from gradsync._tree.state_keys import EXTRA, MASTER, SIZE, SIZES
from gradsync._tree.structure import Tree
from gradsync._tree.unfilled import is_unfilled

Load: TypeAlias = Callable[[], Any]
"""Reads one place, and returns what the result has there."""

_OPTIONAL = (EXTRA, MASTER, SIZES)


def match(saved: Stored, like: Tree, where: str, strict: bool, donate: bool) -> Load:
    """The function that loads `saved` as `like` has it. If the two do not fit, this raises."""
    matcher = _Matcher(saved, donate)
    load = matcher.pair(like, ())
    entries = {id(x): dotted(path) for path, x in walk(saved) if not isinstance(x, StoredContainer)}
    left_over = [name for key, name in entries.items() if key not in matcher.used]
    missing = matcher.missing()
    if (strict or not matcher.used) and (missing or left_over):
        problems = [f"lacks {listing(missing, 4)}"] if missing else []
        if left_over:
            problems.append(f"has {listing(left_over, 4)}, which `like` does not")
        advice = "Pass a `like` of the form that was saved"
        advice += ", or `strict=False` to load what both have." if matcher.used else "."
        raise UsageError(f"{where} {', and '.join(problems)}. {advice}")
    return functools.partial(matcher.run, load)


class _Matcher:
    def __init__(self, saved: Stored, donate: bool) -> None:
        self._saved = {_address(path): node for path, node in reversed(list(walk(saved)))}
        self._donate, self._examples = donate, Examples()
        self.used: set[int] = set()
        self._absent: list[tuple[Path, int | None]] = []
        """The places that the save lacks, each with the id of its tensor if that is a module's."""
        self._fills: dict[int, tuple[Tensor, StoredTensor, Path]] = {}
        self._modules: list[nn.Module] = []
        self._donated: set[int] = set()

    def missing(self) -> list[str]:
        """A tied tensor needs to be saved under only one of its names."""
        return [dotted(path) for path, key in self._absent if key not in self._fills]

    def run(self, load: Load) -> Tree:
        with torch.no_grad():
            result = load()
            filled = {key: fill_module_tensor(own, stored) for key, (own, stored, _) in self._fills.items()}
        for module in self._modules:
            replace_tensors(module, {key: x for key, x in filled.items() if id(x) != key})
        return result

    def pair(self, like: Any, path: Path) -> Load:
        if isinstance(like, nn.Module):
            return self._pair_module(like, path)
        if is_dense(like):
            return self._pair_tensor(like, path)
        parts = None if is_stateful(like) else parts_of(like)
        if parts is None or _is_open(like, parts.children):
            return self._pair_open(like, path)
        loads = [self.pair(child, (*path, key)) for key, child in parts.children.items()]
        added = {
            key: self._as_saved(stored, (*path, key))
            for key in _OPTIONAL
            if type(like) is dict and key not in like and (stored := self._find((*path, key)))
        }

        def load() -> Any:
            result = parts.rebuild([child() for child in loads])
            return result | {key: child() for key, child in added.items()} if added else result

        return load

    def _find(self, path: Path) -> Stored | None:
        return self._saved.get(_address(path))

    def _pair_tensor(self, like: Tensor, path: Path) -> Load:
        self._examples.add(path, like)
        stored = self._find(path)
        if stored is None and path[-1] in _OPTIONAL:
            return Spec.of(like).zeros
        if stored is None:
            self._absent.append((path, None))
            return lambda: like
        tensor = self._checked(stored, like, path)
        if self._donate and not is_unfilled(like) and local_of(like).data_ptr() not in self._donated:
            self._donated.add(local_of(like).data_ptr())
            return lambda: read_into(like, tensor)
        return lambda: read_new(Spec.of(like), tensor)

    def _pair_module(self, module: nn.Module, path: Path) -> Load:
        """The module's own tensors are filled last. Its other state goes through `load_state_dict`."""
        own = {id(x) for tensors in named_tensors(module) for x in tensors.values()}
        others: dict[str, Load] = {}
        for name, x in state_of(module, path).items():
            place = (*path, name)
            if not (is_dense(x) and id(x) in own):
                others[name] = self.pair(x, place) if is_dense(x) else self._pair_open(x, place)
                continue
            self._examples.add(place, x)
            # peft moves a layer that it adapts to `base_layer`, and the pretrained file has the old name.
            stored = self._find(place) or self._find((*path, name.replace(".base_layer.", ".")))
            if stored is None:
                self._absent.append((place, id(x)))
            else:
                self._add_fill(x, self._checked(stored, x, place), place)
        self._modules.append(module)

        def load() -> nn.Module:
            if others:
                module.load_state_dict({name: other() for name, other in others.items()}, strict=False)
            return module

        return load

    def _add_fill(self, own: Tensor, stored: StoredTensor, path: Path) -> None:
        _, first, first_path = self._fills.setdefault(id(own), (own, stored, path))
        if first is stored:
            return
        one, other = (local_of(read_new(Spec.of(own), x)) for x in (first, stored))
        if not have_same_values(one, other):
            raise UsageError(
                f"{name_entry(first_path)} and {name_entry(path)} are tied in `like`, but the save has "
                "different values for them. Build the model without that tie."
            )

    def _checked(self, stored: Stored, like: Tensor, path: Path) -> StoredTensor:
        if like.is_meta:
            raise UsageError(
                f"{name_entry(path)} is on the meta device in `like`, where it can hold no values. Call "
                "`gs.distribute(module)` first, or build it on `world.device`."
            )
        if isinstance(stored, StoredValue) and stored.error:
            raise stored.error
        if not isinstance(stored, StoredTensor):
            found = "a plain value" if isinstance(stored, StoredValue) else f"a {stored.kind[0]}"
        elif stored.shape != like.shape or _kind(stored.dtype) != _kind(like.dtype):
            found = _describe(stored)
        else:
            self.used.add(id(stored))
            return stored
        raise UsageError(
            f"The save has {found} for {name_entry(path)}, but `like` has {_describe(like)}. Build the model "
            "as it was when it was saved."
        )

    def _pair_open(self, like: Any, path: Path) -> Load:
        for place, x in _tensors_in(like, path):
            self._examples.add(place, x)
        stored = self._find(path)
        if stored is None:
            is_empty = isinstance(like, Mapping) and not like  # `dcp.save` keeps no trace of an empty dict.
            if not is_empty and path[-1] not in _OPTIONAL:
                self._absent.append((path, None))
            return lambda: like
        load = self._as_saved(stored, path)
        if not is_stateful(like):
            return load

        def load_state() -> Any:
            like.load_state_dict(load())
            return like

        return load_state

    def _as_saved(self, stored: Stored, path: Path) -> Load:
        if isinstance(stored, StoredContainer):
            build = builder_of(stored.kind, path)
            loads = {key: self._as_saved(child, (*path, key)) for key, child in stored.children.items()}
            return lambda: build({key: load() for key, load in loads.items()})
        self.used.add(id(stored))
        if isinstance(stored, StoredTensor):
            return lambda: read_new(self._examples.spec_for(stored, path), stored)
        if stored.error:
            raise stored.error
        return lambda: stored.value


def _address(path: Path) -> str | None:
    return dotted(path) if path else None


def _is_open(like: Any, children: Mapping[Any, Any]) -> bool:
    if isinstance(like, Mapping):
        return not children or SIZE in children
    return type(like) in (list, tuple) and not _needs_pairing(like)


def _needs_pairing(node: Any) -> bool:
    """Whether `node` holds a tensor, a stateful object, or a container that only `like` can supply."""
    if isinstance(node, Tensor) or is_stateful(node):
        return True
    parts = parts_of(node)
    if parts is None:
        return False
    return type(node) not in (list, tuple, dict) or any(map(_needs_pairing, parts.children.values()))


def _tensors_in(node: Any, path: Path) -> Iterator[tuple[Path, Tensor]]:
    """The tensors in an open place. A torch optimizer's parameters take the paths of their states."""
    if isinstance(node, torch.optim.Optimizer):
        params = [x for group in node.param_groups for x in group["params"]]
        yield from (((*path, "state", index), x) for index, x in enumerate(params))
    elif is_dense(node):
        yield path, node
    elif parts := parts_of(node):
        for key, child in parts.children.items():
            yield from _tensors_in(child, (*path, key))


def _kind(dtype: torch.dtype) -> tuple[bool, bool]:
    return dtype.is_floating_point, dtype.is_complex


def _describe(x: Tensor | StoredTensor) -> str:
    return f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}"
