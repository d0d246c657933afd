"""Reads a sample of a checkpoint back, to show that the storage returns what it was given."""

from __future__ import annotations

import mmap
from typing import Any

from shardkeep.common.schema import Commit
from shardkeep.common.threads import DaemonThreadPool, Task
from shardkeep.shard_io import catalog
from shardkeep.shard_io.read.shard_stream import Record, ShardStream
from shardkeep.shard_io.storage.base import StoragePath

_SAMPLE_BYTES = 8 << 20
_MOST_SHARDS = 8


def check_sample(folder: StoragePath, commit: Commit, turn: int) -> None:
    """Raise `CorruptCheckpointError` if a file is missing, or if the sample is damaged.

    The sample is the manifest, and the index and a stretch of a few shards. Each `turn` takes the
    next shards and stretches, so that a fault of one rank's does not stay unseen.
    """
    world_size = len(commit.shards)
    count = min(_MOST_SHARDS, world_size)
    with DaemonThreadPool("check", 1 if folder.is_on_disk else count + 2, folder.deadline) as pool:
        checks: list[Task[Any]] = [
            pool.submit(catalog.check_files, folder, commit),
            pool.submit(Record.manifest(folder, commit).read),
        ]
        for rank in ((turn * count + offset) % world_size for offset in range(count)):
            checks.append(pool.submit(_check, folder, commit, rank, turn, _SAMPLE_BYTES // count))
        for check in checks:
            pool.result(check, f"reading {folder}")


def _check(folder: StoragePath, commit: Commit, rank: int, turn: int, size: int) -> None:
    shard = commit.shards[rank]
    stream = ShardStream(folder, shard, rank, Record.index(folder, shard, rank).read())
    if stream.size:
        start = turn % -(-stream.size // size) * size
        start -= start % stream.block_size
        size = min(size + -size % stream.block_size, stream.size - start)
        buffer = memoryview(mmap.mmap(-1, size))  # It is aligned, so the read bypasses the cache.
        stream.read_blocks(buffer, start)
        stream.check_blocks(buffer, start)
