"""Writes one rank's shard in the background, while the caller is still copying it into the pool."""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

from shardkeep.common import records
from shardkeep.common.schema import Index, Shard
from shardkeep.common.threads import DaemonThreadPool, Task
from shardkeep.shard_io.write.arrangement import Bundle, File, Region
from shardkeep.shard_io.write.chunk_queue import ChunkQueue, ShardHeader
from shardkeep.shard_io.write.non_finite import Scanner, Watched
from shardkeep.shard_io.write.pool import StagingPool
from shardkeep.shard_io.write.sinks import Sink

_CHECKSUM_THREADS = 4
_SCAN_BYTES = 1 << 20
"""About as much as is still in the processor's cache when its checksums have been computed."""


class WrittenShard(NamedTuple):
    shard: Shard
    bundles: list[Bundle]
    in_pool: dict[int, memoryview]
    """The last chunks, by their offsets in the shard. They are valid until the next save."""
    non_finite: set[int]
    """The entries that have failed their `Check`."""


class _WrittenRegion(NamedTuple):
    region: Region
    files: list[File]
    checksums: list[int]
    non_finite: set[int]
    """This and `checksums` grow as the region's chunks finish."""


class _Chunk(NamedTuple):
    offset: int
    data: memoryview
    region: _WrittenRegion


class _Inspection(NamedTuple):
    checksums: list[int]
    non_finite: list[int]


