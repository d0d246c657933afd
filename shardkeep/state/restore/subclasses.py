"""Plans the restore of a tensor where the saved one or the live one is a tensor subclass."""

from __future__ import annotations

import functools
from typing import Any

import torch

from shardkeep.common import boxes, tensor_bytes, torch_private
from shardkeep.common.placeholders import StoredTensor, Tagged
from shardkeep.common.schema import QUANTIZED, SPARSE, SUBCLASS, TENSOR, Box
from shardkeep.state import problems, shards
from shardkeep.state.manifest_tree import ManifestTree
from shardkeep.state.restore.mismatches import Mismatches, RestoreWarnings
from shardkeep.state.restore.targets import Targets
from shardkeep.state.shards import LocalShard, ShardFinder
from shardkeep.state.subclasses import resharding, saved, unflatten
from shardkeep.state.subclasses.flatten import (
    flatten,
    is_subclass,
    is_tensor,
    local,
    only_part,
    resized,
)
from shardkeep.state.subclasses.resharding import CannotReshard
from shardkeep.state.values.containers import Classes

Change = functools.partial[Any]


class SubclassRestorer:
    """A live subclass that fits is filled one inner tensor at a time. Any other is rebuilt."""

    def __init__(
        self,
        tree: ManifestTree,
        targets: Targets,
        mismatches: Mismatches,
        warnings: RestoreWarnings,
        shard_finder: ShardFinder,
        classes: Classes,
    ) -> None:
        self._tree = tree
        self._targets = targets
        self._mismatches = mismatches
        self._warnings = warnings
        self._shard_finder = shard_finder
        self._classes = classes

    def fresh(self, index: int, device: torch.device) -> Any:
        """The whole tensor as it was saved."""
        return self._built(saved.whole(self._tree, index, self._classes), index, device)

    def _built(self, content: Any, index: int, device: torch.device) -> Any:
        make = functools.partial(self._allocate, index, device)
        build = functools.partial(unflatten.unflatten, content, make, self._classes, device)
        tensor = problems.built(build, lambda: self._tree.path(index))
        self._targets.check_later(functools.partial(unflatten.check, tensor), index)
        return tensor

    def _allocate(self, index: int, device: torch.device, part: StoredTensor) -> torch.Tensor:
        where = functools.partial(self._tree.path, index)
        tensor = tensor_bytes.empty(part.shape, part.dtype, device, where, part.order)
        self._targets.fill_from(shards.whole(tensor), part, index)
        return tensor

    def _held(self, tensor: Any) -> tuple[Box, ...] | None:
        return self._shard_finder.boxes_of(tensor) if torch_private.is_dtensor(tensor) else None

    def _mismatch(self, index: int, there: str, here: str) -> None:
        self._mismatches.mismatched[self._tree.path(index)] = there, here

    def _part(self, index: int, held: tuple[Box, ...] | None) -> Tagged | StoredTensor | None:
        try:
            return saved.part(self._tree, index, held, self._classes)
        except CannotReshard as error:
            self._mismatch(index, "is a tensor subclass", f"is laid out otherwise, and {error},")
            return None

    def _dense(self, index: int, held: tuple[Box, ...] | None) -> StoredTensor | None:
        """The saved data in these boxes as one dense tensor; None if it is more than that."""
        tree = self._tree
        if not tree.is_subclass(index):
            return tree.stored(index)
        if held and (plain := saved.is_plain_in(tree, index, held)) is not None:
            return tree.quiet().stored(plain)
        if tree.entries[index].type != SUBCLASS and tree.source.manifest.world_size > 1:
            return None
        try:
            whole = saved.part(tree, index, None, self._classes)
        except CannotReshard:
            return None
        name = only_part(whole)
        return whole if isinstance(whole, StoredTensor) else whole[name] if name else None

    def _memory(self, tensor: Any, parts: Tagged | None) -> LocalShard | None:
        """The live data as a shard of one dense tensor; None if it is more than that."""
        if parts is None:
            return self._shard_finder.local_shard(tensor)
        if not (name := only_part(parts)):
            return None
        if torch_private.is_dtensor(tensor):
            return self._shard_finder.of_dtensor(tensor, parts[name])
        return self._shard_finder.local_shard(parts[name])

    def in_place(self, tensor: Any, index: int, *, in_module: bool) -> tuple[Any, list[Change]]:
        """Plan to fill the tensor.

        Returns what belongs in its place, and the changes after the read.
        """
        shape = saved.shape_at(self._tree, index)
        if shape != tuple(tensor.shape):
            self._mismatch(index, f"has shape {shape}", str(tuple(tensor.shape)))
            return tensor, []
        parts = flatten(local(tensor), {}) if is_subclass(tensor) else None
        held, memory = self._held(tensor), self._memory(tensor, parts)
        if held == ():
            return tensor, []
        if memory and memory.is_fillable() and (dense := self._dense(index, memory.boxes)):
            self._targets.fill_from(memory, dense, index)
            if parts is None or self._tree.entries[index].type != SUBCLASS:
                return tensor, []
            whole = saved.whole(self._tree, index, self._classes)
            assert isinstance(whole, Tagged)
            same_class = whole.detail[2] == parts.detail[2]
            mine = resized(whole, parts.detail[1], {}) if same_class else parts
            return tensor, self._settings(local(tensor), parts, mine, index)
        content = self._part(index, held) if self._tree.is_subclass(index) else None
        if content is None and self._tree.is_subclass(index):
            return tensor, []
        if parts and _fits(parts, content):
            return tensor, self._into(local(tensor), content, index)
        if held is not None:
            self._mismatch(index, f"is {_kind(content)}", f"is sharded, and {_kind(parts)},")
            return tensor, []
        return self._by_copy(tensor, parts, content or self._tree.stored(index), index, in_module)

    def _into(self, tensor: Any, content: Any, index: int) -> list[Change]:
        parts, changes = flatten(tensor, {}), []
        for name, part in content.items():
            if isinstance(part, StoredTensor):
                self._targets.fill_from(self._shard_finder.local_shard(parts[name]), part, index)
            elif is_tensor(part):
                changes += self._into(parts[name], part, index)
        return changes + self._settings(tensor, parts, content, index)

    def _settings(self, tensor: Any, parts: Tagged, content: Tagged, index: int) -> list[Change]:
        """The changes that give the tensor's other attributes their saved values."""
        return [
            functools.partial(
                object.__setattr__, tensor, name, self._built(it, index, tensor.device)
            )
            for name, it in content.items()
            if not is_tensor(it) and not (name in parts and resharding.same(parts[name], it))
        ]

    def _by_copy(
        self, tensor: Any, parts: Tagged | None, content: Any, index: int, in_module: bool
    ) -> tuple[Any, list[Change]]:
        """Do as `load_state_dict` does: build the saved tensor, and let `copy_` convert it."""
        tags = {getattr(it, "tag", None) for it in (parts, content)}
        if tags == {QUANTIZED} or (tags == {SPARSE} and parts and parts.detail == content.detail):
            new = self._built(content, index, tensor.device)
            if tags == {QUANTIZED} and (in_module or not _can_copy(tensor, new)):
                return new, []  # A quantized module packs what it is given.
            return tensor, [functools.partial(_copy, tensor, new)]
        if SPARSE not in tags:
            new = self._built(content, index, tensor.device)
            if _can_copy(tensor, new):
                path = self._tree.path(index)
                self._warnings.lossy.append(f"{path} ({_kind(content)} to {_kind(parts)})")
                return tensor, [functools.partial(_copy, tensor, new)]
        self._mismatch(index, f"is {_kind(content)}", f"is {_kind(parts)}, with other parts,")
        return tensor, []

    def like(self, parameter: Any, index: int, *, unwraps: bool, is_per_rank: bool) -> Any:
        """Build optimizer state that is sharded like its parameter.

        `unwraps` asks for a plain tensor.
        """
        mine, shape = local(parameter), saved.shape_at(self._tree, index)
        is_sharded = torch_private.is_dtensor(parameter)
        if not is_sharded or shape != tuple((mine if is_per_rank else parameter).shape):
            held = None
        else:
            held = (boxes.whole(shape),) if is_per_rank else self._held(parameter)
        is_mixed = any(self._tree.entries[at].kind == TENSOR for at in self._tree.variants(index))
        dense = self._dense(index, held) if unwraps or (is_mixed and held) else None
        if held == ():
            made = torch.empty(mine.shape, dtype=parameter.dtype, device=mine.device)
        elif dense:
            size, where = tuple(mine.shape) if held else shape, lambda: self._tree.path(index)
            made = tensor_bytes.empty(size, dense.dtype, mine.device, where, dense.order)
            is_cut = held and not is_per_rank
            shard = self._shard_finder.of_dtensor(parameter, made) if is_cut else shards.whole(made)
            self._targets.fill_from(shard, dense, index)
        elif (content := self._part(index, held)) is None:
            return None
        else:
            made = self._built(content, index, mine.device)
        return made if held is None else torch_private.like(parameter, made)


