"""Flattens the live tree into the lists that planning and writing take.

The state is captured at every save. Its `Structure` is cheap to make and to compare, and holds no
tensor and no address. While that stays equal, the `Description` and each `CopyList` made from it
remain valid, and are reused.
"""

from __future__ import annotations

import math
import struct
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardkeep.common import boxes
from shardkeep.common.devices import HOST
from shardkeep.common.schema import (
    CONTAINER,
    DIFFERS,
    ITEM_SIZES,
    ON_DEVICE,
    PER_RANK,
    SHARDED,
    TENSOR,
    VALUE,
    WHOLE,
    Box,
    Encoded,
    Entry,
    Key,
    LocalShards,
    Part,
    Shape,
    WriteBatch,
    WriteItem,
    order_flags,
)
from shardkeep.state.capture import Captured
from shardkeep.state.live import (
    ContainerNode,
    LiveNode,
    ObjectNode,
    OptimizerNode,
    PerRankNode,
    TensorNode,
    ValueNode,
)
from shardkeep.state.tensor_table import TensorMetadata, TensorTable
from shardkeep.state.values import containers

Row = tuple[int, Key, int, Any, tuple[Any, ...], int]
"""The first six fields of an `Entry`, except that a tensor has its number in place of its type."""

_NOT_CONTIGUOUS = -1


class Structure(NamedTuple):
    """Everything about a state that decides its entries and the byte ranges to copy."""

    rows: list[Row]
    distinct_metadata: list[TensorMetadata]
    metadata_ids: list[int]
    ties: tuple[tuple[int, int], ...]
    """Pairs of a row and the earlier row that has the same memory."""


@dataclass(frozen=True)
class Snapshot:
    """One state at one moment. It refers to the tensors, so it is valid only until they change."""

    structure: Structure
    table: TensorTable
    encoded: dict[int, bytes | Encoded]
    """The bytes of each plain value, by its row."""


def snapshot_of(captured: Captured) -> Snapshot:
    rows: list[Row] = []
    encoded: dict[int, bytes | Encoded] = {}
    _flatten(captured.root, -1, "", 0, rows, encoded)
    table = captured.table
    structure = Structure(rows, table.distinct_metadata, table.metadata_ids, _ties(rows, table))
    return Snapshot(structure, table, encoded)


def _flatten(
    live: LiveNode,
    parent: int,
    key: Key,
    flags: int,
    rows: list[Row],
    encoded: dict[int, bytes | Encoded],
) -> None:
    if isinstance(live, ContainerNode):
        index = len(rows)
        rows.append((parent, key, CONTAINER, live.tag, live.detail, flags | live.flags))
        flags |= live.flags & DIFFERS
        for name, child in live.children.items():
            if type(child) is TensorNode and not child.parts:
                rows.append((index, name, TENSOR, child.number, (), flags | child.flags))
            else:
                _flatten(child, index, name, flags, rows, encoded)
    elif isinstance(live, TensorNode) and live.parts:
        _flatten(live.parts, parent, key, flags, rows, encoded)
    elif isinstance(live, TensorNode):
        rows.append((parent, key, TENSOR, live.number, (), flags | live.flags))
    elif isinstance(live, ValueNode):
        encoded[len(rows)] = live.encoded
        rows.append((parent, key, VALUE, _category(live), (), flags))
    elif isinstance(live, OptimizerNode):
        assert live.by_name is not None
        _flatten(live.by_name, parent, key, flags, rows, encoded)
    else:
        assert isinstance(live, ObjectNode | PerRankNode)
        flags = PER_RANK | DIFFERS if type(live) is PerRankNode else flags
        _flatten(live.inner, parent, key, flags, rows, encoded)


def _category(live: ValueNode) -> str:
    if live.encoded == b"\xc0":
        return "none"
    if type(live.value) in (bool, int, float, str):
        return "scalar"
    return "container" if containers.split(live.value, {}) else "scalar"


def _ties(rows: Sequence[Row], table: TensorTable) -> tuple[tuple[int, int], ...]:
    """Find the tied tensors. Only those that begin at one address can be, and few do."""
    addresses = table.addresses
    if len(set(addresses)) == len(addresses):
        return ()
    repeated = {at for at, count in Counter(addresses).items() if count > 1 and at}
    first_with: dict[Hashable, int] = {}
    ties = []
    for index, (_, _, kind, number, _, flags) in enumerate(rows if repeated else ()):
        if kind == TENSOR and addresses[number] in repeated:
            memory = table.local_shard(number).memory(), flags & DIFFERS
            if (first := first_with.setdefault(memory, index)) != index:
                ties.append((index, first))
    return tuple(ties)


class Description(NamedTuple):
    """What a rank tells the coordinator of its state."""

    entries: list[Entry]
    shards: LocalShards


