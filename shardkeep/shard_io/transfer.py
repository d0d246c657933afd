"""Copies stored shards to another directory, on any storage, and checks every byte on the way."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from shardkeep.common import signals
from shardkeep.common.schema import ProgressCallback, Shard
from shardkeep.common.threads import DaemonThreadPool, Task
from shardkeep.shard_io.buffers import Buffer
from shardkeep.shard_io.read.shard_stream import Record, ShardStream
from shardkeep.shard_io.storage.base import StoragePath
from shardkeep.shard_io.write import sinks
from shardkeep.shard_io.write.arrangement import File

_CHUNK_BYTES = 16 << 20
_CHUNKS_AT_ONCE = 4
"""A store's client holds about two more copies of each chunk, and all must fit in 256 MiB."""


class Transfer:
    """Copies shards in chunks, and cuts each into the files that suit the new storage."""

    def __init__(
        self,
        source: StoragePath,
        shards: Mapping[int, Shard],
        target: StoragePath,
        progress: ProgressCallback | None = None,
    ) -> None:
        """`source` and `target` are attempts' directories, and `shards` is by rank."""
        self._unfinished_reads: set[object] = set()
        self._source, self._shards, self._target = source, shards, target
        self._progress = progress
        self._done, self._total = 0, sum(sum(it.file_sizes) for it in shards.values())
        self._doing = f"copying {source} to {target}"
        self._workers = DaemonThreadPool("copy", _CHUNKS_AT_ONCE, target.deadline)
        self._running: deque[Task[int]] = deque()
        self._sinks: list[sinks.Sink] = []

    @property
    def source_has_failed(self) -> bool:
        """After an error: whether a read failed or hangs, so that another copy might do."""
        return bool(self._unfinished_reads)

    def run(self) -> dict[int, Shard]:
        """Returns the new shards by rank, once they are durable."""
        buffer = Buffer(_CHUNKS_AT_ONCE * _CHUNK_BYTES).view
        with self._workers:
            return {rank: self._copy_shard(rank, buffer) for rank in self._shards}

    def withdraw(self) -> None:
        """Remove all that has been copied."""
        for sink in self._sinks:
            sink.withdraw()

    def _copy_shard(self, rank: int, buffer: memoryview) -> Shard:
        sink, shard = sinks.sink_for(self._target, rank), self._shards[rank]
        self._sinks.append(sink)
        with contextlib.ExitStack() as stack:
            stack.callback(sink.discard)
            stack.callback(self._workers.drain, self._running)
            with self._reading():
                index = Record.index(self._source, shard, rank).read()
                stream = ShardStream(self._source, shard, rank, index)
            for number, chunk in enumerate(_chunks(stream, sink)):
                if len(self._running) == _CHUNKS_AT_ONCE:
                    self._finish_oldest()
                slot = buffer[number % _CHUNKS_AT_ONCE * _CHUNK_BYTES :][: chunk.size]
                self._running.append(self._workers.submit(self._copy, stream, sink, chunk, slot))
            while self._running:
                self._finish_oldest()
            if not sink.files and self._target.is_on_disk:
                sink.add(0)
            sink.finish(index, self._workers)
        self._count(len(index))
        return shard._replace(file_sizes=tuple(file.size for file in sink.files))

    def _copy(self, stream: ShardStream, sink: sinks.Sink, chunk: _Chunk, slot: memoryview) -> int:
        with self._reading():
            stream.read_blocks(slot, chunk.stream_offset)
            stream.check_blocks(slot, chunk.stream_offset)
        sink.write(chunk.file, chunk.file_offset, slot)
        return chunk.size

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        self._unfinished_reads.add(read := object())
        yield
        self._unfinished_reads.remove(read)

    def _finish_oldest(self) -> None:
        self._count(self._workers.result(self._running[0], self._doing))
        self._running.popleft()

    def _count(self, nbytes: int) -> None:
        self._done += nbytes
        if self._progress:
            with signals.interruptible():
                self._progress(self._done, self._total)


class _Chunk(NamedTuple):
    file: File
    file_offset: int
    stream_offset: int
    size: int


def _chunks(stream: ShardStream, sink: sinks.Sink) -> Iterator[_Chunk]:
    """Cut a stream into chunks of whole blocks, and add the files for them to the sink."""
    chunk_size, start = _CHUNK_BYTES - _CHUNK_BYTES % stream.block_size, 0
    for file_size in sink.file_sizes(stream.size, chunk_size) if stream.size else ():
        file = sink.add(file_size)
        for offset in range(0, file_size, chunk_size):
            yield _Chunk(file, offset, start + offset, min(chunk_size, file_size - offset))
        start += file_size
