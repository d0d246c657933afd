"""Reduces a checkpoint to some of its top-level entries, in place.

The manifest stays as it was saved. A new commit record names the entries that are dropped, and the
*holes*: the blocks of each stream that are no longer stored. No byte of a dropped leaf remains. A
file that has some is deleted, after any blocks that stay were copied out with those bytes zeroed.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardkeep.common import records, signals
from shardkeep.common.schema import Commit, Index, Manifest, ProgressCallback, Shard
from shardkeep.errors import CheckpointError, CorruptCheckpointError, UsageError, some
from shardkeep.shard_io import catalog
from shardkeep.shard_io.buffers import Buffer
from shardkeep.shard_io.catalog import leases, marks, thinned_commit
from shardkeep.shard_io.pipeline import Pipeline
from shardkeep.shard_io.read import thinned_manifest
from shardkeep.shard_io.read.shard_stream import Record, ShardStream
from shardkeep.shard_io.storage.base import StoragePath
from shardkeep.shard_io.write import sinks

_CHUNK_BYTES = records.MAX_BLOCK_BYTES
_SHARDS_AT_ONCE = 32

Mask = NDArray[np.bool_]


def keys_to_drop(folder: StoragePath, commit: Commit, only: Sequence[str]) -> list[str]:
    """The top-level entries that `only` leaves out. A misspelt name must not drop the real one."""
    gone = set(commit.thinned)
    keys = [it for it in thinned_manifest.top_level_keys(_saved(folder, commit)) if it not in gone]
    if absent := sorted(set(only).difference(keys)):
        has = "It was thinned, and has only" if gone else "It has"
        raise UsageError(
            f"{folder} has no top-level entry {some(absent)}, so nothing was dropped from it. "
            f"{has} {some(keys, 20)}."
        )
    return sorted(set(keys).difference(only))


def thin(
    folder: StoragePath,
    commit: Commit,
    keys: Sequence[str],
    survivor: StoragePath | None,
    progress: ProgressCallback | None = None,
) -> Commit | None:
    """Drop these top-level entries, and return the new record.

    None if the checkpoint has a pin or a lease, or if another process has thinned or deleted it
    since `commit` was read. None also if `survivor` is no longer resumable at the last moment.
    """
    if marks.is_protected(folder, leases.await_thinning(folder)):
        return None
    with contextlib.closing(thinned_commit.ThinnedCommit(folder, commit)) as new_commit:
        try:
            thinned = dataclasses.replace(commit, thinned=(*commit.thinned, *keys))
            shards = _Rewriter(folder, thinned, new_commit, progress).run()
            thinned = dataclasses.replace(thinned, shards=tuple(shards))
            if not new_commit.publish(thinned, survivor):
                return None
        except CheckpointError:
            if catalog.read_commit(folder).commit == commit:
                raise
            return None
    thinned_commit.remove_unused(folder, thinned, folder.list())
    return thinned


def _saved(folder: StoragePath, commit: Commit) -> Manifest:
    data = Record.manifest(folder, commit).read()
    return records.decode_manifest(data, str(folder / catalog.MANIFEST), len(commit.shards))


class _Plan:
    """What becomes of one shard's files. Each stays unchanged, is rewritten, or is deleted.

    Extents and checksums go by the blocks as they were saved. The stream and its files go by the
    current blocks, which skip the holes of an earlier thinning. If blocks 0 to 4 were saved and
    1 and 2 are gone, the current blocks 0, 1 and 2 have the original numbers 0, 3 and 4.
    """

    def __init__(self, stream: ShardStream, shard: Shard, index: Index, stays: Mask) -> None:
        """`stays` is for each extent of the index."""
        self.stream, self.shard, self._index = stream, shard, index
        extents = np.array((index.entries, index.offsets, index.lengths), np.int64)
        self._kept_extents, self._dropped_extents = extents[:, stays], extents[:, ~stays]
        self._checksums = list(index.checksums)
        self._original_numbers = np.flatnonzero(stream.is_stored)
        """For each current block, its number when it was saved."""
        self._has_kept_bytes = self._blocks_of(self._kept_extents)
        self._has_dropped_bytes = self._blocks_of(self._dropped_extents)

        files = _blocks_by_file(stream, shard)
        self.unchanged_files, rewritten = self._classify(files)
        self.blocks_to_copy = {
            n: files[n].start + np.flatnonzero(self._has_kept_bytes[files[n]]) for n in rewritten
        }
        """For each file that is rewritten, the current blocks that are copied from it."""
        self.holes = self._holes(files)

    def _blocks_of(self, extents: NDArray[np.int64]) -> Mask:
        """For each current block, whether one of these extents lies in it."""
        (_, offsets, lengths), block = extents, self.stream.block_size
        changes = np.zeros(len(self._checksums) + 1, np.int64)
        np.add.at(changes, offsets // block, 1)
        np.add.at(changes, -(-(offsets + lengths) // block), -1)
        return np.cumsum(changes)[self._original_numbers] > 0

    def _classify(self, files: Sequence[slice]) -> tuple[set[int], list[int]]:
        """Returns the numbers of the files that stay unchanged, and of those to rewrite."""
        index_file = len(files) - 1
        needed = {n for n, blocks in enumerate(files) if self._has_kept_bytes[blocks].any()}
        needed.add(index_file)
        rewritten = {n for n in needed if self._has_dropped_bytes[files[n]].any()}
        if rewritten:  # Some checksums change.
            rewritten.add(index_file)
        return needed - rewritten, sorted(rewritten)

    def _holes(self, files: Sequence[slice]) -> tuple[tuple[int, int], ...]:
        """The byte ranges of the saved stream that will no longer be stored, old and new."""
        remains = self._has_kept_bytes.copy()
        for number in self.unchanged_files:
            remains[files[number]] = True
        is_stored = np.zeros_like(self.stream.is_stored)
        is_stored[self._original_numbers] = remains
        edges = np.flatnonzero(np.diff(is_stored, prepend=True, append=True))
        offsets = np.minimum(edges * self.stream.block_size, self.stream.saved_size)
        return tuple(map(tuple, offsets.reshape(-1, 2).tolist()))

    def erase_dropped(self, blocks: NDArray[np.intp], data: memoryview) -> None:
        """Zero what is dropped in `data`, which has these blocks, and note their new checksums."""
        size, (_, starts, lengths) = self.stream.block_size, self._dropped_extents
        stops = starts + lengths
        for at in np.flatnonzero(self._has_dropped_bytes[blocks]).tolist():
            number = int(self._original_numbers[blocks[at]])
            block, first = data[at * size : (at + 1) * size], number * size
            for it in range(stops.searchsorted(first, "right"), starts.searchsorted(first + size)):
                leaf = block[max(0, starts[it] - first) : stops[it] - first]
                leaf[:] = bytes(len(leaf))
            self._checksums[number] = records.checksum(block)

    def new_index(self) -> bytes:
        """Call this once all the rewritten blocks have passed through `erase_dropped`."""
        entries, offsets, lengths = self._kept_extents.tolist()
        index = dataclasses.replace(self._index, entries=entries, offsets=offsets, lengths=lengths)
        return records.encode_index(dataclasses.replace(index, checksums=self._checksums))


def _blocks_by_file(stream: ShardStream, shard: Shard) -> list[slice]:
    block = stream.block_size
    offsets = [min(it, stream.size) for it in (0, *itertools.accumulate(shard.file_sizes))]
    if any(offset % block and offset < stream.size for offset in offsets):
        raise CorruptCheckpointError(f"The files of {stream.last} do not begin on its blocks.")
    return [slice(-(-a // block), -(-b // block)) for a, b in itertools.pairwise(offsets)]


class _Chunk(NamedTuple):
    plan: _Plan
    blocks: NDArray[np.intp]
    size: int
    offset: int
    """Where it goes, counted from the start of the first new file."""


class _Rewriter:
    """Works out each rank's new shard, and copies what stays out of the files that are mixed."""

    def __init__(
        self,
        folder: StoragePath,
        thinned: Commit,
        new_commit: thinned_commit.ThinnedCommit,
        progress: ProgressCallback | None,
    ) -> None:
        self._folder, self._shards, self._new_commit = folder, thinned.shards, new_commit
        self._kept_entries = thinned_manifest.without(_saved(folder, thinned), thinned.thinned)
        self._progress, self._doing = progress, f"thinning {folder}"
        self._done, self._total = 0, sum(sum(it.file_sizes) for it in thinned.shards)

    def run(self) -> list[Shard]:
        home, shards = self._new_commit.home, list[Shard]()
        for first in range(0, len(self._shards), _SHARDS_AT_ONCE):
            with contextlib.ExitStack() as stack:
                ranks = range(first, min(len(self._shards), first + _SHARDS_AT_ONCE))
                new = [sinks.sink_for(home, rank, self._new_commit.suffix) for rank in ranks]
                for sink in new:
                    stack.callback(sink.discard)
                pipeline = Pipeline([home], _CHUNK_BYTES, home.writes_at_once, self._doing)
                stack.enter_context(pipeline)
                plans = pipeline.readers.map(self._read_and_plan, ranks, self._doing)
                shards += self._rewrite(dict(zip(plans, new, strict=True)), pipeline)
        return shards

    def _read_and_plan(self, rank: int) -> _Plan:
        shard, (manifest, new_index_of) = self._shards[rank], self._kept_entries
        assert new_index_of is not None
        data = Record.index(self._folder, shard, rank).read()
        stream = ShardStream(self._folder, shard, rank, data, manifest.entries, new_index_of)
        index = records.decode_index(data, str(stream.last), stream.saved_size)
        stays = np.isin(index.entries, np.flatnonzero(new_index_of >= 0))
        return _Plan(stream, shard, index, stays)

    def _rewrite(self, sink_of: dict[_Plan, sinks.Sink], pipeline: Pipeline) -> list[Shard]:
        done_at_end = self._done + sum(sum(it.shard.file_sizes) for it in sink_of)
        jobs = [(plan, sink, _add_files(plan, sink)) for plan, sink in sink_of.items()]
        for chunk, buffer in pipeline.read((it for p in sink_of for it in _chunks_of(p)), _read):
            chunk.plan.erase_dropped(chunk.blocks, data := buffer.view[: chunk.size])
            pipeline.write(buffer, sink_of[chunk.plan].write_chunk, chunk.offset, data)
            self._report(self._done + chunk.size)
        pipeline.wait_for_writes()
        shards = pipeline.readers.map(lambda it: _finish(pipeline, *it), jobs, self._doing)
        self._report(done_at_end)
        return shards

    def _report(self, done: int) -> None:
        self._done = done
        signals.deliver()
        if self._progress:
            with signals.interruptible():
                self._progress(done, self._total)


