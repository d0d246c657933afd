"""Writes one rank's shard in the background, while the caller is still copying it into the pool."""

from __future__ import annotations

import queue
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from shardkeep.common import records
from shardkeep.common.schema import BufferFingerprints, Index, Shard
from shardkeep.common.threads import DaemonThreadPool, Task
from shardkeep.errors import CheckpointError, StorageError
from shardkeep.shard_io.write.arrangement import Arrangement, Bundle, File, Region
from shardkeep.shard_io.write.pool import StagingPool
from shardkeep.shard_io.write.sinks import Sink

_SUMMING_THREADS = 4
_LOOK_SECONDS = 0.1


class Staging(NamedTuple):
    """What the writer must know before the first chunk."""

    arrangement: Arrangement
    chunk_size: int
    slot_count: int
    at_once: bool
    """Whether writing and summing during the copy would leave the copy as fast as it is."""
    unsaved: BufferFingerprints = ()


class WriterFailedError(CheckpointError):
    """No slot will come free. The writer's own error is the one to report."""


class ChunkQueue:
    """From the caller to the writer: a `Staging`, then the chunks, then the end; slots go back.

    Each call is a single step, so that Ctrl-C cannot leave either side waiting for the other.
    """

    def __init__(
        self,
        is_down: Callable[[], bool] = lambda: False,
        patience: float | None = None,
        *,
        follows_failure: bool = False,
    ) -> None:
        """`is_down` says that the storage is not worth waiting for."""
        self.follows_failure = follows_failure
        self.patience = patience
        """How long the pause may wait for an answer that it can do without, if there is a limit."""
        self.waited = 0.0
        """The seconds that the caller has waited for slots."""
        self.ended_at = 0.0
        self._is_down = is_down
        self._sent: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._freed: queue.SimpleQueue[bool] = queue.SimpleQueue()

    def send(self, message: Staging | memoryview) -> None:
        self._sent.put(message)

    def end(self, failure: BaseException | None) -> None:
        """Say that the copy is over, and why if it failed. Only the first such call counts."""
        self.ended_at = self.ended_at or time.monotonic()
        self._sent.put(failure)

    def wait_for_slot(self) -> None:
        """This needs no deadline, because the writer's waits have one."""
        began, freed = time.monotonic(), None
        while freed is None:
            try:
                freed = self._freed.get(timeout=_LOOK_SECONDS)
            except queue.Empty:
                if self._is_down():
                    raise StorageError(
                        "The storage makes no progress, and the state does not fit into "
                        "`staging_bytes`, so the save was given up to let training go on."
                    ) from None
        self.waited += time.monotonic() - began
        if not freed:
            raise WriterFailedError

    def receive(self) -> Any:
        if isinstance(message := self._sent.get(), BaseException):
            raise message
        return message

    def free_slot(self) -> None:
        self._freed.put(True)

    def stop(self) -> None:
        self._freed.put(False)


class Written(NamedTuple):
    shard: Shard
    bundles: list[Bundle]
    in_pool: dict[int, memoryview]
    """The last chunks, by their offsets in their file. They hold until the next save begins."""


def write_shard(
    sink: Sink, chunk_queue: ChunkQueue, pool: StagingPool, meanwhile: Callable[[], None]
) -> Written:
    """Write what is handed over, and return once it is durable.

    `meanwhile` is called when the copy has ended, while the last chunks are on their way.
    """
    staging: Staging = chunk_queue.receive()
    # Each thread takes address space, and the commit needs some too.
    writers = DaemonThreadPool("write", 1 if pool.is_tight else sink.threads, sink.folder.deadline)
    summers = DaemonThreadPool(
        "sum", 1 if pool.is_tight else min(_SUMMING_THREADS, pool.cores), sink.folder.deadline
    )
    work = _Work(sink, writers, summers, staging.slot_count)
    try:
        # A write that is stuck keeps its whole pool, so each save of an outage would cost another.
        if chunk_queue.follows_failure:
            sink.folder.list()
        regions = list(_submit(staging, chunk_queue, work))
        meanwhile()
        work.finish()
        arrangement, bundles = staging.arrangement, []
        checksums: list[int] = []
        for region, files, sums in regions:
            own = region.bundle.checksums if region.bundle and region.is_linked else sums
            checksums += own
            if region.bundle:
                bundles.append(Bundle(region.bundle.contents, files, own))
        entries, offsets, lengths = (column.tolist() for column in arrangement.extents)
        index = records.encode_index(
            Index(arrangement.block_size, checksums, entries, offsets, lengths, staging.unsaved)
        )
        sink.finish(index, work.writers)
        in_pool = {chunk.offset: chunk.data for chunk in work.last}
    finally:
        chunk_queue.stop()
        if not work.close():
            pool.retire()
        sink.discard()
    sizes = tuple(file.size for file in sink.files)
    return Written(Shard(sizes, len(index), records.checksum(index)), bundles, in_pool)


