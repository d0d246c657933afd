"""From what each rank holds to a manifest: the union of the trees, and who writes which box.

All of it is pure. Work that could grow with tensors x ranks is done once for each distinct
structure or geometry, or else by NumPy.
"""

from __future__ import annotations

import functools
import heapq
import math
import operator
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardkeep.common import boxes
from shardkeep.common.schema import (
    CONTAINER,
    DIFFERS,
    ITEM_SIZES,
    ORDER,
    PARAMETER,
    PARTIAL,
    PER_RANK,
    SHARDED,
    SHARDED_SUBCLASS,
    TENSOR,
    VALUE,
    WHOLE,
    Box,
    Entry,
    Layout,
    Manifest,
    WriteItem,
    path_of,
    ranks_in,
)
from shardkeep.errors import StateMismatchError, some

_ABSENT = -2
_TINY_BYTES = 1024
_LEAST_PART_BYTES = 1 << 14
_SHARED_FLAGS = ORDER
"""Ranks may differ in these and yet share an entry. An empty shard has no memory format."""


class RankState(NamedTuple):
    """Which of the structures one rank has, and then the fields of its `LocalShards`."""

    structure: int
    shards: Sequence[tuple[tuple[Box, ...], bool]]
    shard_of: bytes
    ties: tuple[tuple[int, int], ...]


@dataclass(frozen=True, eq=False)
class Geometry:
    """Which ranks hold which boxes of a leaf. Leaves that are sharded alike share one."""

    replicas: dict[Box, tuple[int, ...]]
    """For each box, the ranks that hold it."""
    reference_rank: NDArray[np.int32] | None
    """For each rank, the lowest one that should have the same bytes; None if none need checking."""
    occupied: int
    """How many ranks hold any element."""

    @functools.cached_property
    def replica_sets(self) -> frozenset[tuple[int, ...]]:
        """The distinct sets of ranks that hold a box."""
        return frozenset(self.replicas.values())

    @functools.cached_property
    def copies(self) -> int:
        """How many ranks hold every box, at the least."""
        return min(map(len, self.replica_sets), default=1)


@dataclass(frozen=True)
class MergedState:
    """The union of the ranks' states. It holds from save to save, while their structures do."""

    entries: list[Entry]
    geometries: dict[int, Geometry]
    """For each leaf that is neither tied to another nor declared per-rank."""
    structure_of: list[int]
    ids: list[NDArray[np.intp]]
    """For each structure, the indexes of its entries in `entries`."""


def merge(structures: Sequence[Sequence[Entry]], states: Sequence[RankState]) -> MergedState:
    """Merge the ranks' trees, and check that every tensor is covered exactly once."""
    masks = [0] * len(structures)
    for rank, state in enumerate(states):
        masks[state.structure] |= 1 << rank
    entries, ids = _unite(structures, masks)
    geometries = _geometries(entries, ids, states)
    _tie(entries, ids, states, geometries)
    return MergedState(entries, geometries, [state.structure for state in states], ids)


