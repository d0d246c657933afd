"""Finds the name that each of an optimizer's parameters has elsewhere in the state."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch

from shardkeep.common import torch_private
from shardkeep.common.schema import Shape
from shardkeep.common.torch_private import FlatPart
from shardkeep.state import shards
from shardkeep.state.live import NamedParameter, StageOptimizer
from shardkeep.state.markers import Sharded
from shardkeep.state.modules import ModuleState
from shardkeep.state.pending_tensors import Path
from shardkeep.state.problems import Refusal
from shardkeep.state.shards import LocalShard

_TENSORS = (torch.Tensor, Sharded)


def _prefix(path: Path) -> str:
    return "".join(f"{key!s}/" for key in path)


def _memory(tensor: Any) -> Hashable:
    local = shards.local_part(tensor)
    if type(local) not in shards.PLAIN_TENSORS or local.layout is not torch.strided:
        return id(local)
    return torch_private.storage_id(local), local.storage_offset(), local.shape


def _shape(tensor: Any) -> Shape:
    if torch.nn.parameter.is_lazy(tensor):
        return ()
    return tuple((torch_private.spec(tensor) if torch_private.is_dtensor(tensor) else tensor).shape)


class ParameterNames:
    """Maps parameters to their paths in the state. The index is built on first use.

    `tensors` has, for each tensor in the state, the path of its container, its key and the object.
    """

    def __init__(
        self,
        members: Sequence[StageOptimizer],
        modules: Sequence[tuple[Path, ModuleState]],
        tensors: Sequence[tuple[Path, Any, Any]],
    ) -> None:
        self._stages = members
        self._modules = modules
        self._tensors = tuple(tensors)

    def _occurrences(self) -> Iterator[tuple[str, Any]]:
        """Each path at which a tensor was seen, with the modules' own parameters first."""
        parameters = {}
        for path, state in self._modules:
            start = _prefix(path)
            parameters[start] = state.parameters
            yield from ((start + name, tensor) for name, tensor in state.parameters.items())
        container: Path | None = None
        for path, key, tensor in self._tensors:
            if path is not container:
                container, start = path, _prefix(path)
                seen = parameters.get(start, {})
            if seen.get(key) is not tensor and isinstance(tensor, _TENSORS):
                yield start + str(key), tensor

    @functools.cached_property
    def _stepped(self) -> dict[int, Any]:
        groups = (group for stage in self._stages for group in stage.optimizer.param_groups)
        return {id(parameter): parameter for group in groups for parameter in group["params"]}

    @functools.cached_property
    def _on_memory(self) -> dict[Hashable, list[int]]:
        found: dict[Hashable, list[int]] = {}
        for key, parameter in self._stepped.items():
            found.setdefault(_memory(parameter), []).append(key)
        return found

    @functools.cached_property
    def _in_modules(self) -> set[int]:
        return {id(p) for _, state in self._modules for p in state.parameters.values()}

    def _alias_of(
        self, tensor: Any, name: str, found: dict[int, list[NamedParameter]]
    ) -> int | None:
        """The `id` of the optimizer's parameter whose memory this tensor shares, as a detached one
        does.

        If several parameters share that memory, it is the one of that name, or else the first that
        has no name yet.
        """
        keys = self._on_memory.get(_memory(tensor), [])
        if id(tensor) in self._in_modules:
            keys = [key for key in keys if key not in self._in_modules]
        return min(
            keys,
            key=lambda key: 1 if key not in found else 0 if name in found[key][0].names else 2,
            default=None,
        )

    @functools.cached_property
    def _found(self) -> dict[int, list[NamedParameter]]:
        """The names of each of the optimizers' parameters, by its `id`."""
        found: dict[int, list[NamedParameter]] = {}
        flat: dict[int, NamedParameter] = {}
        stepped, order = self._stepped, itertools.count()
        for name, tensor in self._occurrences():
            is_annotated = shards.is_annotated(tensor)
            if id(tensor) in stepped and id(tensor) not in found and not is_annotated:
                found[id(tensor)] = [NamedParameter([name], next(order), _shape(tensor))]
                continue
            if isinstance(tensor, FlatPart):
                if id(tensor) not in flat:
                    flat[id(tensor)] = _named_in_flat(tensor, next(order))
                    found.setdefault(id(tensor.parameter), []).append(flat[id(tensor)])
                named = flat[id(tensor)]
            else:
                local = tensor.local if isinstance(tensor, Sharded) else tensor
                key = id(local) if id(local) in stepped else self._alias_of(local, name, found)
                if key is None:
                    continue
                if key not in found:
                    found[key] = [NamedParameter([], next(order), _shape(tensor))]
                named = found[key][0]
                if isinstance(tensor, Sharded):
                    named.shape, named.local_shape = tensor.shape, tuple(local.shape)
                    named.cut = functools.partial(_cut_like, tensor)
                elif is_annotated:
                    named.shape, named.local_shape = tuple(tensor.global_shape), tuple(local.shape)
                    named.cut = functools.partial(shards.annotated, tensor)
            if name not in named.names:
                named.names.append(name)
        return found

    def of(self, parameter: torch.Tensor) -> list[NamedParameter]:
        """The named parameter; or for an FSDP1 flat parameter, each one that it consists of."""
        found = self._found.get(id(parameter))
        if found is None and torch_private.is_flattened(parameter):
            raise Refusal("an optimizer of an FSDP1 model", "Put the model in the state as well.")
        return found or [NamedParameter([], 0, _shape(parameter))]


def _cut_like(shard: Sharded, tensor: torch.Tensor) -> LocalShard:
    return shards.by_hand(Sharded(tensor, shard.shape, shard.offset))


def _named_in_flat(part: FlatPart, order: int) -> NamedParameter:
    if not (part.is_flat or part.is_sharded):  # FSDP1 leaves such a parameter in its own shape.
        return NamedParameter([], order, part.shape)
    start, size = (part.offset, len(part.shard)) if part.is_flat else (0, part.length)
    cut = functools.partial(_shard_in_flat, part, start)
    return NamedParameter([], order, part.shape, (size,), cut, part.length > 0)


def _shard_in_flat(part: FlatPart, start: int, tensor: torch.Tensor) -> LocalShard:
    """The share of one original parameter in a state tensor of its flat parameter."""
    return shards.flat(shards.dense(tensor)[start : start + part.length], part.shape, part.first)