def describe(structure: Structure) -> Description:
    entries, shard_of = [], []
    distinct: dict[tuple[tuple[Box, ...], bool], int] = {}
    known: dict[tuple[int, int], tuple[str, Shape, int, int]] = {}
    for parent, key, kind, name, detail, flags in structure.rows:
        shard = WHOLE
        if kind == TENSOR:
            alike = structure.metadata_ids[name], flags
            if alike not in known:
                metadata = structure.distinct_metadata[alike[0]]
                known[alike] = _describe_tensor(metadata, flags, distinct)
            name, detail, flags, shard = known[alike]
        entries.append(Entry(parent, key, kind, name, detail, flags))
        shard_of.append(shard)
    packed = struct.pack(f"<{len(shard_of)}i", *shard_of)
    return Description(entries, LocalShards(tuple(distinct), packed, structure.ties))


def _describe_tensor(
    metadata: TensorMetadata, flags: int, distinct: dict[tuple[tuple[Box, ...], bool], int]
) -> tuple[str, Shape, int, int]:
    """Its entry's type, detail and flags, and its shard's number in `distinct`, which may grow."""
    shard, flags = WHOLE, flags | order_flags(metadata.order)
    if metadata.sharded and not flags & PER_RANK:
        flags |= SHARDED
        shard = distinct.setdefault((metadata.boxes, metadata.declares_replicas), len(distinct))
    elif metadata.device is not None and metadata.device.type != "cpu":
        flags |= ON_DEVICE
    return metadata.dtype, metadata.shape, flags, shard


@dataclass(frozen=True)
class CopyList:
    """The boxes to copy, as parallel arrays. It serves every snapshot with the same structure."""

    items: Sequence[WriteItem]
    entries: NDArray[np.int64]
    sizes: NDArray[np.int64]
    """In bytes; 0 for a plain value, whose size changes from save to save."""
    numbers: NDArray[np.int64]
    """The tensors' numbers in the tensor table."""
    skips: NDArray[np.int64]
    """Each item's byte offset in its tensor, if the item is contiguous in host memory."""
    values: list[int]
    """The positions of the plain values."""
    whole: list[int]
    """The positions of the items that are all of a one-box tensor on a device."""


def copy_list(structure: Structure, items: Iterable[WriteItem]) -> CopyList:
    items, values, whole = list(items), [], []
    table: list[int] = []
    ranges: dict[Hashable, tuple[int, int, bool]] = {}
    for position, (local, entry, wanted) in enumerate(items):
        _, _, kind, number, _, _ = structure.rows[local]
        if kind != TENSOR:
            values.append(position)
            table += entry, 0, 0, _NOT_CONTIGUOUS
            continue
        key = structure.metadata_ids[number], wanted
        if (found := ranges.get(key)) is None:
            metadata = structure.distinct_metadata[key[0]]
            found = *_byte_range(metadata, wanted), _is_whole_on_device(metadata, wanted)
            ranges[key] = found
        size, skip, is_whole = found
        table += entry, size, number, skip
        if is_whole:
            whole.append(position)
    entries, sizes, numbers, skips = np.array(table, dtype=np.int64).reshape(-1, 4).T
    return CopyList(items, entries, sizes, numbers, skips, values, whole)


def _is_whole_on_device(metadata: TensorMetadata, wanted: tuple[Box, ...] | None) -> bool:
    is_whole = len(metadata.boxes) == 1 and wanted in (None, metadata.boxes)
    return is_whole and metadata.device not in (None, HOST)


def _byte_range(metadata: TensorMetadata, wanted: tuple[Box, ...] | None) -> tuple[int, int]:
    """The size in bytes of the wanted boxes of a shard, and their offset in its memory."""
    wanted, item = metadata.boxes if wanted is None else wanted, ITEM_SIZES[metadata.dtype]
    size = sum(math.prod(box.size) for box in wanted) * item
    first = (
        boxes.run_start(wanted[0], metadata.boxes[0])
        if metadata.is_flat and len(wanted) == 1
        else None
    )
    return size, _NOT_CONTIGUOUS if first is None else first * item


def items_of(snapshot: Snapshot, wanted: CopyList) -> WriteBatch:
    """The items of the copy list, at the addresses that they have in this snapshot."""
    table, rows = snapshot.table, snapshot.structure.rows
    tensors = table.first_views(wanted.numbers[wanted.whole].tolist())
    whole = dict(zip(wanted.whole, tensors, strict=True))

    def parts(position: int) -> Sequence[Part]:
        local, _, some_boxes = wanted.items[position]
        if local in snapshot.encoded:
            return [snapshot.encoded[local]]
        # A device's tensors are not copied by address, and `local_shard` is slow for thousands.
        number, tensor = rows[local][3], whole.get(position)
        if tensor is not None and tensor.data_ptr() == table.addresses[number]:
            return [tensor.detach() if tensor.requires_grad else tensor]
        return table.local_shard(number).parts(some_boxes)

    sizes = wanted.sizes.copy()
    encoded = (snapshot.encoded[wanted.items[at].local] for at in wanted.values)
    sizes[wanted.values] = [len(it) if isinstance(it, bytes) else it.nbytes for it in encoded]
    starts = np.array(table.addresses or [0], dtype=np.uint64).view(np.int64)
    addresses = np.where(wanted.skips == _NOT_CONTIGUOUS, 0, starts[wanted.numbers] + wanted.skips)
    devices = {
        metadata.device
        for metadata in snapshot.structure.distinct_metadata
        if metadata.device is not None
    }
    return WriteBatch(wanted.entries, sizes, addresses, wanted.values, devices, parts)