def _unite(
    structures: Sequence[Sequence[Entry]], masks: Sequence[int]
) -> tuple[list[Entry], list[NDArray[np.intp]]]:
    if len(structures) == 1:
        entries = [Entry._make((*it[:6], masks[0], -1, -1)) for it in structures[0]]
        return entries, [np.arange(len(entries))]
    entries = []
    holders: list[int] = []
    known: dict[tuple[Any, ...], int] = {}
    ids = []
    for structure, mask in zip(structures, masks, strict=True):
        mine: list[int] = []
        # Per-rank containers are shared only by ranks with the same keys in the same order.
        own_keys: dict[int, list[Any]] = defaultdict(list)
        for parent, key, _, _, _, flags, *_ in structure:
            if flags & PER_RANK:
                own_keys[parent].append(key)
        for parent, key, kind, name, detail, flags, *_ in structure:
            parent = mine[parent] if parent >= 0 else -1
            # An OrderedDict's detail lists module versions, of which each stage has its own.
            versions = kind == CONTAINER and name == "OrderedDict"
            order = tuple(own_keys.get(len(mine), ())) if flags & PER_RANK else ()
            strict = flags & ~_SHARED_FLAGS
            identity = (parent, key, kind, name, () if versions else detail, strict, order)
            index = known.setdefault(identity, len(entries))
            if index == len(entries):
                entries.append(Entry(parent, key, kind, name, detail, flags))
                holders.append(0)
            elif versions and detail != entries[index].detail:
                merged = tuple(dict(entries[index].detail + detail).items())
                entries[index] = entries[index]._replace(detail=merged)
            if flags != strict and not entries[index].flags & _SHARED_FLAGS:
                entries[index] = entries[index]._replace(flags=flags)
            holders[index] |= mask
            mine.append(index)
        ids.append(np.array(mine, dtype=np.intp))
    entries = [Entry(*entry[:6], mask) for entry, mask in zip(entries, holders, strict=True)]
    _check_kinds(entries)
    # Where some ranks' shards are tensor subclasses, the others' plain shards cover only part.
    mixed = {entry[:2] for entry in entries if entry[2:4] == (CONTAINER, SHARDED_SUBCLASS)}
    for index, entry in enumerate(entries if mixed else ()):
        if entry.kind == TENSOR and entry[:2] in mixed:
            entries[index] = entry._replace(flags=entry.flags | PARTIAL)
    return entries, ids


def _kind_of(entry: Entry) -> str:
    if (entry.kind, entry.type) == (CONTAINER, SHARDED_SUBCLASS):
        return "a sharded {} tensor of shape {}".format(*entry.detail)
    if entry.kind == TENSOR:
        sharded = f"a sharded {entry.type} tensor of shape {entry.detail}"
        return sharded if entry.flags & SHARDED else "a tensor"
    return "a plain value" if (entry.kind, entry.type) == (VALUE, "scalar") else "a container"


def _check_kinds(entries: Sequence[Entry]) -> None:
    first: dict[tuple[int, Any], Entry] = {}
    for index, entry in enumerate(entries):
        if (entry.kind, entry.type) == (VALUE, "none") and not entry.flags & PER_RANK:
            continue
        other = first.setdefault((entry.parent, entry.key), entry)
        one, two = ("a PerRank" if n.flags & PER_RANK else _kind_of(n) for n in (other, entry))
        if one != two:
            raise StateMismatchError(
                f"{path_of(entries, index)} is {one} on rank {next(ranks_in(other.holders))} but "
                f"{two} on rank {next(ranks_in(entry.holders))}. Nothing was written. Make the "
                "ranks agree, or wrap it in shardkeep.PerRank on all of them."
            )


def _geometries(
    entries: Sequence[Entry], ids: Sequence[NDArray[np.intp]], states: Sequence[RankState]
) -> dict[int, Geometry]:
    table = np.full((len(states), len(entries)), _ABSENT, dtype=np.int32)
    for rank, state in enumerate(states):
        table[rank, ids[state.structure]] = np.frombuffer(state.shard_of, dtype="<i4")
    by_entry = np.ascontiguousarray(table.T)
    known: dict[tuple[Any, ...], Geometry] = {}
    found = {}
    for index, (entry, shard_of) in enumerate(zip(entries, by_entry, strict=True)):
        if entry.kind != CONTAINER and not entry.flags & DIFFERS:
            key = (entry.detail, entry.flags & PARTIAL, shard_of.tobytes())
            if (geometry := known.get(key)) is None:
                geometry = known[key] = _geometry(entries, index, shard_of.tolist(), states)
            found[index] = geometry
    return found


