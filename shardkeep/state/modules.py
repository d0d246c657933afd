"""A module's state under the names that it would have with no wrapper."""

from __future__ import annotations

import functools
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from shardkeep import torch_private
from shardkeep.errors import some
from shardkeep.state import pieces
from shardkeep.state.markers import Sharded
from shardkeep.state.problems import Refusal
from shardkeep.torch_private import EXTRA_STATE, WRAPPER_ATTRIBUTES, FlatPart

_ORDINARY = (nn.Parameter, DTensor)
_PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)


class ModuleState:
    """`entries` is the state dict, and `parameters` what optimizers may hold, in model order."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._wrapped = False
        self._parallel: set[str] = set()
        self._inside = list(self._walk(module, ""))
        self._fsdp1 = [inner for _, inner in self._inside if torch_private.is_fsdp1(inner)]
        self._custom = torch_private.with_own_state_dicts(self._inside)
        self.bypassed = self._custom if self._fsdp1 else []
        """The prefixes of the modules whose own ways to make a state dict were not asked."""
        self._keys: dict[Any, Any] = {}
        self.entries: OrderedDict[Any, Any] = OrderedDict()
        self.parameters: dict[str, torch.Tensor | FlatPart] = {}
        self._raw: dict[Any, Any] = {}
        """The state dict as the module gave it, with the wrappers in its names."""
        self._read_fsdp1() if self._fsdp1 else self._read()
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
                self.entries[prefix + name] = pieces.flat(local, part.shape, part.first)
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

    def unsaved_on_meta(self) -> list[str]:
        return [
            prefix + name
            for prefix, inner in self._inside
            for name, buffer in torch_private.non_persistent_buffers(inner).items()
            if buffer.is_meta
        ]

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
        for name, key in self._keys.items():
            value = entries[name]
            self._raw[key] = value.local if stock and isinstance(value, Sharded) else value
        if saved := torch_private.module_versions(entries):
            own = torch_private.module_versions(self._raw) or {}
            own.update({prefix: saved.get(self._plain_name(prefix), own[prefix]) for prefix in own})
        if not stock:
            self._module.load_state_dict(self._raw)
            return
        if torch_private.loads_by_copying(inner for _, inner in self._inside) and not saved:
            self._leave_out_filled(entries)
        with torch.no_grad():  # A hook may change in place what is here the parameter itself.
            # Not strict: a key can be missing only because we or `state_dict` left it out.
            _, unexpected = self._module.load_state_dict(self._raw, strict=False)
        if unexpected:
            raise RuntimeError(f"It does not take {some(unexpected)}, which `state_dict` gives.")

    def _leave_out_filled(self, entries: dict[Any, Any]) -> None:
        """Spare torch from copying each parameter onto itself, which is slow for a DTensor."""
        filled = [
            self._raw.pop(self._keys[name])
            for name, value in entries.items()
            if type(value) in _ORDINARY and value is self.parameters.get(name)
        ]
        torch.autograd.graph.increment_version(filled)  # As the copy would have.


def _is_stock(module: nn.Module, method: str) -> bool:
    stock = getattr(type(module), method) is getattr(nn.Module, method)
    return stock and method not in vars(module)
