"""Moves bytes through a bounded set of buffers, with many reads and many writes in flight."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from shardkeep.common.threads import DaemonThreadPool, Task
from shardkeep.shard_io.buffers import Buffer
from shardkeep.shard_io.storage.base import StoragePath

T = TypeVar("T")

_MEMORY_BYTES = 128 << 20
_LEAST_BUFFERS = 4
_MOST_BUFFERS = 32
_FAST_READ_SECONDS = 0.03
"""Two reads at a time keep a disk busy. A source that takes longer than this gets more."""


class Pipeline:
    """Iterate over `read`, and pass each buffer to `write`. Leaving `with` ends all the threads."""

    def __init__(
        self,
        locations: Sequence[StoragePath],
        buffer_size: int,
        writes_at_once: int,
        doing: str,
        *,
        reads_allocate: bool = False,
    ) -> None:
        """`locations` are those that will be read or written, as far as they are known.

        If `reads_allocate` memory besides their buffer, fewer of them run at once.
        """
        memory = _MEMORY_BYTES // (2 if any(it.copies_data for it in locations) else 1)
        count = min(_MOST_BUFFERS, max(_LEAST_BUFFERS, memory // max(1, buffer_size)))
        reads = count * 2 // 3 + 1 if reads_allocate else count
        self.readers = DaemonThreadPool("gather", reads, locations[0].deadline)
        self.writers = DaemonThreadPool("write", writes_at_once, locations[0].deadline)
        self._buffer_size, self._unallocated, self._doing = buffer_size, count, doing
        self._read_ahead = 2
        self._reading: deque[tuple[Task[None], Any, Buffer]] = deque()
        self._writing: dict[Task[None], Buffer] = {}
        self._spare: list[Buffer] = []

    def read(
        self, jobs: Iterable[T], fill: Callable[[T, Buffer], None]
    ) -> Iterator[tuple[T, Buffer]]:
        """Yield each job with its buffer, in order. `fill` runs on other threads, in any order."""
        jobs = iter(jobs)
        upcoming = list(itertools.islice(jobs, 1))
        while upcoming or self._reading:
            while upcoming and len(self._reading) < self._read_ahead and (buffer := self._take()):
                job = upcoming.pop()
                self._reading.append((self.readers.submit(fill, job, buffer), job, buffer))
                upcoming.extend(itertools.islice(jobs, 1))
            task, job, buffer = self._reading[0]
            if self._read_ahead < self.readers.size and not task.wait(_FAST_READ_SECONDS):
                self._read_ahead = min(4 * self._read_ahead, self.readers.size)
                continue
            self.readers.result(task, self._doing)
            self._reading.popleft()
            yield job, buffer

    def write(self, buffer: Buffer, function: Callable[..., None], *args: Any) -> None:
        """Writes begin in order. The buffer is used again once its write has returned."""
        self._writing[self.writers.submit(function, *args)] = buffer

    def release(self, buffer: Buffer) -> None:
        """In place of `write`, for bytes that were only to be checked."""
        self._spare.append(buffer)

    def wait_for_writes(self) -> None:
        while self._writing:
            self._finish(next(iter(self._writing)))

    def _take(self) -> Buffer | None:
        """A free buffer. It waits for one only if no read is under way."""
        for task in [task for task in self._writing if task.is_done]:
            self._finish(task)
        # While writes are queued, the target is the bottleneck, and more buffers would not help.
        if not self._spare and self._unallocated and len(self._writing) <= self.writers.size:
            self._unallocated -= 1
            return Buffer(self._buffer_size)
        if not self._spare and not self._reading:
            self._finish(next(iter(self._writing)))
        return self._spare.pop() if self._spare else None

    def _finish(self, write: Task[None]) -> None:
        self.writers.result(write, self._doing)
        self._spare.append(self._writing.pop(write))

    def __enter__(self) -> Pipeline:
        return self

    def __exit__(self, *_: object) -> None:
        with self.readers, self.writers:
            for task, _job, _buffer in self._reading:
                task.cancel()
            self.writers.drain(self._writing)
            self.readers.drain(task for task, _, _ in self._reading)