def _geometry(
    entries: Sequence[Entry], index: int, shard_of: list[int], states: Sequence[RankState]
) -> Geometry:
    shape = entries[index].detail
    whole = ((boxes.whole(shape),) if 0 not in shape else (), False)
    alike: dict[tuple[tuple[Box, ...], bool], list[int]] = defaultdict(list)
    for rank, shard in enumerate(shard_of):
        if shard != _ABSENT:
            alike[whole if shard == WHOLE else states[rank].shards[shard]].append(rank)
    replicas: dict[Box, tuple[int, ...]] = {}
    reference_rank = np.arange(len(states), dtype=np.int32)
    compare = False
    for (held, is_declared), ranks in alike.items():
        for box in held:
            replicas[Box(*box)] = replicas.get(box, ()) + tuple(ranks)
        if held and not is_declared and len(ranks) > 1:
            reference_rank[ranks], compare = ranks[0], True
    if not (entries[index].flags & PARTIAL or boxes.tiles(list(replicas), shape)):
        held_by = some(
            f"rank {ranks[0]} has {box.size} at {box.offset}" for box, ranks in replicas.items()
        )
        raise StateMismatchError(
            f"The shards of {path_of(entries, index)} do not cover its shape {shape} exactly once: "
            f"{held_by or 'no rank has any'}. Nothing was written. Check the offsets, and that "
            "every rank with a shard takes part in the save."
        )
    occupied = sum(len(ranks) for (held, _), ranks in alike.items() if held)
    return Geometry(replicas, reference_rank if compare else None, occupied)


def _tie(
    entries: list[Entry],
    ids: Sequence[NDArray[np.intp]],
    states: Sequence[RankState],
    geometries: dict[int, Geometry],
) -> None:
    """Store a tensor once if every rank with any of it sees the tie."""
    votes: Counter[tuple[int, int]] = Counter()
    for (structure, ties), count in Counter((h.structure, h.ties) for h in states).items():
        for alias, first in ties:
            votes[int(ids[structure][alias]), int(ids[structure][first])] += count
    for (alias, first), count in votes.items():
        geometry = geometries.get(first)
        needed = geometry.occupied if geometry else entries[first].holders.bit_count()
        same = (
            entries[alias].holders == entries[first].holders and geometries.get(alias) is geometry
        )
        if same and count == needed:
            entries[alias] = entries[alias]._replace(tie=first)
            geometries.pop(alias, None)


def assign_writers(merged: MergedState, differ: frozenset[int]) -> Manifest:
    """Choose a writer for every box, spreading replicated bytes evenly over their holders."""
    chosen: dict[int, tuple[Geometry, tuple[int, ...] | None]] = {}
    replicated: dict[frozenset[tuple[int, ...]], list[tuple[int, int]]] = defaultdict(list)
    for index, geometry in merged.geometries.items():
        entry = merged.entries[index]
        if index in differ:
            if entry.flags & SHARDED:
                chosen[index] = (geometry, None)
        # Tiny leaves are kept together, so that a reader opens few shards for them.
        elif geometry.copies == 1 or (size := _size(entry)) < _TINY_BYTES:
            chosen[index] = (geometry, (0,))
        else:
            replicated[geometry.replica_sets].append((size, index))
    for replica_sets, tensors in replicated.items():
        for index, replicas in _balance(tensors, min(map(len, replica_sets))):
            chosen[index] = (merged.geometries[index], replicas)

    numbers: dict[tuple[Geometry, tuple[int, ...] | None], int] = {}
    entries = list(merged.entries)
    for index in sorted(chosen):
        entry, layout = entries[index], numbers.setdefault(chosen[index], len(numbers))
        entries[index] = Entry._make((*entry[:7], layout, entry.tie))  # `_replace` is slow.
    for index in differ:
        entries[index] = entries[index]._replace(flags=entries[index].flags | DIFFERS)
    return Manifest(len(merged.structure_of), entries, [_layout(*choice) for choice in numbers])


def _size(entry: Entry) -> int:
    return math.prod(entry.detail) * ITEM_SIZES[entry.type] if entry.kind == TENSOR else 0