class ShardWriter:
    """Call `start`, then `finish`, and in any case `close`. Chunks finish in order."""

    _header: ShardHeader
    _scanner: Scanner

    def __init__(self, sink: Sink, chunks: ChunkQueue, pool: StagingPool) -> None:
        self._sink, self._chunks, self._pool = sink, chunks, pool
        self._doing = f"writing to {sink.folder}"
        self._writers = DaemonThreadPool("write", sink.threads, sink.folder.deadline)
        threads = min(_CHECKSUM_THREADS, pool.cores)
        self._hashers = DaemonThreadPool("checksum", threads, sink.folder.deadline)
        self._regions: list[_WrittenRegion] = []
        self._links: list[Task[None]] = []
        self._waiting: deque[_Chunk] = deque()
        self._running: deque[tuple[Task[None], Task[_Inspection], _WrittenRegion]] = deque()
        self._in_pool: deque[_Chunk] = deque()
        self._chunks_to_come = 0

    def start(self, watched: Watched) -> None:
        """Take each chunk as it comes. Returns when the copy has ended, with writes in flight."""
        self._header = header = self._chunks.get_header()
        self._scanner = Scanner(watched, header.arrangement.extents)
        if self._pool.is_tight:  # Each thread takes address space, and the commit needs some too.
            self._writers.size = self._hashers.size = 1
        if self._chunks.limits.follows_failure:
            # Probe the storage first. A stuck write keeps its whole pool alive, so each save of an
            # outage would cost the memory of another.
            self._sink.folder.list()
        regions = header.arrangement.regions
        fresh_sizes = [region.size for region in regions if not region.is_linked]
        self._chunks_to_come = sum(-(-size // header.chunk_size) for size in fresh_sizes)
        # The pause matters most, so writing waits for its end unless slots must be used again.
        writes_at_once = header.overlaps_copy or self._chunks_to_come > header.slot_count
        for region in regions:
            if region.bundle and region.is_linked:
                self._link_region(region, region.bundle)
            else:
                self._receive_region(region, writes_at_once)
        self._chunks.wait_for_end()
        self._submit_waiting()

    def _link_region(self, region: Region, bundle: Bundle) -> None:
        files = [self._sink.add(old.size) for old in bundle.files]
        for old, new in zip(bundle.files, files, strict=True):
            self._links.append(self._writers.submit(old.location.duplicate, new.location))
        linked = _WrittenRegion(region, files, list(bundle.checksums), set(bundle.non_finite))
        self._regions.append(linked)

    def _receive_region(self, region: Region, writes_at_once: bool) -> None:
        chunk_size, slot_count = self._header.chunk_size, self._header.slot_count
        files = self._sink.add_region(
            region.size, chunk_size, self._header.arrangement.section_offsets
        )
        origin = sum(it.region.size for it in self._regions)
        self._regions.append(written := _WrittenRegion(region, files, [], set()))
        for start in range(0, region.size, chunk_size):
            chunk = _Chunk(origin + start, self._chunks.get_chunk(), written)
            self._chunks_to_come -= 1
            self._waiting.append(chunk)
            self._in_pool.append(chunk)
            if writes_at_once:
                self._submit_waiting()
            if len(self._in_pool) == slot_count and self._chunks_to_come:
                self._finish_oldest()
                self._in_pool.popleft()
                self._chunks.free_slot()

    def _submit_waiting(self) -> None:
        while self._waiting:
            chunk = self._waiting.popleft()
            hashing = self._hashers.submit(self._inspect, chunk.data, chunk.offset)
            writing = self._writers.submit(self._sink.write_chunk, chunk.offset, chunk.data)
            self._running.append((writing, hashing, chunk.region))

    def _inspect(self, chunk: memoryview, offset: int) -> _Inspection:
        """Compute the checksums, and look for NaNs in the same pass over main memory."""
        found, block = _Inspection([], []), self._header.arrangement.block_size
        for start in range(0, len(chunk), _SCAN_BYTES):
            data = chunk[start : start + _SCAN_BYTES]
            blocks = (data[at : at + block] for at in range(0, len(data), block))
            found.checksums.extend(map(records.checksum, blocks))
            found.non_finite.extend(self._scanner.scan(data, offset + start))
        return found

    def _finish_oldest(self) -> None:
        writing, hashing, region = self._running[0]
        self._writers.result(writing, self._doing)
        self._take_inspection(hashing, region)
        self._running.popleft()

    def _take_inspection(self, hashing: Task[_Inspection], region: _WrittenRegion) -> None:
        found = self._hashers.result(hashing, self._doing)
        region.checksums.extend(found.checksums)
        region.non_finite.update(found.non_finite)

    def finish(self) -> WrittenShard:
        """Wait for the writes, append the index, and return once the shard is durable."""
        for _, hashing, region in self._running:
            self._take_inspection(hashing, region)
        arrangement = self._header.arrangement
        checksums = [checksum for it in self._regions for checksum in it.checksums]
        entries, offsets, lengths = (column.tolist() for column in arrangement.extents)
        index = records.encode_index(
            Index(
                arrangement.block_size,
                checksums,
                entries,
                offsets,
                lengths,
                self._header.unsaved_buffers,
                arrangement.section_offsets,
            )
        )
        writes = [*(writing for writing, _, _ in self._running), *self._links]
        self._sink.finish(index, self._writers, writes)
        self._running.clear()
        file_sizes = tuple(file.size for file in self._sink.files)
        return WrittenShard(
            Shard(file_sizes, len(index), records.checksum(index)),
            bundles=[
                Bundle(it.region.bundle.contents, it.files, it.checksums, it.non_finite)
                for it in self._regions
                if it.region.bundle
            ],
            in_pool={chunk.offset: chunk.data for chunk in self._in_pool},
            non_finite={entry for it in self._regions for entry in it.non_finite},
        )

    def close(self) -> None:
        """Stop all work, and drop whatever has not been finished."""
        self._chunks.stop()
        self._writers.drain([*self._links, *(writing for writing, _, _ in self._running)])
        self._hashers.drain(hashing for _, hashing, _ in self._running)
        for holder in (self._waiting, self._running, self._in_pool):
            holder.clear()  # These refer to the pool.
        self._writers.close()
        self._hashers.close()
        if self._writers.is_abandoned:  # A stuck write may still read its chunk.
            self._pool.retire()
        self._sink.discard()
