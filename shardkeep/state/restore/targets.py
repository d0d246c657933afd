"""Collects the reads of a restore, and checks the memory that each one goes to."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch

from shardkeep.common import boxes, devices, tensor_bytes
from shardkeep.common.placeholders import StoredTensor
from shardkeep.common.schema import (
    DIFFERS,
    NUMPY,
    ON_DEVICE,
    PARAMETER,
    PER_RANK,
    TENSOR,
    Box,
    BulkRead,
    ReadItem,
)
from shardkeep.common.tensor_bytes import to_bytes
from shardkeep.errors import StateMismatchError
from shardkeep.state import problems
from shardkeep.state.capture import Captured
from shardkeep.state.live import TensorNode
from shardkeep.state.manifest_tree import Copy, ManifestTree
from shardkeep.state.restore.aliases import Aliases
from shardkeep.state.restore.mismatches import Mismatches, RestoreWarnings
from shardkeep.state.shards import LocalShard

_COMPARE_ELEMENTS = 1 << 20


def _keeps_every_value(saved: torch.dtype, live: torch.dtype) -> bool:
    if saved is torch.bool or (saved.is_complex and live.is_complex):
        return live.itemsize >= saved.itemsize
    if saved.is_complex or live is torch.bool:
        return False
    if saved.is_floating_point:
        return live.is_floating_point and live.itemsize > saved.itemsize
    if live.is_floating_point or live.is_complex:
        return torch.finfo(live).eps * torch.iinfo(saved).max <= 2
    one, two = torch.iinfo(saved), torch.iinfo(live)
    return two.min <= one.min and one.max <= two.max


class BulkReads:
    """The reads of ordinary tensors, grouped by their `TensorMetadata` for speed.

    An ordinary tensor is one box with the saved dtype and shape, shares its memory with no other,
    and was saved with one value and no tie. In most states, nearly every tensor is.
    """

    def __init__(self, live: Captured, tree: ManifestTree, shared: set[int]) -> None:
        self._table = live.table
        self._entries = tree.entries
        self._rank = tree.rank or 0
        self._shared = shared
        self._fitting = [
            (TENSOR, metadata.dtype, metadata.shape)
            if len(metadata.boxes) == 1 and metadata.is_fillable
            else None
            for metadata in live.table.distinct_metadata
        ]
        """For each `TensorMetadata`, the kind, type and detail of an entry that fits it."""
        by_rank = PER_RANK | DIFFERS
        special = [
            i for i, entry in enumerate(tree.entries) if entry.flags & by_rank or entry.tie >= 0
        ]
        self._special = {*special, *(tree.entries[i].tie for i in special), *tree.variants_of}
        self._live: dict[int, list[tuple[int, int]]] = defaultdict(list)
        self._fresh: dict[tuple[Any, Box], list[tuple[int, torch.Tensor]]] = defaultdict(list)

    def add(self, live: TensorNode, index: int) -> bool:
        """Plan to fill a live tensor from an entry, if it is ordinary. Returns whether it is."""
        metadata = self._table.metadata_ids[live.number]
        if (
            self._entries[index][2:5] != self._fitting[metadata]
            or index in self._special
            or live.number in self._shared
            or live.flags & NUMPY
        ):
            return False
        self._live[metadata].append((index, live.number))
        return True

    def add_fresh(self, local: torch.Tensor, box: Box, index: int) -> bool:
        """As `add`, for a box of the entry's shape and dtype in memory that was just allocated."""
        if index in self._special or not tensor_bytes.is_flat(local):
            return False
        self._fresh[self._entries[index][3:5], box].append((index, local))
        return True

    def addresses(self) -> Iterator[int]:
        """The addresses of the live tensors that will be filled."""
        return (self._table.addresses[n] for pairs in self._live.values() for _, n in pairs)

    def __iter__(self) -> Iterator[BulkRead]:
        table = self._table
        for number, pairs in self._live.items():
            (entries, numbers), metadata = zip(*pairs, strict=True), table.distinct_metadata[number]
            addresses = [table.addresses[n] for n in numbers] if metadata.is_flat else None
            targets = table.first_views(numbers)
            yield BulkRead(entries, self._rank, metadata.boxes[0], targets, addresses)
        for (_, box), made in self._fresh.items():
            entries, tensors = zip(*made, strict=True)
            addresses = [tensor.data_ptr() for tensor in tensors]
            yield BulkRead(entries, self._rank, box, tensors, addresses)


