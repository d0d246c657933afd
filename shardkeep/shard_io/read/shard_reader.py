"""Reads any boxes of any tensors of one committed checkpoint, checking every block."""

from __future__ import annotations

import contextlib
import itertools
import math
import operator
import threading
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from shardkeep.common import boxes, records, signals
from shardkeep.common.lazy import tensor_bytes, torch
from shardkeep.common.schema import (
    CONTAINER,
    DIFFERS,
    ITEM_SIZES,
    LARGE_BYTES,
    PARTIAL,
    TENSOR,
    Box,
    BufferFingerprints,
    BulkRead,
    Commit,
    Encoded,
    Manifest,
    ProgressCallback,
    ReadItem,
    Shape,
    ranks_in,
)
from shardkeep.errors import CheckpointError, CorruptCheckpointError
from shardkeep.shard_io import catalog
from shardkeep.shard_io.read import ranges, thinned_manifest
from shardkeep.shard_io.read.ranges import RangeReader, Span
from shardkeep.shard_io.read.shard_stream import ANY, Record, ShardStream
from shardkeep.shard_io.storage.base import StoragePath
from shardkeep.shard_io.storage.open_files import OpenFiles

_FETCHED_BYTES = 4 << 20
"""Plain values are fetched together up to this total, shortest first. The others stream."""
_VERIFIED_SHARDS = 32
_VERIFIED_BYTES = 1 << 30
"""`verify` reads so many shards side by side, and so many bytes between two reports."""

# Keys by which entries that are stored alike are grouped, and then planned only once.
_writers = operator.attrgetter("holders", "layout")
_placement = operator.attrgetter("flags", "holders", "layout")
_storage_form = operator.attrgetter("type", "detail", "flags", "holders", "layout", "tie")


class _ReadAhead:
    """Reads byte ranges of the shards. It reads ahead, so that many short ones share a request."""

    def __init__(self, reader: RangeReader, doing: str) -> None:
        self._reader = reader
        self._doing = doing
        self._held: tuple[ShardStream | None, int, memoryview] = (None, 0, memoryview(b""))

    def read_into(self, shard: ShardStream, buffer: memoryview, offset: int) -> None:
        owner, start, data = self._held
        if len(buffer) > ranges.WINDOW_BYTES:
            ahead = data[offset - start :] if owner is shard and start <= offset else data[:0]
            buffer[: len(ahead)] = ahead
            self._read(shard, buffer[len(ahead) :], offset + len(ahead))
            return
        if owner is not shard or not start <= offset <= start + len(data) - len(buffer):
            start = offset
            data = np.empty(min(ranges.WINDOW_BYTES, shard.size - offset), np.uint8).data
            try:
                self._read(shard, data, start)
            except CorruptCheckpointError:  # The damage may lie in bytes that nobody asked for.
                self._read(shard, buffer, offset)
                return
            self._held = shard, start, data
        buffer[:] = data[offset - start : offset - start + len(buffer)]

    def _read(self, shard: ShardStream, buffer: memoryview, offset: int) -> None:
        address = np.frombuffer(buffer, np.uint8).ctypes.data
        spans = ranges.address_spans(offset, offset + len(buffer), address)
        self._reader.read([(shard, spans)], self._doing)


class _Value(NamedTuple):
    """A plain value in a shard, as an `Encoded`."""

    window: _ReadAhead
    shard: ShardStream
    start: int
    nbytes: int

    def spans(self, address: int) -> Iterator[Span]:
        return ranges.address_spans(self.start, self.start + self.nbytes, address)

    def read_into(self, buffer: memoryview, offset: int) -> None:
        self.window.read_into(self.shard, buffer, self.start + offset)


class _Overlap(NamedTuple):
    """Where a stored box meets a wanted one. Counts are in elements."""

    rank: int
    total: int
    """All that the rank wrote of the tensor."""
    first: int
    strides: Shape
    into: tuple[slice, ...] | None
    """The part of the target to fill; None for all of it."""
    run: tuple[int, int] | None
    """If it is one run of elements on both sides: where it begins in the target, and its length."""