def _balance(
    tensors: list[tuple[int, int]], replicas: int
) -> Iterable[tuple[int, tuple[int, ...]]]:
    """Give each tensor, largest first, to the least loaded replica, or cut it over several."""
    most = max(_LEAST_PART_BYTES, sum(size for size, _ in tensors) // replicas // 16)
    loads = [(0, replica) for replica in range(replicas)]
    for size, index in sorted(tensors, key=operator.itemgetter(0), reverse=True):
        if size <= most:
            load, replica = loads[0]
            heapq.heapreplace(loads, (load + size, replica))
            yield index, (replica,)
            continue
        taken = [heapq.heappop(loads) for _ in range(min(replicas, -(-size // most)))]
        for load, replica in taken:
            heapq.heappush(loads, (load + size // len(taken), replica))
        yield index, tuple(sorted(replica for _, replica in taken))


def _layout(geometry: Geometry, replicas: tuple[int, ...] | None) -> Layout:
    held = geometry.replicas.items()
    if replicas is None:
        return tuple((rank, box) for box, ranks in held for rank in ranks)
    return tuple(
        (ranks[replica], part)
        for box, ranks in held
        for replica, part in zip(replicas, boxes.split(box, len(replicas)), strict=False)
    )


class Placement(NamedTuple):
    """What the ranks that have one structure need to know of the manifest."""

    layouts: Sequence[int]
    """For each of their entries: its layout, `WHOLE`, or `_ABSENT` if it has no bytes to store."""
    ties: Mapping[int, int]
    """For each of their entries that is tied, the manifest's entry that stores its bytes."""


OwnBoxes = Mapping[int, Sequence[Any]]
"""By layout, the boxes that one rank writes."""


def placement(manifest: Manifest, ids: NDArray[np.intp]) -> Placement:
    own = [manifest.entries[index] for index in ids.tolist()]
    layouts = [
        it.layout if it.kind != CONTAINER and it.tie < 0 and 0 not in it.detail else _ABSENT
        for it in own
    ]
    return Placement(layouts, {local: it.tie for local, it in enumerate(own) if it.tie >= 0})


def boxes_by_rank(manifest: Manifest) -> list[OwnBoxes]:
    found: list[dict[int, list[Box]]] = [{} for _ in range(manifest.world_size)]
    for number, layout in enumerate(manifest.layouts):
        for rank, box in layout:
            found[rank].setdefault(number, []).append(box)
    return list(found)


def write_items(
    mine: Sequence[Entry], ids: Sequence[int], layouts: Sequence[int], own_boxes: OwnBoxes
) -> list[WriteItem]:
    """What a rank writes. `mine` are its own entries, and `ids` their indexes in the manifest."""
    by_layout = {number: tuple(Box(*it) for it in some) for number, some in own_boxes.items()}
    return [
        WriteItem(local, index, by_layout.get(layout) or (boxes.whole(entry.detail),))
        for local, (entry, index, layout) in enumerate(zip(mine, ids, layouts, strict=True))
        if layout == WHOLE or layout in by_layout
    ]


def warnings(manifest: Manifest) -> list[str]:
    """Name the parameters that ranks should share, and do not."""
    seen: set[tuple[int, Any]] = set()
    names = []
    for index, entry in enumerate(manifest.entries):
        if entry.flags & (PARAMETER | PER_RANK) == PARAMETER:
            if entry.flags & DIFFERS or (entry.parent, entry.key) in seen:
                names.append(path_of(manifest.entries, index))
            seen.add((entry.parent, entry.key))
    if not names:
        return []
    return [
        f"These parameters differ between ranks: {some(dict.fromkeys(names))}. Each rank's copy is "
        "saved, but cannot be exported or restored at another world size. If they are parts of "
        "larger tensors, return them from `state_dict` as shardkeep.Sharded."
    ]
