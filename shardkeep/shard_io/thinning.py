"""Reduces a checkpoint to some of its top-level entries, in place.

The manifest and the indexes stay as they were saved. A new commit record names the entries that
are dropped, and the *holes*: the blocks of each stream that are no longer stored.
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
from shardkeep.common.schema import Commit, Manifest, ProgressCallback, Shard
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
_TOLERATED_WASTE = 1 / 16
"""The share of a shard that may stay unused, to spare the rewriting of files that are needed."""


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


class _Plan(NamedTuple):
    """What becomes of one shard's files. Those that are in neither field are dropped."""

    stream: ShardStream
    encoded_index: bytes
    kept: set[int]
    rewritten: dict[int, NDArray[np.intp]]
    """For each file that is rewritten, the blocks of the stream that are needed from it."""
    holes: tuple[tuple[int, int], ...]


def _plan_shard(stream: ShardStream, shard: Shard, index: bytes) -> _Plan:
    """Keep, rewrite or drop each file. `stream` has only the extents that stay.

    Files that are needed in part are rewritten only if their waste exceeds `_TOLERATED_WASTE`.
    """
    block, last = stream.block_size, len(shard.file_sizes) - 1
    offsets = [min(it, stream.size) for it in (0, *itertools.accumulate(shard.file_sizes))]
    if any(offset % block and offset < stream.size for offset in offsets):
        raise CorruptCheckpointError(f"The files of {stream.last} do not begin on its blocks.")
    is_needed = stream.needed_blocks()
    blocks_of = [slice(-(-a // block), -(-b // block)) for a, b in itertools.pairwise(offsets)]
    kept = {n for n, blocks in enumerate(blocks_of) if is_needed[blocks].any() or n == last}
    wasted = {n: int((~is_needed[blocks_of[n]]).sum()) for n in kept}
    rewritten = {}
    if sum(wasted.values()) > _TOLERATED_WASTE * len(is_needed):
        mixed = (n for n in sorted(kept) if wasted[n] or n == last)  # The last has the index.
        rewritten = {n: blocks_of[n].start + np.flatnonzero(is_needed[blocks_of[n]]) for n in mixed}
    kept -= rewritten.keys()
    is_stored = is_needed.copy()
    for number in kept:
        is_stored[blocks_of[number]] = True
    return _Plan(stream, index, kept, rewritten, stream.holes_leaving(is_stored))


class _Chunk(NamedTuple):
    stream: ShardStream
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
                for rank, plan, sink in zip(ranks, plans, new, strict=True):
                    shards.append(self._rewrite(self._shards[rank], plan, sink, pipeline))
        return shards

    def _read_and_plan(self, rank: int) -> _Plan:
        shard, (manifest, new_index_of) = self._shards[rank], self._kept_entries
        index = Record.index(self._folder, shard, rank).read()
        stream = ShardStream(self._folder, shard, rank, index, manifest.entries, new_index_of)
        return _plan_shard(stream, shard, index)

    def _rewrite(self, shard: Shard, plan: _Plan, sink: sinks.Sink, pipeline: Pipeline) -> Shard:
        done_before = self._done
        parts = _add_files(shard, plan, sink)
        for chunk, buffer in pipeline.read(_chunks_of(plan), _read):
            pipeline.write(buffer, sink.write_chunk, chunk.offset, buffer.view[: chunk.size])
            self._report(self._done + chunk.size)
        if plan.rewritten:
            pipeline.wait_for_writes()
            sink.finish(plan.encoded_index, pipeline.writers)
        self._report(done_before + sum(shard.file_sizes))
        return _thinned_shard(shard, plan, sink, parts)

    def _report(self, done: int) -> None:
        self._done = done
        signals.deliver()
        if self._progress:
            with signals.interruptible():
                self._progress(done, self._total)


def _add_files(shard: Shard, plan: _Plan, sink: sinks.Sink) -> list[str]:
    """Add the new files to `sink`. Returns the parts, kept and new, in the stream's order."""
    stream, parts = plan.stream, []
    chunk_size = _CHUNK_BYTES // stream.block_size * stream.block_size
    for number in range(len(shard.file_sizes)):
        if number in plan.kept:
            parts.append(shard.part(number))
        elif number in plan.rewritten:
            added = sink.add_region(_size(stream, plan.rewritten[number]), chunk_size, ())
            parts += [catalog.part_of(it.location.name) for it in added]
    return parts


def _chunks_of(plan: _Plan) -> list[_Chunk]:
    """The blocks to copy, in the stream's order. No chunk spans two of the old files."""
    stream, chunks, offset = plan.stream, [], 0
    step = _CHUNK_BYTES // stream.block_size
    for _, blocks in sorted(plan.rewritten.items()):
        for first in range(0, len(blocks), step):
            some_blocks = blocks[first : first + step]
            chunks.append(_Chunk(stream, some_blocks, _size(stream, some_blocks), offset))
            offset += chunks[-1].size
    return chunks


def _thinned_shard(shard: Shard, plan: _Plan, sink: sinks.Sink, parts: list[str]) -> Shard:
    """The shard as the new record lists it, once `sink` has finished."""
    sizes = {shard.part(number): shard.file_sizes[number] for number in plan.kept}
    sizes |= {catalog.part_of(it.location.name): it.size for it in sink.files}
    all_parts = (*parts, *(sizes.keys() - parts))  # On a store, the index is one more object.
    file_sizes = tuple(sizes[part] for part in all_parts)
    return shard._replace(file_sizes=file_sizes, parts=all_parts, holes=plan.holes)


def _size(stream: ShardStream, blocks: NDArray[np.intp]) -> int:
    """The stream's last block may be short."""
    return int(np.minimum(stream.block_size, stream.size - blocks * stream.block_size).sum())


def _read(chunk: _Chunk, buffer: Buffer) -> None:
    stream, view = chunk.stream, buffer.view
    for run in np.split(chunk.blocks, np.flatnonzero(np.diff(chunk.blocks) > 1) + 1):
        size, offset = _size(stream, run), int(run[0]) * stream.block_size
        stream.read_blocks(view[:size], offset)
        stream.check_blocks(view[:size], offset)
        view = view[size:]