def _add_files(plan: _Plan, sink: sinks.Sink) -> list[str]:
    """Add the new files to `sink`. Returns the parts, kept and new, in the stream's order."""
    stream, shard, parts = plan.stream, plan.shard, []
    chunk_size = _CHUNK_BYTES // stream.block_size * stream.block_size
    for number in range(len(shard.file_sizes)):
        if number in plan.unchanged_files:
            parts.append(shard.part(number))
        elif number in plan.blocks_to_copy:
            added = sink.add_region(_size(stream, plan.blocks_to_copy[number]), chunk_size, ())
            parts += [catalog.part_of(it.location.name) for it in added]
    return parts


def _chunks_of(plan: _Plan) -> list[_Chunk]:
    """The blocks to copy, in the stream's order. No chunk spans two of the old files."""
    stream, chunks, offset = plan.stream, [], 0
    step = _CHUNK_BYTES // stream.block_size
    for blocks in plan.blocks_to_copy.values():
        for first in range(0, len(blocks), step):
            some_blocks = blocks[first : first + step]
            chunks.append(_Chunk(plan, some_blocks, _size(stream, some_blocks), offset))
            offset += chunks[-1].size
    return chunks


def _finish(pipeline: Pipeline, plan: _Plan, sink: sinks.Sink, parts: list[str]) -> Shard:
    """Make the new files durable. Returns the shard as the new record lists it."""
    shard = plan.shard
    if plan.blocks_to_copy:
        sink.finish(index := plan.new_index(), pipeline.writers)
        shard = shard._replace(index_size=len(index), index_checksum=records.checksum(index))
    sizes = {shard.part(number): shard.file_sizes[number] for number in plan.unchanged_files}
    sizes |= {catalog.part_of(it.location.name): it.size for it in sink.files}
    all_parts = (*parts, *(sizes.keys() - parts))  # On a store, the index is one more object.
    file_sizes = tuple(sizes[part] for part in all_parts)
    return shard._replace(file_sizes=file_sizes, parts=all_parts, holes=plan.holes)


def _size(stream: ShardStream, blocks: NDArray[np.intp]) -> int:
    """The stream's last block may be short."""
    return int(np.minimum(stream.block_size, stream.size - blocks * stream.block_size).sum())


def _read(chunk: _Chunk, buffer: Buffer) -> None:
    stream, view = chunk.plan.stream, buffer.view
    for run in np.split(chunk.blocks, np.flatnonzero(np.diff(chunk.blocks) > 1) + 1):
        size, offset = _size(stream, run), int(run[0]) * stream.block_size
        stream.read_blocks(view[:size], offset)
        stream.check_blocks(view[:size], offset)
        view = view[size:]
