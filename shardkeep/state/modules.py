"""Reads a module's state dict, under the names that it would have with no wrapper.

A *plain name* has no trace of DDP, FSDP, `torch.compile` or activation checkpointing. A *raw name*
is the key in the wrapped module's own state dict.
"""

from __future__ import annotations

import functools
from collections import ChainMap, OrderedDict
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from shardkeep.common import signals, torch_private
from shardkeep.common.torch_private import EXTRA_STATE, WRAPPER_ATTRIBUTES, FlatPart
from shardkeep.errors import some
from shardkeep.state import custom_loading, frozen_changes, handlers, shards
from shardkeep.state.custom_loading import CustomLoading, is_below, overrides
from shardkeep.state.problems import Refusal
from shardkeep.state.shards import PLAIN_TENSORS
from shardkeep.state.values import containers

Kept = frozenset[str] | None
"""For a `Trainable`, the names of the frozen weights that it saves. None for a whole module."""

_DATA_PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)


def _memory_key(value: Any) -> Hashable:
    """Equal for a parameter and for the detached tensor that a state dict has in its place."""
    local = shards.local_part(value)
    is_dense = type(local) in PLAIN_TENSORS and local.layout is torch.strided and local.numel()
    return (local.data_ptr(), local.shape) if is_dense else id(value)


def stepped_tensor(parameter: torch.Tensor | FlatPart) -> torch.Tensor:
    """The tensor that an optimizer would hold for an item of `ModuleState.parameters`."""
    return parameter.parameter if isinstance(parameter, FlatPart) else parameter


def _is_entry_of(entry: Any, parameter: torch.Tensor | FlatPart) -> bool:
    """Whether the entry is the parameter's own memory, and not a copy that a hook has made."""
    if entry is parameter or isinstance(parameter, FlatPart):
        return True
    return _memory_key(entry) == _memory_key(parameter) or not shards.local_part(parameter).numel()


def _paths(path: list[Any], names: Iterable[Any]) -> str:
    return some("/".join(map(str, [*path, name])) for name in names)


