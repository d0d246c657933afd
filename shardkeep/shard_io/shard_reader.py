"""Reads any boxes of any tensors of one committed checkpoint, checking every block."""

from __future__ import annotations

import bisect
import itertools
import math
import threading
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from shardkeep import boxes, records
from shardkeep.errors import CorruptCheckpointError, some
from shardkeep.schema import (
    CONTAINER,
    DIFFERS,
    ITEM_SIZES,
    TENSOR,
    Box,
    Commit,
    Manifest,
    Read,
    Shape,
    path_of,
    ranks_in,
)
from shardkeep.shard_io import buffers, catalog, ranges
from shardkeep.shard_io.ranges import RangeReader, Span
from shardkeep.shard_io.storage.place import Place


class MissingFileError(CorruptCheckpointError):
    """A file is absent. That is damage only if the commit record still stands."""


def check_files(folder: Place, commit: Commit) -> None:
    """Raise unless every shard file is there, at the size that was committed."""
    if absent := catalog.absent_files(folder, commit.shards):
        raise MissingFileError(
            f"{folder} is damaged: {some(absent)} {'is' if len(absent) == 1 else 'are'} missing, "
            "truncated or of the wrong size. If it is a copy, copy it again."
        )


def _read_exactly(place: Place, buffer: memoryview, offset: int) -> None:
    try:
        count = place.read_into(buffer, offset)
    except FileNotFoundError:
        raise MissingFileError(f"{place} is missing.") from None
    if count < len(buffer):
        raise CorruptCheckpointError(f"{place} is truncated. If it is a copy, copy it again.")


def _read_record(place: Place, size: int, checksum: int, offset: int = 0) -> bytes:
    try:
        data = place.read(size, offset)
    except FileNotFoundError:
        raise MissingFileError(f"{place} is missing.") from None
    if len(data) < size or records.checksum(data) != checksum:
        what = "index" if place.name != catalog.MANIFEST else "content"
        problem = "is truncated" if len(data) < size else f"is damaged: its {what} is not as saved"
        raise CorruptCheckpointError(f"{place} {problem}.")
    return data


