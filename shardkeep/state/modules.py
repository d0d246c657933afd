"""A module's state under the names that it would have with no wrapper."""

from __future__ import annotations

import contextlib
import functools
from collections import ChainMap, OrderedDict
from collections.abc import Container, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

from shardkeep.common import torch_private
from shardkeep.common.tensor_bytes import to_bytes
from shardkeep.common.torch_private import EXTRA_STATE, WRAPPER_ATTRIBUTES, FlatPart
from shardkeep.errors import some, warn
from shardkeep.state import handlers, shards
from shardkeep.state.guard import guarding
from shardkeep.state.markers import Sharded
from shardkeep.state.names import without_wrappers
from shardkeep.state.problems import Refusal
from shardkeep.state.trial import Copies, Tried, instead_of, stand_in

Kept = frozenset[str] | None
"""For a `Trainable`, the names of the frozen weights that it holds. None for a whole module."""

_BARE = (torch.Tensor, nn.Parameter)
_PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)


def _memory(value: Any) -> Any:
    local = shards.local_part(value)
    is_dense = type(local) in _BARE and local.layout is torch.strided and local.numel()
    return (local.data_ptr(), local.shape) if is_dense else id(value)


def _is_equal(one: Any, two: Any) -> bool:
    are_dense = type(one) in _BARE and type(two) in _BARE
    return are_dense and one.shape == two.shape and to_bytes(one) == to_bytes(two)


def _is_below(name: Any, prefixes: Container[str]) -> bool:
    text = str(name)
    return "" in prefixes or any(
        text[: at + 1] in prefixes for at, c in enumerate(text) if c == "."
    )