def _fits(parts: Tagged, content: Any) -> bool:
    """Whether both are of one subclass, with tensors of the same names, shapes and dtypes."""
    if not isinstance(content, Tagged) or {parts.tag, content.tag} != {SUBCLASS}:
        return False
    names = {name for name, part in content.items() if is_tensor(part)}
    if parts.detail[1:3] != content.detail[1:3]:
        return False
    return names == {name for name, part in parts.items() if is_tensor(part)} and all(
        _fits(flatten(parts[name], {}), part)
        if is_subclass(parts[name])
        else isinstance(part, StoredTensor)
        and (part.shape, tensor_bytes.dtype_of(part.dtype))
        == (parts[name].shape, parts[name].dtype)
        and shards.whole(parts[name]).is_fillable()
        for name, part in content.items()
        if name in names
    )


def _kind(content: Any) -> str:
    if not isinstance(content, Tagged):
        return "a dense tensor"
    return f"a {content.detail[2] if content.tag != QUANTIZED else content.detail[0]} tensor"


def _can_copy(tensor: Any, new: Any) -> bool:
    try:
        with torch.no_grad():
            tensor.detach().clone().copy_(new)
    except Exception:  # Each class raises its own kind of error.
        return False
    return True


def _copy(tensor: Any, new: Any) -> None:
    with torch.no_grad():
        if tensor.layout not in (torch.strided, torch.sparse_coo):
            tensor.resize_as_sparse_(new)
        tensor.copy_(new)
