"""Copies stored shards to another directory, on any storage, and checks every byte on the way."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from shardkeep.common import signals
from shardkeep.common.schema import ProgressCallback, Shard
from shardkeep.shard_io import catalog
from shardkeep.shard_io.buffers import Buffer
from shardkeep.shard_io.pipeline import Pipeline
from shardkeep.shard_io.read.shard_stream import Record, ShardStream
from shardkeep.shard_io.storage.base import StoragePath
from shardkeep.shard_io.storage.open_files import OpenFiles
from shardkeep.shard_io.write import sinks

_CHUNK_BYTES = 4 << 20
_LARGE_SHARD_CHUNKS = 1024
"""A shard with more chunks than this gets twice their size, so that a store has fewer objects."""
_SHARDS_AT_ONCE = 32
_LARGEST_DUPLICATE = 64 << 20
"""A larger file was written on a disk. A store may refuse to copy it in one request."""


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
        self._open_files = OpenFiles(source.deadline)
        self._source = source.with_open_files(self._open_files)
        self._shards, self._target = shards, target
        self._progress = progress
        self._done, self._total = 0, sum(sum(it.file_sizes) for it in shards.values())
        self._doing = f"copying {source} to {target}"
        self._sinks: dict[int, sinks.Sink] = {}

    @property
    def source_has_failed(self) -> bool:
        """After an error: whether a read failed or hangs, so that another copy might do."""
        return bool(self._unfinished_reads)

    def run(self) -> dict[int, Shard]:
        """Returns the new shards by rank, once they are durable."""
        largest = max((sum(it.file_sizes) for it in self._shards.values()), default=0)
        chunk_size = _CHUNK_BYTES * (2 if largest > _LARGE_SHARD_CHUNKS * _CHUNK_BYTES else 1)
        ranks, target = list(self._shards), self._target
        are_small = all(max(it.file_sizes) <= _LARGEST_DUPLICATE for it in self._shards.values())
        is_on_server = are_small and self._source.shares_server(target)
        copy = self._copy_on_server if is_on_server else self._copy_shards
        with contextlib.ExitStack() as stack:
            stack.callback(self._open_files.close)
            for rank in ranks:
                self._sinks[rank] = sinks.sink_for(target, rank)
                stack.callback(self._sinks[rank].discard)
            pipeline = Pipeline(
                [target, self._source], chunk_size, target.writes_at_once, self._doing
            )
            stack.enter_context(pipeline)
            for at in range(0, len(ranks), _SHARDS_AT_ONCE):
                copy(ranks[at : at + _SHARDS_AT_ONCE], chunk_size, pipeline)
        sizes = {rank: tuple(it.size for it in sink.files) for rank, sink in self._sinks.items()}
        return {
            rank: it._replace(file_sizes=sizes[rank], parts=()) for rank, it in self._shards.items()
        }

    def withdraw(self) -> None:
        """Remove all that has been copied."""
        for sink in self._sinks.values():
            sink.withdraw()

    def _copy_shards(self, ranks: Sequence[int], chunk_size: int, pipeline: Pipeline) -> None:
        opened = pipeline.readers.map(self._open, ranks, self._doing)
        for sink, _, stream in opened:
            sink.add_region(stream.size, _whole_blocks(stream, chunk_size), stream.section_offsets)
        chunks = (it for _, _, stream in opened for it in _chunks(stream, chunk_size))
        sink_of = {stream: sink for sink, _, stream in opened}
        for chunk, buffer in pipeline.read(chunks, self._read):
            write = sink_of[chunk.stream].write_chunk
            pipeline.write(buffer, write, chunk.offset, buffer.view[: chunk.size])
            self._count(chunk.size)
        if self._target.is_on_disk:
            pipeline.wait_for_writes()
            for sink, index, _ in opened:
                sink.finish(index, pipeline.writers)
        else:  # Each index is an object like the others.
            files = [(sink.add(len(index)).location, index) for sink, index, _ in opened]
            pipeline.writers.map(lambda it: it[0].write_nonatomic(it[1]), files, self._doing)
            pipeline.wait_for_writes()
        self._count(sum(len(index) for _, index, _ in opened))

    def _copy_on_server(self, ranks: Sequence[int], chunk_size: int, pipeline: Pipeline) -> None:
        """The store copies the files, while they are read here only to be checked."""
        copies = []
        try:
            for rank in ranks:
                for number, size in enumerate(self._shards[rank].file_sizes):
                    old = self._source / catalog.shard_name(rank, self._shards[rank].part(number))
                    new = self._sinks[rank].add(size).location
                    copies.append(pipeline.writers.submit(old.duplicate, new))
            opened = pipeline.readers.map(self._open, ranks, self._doing)
            chunks = (it for _, _, stream in opened for it in _chunks(stream, chunk_size))
            for chunk, buffer in pipeline.read(chunks, self._read):
                pipeline.release(buffer)
                self._count(chunk.size)
            for task in copies:
                pipeline.writers.result(task, self._doing)
            self._count(sum(len(index) for _, index, _ in opened))
        finally:
            pipeline.writers.drain(copies)

    def _open(self, rank: int) -> tuple[sinks.Sink, bytes, ShardStream]:
        with self._reading():
            shard = self._shards[rank]
            index = Record.index(self._source, shard, rank).read()
            return self._sinks[rank], index, ShardStream(self._source, shard, rank, index)

    def _read(self, chunk: _Chunk, buffer: Buffer) -> None:
        with self._reading():
            chunk.stream.read_blocks(buffer.view[: chunk.size], chunk.offset)
            chunk.stream.check_blocks(buffer.view[: chunk.size], chunk.offset)

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        """A read that fails stays in the set, which then shows that the source is at fault."""
        self._unfinished_reads.add(read := object())
        yield
        self._unfinished_reads.remove(read)

    def _count(self, nbytes: int) -> None:
        self._done += nbytes
        if self._progress:
            with signals.interruptible():
                self._progress(self._done, self._total)


class _Chunk(NamedTuple):
    stream: ShardStream
    offset: int
    size: int


def _chunks(stream: ShardStream, most: int) -> Iterator[_Chunk]:
    """Cut a stream into chunks of whole blocks."""
    size = _whole_blocks(stream, most)
    return (_Chunk(stream, at, min(size, stream.size - at)) for at in range(0, stream.size, size))


def _whole_blocks(stream: ShardStream, most: int) -> int:
    return most - most % stream.block_size