class ShardReader:
    """A `ReadItem`'s handle is `(entry, rank)`: the rank whose copy to use where copies differ."""

    def __init__(
        self, folder: StoragePath, commit: Commit, reader: RangeReader | None = None
    ) -> None:
        self._open_files = OpenFiles(folder.deadline)
        self._folder = folder.with_open_files(self._open_files)
        self._commit = commit
        self._ranges = reader or RangeReader.of(folder)
        self._doing = f"reading {folder}"
        location, record = folder / catalog.MANIFEST, Record.manifest(folder, commit)
        data = self._through_ranges([record])[0] if self._ranges.reads_records else record.read()
        saved = records.decode_manifest(data, location.url, len(commit.shards))
        self.manifest, self._new_index_of = thinned_manifest.without(saved, commit.thinned)
        self.encoded_manifest = data
        self._stored_bytes = sum(sum(shard.file_sizes) for shard in commit.shards)
        if _least_bytes(self.manifest) > self._stored_bytes:
            raise CorruptCheckpointError(
                f"{location} is damaged: it lists more than the shards hold."
            )
        self._window = _ReadAhead(self._ranges, self._doing)
        self._shards: dict[int, ShardStream] = {}
        self._overlaps: dict[tuple[int, Shape, int, Box], list[_Overlap]] = {}
        self._lock = threading.Lock()

    def close(self) -> None:
        self._ranges.close()
        self._open_files.close()

    def adopt(self, rank: int, index: bytes) -> None:
        """Take a shard's index, which has been read and checked already."""
        shard = self._commit.shards[rank]
        self._shards[rank] = ShardStream(
            self._folder, shard, rank, index, self.manifest.entries, self._new_index_of
        )

    def _index(self, rank: int) -> Record:
        return Record.index(self._folder, self._commit.shards[rank], rank)

    def _through_ranges(self, wanted: Sequence[Record]) -> list[bytes]:
        arrays = [np.empty(record.size, np.uint8) for record in wanted]
        spans = ([(0, array.size, array.ctypes.data)] for array in arrays)
        self._ranges.read(zip(wanted, spans, strict=True), self._doing)
        return [array.tobytes() for array in arrays]

    def _open(self, ranks: Iterable[int]) -> None:
        def open_one(rank: int) -> None:
            self.adopt(rank, self._index(rank).read())

        wanted = sorted(set(ranks))
        if not (unopened := set(wanted) - self._shards.keys()):
            return
        if self._ranges.reads_records:  # The open ones too, so that replicas ask for the same.
            indexes = self._through_ranges([self._index(rank) for rank in wanted])
            for rank, index in zip(wanted, indexes, strict=True):
                self.adopt(rank, index)
            return
        with self._lock:
            self._ranges.workers.map(open_one, unopened - self._shards.keys(), self._doing)

    def unsaved_buffers(self, rank: int | None) -> BufferFingerprints:
        """The buffer fingerprints in the open indexes. An unreadable index fails no restore."""
        with contextlib.suppress(CheckpointError):
            self._open([rank or 0])
        return [pair for shard in self._shards.values() for pair in shard.unsaved_buffers]

    def _written(self, index: int) -> Sequence[tuple[int, Box]]:
        entry = self.manifest.entries[index]
        if entry.layout >= 0:
            return self.manifest.layouts[entry.layout]
        return [(rank, boxes.whole(entry.detail)) for rank in ranks_in(entry.holders)]

    def _find(self, index: int, prefer: int, wanted: Box) -> list[_Overlap]:
        entry = self.manifest.entries[index]
        if entry.layout < 0:
            rank = prefer if entry.holders >> prefer & 1 else next(ranks_in(entry.holders))
            return _overlaps([(rank, boxes.whole(entry.detail))], rank, wanted)
        key = (entry.layout, entry.detail, prefer if entry.flags & DIFFERS else -1, wanted)
        found = self._overlaps.get(key)
        if found is None:
            if len(self._overlaps) > 4096:  # An export asks for ever new boxes.
                self._overlaps = {}
            found = self._overlaps[key] = _overlaps(self._written(index), prefer, wanted)
        return found

    def values(self, wanted: Sequence[tuple[int, int]]) -> list[bytes | Encoded]:
        """The encoded value for each `(entry, rank)`. Long ones are read only as they are used."""
        by_rank: dict[int, list[int]] = defaultdict(list)
        writers: dict[Any, int] = {}
        for position, (entry, rank) in enumerate(wanted):
            key = _placement(self.manifest.entries[entry]), rank
            if key not in writers:
                writers[key] = self._find(entry, rank, Box((), ()))[0].rank
            by_rank[writers[key]].append(position)
        self._open(by_rank)
        found: dict[int, _Value] = {}
        for rank, positions in by_rank.items():
            shard = self._shards[rank]
            starts, lengths = shard.extents([wanted[at][0] for at in positions], ANY)
            for at, start, length in zip(positions, starts.tolist(), lengths.tolist(), strict=True):
                found[at] = _Value(self._window, shard, start, length)
        offsets, total = {}, 0
        for at in sorted(found, key=lambda at: found[at].nbytes):
            if found[at].nbytes >= LARGE_BYTES and total + found[at].nbytes > _FETCHED_BYTES:
                break
            offsets[at], total = total, total + found[at].nbytes
        held = np.empty(total, np.uint8)
        address, view = held.ctypes.data, held.data
        spans = ((found[at].shard, found[at].spans(address + to)) for at, to in offsets.items())
        self._ranges.read(spans, self._doing)
        return [
            bytes(view[offsets[at] : offsets[at] + value.nbytes]) if at in offsets else value
            for at, value in sorted(found.items())
        ]

    def fill(self, reads: Sequence[ReadItem], bulk: Sequence[BulkRead] = ()) -> None:
        """Carry out the reads, in one pass over the shards.

        If ranks read together, each one's own leaves come in a second pass. Replicas then ask for
        the same bytes in the first, and only one of them has to list those.
        """
        common: list[Any] = []
        own: list[Any] = []
        for it in self._planned(reads, bulk):
            is_own = self.manifest.entries[it[0].entries[0]].flags & DIFFERS
            (own if is_own and self._ranges.reads_records else common).append(it)
        for planned in filter(None, (common, own)):
            self._fill(planned)

    def _fill(self, planned: Sequence[tuple[BulkRead, list[_Overlap]]]) -> None:
        self._open(overlap.rank for _, overlaps in planned for overlap in overlaps)
        spans = (
            (self._shards[overlap.rank], self._spans(many, overlap))
            for many, overlaps in planned
            for overlap in overlaps
        )
        self._ranges.read(spans, self._doing)

    def _planned(
        self, reads: Sequence[ReadItem], bulk: Sequence[BulkRead]
    ) -> list[tuple[BulkRead, list[_Overlap]]]:
        alike = [*self._grouped(reads), *(part for many in bulk for part in self._split(many))]
        return [(many, self._find(many.entries[0], many.rank, many.box)) for many in alike]

    def _grouped(self, reads: Sequence[ReadItem]) -> Iterator[BulkRead]:
        """Group the reads that want the same box of tensors that were stored alike."""
        groups: dict[Any, tuple[list[int], list[torch.Tensor]]] = defaultdict(lambda: ([], []))
        for (index, rank), box, target in reads:
            entries, targets = groups[rank, box, _storage_form(self.manifest.entries[index])]
            entries.append(index)
            targets.append(target)
        for (rank, box, _), (entries, targets) in groups.items():
            yield BulkRead(entries, rank, box, targets, None)

    def _split(self, bulk: BulkRead) -> Iterator[BulkRead]:
        """Tensors of one shape may have been written by different ranks."""
        entries = self.manifest.entries
        placements = [_writers(entries[index]) for index in bulk.entries]
        if len(set(placements)) == 1:
            yield bulk
            return
        groups: dict[Any, list[int]] = defaultdict(list)
        for position, placement in enumerate(placements):
            groups[placement].append(position)
        for positions in groups.values():
            indexes = [bulk.entries[at] for at in positions]
            targets = [bulk.targets[at] for at in positions]
            addresses = bulk.addresses and [bulk.addresses[at] for at in positions]
            yield BulkRead(indexes, bulk.rank, bulk.box, targets, addresses)

    def _spans(self, bulk: BulkRead, overlap: _Overlap) -> Iterable[Span]:
        """What one rank's shard has of the wanted box, for tensors that were all stored alike."""
        dtype = tensor_bytes.dtype_of(self.manifest.entries[bulk.entries[0]].type)
        item = dtype.itemsize
        starts, _ = self._shards[overlap.rank].extents(bulk.entries, overlap.total * item)
        starts = starts + overlap.first * item
        if bulk.addresses and overlap.run:
            skip, count = overlap.run
            addresses = np.array(bulk.addresses, dtype=np.int64) + skip * item
            return ranges.equal_spans(starts, count * item, addresses)
        parts = bulk.targets if overlap.into is None else (t[overlap.into] for t in bulk.targets)
        return itertools.chain.from_iterable(
            ranges.tensor_spans(start, dtype, overlap.strides, part)
            for start, part in zip(starts.tolist(), parts, strict=True)
        )

    def verify(self, progress: ProgressCallback | None) -> None:
        """Read every byte. The error names every damaged shard."""
        problems: list[CorruptCheckpointError] = []
        done = 0
        totals: dict[int, dict[int, int]] = {r: {} for r in range(self.manifest.world_size)}
        for index, entry in enumerate(self.manifest.entries):
            for rank, box in (
                self._written(index) if entry.kind != CONTAINER and entry.tie < 0 else ()
            ):
                if entry.kind != TENSOR:
                    totals[rank][index] = ANY
                elif box.volume:
                    size = box.volume * ITEM_SIZES[entry.type]
                    totals[rank][index] = totals[rank].get(index, 0) + size
        for first in range(0, len(totals), _VERIFIED_SHARDS):
            ranks = range(first, min(len(totals), first + _VERIFIED_SHARDS))
            try:
                for count in self._verify(ranks, totals):
                    if progress:
                        with signals.interruptible():
                            progress(done + count, self._stored_bytes)
            except CorruptCheckpointError as error:
                problems += self._damage_in(ranks, totals) or [error]
            done += sum(sum(self._commit.shards[rank].file_sizes) for rank in ranks)
        if problems:
            raise type(problems[0])("\n".join(map(str, problems)))
        if progress:
            with signals.interruptible():
                progress(done, done)

    def _verify(self, ranks: Sequence[int], totals: dict[int, dict[int, int]]) -> Iterator[int]:
        """Read these shards side by side, and yield the count of their bytes so far."""
        self._open(ranks)
        shards = [self._shards.pop(rank) for rank in ranks]
        for rank, shard in zip(ranks, shards, strict=True):
            shard.extents(list(totals[rank]), list(totals[rank].values()))
        step = ranges.WINDOW_BYTES * (_VERIFIED_BYTES // ranges.WINDOW_BYTES // len(shards))
        for start in range(0, max(shard.size for shard in shards), step):
            stops = {shard: min(shard.size, start + step) for shard in shards}
            spans = ((it, ranges.byte_spans(start, stop, None)) for it, stop in stops.items())
            self._ranges.read(spans, self._doing)
            yield sum(stops.values())

    def _damage_in(
        self, ranks: Sequence[int], totals: dict[int, dict[int, int]]
    ) -> list[CorruptCheckpointError]:
        found = []
        for rank in ranks if len(ranks) > 1 else ():
            try:
                list(self._verify([rank], totals))
            except CorruptCheckpointError as error:
                found.append(error)
        return found


def _least_bytes(manifest: Manifest) -> int:
    """The size of the tensors that the manifest says are stored in full."""
    alike = Counter(
        map(operator.attrgetter("kind", "type", "detail", "flags", "tie"), manifest.entries)
    )
    return sum(
        math.prod(shape) * ITEM_SIZES[dtype] * count
        for (kind, dtype, shape, flags, tie), count in alike.items()
        if kind == TENSOR and tie < 0 and not flags & PARTIAL
    )


def _overlaps(written: Iterable[tuple[int, Box]], prefer: int, wanted: Box) -> list[_Overlap]:
    totals: dict[int, int] = {}
    chosen: dict[Box, tuple[int, int]] = {}
    for rank, box in written:
        before = totals.get(rank, 0)
        totals[rank] = before + box.volume
        if box not in chosen or rank == prefer:
            chosen[box] = (rank, before)
    found = []
    for box, (rank, before) in chosen.items():
        if (common := boxes.intersect(box, wanted)) is not None:
            strides = boxes.row_major_strides(box.size)
            skipped = zip(common.offset, box.offset, strides, strict=True)
            first = before + sum((at - origin) * stride for at, origin, stride in skipped)
            into = None if common == wanted else boxes.slices(common, wanted)
            there, here = boxes.run_start(common, box), boxes.run_start(common, wanted)
            run = None if there is None or here is None else (here, common.volume)
            found.append(_Overlap(rank, totals[rank], first, strides, into, run))
    return found