class Targets:
    """Assigns each range of live memory to one saved tensor, and collects the reads."""

    def __init__(
        self, live: Captured, tree: ManifestTree, mismatches: Mismatches, warnings: RestoreWarnings
    ) -> None:
        self._tree = tree
        self._mismatches = mismatches
        self._warnings = warnings
        self._aliases = Aliases(live)
        self._accelerators = live.table.accelerators()
        self.reads: list[ReadItem] = []
        self.bulk = BulkReads(live, tree, self._aliases.shared)
        self._assigned: dict[Hashable, tuple[int, Copy, int]] = {}
        """By `LocalShard.memory()`: the entry that fills it, which copy, and its address."""
        self._parameters: dict[Copy, int] = {}
        self._made: dict[Copy, torch.Tensor] = {}
        self._reused: dict[Copy, Any] = {}
        self._parts: set[int] = set()
        """The addresses of the inner tensors of subclasses that will be filled."""
        self.data: set[int] = set()
        """Entries that are known to be neither parameters nor optimizer state."""
        self._checks: list[tuple[Callable[[], None], int]] = []

    def addresses(self) -> set[int]:
        """The addresses of the tensors that will be filled, apart from whole fresh ones."""
        assigned = (address for _, _, address in self._assigned.values())
        return {*self.bulk.addresses(), *assigned, *self._parts}

    def is_free(self, shard: LocalShard) -> bool:
        return shard.memory() not in self._assigned

    def can_overwrite(self, shard: LocalShard) -> bool:
        """Whether a live tensor that could be replaced may safely be filled instead."""
        return self.is_free(shard) and self._aliases.can_overwrite(shard) and shard.is_fillable()

    def will_hold(self, shard: LocalShard, index: int) -> bool:
        assignment = self._assigned.get(shard.memory())
        return assignment is not None and assignment[1] == self._tree.copy_of(index)

    def fill(self, shard: LocalShard, index: int, *, is_parameter: bool = False) -> None:
        """Plan to fill the local shard, whose global shape is the entry's."""
        tree = self._tree
        entry = tree.entries[index]
        if not shard.views:
            return
        which = tree.copy_of(index, own=self._has_own_boxes(shard, index))
        assignment = index, which, shard.views[0].data_ptr()
        first, assigned, _ = self._assigned.setdefault(shard.memory(), assignment)
        if first != index:
            if assigned != which and not self._equal(shard, assigned, which):
                what = f"differs from {tree.path(first)}"
                self._mismatches.mismatched[tree.path(index)] = (what, "is tied to it")
            return
        self.note_cast(index, entry.type, shard.dtype)
        if is_parameter and entry.flags & PARAMETER:
            other = self._parameters.setdefault(which, index)
            if other != index:
                self._warnings.untied.append(f"{tree.path(other)} and {tree.path(index)}")
        for box, view in zip(shard.boxes, shard.views, strict=True):
            self.reads.append(tree.read(which, box, view))

    def fill_from(self, shard: LocalShard, stored: StoredTensor, index: int) -> None:
        """Plan to fill the local shard from an inner tensor of the subclass at that entry."""
        self.note_cast(index, stored.dtype, shard.dtype)
        for box, view in zip(shard.boxes, shard.views, strict=True):
            self.reads.append(ReadItem(stored.handle, box, view))
        self._parts.update(view.data_ptr() for view in shard.views[:1])

    def check_later(self, check: Callable[[], None], index: int) -> None:
        self._checks.append((check, index))

    def note_cast(self, index: int, saved_dtype: str, dtype: torch.dtype) -> None:
        """Record a warning at the entry if casting from its saved dtype may lose precision."""
        saved = tensor_bytes.dtype_of(saved_dtype)
        if saved is not dtype and not _keeps_every_value(saved, dtype):
            casts = self._warnings.lossy_data if index in self.data else self._warnings.lossy
            casts.append(f"{self._tree.path(index)} ({saved} to {dtype})")

    def reuse(self, shard: LocalShard, index: int, array: Any) -> None:
        """Plan to fill the live array of a plain value, which then serves the entry's ties too."""
        self._reused.setdefault(self._tree.copy_of(index), array)
        self.fill(shard, index)

    def reused(self, index: int) -> Any:
        """The live array that will be filled from this entry or from a tie of it; or None."""
        is_array = self._reused and self._tree.entries[index].flags & NUMPY
        return self._reused.get(self._tree.copy_of(index)) if is_array else None

    def device_for(self, flags: int) -> torch.device:
        """Where a new tensor goes: if it was saved from a device, to the state's device."""
        if not flags & ON_DEVICE:
            return devices.HOST
        return next(iter(self._accelerators), None) or devices.current() or devices.HOST

    def fresh(self, index: int, device: torch.device | None) -> torch.Tensor:
        """A new whole tensor that will be filled. Tied entries get the same one."""
        entry, which = self._tree.entries[index], self._tree.copy_of(index)
        if device is None:
            device = self.device_for(entry.flags)
        identity = self._tree.identity(index)
        if identity not in self._made:
            self._made[identity] = tensor = self._tree.allocate(index, device)
            box = boxes.whole(entry.detail)
            if 0 not in entry.detail and not self.bulk.add_fresh(tensor, box, index):
                self.reads.append(self._tree.read(which, box, tensor))
        return self._made[identity]

    def _has_own_boxes(self, shard: LocalShard, index: int) -> bool:
        entry = self._tree.entries[index]
        entry = self._tree.entries[entry.tie] if entry.tie >= 0 else entry
        if not entry.flags & DIFFERS:
            return True
        if entry.layout < 0:
            return shard.boxes == (boxes.whole(shard.shape),)
        layout = self._tree.source.manifest.layouts[entry.layout]
        return {box for rank, box in layout if rank == self._tree.rank} == set(shard.boxes)

    def _equal(self, shard: LocalShard, one: Copy, two: Copy) -> bool:
        """Whether two stored copies are equal.

        Other tools and pipeline stages store a tie twice.
        """
        pairs = zip(self._slabs(shard, one), self._slabs(shard, two), strict=True)
        return all(to_bytes(first) == to_bytes(second) for (_, first), (_, second) in pairs)

    def _slabs(self, shard: LocalShard, which: Copy) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Bounded parts of a live shard, each with the saved values for it."""
        for box, view in zip(shard.boxes, shard.views, strict=True):
            for start in range(0, box.volume, _COMPARE_ELEMENTS):
                stop = min(box.volume, start + _COMPARE_ELEMENTS)
                for part in boxes.flat_range(box.size, start, stop):
                    at = Box(tuple(map(sum, zip(box.offset, part.offset, strict=True))), part.size)
                    saved = torch.empty(part.size, dtype=shard.dtype, device=devices.HOST)
                    self._tree.source.fill([self._tree.read(which, at, saved)])
                    yield view[boxes.slices(part)], saved

    def read(self) -> None:
        devices.synchronize(self._accelerators)  # Queued work may still read or write the targets.
        self._tree.source.fill(self.reads, list(self.bulk))
        for check, index in self._checks:
            problems.built(check, functools.partial(self._tree.path, index))
        # Views that overlap here may have been apart when saved. Then one overwrites the other.
        for memory, shard in self._aliases.overlapping.items():
            if memory not in self._assigned:
                continue
            index, which, _ = self._assigned[memory]
            if any(to_bytes(live) != to_bytes(saved) for live, saved in self._slabs(shard, which)):
                raise StateMismatchError(
                    f"{self._tree.path(index)} shares memory with another tensor here, or with "
                    "itself, where the saved values differ. The state is undefined. Give each "
                    "element its own memory."
                )
