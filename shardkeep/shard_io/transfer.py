"""Moves stored shards to another directory, on any storage, and checks every byte on the way."""

from __future__ import annotations

import contextlib
import functools
from collections import deque
from collections.abc import Callable, Iterator, Mapping

from shardkeep.common.schema import ProgressCallback, Shard
from shardkeep.common.threads import DaemonThreadPool, Task, ensuring
from shardkeep.errors import CheckpointError
from shardkeep.shard_io.buffers import Buffer
from shardkeep.shard_io.read.shard_stream import Record, ShardStream
from shardkeep.shard_io.storage.base import StoragePath
from shardkeep.shard_io.write import sinks
from shardkeep.shard_io.write.arrangement import File

_CHUNK_BYTES = 16 << 20
_CHUNKS_AT_ONCE = 4
"""A store's client holds about two more copies of each chunk, and all must fit in 256 MiB."""


class Transfer:
    """Moves each rank's stream in chunks, and cuts it into the files that suit the new storage."""

    def __init__(
        self,
        source: StoragePath,
        shards: Mapping[int, Shard],
        folder: StoragePath,
        progress: ProgressCallback | None = None,
    ) -> None:
        self.source_has_failed = False
        """Whether it was damaged or unreadable, so that another copy might do."""
        self._from, self._shards, self._folder = source, shards, folder
        self._progress = progress or (lambda done, total: None)
        self._done, self._total = 0, sum(sum(it.file_sizes) for it in shards.values())
        self._doing = f"copying {source} to {folder}"
        self._workers = DaemonThreadPool("copy", _CHUNKS_AT_ONCE, folder.deadline)
        self._moving: deque[Task[int]] = deque()
        self._sinks: list[sinks.Sink] = []

    def run(self) -> dict[int, Shard]:
        """The shards as they now lie, by rank."""
        room = Buffer(_CHUNKS_AT_ONCE * _CHUNK_BYTES).view
        return ensuring(
            self._workers.close, lambda: {r: self._shard(r, room) for r in self._shards}
        )

    def withdraw(self) -> None:
        """As `Sink.withdraw`, for all that has been moved."""
        for sink in self._sinks:
            sink.withdraw()

    def _shard(self, rank: int, room: memoryview) -> Shard:
        sink, shard = sinks.sink_for(self._folder, rank), self._shards[rank]
        self._sinks.append(sink)

        def move_all() -> Shard:
            with self._reading():
                index = Record.index(self._from, shard, rank).read()
                stream = ShardStream(self._from, shard, rank, index)
            for number, move in enumerate(self._moves(stream, sink, room)):
                if len(self._moving) == _CHUNKS_AT_ONCE:
                    self._finish_oldest()
                self._moving.append(self._workers.submit(move, number % _CHUNKS_AT_ONCE))
            while self._moving:
                self._finish_oldest()
            if not sink.files and self._folder.is_local:
                sink.add(0)
            sink.finish(index, self._workers)
            self._count(len(index))
            return shard._replace(file_sizes=tuple(file.size for file in sink.files))

        def stop() -> None:
            self._workers.drain(self._moving)
            sink.discard()

        return ensuring(stop, move_all)

    def _moves(
        self, stream: ShardStream, sink: sinks.Sink, room: memoryview
    ) -> Iterator[Callable[[int], int]]:
        chunk = _CHUNK_BYTES - _CHUNK_BYTES % stream.block_size

        def move(file: File, offset: int, start: int, slot: int) -> int:
            at = slot * _CHUNK_BYTES
            data = room[at : at + min(chunk, file.size - offset)]
            with self._reading():
                stream.read_blocks(data, start + offset)
                stream.check_blocks(data, start + offset)
            sink.write(file, offset, data)
            return len(data)

        start = 0
        for size in sink.file_sizes(stream.size, chunk) if stream.size else ():
            file = sink.add(size)
            for offset in range(0, size, chunk):
                yield functools.partial(move, file, offset, start)
            start += size

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except CheckpointError:
            self.source_has_failed = True
            raise

    def _finish_oldest(self) -> None:
        self._count(self._workers.result(self._moving[0], self._doing))
        self._moving.popleft()

    def _count(self, nbytes: int) -> None:
        self._done += nbytes
        self._progress(self._done, self._total)