def _submit(
    staging: Staging, chunk_queue: ChunkQueue, work: _Work
) -> Iterator[tuple[Region, list[File], list[int]]]:
    """Start on each chunk as it comes. Yield each region, its files, and a list for its sums."""
    arrangement, chunk_size, slot_count, at_once, _ = staging
    fresh = [region for region in arrangement.regions if not region.is_linked]
    to_come = sum(-(-region.size // chunk_size) for region in fresh)
    # The pause matters most, so the work waits for its end unless slots must be used again.
    at_once, in_slots = at_once or to_come > slot_count, 0
    for region in arrangement.regions:
        if region.bundle and region.is_linked:
            yield region, [work.link(file) for file in region.bundle.files], []
            continue
        files = [work.sink.add(size) for size in work.sink.file_sizes(region.size, chunk_size)]
        sums: list[int] = []
        for start in range(0, region.size, chunk_size):
            number, offset = divmod(start, files[0].size)
            work.add(
                _Chunk(files[number], offset, chunk_queue.receive(), arrangement.block_size, sums)
            )
            to_come, in_slots = to_come - 1, in_slots + 1
            if at_once:
                work.begin()
            if in_slots == slot_count and to_come:
                work.finish_oldest()
                chunk_queue.free_slot()
                in_slots -= 1
        yield region, files, sums
    chunk_queue.receive()  # The end, or the reason why the caller did not get there.
    work.begin()


class _Chunk(NamedTuple):
    file: File
    offset: int
    data: memoryview
    block_size: int
    sums: list[int]


class _Work:
    """The tasks of one shard. Chunks finish in order, and each then adds its sums to its list."""

    def __init__(
        self, sink: Sink, writers: DaemonThreadPool, summers: DaemonThreadPool, slot_count: int
    ) -> None:
        self.last: deque[_Chunk] = deque(maxlen=slot_count)
        self.sink = sink
        self.writers = writers
        self._summers = summers
        self._doing = f"writing to {sink.folder}"
        self._links: list[Task[None]] = []
        self._held: deque[_Chunk] = deque()
        self._begun: deque[tuple[Task[None], Task[list[int]], list[int]]] = deque()

    def link(self, old: File) -> File:
        new = self.sink.add(old.size)
        self._links.append(self.writers.submit(old.place.duplicate, new.place))
        return new

    def add(self, chunk: _Chunk) -> None:
        self._held.append(chunk)
        self.last.append(chunk)

    def begin(self) -> None:
        """Start to write and to sum the chunks that have been added."""
        while self._held:
            file, offset, data, block_size, sums = self._held.popleft()
            summing = self._summers.submit(_checksums, data, block_size)
            write = self.writers.submit(self.sink.write, file, offset, data)
            self._begun.append((write, summing, sums))

    def finish_oldest(self) -> None:
        write, summing, sums = self._begun[0]
        self.writers.result(write, self._doing)
        sums += self._summers.result(summing, self._doing)
        self._begun.popleft()

    def finish(self) -> None:
        while self._begun:
            self.finish_oldest()
        for link in self._links:
            self.writers.result(link, self._doing)

    def close(self) -> bool:
        """Stop. False if a write is stuck, and may go on reading its chunk."""
        self.writers.drain([*self._links, *(write for write, _, _ in self._begun)])
        self._summers.drain(summing for _, summing, _ in self._begun)
        self._held.clear()  # An error's traceback may keep this object for long.
        self.last.clear()
        for workers in (self.writers, self._summers):
            workers.close()
        return not self.writers.is_abandoned


def _checksums(data: memoryview, block: int) -> list[int]:
    return [records.checksum(data[at : at + block]) for at in range(0, len(data), block)]