class ModuleState:
    """The result of one call of a module's `state_dict`, and what is known of its submodules."""

    def __init__(self, module: nn.Module, kept: Kept = None, *, restoring: bool = False) -> None:
        self.module = module = torch_private.running_module(module)
        self._has_wrappers = False
        self._data_parallel_prefixes: set[str] = set()
        self.with_absent_children: dict[str, nn.Module] = {}
        """By prefix, the modules that have a child set to None, as pipeline stages do."""
        self.submodules = list(self._walk(module, ""))
        """Each module of the tree, the root first, with its plain prefix."""
        self.fsdp1_wrappers = [it for _, it in self.submodules if torch_private.is_fsdp1(it)]
        self._custom_saving = torch_private.with_own_state_dicts(self.submodules)
        self.entries: OrderedDict[Any, Any] = OrderedDict()
        """The state dict, by plain name."""
        self.parameters: dict[str, torch.Tensor | FlatPart] = {}
        """What an optimizer may hold, by plain name and in the model's order."""
        self.raw: dict[Any, Any] = {}
        """The state dict as the module returned it. Under FSDP1 it is empty."""
        self.raw_names: dict[Any, Any] = {}
        """From the plain name of each item of `raw` to its key there."""
        if self.fsdp1_wrappers:
            self._read_fsdp1()
        else:
            self._read()
        handlers.check_parameters(self.parameters.values())
        self.is_partial = kept is not None
        self.frozen: dict[str, Any] = {}
        """Those of the entries that are left out which are the parameters themselves."""
        self.newly_changed: list[str] = []
        """The frozen weights that this capture is the first to save, because they have changed."""
        if kept is not None and not restoring:
            kept |= self._changed_frozen(kept)
        self.left_out = set() if kept is None else self._leave_out_frozen(kept)
        """The names of the entries that a `Trainable` does not save."""
        flattened = any(map(torch_private.is_flattened, self.parameters.values()))
        if flattened or torch_private.lost_parameters_to_fsdp1(module):
            raise Refusal("a part of an FSDP1 model", "Pass the FSDP wrapper that holds it.")

    def _walk(self, module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
        yield prefix, module
        parallel = isinstance(module, _DATA_PARALLEL)
        if parallel:
            self._data_parallel_prefixes.add(prefix)
        for name, child in torch_private.children(module).items():
            if child is None:
                self.with_absent_children[prefix] = module
                continue
            wrapper = name in WRAPPER_ATTRIBUTES or (parallel and name == "module")
            self._has_wrappers |= wrapper
            yield from self._walk(child, prefix if wrapper else f"{prefix}{name}.")

    def plain_name(self, key: Any) -> Any:
        if not self._has_wrappers or not isinstance(key, str):
            return key
        prefix, passed = "", None
        for name in key.split("."):
            if name == "module" and prefix in self._data_parallel_prefixes and passed != prefix:
                passed = prefix
            elif name not in WRAPPER_ATTRIBUTES:
                prefix += f"{name}."
        return prefix[:-1]

    def _read(self) -> None:
        module = self.module
        # Detaching thousands of DTensors would be much of the pause, so the parameters themselves
        # are taken, unless an override or a hook might change what it is given.
        is_custom = overrides(module, "state_dict") or self._custom_saving
        with signals.interruptible():
            self.raw = module.state_dict() if is_custom else module.state_dict(keep_vars=True)
        for key, value in self.raw.items():
            name = self.plain_name(key)
            self.raw_names[name], self.entries[name] = key, value
        if versions := containers.module_versions(self.raw):
            # A wrapper and the module in it get the same name. The module's version comes last.
            named = {self.plain_name(prefix): entry for prefix, entry in versions.items()}
            containers.set_module_versions(self.entries, named)
        # This must follow `state_dict`, which makes FSDP2 put back its sharded parameters.
        for prefix, inner in self.submodules:
            for name, parameter in torch_private.own_parameters(inner).items():
                if parameter is not None:
                    self.parameters[prefix + name] = parameter

    def _read_fsdp1(self) -> None:
        """Read the flat shards directly, because FSDP1's state dicts gather and copy each unit."""
        parts: dict[int, dict[str, FlatPart]] = {}
        for wrapper in self.fsdp1_wrappers:
            if torch_private.flattens_dtensors(wrapper):
                raise Refusal("an FSDP1 model with tensor parallelism", "Use `fully_shard`.")
            for part in torch_private.flat_parts(wrapper):
                for owner, name in part.owners:
                    parts.setdefault(id(owner), {})[name] = part
        versions = {}
        for prefix, inner in self.submodules:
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
                with signals.interruptible():
                    self.entries[prefix + EXTRA_STATE] = inner.get_extra_state()
        containers.set_module_versions(self.entries, versions)

    @functools.cached_property
    def baselines(self) -> frozen_changes.Baselines:
        return frozen_changes.Baselines(self.module)

    def _changed_frozen(self, kept: frozenset[str]) -> set[str]:
        tensors = {name: stepped_tensor(it) for name, it in self.parameters.items()}
        frozen = {n: it for n, it in tensors.items() if not (it.requires_grad or n in kept)}
        found = self.baselines.find_changes(frozen.values())
        self.newly_changed = [name for name, it in frozen.items() if id(it) in found]
        return {name for name, it in frozen.items() if self.baselines.has_changed(it)}

    def _leave_out_frozen(self, kept: frozenset[str]) -> set[Any]:
        """Remove the frozen weights from `entries`, except the kept ones. Returns their names."""
        trained = {
            name: it
            for name, it in self.parameters.items()
            if stepped_tensor(it).requires_grad or name in kept
        }
        wanted = trained | self.buffers()
        # A module's own `state_dict` may give other names, and more than parameters and buffers.
        renamed = {_memory_key(it): name for name, it in wanted.items() if name not in self.entries}
        left = {name for name in self.parameters if name in self.entries and name not in trained}
        self.frozen = {
            name: self.entries[name]
            for name, it in self.parameters.items()
            if name in left and _is_entry_of(self.entries[name], it)
        }
        added = [
            name
            for name, it in self.entries.items()
            if name not in wanted and name not in left and not str(name).endswith(EXTRA_STATE)
            if renamed.pop(_memory_key(it), None) is None
        ]
        left.update(self._of_frozen_weights(added, trained) if added else ())
        for name in left:
            del self.entries[name]
        self.entries.update({name: wanted[name] for name in renamed.values() if name in trained})
        owners = {str(name).rpartition(".")[0] for name in self.entries}
        versions = containers.module_versions(self.entries) or {}
        needed = {prefix: it for prefix, it in versions.items() if prefix in owners or not prefix}
        containers.set_module_versions(self.entries, needed)
        return left

    def _of_frozen_weights(self, added: list[Any], trained: dict[str, Any]) -> list[Any]:
        """Of the entries that a custom `state_dict` adds, the frozen weights and their scales."""
        frozen = {name: it for name, it in self.parameters.items() if name not in trained}
        memories = set(map(_memory_key, frozen.values()))
        prefixes = {f"{name}." for name in frozen}
        prefixes.update(p for p, it in self.submodules if torch_private.is_quantized_layer(it))
        layers = {
            name.rpartition(".")[0]
            for name, it in frozen.items()
            if isinstance(it, torch.Tensor) and not (it.is_floating_point() or it.is_complex())
        }
        return [
            name
            for name in added
            if _memory_key(self.entries[name]) in memories
            or str(name).rpartition(".")[0] in layers
            or is_below(name, prefixes)
        ]

    def buffers(self) -> dict[str, Any]:
        return {
            prefix + name: buffer
            for prefix, inner in self.submodules
            for name, buffer in torch_private.own_buffers(inner).items()
        }

    def unsaved_buffers(self) -> dict[str, Any]:
        """The non-persistent buffers, as they are now."""
        return {
            prefix + name: buffer
            for prefix, inner in self.submodules
            if torch_private.has_non_persistent_buffers(inner)
            for name, buffer in torch_private.non_persistent_buffers(inner).items()
        }

    def unsaved_on_meta(self) -> list[str]:
        return [name for name, buffer in self.unsaved_buffers().items() if buffer.is_meta]

    def warnings(self, path: list[Any], *, saving: bool) -> list[str]:
        """What a checkpoint of this module will lack, or will be unable to restore."""
        if self._custom_saving and self.fsdp1_wrappers:
            owners = [prefix[:-1] for prefix in self._custom_saving]
            return [
                "Under FSDP1, the state dict override or hook of "
                f"{_paths(path, owners)} is not run, so what it adds is "
                "neither saved nor restored. Keep that in a buffer or in `get_extra_state`, or "
                "use `fully_shard`."
            ]
        if saving and (unloadable := self._unloadable()):
            return [
                f"The module gives {_paths(path, unloadable)} in its state dict and cannot load "
                "them, as some 4-bit layers do. It will restore only into a model that has the "
                "same values there. For frozen weights, save `shardkeep.Trainable(model)` instead."
            ]
        return []

    def _unloadable(self) -> list[Any]:
        """The entries that a custom `state_dict` adds, and that no loading code can take."""
        if not self._custom_saving:
            return []
        own = self.parameters.keys() | self.buffers().keys()
        added = [n for n in self.entries if n not in own and not str(n).endswith(EXTRA_STATE)]
        return [name for name in added if not is_below(name, self.custom_loading.checks_keys)]

    @functools.cached_property
    def custom_loading(self) -> CustomLoading:
        """Under FSDP1 there is none, because `load_state_dict` is not called."""
        if self.fsdp1_wrappers:
            return CustomLoading()
        return custom_loading.find(self.module, self.submodules)

    @functools.cached_property
    def _absent_prefixes(self) -> tuple[str, ...]:
        return tuple(
            f"{prefix}{name}."
            for prefix, module in self.with_absent_children.items()
            for name, child in torch_private.children(module).items()
            if child is None
        )

    def is_in_absent_layer(self, key: Any) -> bool:
        """Whether the key belongs to a layer that was set to None, as a pipeline stage does."""
        return isinstance(key, str) and key.startswith(self._absent_prefixes)

    @functools.cached_property
    def _raw_prefixes(self) -> dict[str, str]:
        """From the plain prefix of each submodule to its prefix in `raw`."""
        prefixes = {"": ""}
        for key in self.raw if self._has_wrappers else ():
            *path, _ = str(key).split(".")
            for count in range(1, len(path) + 1):
                raw = ".".join(path[:count]) + "."
                prefixes[self.plain_name(raw + "x")[:-1]] = raw
        return prefixes

    def raw_name(self, name: Any) -> Any:
        """The key for `load_state_dict`, even of a name that the state dict does not have."""
        if name in self.raw_names:
            return self.raw_names[name]
        if not isinstance(name, str):
            return name
        ends = (at + 1 for at in reversed(range(len(name))) if name[at] == ".")
        end = next((end for end in ends if name[:end] in self._raw_prefixes), 0)
        return self._raw_prefixes[name[:end]] + name[end:]


def joined_entries(states: list[ModuleState]) -> OrderedDict[Any, Any]:
    """The state dict of one module, or the union of those of several pipeline stages."""
    if len(states) == 1:
        return states[0].entries
    entries = OrderedDict(item for state in states for item in state.entries.items())
    for state in states:
        if clash := [key for key, it in state.entries.items() if entries[key] is not it]:
            raise Refusal(
                f"a Stages in which two stages have {clash[0]}",
                "Name the layers as the whole model does, or pass a list instead.",
            )
    versions = [containers.module_versions(state.entries) or {} for state in states]
    containers.set_module_versions(entries, dict(ChainMap(*versions)))
    return entries