class _Shard:
    """One rank's files as a stream."""

    def __init__(self, folder: Place, commit: Commit, manifest: Manifest, rank: int) -> None:
        sizes, index_size, index_checksum = commit.shards[rank]
        self._manifest = manifest
        self._place = lambda number: folder / catalog.shard_name(rank, number)
        self._starts = [0, *itertools.accumulate(sizes)]
        self.size = self._starts[-1] - index_size
        self.last = self._place(len(sizes) - 1)
        data = _read_record(self.last, index_size, index_checksum, sizes[-1] - index_size)
        index = records.decode_index(data, f"The index in {self.last}", self.size)
        self.block_size = index.block_size
        # Arrays, because an export has the indexes of a thousand ranks open at once.
        self._checksums = array("Q", index.checksums)
        self._nodes = array("q", sorted(index.extents))
        self._offsets = array("q", [index.extents[node][0] for node in self._nodes])
        self._lengths = array("q", [index.extents[node][1] for node in self._nodes])

    def _file_at(self, offset: int) -> int:
        return bisect.bisect_right(self._starts, offset) - 1

    def read_blocks(self, buffer: memoryview, offset: int) -> None:
        done = 0
        while done < len(buffer):
            number = self._file_at(offset + done)
            part = buffer[done : self._starts[number + 1] - offset]
            _read_exactly(self._place(number), part, offset + done - self._starts[number])
            done += len(part)
        size = self.block_size
        for at in range(0, len(buffer), size):
            expected = self._checksums[(offset + at) // size]
            if records.checksum(buffer[at : at + size]) != expected:
                raise self._damage(offset + at)

    def _damage(self, start: int) -> CorruptCheckpointError:
        nodes, number = self._manifest.nodes, self._file_at(start)
        names = [
            path_of(nodes, node)
            for node, offset, length in zip(self._nodes, self._offsets, self._lengths, strict=True)
            if offset < start + self.block_size and start < offset + length and node < len(nodes)
        ]
        return CorruptCheckpointError(
            f"{self._place(number)} is damaged: the block at byte {start - self._starts[number]} "
            f"fails its checksum. It holds {some(names, 20) or 'only padding'}."
        )

    def extent(self, node: int, length: int | None) -> tuple[int, int]:
        at = bisect.bisect_right(self._nodes, node) - 1
        if at < 0 or self._nodes[at] != node or length not in (None, self._lengths[at]):
            raise CorruptCheckpointError(
                f"The index in {self.last} is damaged: it does not agree with the manifest on "
                f"{path_of(self._manifest.nodes, node)}."
            )
        return self._offsets[at], self._lengths[at]


class _Overlap(NamedTuple):
    """Where a stored box meets a wanted one. Counts are in elements."""

    rank: int
    total: int
    """All that the rank wrote of the tensor."""
    first: int
    strides: Shape
    into: tuple[slice, ...] | None
    """The part of the target to fill; None for all of it."""


class ShardReader:
    """A `Read`'s handle is `(node, rank)`: the rank whose copy to use where copies differ."""

    def __init__(self, folder: Place, commit: Commit) -> None:
        self._folder = folder
        self._commit = commit
        place = folder / catalog.MANIFEST
        data = _read_record(place, commit.manifest_size, commit.manifest_checksum)
        self.manifest = records.decode_manifest(data, place.url, len(commit.shards))
        self._stored_bytes = sum(sum(shard.file_sizes) for shard in commit.shards)
        tensors = (node for node in self.manifest.nodes if node.kind == TENSOR and node.tie < 0)
        if sum(math.prod(n.detail) * ITEM_SIZES[n.type] for n in tensors) > self._stored_bytes:
            raise CorruptCheckpointError(f"{place} is damaged: it lists more than the shards hold.")
        self._ranges = RangeReader(folder.watch, local=folder.is_local)
        self._doing = f"reading {folder}"
        self._shards: dict[int, _Shard] = {}
        self._overlaps: dict[tuple[int, Shape, int, Box], list[_Overlap]] = {}
        self._lock = threading.Lock()

    def close(self) -> None:
        self._ranges.close()

    def _open(self, ranks: Iterable[int]) -> None:
        def open_one(rank: int) -> None:
            self._shards[rank] = _Shard(self._folder, self._commit, self.manifest, rank)

        with self._lock:
            self._ranges.crew.map(open_one, set(ranks) - set(self._shards), self._doing)

    def _written(self, index: int) -> Sequence[tuple[int, Box]]:
        node = self.manifest.nodes[index]
        if node.layout >= 0:
            return self.manifest.layouts[node.layout]
        return [(rank, boxes.whole(node.detail)) for rank in ranks_in(node.holders)]

    def _find(self, index: int, prefer: int, wanted: Box) -> list[_Overlap]:
        node = self.manifest.nodes[index]
        if node.layout < 0:
            rank = prefer if node.holders >> prefer & 1 else next(ranks_in(node.holders))
            return _overlaps([(rank, boxes.whole(node.detail))], rank, wanted)
        key = (node.layout, node.detail, prefer if node.flags & DIFFERS else -1, wanted)
        found = self._overlaps.get(key)
        if found is None:
            if len(self._overlaps) > 4096:  # An export asks for ever new boxes.
                self._overlaps = {}
            found = self._overlaps[key] = _overlaps(self._written(index), prefer, wanted)
        return found

    def values(self, wanted: Sequence[tuple[int, int]]) -> list[bytes]:
        """The encoded value for each `(node, rank)`."""
        ranks = [self._find(node, rank, Box((), ()))[0].rank for node, rank in wanted]
        self._open(ranks)
        targets, spans = [], []
        for (node, _), rank in zip(wanted, ranks, strict=True):
            start, length = self._shards[rank].extent(node, None)
            targets.append(torch.empty(length, dtype=torch.uint8, device="cpu"))
            spans.append(
                (self._shards[rank], ranges.byte_spans(start, start + length, targets[-1]))
            )
        self._ranges.read(spans, self._doing)
        return [target.numpy().tobytes() for target in targets]

    def fill(self, reads: Sequence[Read]) -> None:
        found = [self._find(node, rank, box) for (node, rank), box, _ in reads]
        self._open(overlap.rank for overlaps in found for overlap in overlaps)
        self._ranges.read(self._spans(reads, found), self._doing)

    def _spans(
        self, reads: Sequence[Read], found: Sequence[list[_Overlap]]
    ) -> Iterator[tuple[_Shard, Iterable[Span]]]:
        for ((node, _), _, target), overlaps in zip(reads, found, strict=True):
            dtype = buffers.dtype_of(self.manifest.nodes[node].type)
            for rank, total, first, strides, into in overlaps:
                shard = self._shards[rank]
                start = shard.extent(node, total * dtype.itemsize)[0] + first * dtype.itemsize
                part = target if into is None else target[into]
                yield shard, ranges.tensor_spans(start, dtype, strides, part)

    def verify(self, progress: Callable[[int, int], None] | None = None) -> None:
        """Read every byte. The error names every damaged shard."""
        problems, done = [], 0
        totals: dict[int, dict[int, int | None]] = {r: {} for r in range(self.manifest.world_size)}
        for index, node in enumerate(self.manifest.nodes):
            for rank, box in (
                self._written(index) if node.kind != CONTAINER and node.tie < 0 else ()
            ):
                if node.kind != TENSOR:
                    totals[rank][index] = None
                elif box.volume:
                    size = box.volume * ITEM_SIZES[node.type]
                    totals[rank][index] = (totals[rank].get(index) or 0) + size
        for rank, lengths in totals.items():
            try:
                self._open([rank])
                shard = self._shards.pop(rank)
                for index, length in lengths.items():
                    shard.extent(index, length)
                step = 64 * ranges.WINDOW_BYTES
                for start in range(0, shard.size, step):
                    stop = min(shard.size, start + step)
                    self._ranges.read([(shard, ranges.byte_spans(start, stop, None))], self._doing)
                    if progress:
                        progress(done + stop, self._stored_bytes)
            except CorruptCheckpointError as error:
                problems.append(error)
            done += sum(self._commit.shards[rank].file_sizes)
        if problems:
            raise type(problems[0])("\n".join(map(str, problems)))
        if progress:
            progress(done, done)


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
            found.append(_Overlap(rank, totals[rank], first, strides, into))
    return found