class ModuleState:
    """`entries` is the state dict, and `parameters` what optimizers may hold, in model order."""

    def __init__(self, module: nn.Module, kept: Kept = None) -> None:
        self._module = module = torch_private.without_fabric(module)
        self._wrapped = False
        self._parallel: set[str] = set()
        self._inside = list(self._walk(module, ""))
        self._fsdp1 = [inner for _, inner in self._inside if torch_private.is_fsdp1(inner)]
        self._custom = torch_private.with_own_state_dicts(self._inside)
        self._keys: dict[Any, Any] = {}
        self.entries: OrderedDict[Any, Any] = OrderedDict()
        self.parameters: dict[str, torch.Tensor | FlatPart] = {}
        self._raw: dict[Any, Any] = {}
        """The state dict as the module gave it, with the wrappers in its names."""
        self._read_fsdp1() if self._fsdp1 else self._read()
        self.left_out = set() if kept is None else self._leave_out_frozen(kept)
        """The names of the entries that a `Trainable` does without."""
        flattened = any(map(torch_private.is_flattened, self.parameters.values()))
        if flattened or torch_private.lost_parameters_to_fsdp1(module):
            raise Refusal("a part of an FSDP1 model", "Pass the FSDP wrapper that holds it.")

    def _walk(self, module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
        yield prefix, module
        parallel = isinstance(module, _PARALLEL)
        if parallel:
            self._parallel.add(prefix)
        for name, child in torch_private.children(module).items():
            if child is not None:
                wrapper = name in WRAPPER_ATTRIBUTES or (parallel and name == "module")
                self._wrapped |= wrapper
                yield from self._walk(child, prefix if wrapper else f"{prefix}{name}.")

    def _plain_name(self, key: Any) -> Any:
        if not self._wrapped or not isinstance(key, str):
            return key
        prefix, passed = "", None
        for name in key.split("."):
            if name == "module" and prefix in self._parallel and passed != prefix:
                passed = prefix
            elif name not in WRAPPER_ATTRIBUTES:
                prefix += f"{name}."
        return prefix[:-1]

    def _read(self) -> None:
        module = self._module
        # Detaching thousands of DTensors would be much of the pause, so the parameters themselves
        # are taken, unless an override or a hook might change what it is given.
        stock = _is_stock(module, "state_dict") and not self._custom
        self._raw = module.state_dict(keep_vars=True) if stock else module.state_dict()
        for key, value in self._raw.items():
            name = self._plain_name(key)
            self._keys[name], self.entries[name] = key, value
        if versions := torch_private.module_versions(self._raw):
            # A wrapper and the module in it get the same name. The module's version comes last.
            named = {self._plain_name(prefix): entry for prefix, entry in versions.items()}
            torch_private.set_module_versions(self.entries, named)
        # This must follow `state_dict`, which makes FSDP2 put back its sharded parameters.
        for prefix, inner in self._inside:
            for name, parameter in torch_private.own_parameters(inner).items():
                if parameter is not None:
                    self.parameters[prefix + name] = parameter

    def _read_fsdp1(self) -> None:
        """Straight from the flat shards: FSDP1's own state dicts gather each unit and copy it."""
        parts: dict[int, dict[str, FlatPart]] = {}
        for wrapper in self._fsdp1:
            if torch_private.flattens_dtensors(wrapper):
                raise Refusal("an FSDP1 model with tensor parallelism", "Use `fully_shard`.")
            for part in torch_private.flat_parts(wrapper):
                for owner, name in part.places:
                    parts.setdefault(id(owner), {})[name] = part
        versions = {}
        for prefix, inner in self._inside:
            versions[prefix[:-1]] = {"version": torch_private.module_version(inner)}
            flat = parts.get(id(inner), {})
            for name, part in flat.items():
                local = part.shard[part.offset : part.offset + part.length]
                self.entries[prefix + name] = shards.flat(local, part.shape, part.first)
                self.parameters[prefix + name] = part
            for name, tensor in torch_private.own_parameters(inner).items():
                if not (tensor is None or name in flat or torch_private.is_flat_parameter(tensor)):
                    self.entries[prefix + name] = self.parameters[prefix + name] = tensor
            self.entries.update(
                {prefix + n: b for n, b in torch_private.own_buffers(inner).items()}
            )
            if type(inner).get_extra_state is not nn.Module.get_extra_state:
                self.entries[prefix + EXTRA_STATE] = inner.get_extra_state()
        torch_private.set_module_versions(self.entries, versions)

    def _leave_out_frozen(self, despite: frozenset[str]) -> set[Any]:
        trained = {
            name: it
            for name, it in self.parameters.items()
            if (it.parameter if isinstance(it, FlatPart) else it).requires_grad or name in despite
        }
        wanted = trained | self._buffers()
        # A module's own `state_dict` may give other names, and more than parameters and buffers.
        renamed = {_memory(it): name for name, it in wanted.items() if name not in self.entries}
        left = {name for name in self.parameters if name in self.entries and name not in trained}
        added = [
            name
            for name, it in self.entries.items()
            if name not in wanted and name not in left and not str(name).endswith(EXTRA_STATE)
            if renamed.pop(_memory(it), None) is None
        ]
        left.update(self._of_frozen_weights(added, trained) if added else ())
        for name in left:
            del self.entries[name]
        self.entries.update({name: wanted[name] for name in renamed.values() if name in trained})
        owners = {str(name).rpartition(".")[0] for name in self.entries}
        versions = torch_private.module_versions(self.entries) or {}
        kept = {prefix: it for prefix, it in versions.items() if prefix in owners or not prefix}
        torch_private.set_module_versions(self.entries, kept)
        return left

    def _of_frozen_weights(self, added: list[Any], trained: dict[str, Any]) -> list[Any]:
        """Those added entries that are a frozen weight, or its scales. Any other may change."""
        frozen = {name: it for name, it in self.parameters.items() if name not in trained}
        memories = set(map(_memory, frozen.values()))
        prefixes = {f"{name}." for name in frozen}
        prefixes.update(p for p, it in self._inside if torch_private.is_quantized_layer(it))
        layers = {
            name.rpartition(".")[0]
            for name, it in frozen.items()
            if isinstance(it, torch.Tensor) and not (it.is_floating_point() or it.is_complex())
        }
        return [
            name
            for name in added
            if _memory(self.entries[name]) in memories
            or str(name).rpartition(".")[0] in layers
            or _is_below(name, prefixes)
        ]

    def _buffers(self) -> dict[str, Any]:
        return {
            prefix + name: buffer
            for prefix, inner in self._inside
            for name, buffer in torch_private.own_buffers(inner).items()
        }

    def unsaved(self) -> dict[str, Any]:
        """The non-persistent buffers, as they are now."""
        return {
            prefix + name: buffer
            for prefix, inner in self._inside
            if torch_private.has_non_persistent_buffers(inner)
            for name, buffer in torch_private.non_persistent_buffers(inner).items()
        }

    def unsaved_on_meta(self) -> list[str]:
        return [name for name, buffer in self.unsaved().items() if buffer.is_meta]

    def warnings(self, path: list[Any], *, saving: bool) -> list[str]:
        def paths(names: Iterable[Any]) -> str:
            return some("/".join(map(str, [*path, name])) for name in names)

        if self._custom and self._fsdp1:
            return [
                "Under FSDP1, the state dict override or hook of "
                f"{paths(prefix[:-1] for prefix in self._custom)} is not run, so what it adds is "
                "neither saved nor restored. Keep that in a buffer or in `get_extra_state`, or "
                "use `fully_shard`."
            ]
        if saving and (strays := self._strays()):
            return [
                f"The module gives {paths(strays)} in its state dict and cannot load them, as "
                "some 4-bit layers do. It will restore only into a model that has the "
                "same values there. For frozen weights, save `shardkeep.Trainable(model)` instead."
            ]
        return []

    def _strays(self) -> list[Any]:
        """The entries that the module's own `state_dict` adds, and that no code of it takes."""
        if not self._custom or not _is_stock(self._module, "load_state_dict"):
            return []
        own = self.parameters.keys() | self._buffers().keys()
        added = [n for n in self.entries if n not in own and not str(n).endswith(EXTRA_STATE)]
        return [name for name in added if not _is_below(name, self._loaders)]

    @functools.cached_property
    def _loaders(self) -> set[str]:
        """The prefixes of the modules that have loading code of their own."""
        return {p for p, it in self._inside if not torch_private.loads_by_copying([it])}

    def _frozen_to_hand_over(self) -> dict[Any, Any]:
        """What a `Trainable` leaves out, and loading code may count on. It gets the live ones."""
        stock = _is_stock(self._module, "load_state_dict")
        packed = {p for p, it in self._inside if handlers.of(it).rejects_frozen_entries}
        return {
            name: self._raw[key]
            for name, key in (self._keys.items() if self.left_out else ())
            if name in self.left_out and (not stock or _is_below(name, self._loaders))
            if not (stock and _is_below(name, packed))
        }

    @functools.cached_property
    def loads_by_copying(self) -> bool:
        is_stock = _is_stock(self._module, "load_state_dict")
        return is_stock and torch_private.loads_by_copying(inner for _, inner in self._inside)

    @property
    def takes_only_its_tensors(self) -> bool:
        inside = (inner for _, inner in self._inside)
        return self.loads_by_copying and all(map(torch_private.takes_only_its_tensors, inside))

    @property
    def can_be_tried(self) -> bool:
        return not self._fsdp1 and self.entries.keys() <= self._keys.keys()

    def scalars(self) -> list[Any]:
        """The names of the tensors with no dimension, which torch also fills from one of one."""
        return [n for n, it in self.entries.items() if type(it) in _BARE and not it.ndim]

    @functools.cached_property
    def _absent(self) -> tuple[str, ...]:
        children = ((prefix, torch_private.children(inner)) for prefix, inner in self._inside)
        return tuple(
            f"{p}{name}." for p, them in children for name, it in them.items() if it is None
        )

    def is_elsewhere(self, key: Any) -> bool:
        """Whether it belongs to a layer that was set to None, as a pipeline stage does."""
        return isinstance(key, str) and key.startswith(self._absent)

    @functools.cached_property
    def _raw_prefixes(self) -> dict[str, str]:
        """From the beginning of a plain name to that beginning in the module's own state dict."""
        prefixes = {"": ""}
        for key in self._raw if self._wrapped else ():
            *path, _ = str(key).split(".")
            for count in range(1, len(path) + 1):
                raw = ".".join(path[:count]) + "."
                prefixes[self._plain_name(raw + "x")[:-1]] = raw
        return prefixes

    def _raw_name(self, name: Any) -> Any:
        if not isinstance(name, str):
            return name
        ends = (at + 1 for at in reversed(range(len(name))) if name[at] == ".")
        end = next((end for end in ends if name[:end] in self._raw_prefixes), 0)
        return self._raw_prefixes[name[:end]] + name[end:]

    def _as_saved(self, module: nn.Module, entries: dict[Any, Any], frozen: dict[Any, Any]) -> Any:
        raw = OrderedDict((self._raw_name(name), it) for name, it in (frozen | entries).items())
        if (versions := torch_private.module_versions(entries) or {}) or frozen:
            own = torch_private.module_versions(self._raw) or {}
            named = {without_wrappers(f"{p}.")[:-1]: it for p, it in versions.items()} | versions
            known = {p: named[n] for p in own if (n := self._plain_name(p)) in named}
            torch_private.set_module_versions(raw, own | known if self.left_out else known)
        with torch.no_grad(), self._guarding(raw, module):
            if _is_stock(module, "load_state_dict"):
                return module.load_state_dict(raw, strict=False)
            module.load_state_dict(raw)
        return [], []

    def load_as_saved(self, entries: dict[Any, Any]) -> None:
        """Hand over a state dict with the saved names, for the module's own code to convert."""
        self._as_saved(self._module, entries, self._frozen_to_hand_over())

    def _guarding(self, raw: dict[Any, Any], module: nn.Module) -> AbstractContextManager[Any]:
        """Loading code may write to a tensor before it reads the entry that is that same tensor."""
        if module is not self._module or self.loads_by_copying:
            return contextlib.nullcontext()
        stock = _is_stock(module, "load_state_dict")
        early = {p for p, it in self._inside if torch_private.runs_code_before_copying(it)}
        frozen = {id(self.parameters[it]) for it in self.left_out if it in self.parameters}
        if stock and not (early or frozen):
            return contextlib.nullcontext()
        at_risk = (key for name, key in self._keys.items() if not stock or _is_below(name, early))
        return guarding(module, raw, at_risk, frozen)

    def try_loading(self, entries: dict[Any, Any]) -> Tried:
        """`load_as_saved` on a copy of the module that has no memory."""
        hollow = torch_private.hollow_copy(self._module, stand_in)
        names = {
            id(tensor): prefix + name
            for prefix, inner in self._walk(hollow, "")
            for own in (torch_private.own_parameters, torch_private.own_buffers)
            for name, tensor in own(inner).items()
        }
        frozen = {
            name: stand_in(it) if isinstance(it, torch.Tensor) and not it.is_quantized else it
            for name, it in self._frozen_to_hand_over().items()
        }
        copies = Copies(names, {id(it): key for key, it in (frozen | entries).items()})
        found = instead_of(
            self._module, hollow, copies, lambda: self._as_saved(hollow, entries, frozen)
        )
        missing, unexpected = (
            [name for name in map(self._plain_name, keys) if name not in self.left_out]
            for keys in found
        )
        shapes = {
            prefix + name: tuple(it.shape)
            for prefix, inner in self._walk(hollow, "")
            for name, it in torch_private.own_parameters(inner).items()
            if it is not None and not nn.parameter.is_lazy(it)
        }
        return Tried(copies.moves, copies.computed, missing, unexpected, shapes)

    @functools.cached_property
    def resizable(self) -> set[str]:
        """Buffers that their module may resize as it loads, as quantization's observers do."""
        return {
            prefix + name
            for prefix, inner in self._inside
            if torch_private.has_own_loading(inner) and not self._fsdp1
            for name in torch_private.own_buffers(inner)
        }

    def load(self, entries: dict[Any, Any]) -> None:
        """The tensors are already filled. This runs hooks, and hands over any other state.

        The `_metadata` of `entries` has the saved versions that are not the modules' own.
        """
        if self._fsdp1:
            for wrapper in self._fsdp1:
                torch_private.reshard_fsdp1(wrapper)
            for prefix, inner in self._inside:
                if type(inner).get_extra_state is not nn.Module.get_extra_state:
                    inner.set_extra_state(entries[prefix + EXTRA_STATE])
            return
        stock = _is_stock(self._module, "load_state_dict")
        frozen = self._frozen_to_hand_over()
        for name, key in self._keys.items():
            if name in self.left_out:
                if name not in frozen:
                    self._raw.pop(key)
                continue
            value = entries[name]
            self._raw[key] = value.local if stock and isinstance(value, Sharded) else value
        if saved := torch_private.module_versions(entries):
            own = torch_private.module_versions(self._raw) or {}
            own.update({prefix: saved.get(self._plain_name(prefix), own[prefix]) for prefix in own})
        if not stock:
            with self._guarding(self._raw, self._module):
                self._module.load_state_dict(self._raw)
            return
        if self.loads_by_copying and not saved:
            self._leave_out_filled(entries)
        # A hook may change in place what is here the parameter itself.
        with torch.no_grad(), self._guarding(self._raw, self._module):
            # Not strict: we leave out the keys that are frozen or already filled.
            missing, unexpected = self._module.load_state_dict(self._raw, strict=False)
        self._warn_of_unsaved(missing)
        now = self._module.state_dict() if unexpected else {}
        if lost := [key for key in unexpected if not _is_equal(now.get(key), self._raw.get(key))]:
            raise RuntimeError(f"It does not take {some(lost)}, which `state_dict` gives.")

    def _warn_of_unsaved(self, missing: list[str]) -> None:
        """Of buffers that `state_dict` leaves out. To leave out parameters is a common choice."""
        known = {*self._keys, *self._keys.values(), *self.parameters}
        unsaved = [it for it in missing if it not in known and self._plain_name(it) not in known]
        if unsaved:
            warn(
                "Not restored, because the module's own `state_dict` leaves them out: "
                f"{some(unsaved)}. Save them apart, or register them with `persistent=False`."
            )

    def _leave_out_filled(self, entries: dict[Any, Any]) -> None:
        """Spare torch from copying each parameter onto itself, which is slow for a DTensor."""
        filled = [
            self._raw.pop(self._keys[name])
            for name, value in entries.items()
            if name in self.parameters and value is self.parameters[name] and name in self._keys
        ]
        torch.autograd.graph.increment_version(filled)  # As the copy would have.


def joined_entries(states: list[ModuleState]) -> OrderedDict[Any, Any]:
    """The state dict of one module, or of the whole that several stages are parts of."""
    if len(states) == 1:
        return states[0].entries
    entries = OrderedDict(item for state in states for item in state.entries.items())
    for state in states:
        if clash := [key for key, it in state.entries.items() if entries[key] is not it]:
            raise Refusal(
                f"a Stages in which two stages have {clash[0]}",
                "Name the layers as the whole model does, or pass a list instead.",
            )
    versions = [torch_private.module_versions(state.entries) or {} for state in states]
    torch_private.set_module_versions(entries, dict(ChainMap(*versions)))
    return entries


def _is_stock(module: nn.Module, method: str) -> bool:
    stock = getattr(type(module), method) is getattr(nn.Module, method)
    return stock and method not in vars(module)
