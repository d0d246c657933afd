"""Where a shard's chunks go: into a few large files on a disk, or one object each on a store."""

from __future__ import annotations

import bisect
import contextlib
import itertools
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence

from shardkeep.common.threads import DaemonThreadPool, Task
from shardkeep.errors import CheckpointError
from shardkeep.shard_io import catalog
from shardkeep.shard_io.storage.base import AtomicWriter, StoragePath
from shardkeep.shard_io.write.arrangement import File


class Sink(ABC):
    """One rank's files in one attempt. Several threads may call `write` at once."""

    def __init__(self, folder: StoragePath, rank: int, suffix: str = "") -> None:
        """`suffix` follows the number in each file's name."""
        self.folder = folder
        self.threads = folder.writes_at_once
        self.files: list[File] = []
        self._rank, self._suffix = rank, suffix
        self._starts = [0]

    def add(self, size: int) -> File:
        """Name the next file of the stream."""
        name = catalog.shard_name(self._rank, f"{len(self.files)}{self._suffix}")
        self.files.append(File(self.folder / name, size))
        self._starts.append(self._starts[-1] + size)
        return self.files[-1]

    def add_region(self, size: int, chunk_size: int, section_offsets: Sequence[int]) -> list[File]:
        """Name the files of the stream's next `size` bytes."""
        region = range(self._starts[-1], self._starts[-1] + size, chunk_size)
        inside = [it for it in section_offsets if region.start < it < region.stop]
        edges = itertools.pairwise([*self._file_starts(region, inside), region.stop])
        return [self.add(stop - start) for start, stop in edges]

    def write_chunk(self, offset: int, data: memoryview) -> None:
        """Write at an offset in the stream, into the one or more files that lie there."""
        while data:
            number = bisect.bisect_right(self._starts, offset) - 1
            part = data[: self._starts[number + 1] - offset]
            self.write(self.files[number], offset - self._starts[number], part)
            data, offset = data[len(part) :], offset + len(part)

    @abstractmethod
    def _file_starts(self, region: range, section_offsets: Sequence[int]) -> Sequence[int]:
        """Where the files of a region begin. `region` steps through the offsets of its chunks."""

    @abstractmethod
    def write(self, file: File, offset: int, data: memoryview) -> None: ...

    @abstractmethod
    def finish(
        self, index: bytes, workers: DaemonThreadPool, writes: Iterable[Task[None]] = ()
    ) -> None:
        """Add the index, wait for the `writes` in flight, and make every file durable."""

    @abstractmethod
    def discard(self) -> None:
        """Drop whatever has not been finished. Never raises."""

    @abstractmethod
    def withdraw(self) -> None:
        """Remove this rank's files from an attempt that is known not to commit. Never raises."""


class FileSink(Sink):
    """A section is one file, and its chunks are written at their offsets, side by side."""

    def __init__(self, folder: StoragePath, rank: int, suffix: str = "") -> None:
        super().__init__(folder, rank, suffix)
        self._writers: dict[str, AtomicWriter] = {}
        self._lock = threading.Lock()

    def _file_starts(self, region: range, section_offsets: Sequence[int]) -> Sequence[int]:
        return sorted({region.start, *section_offsets})

    def write(self, file: File, offset: int, data: bytes | memoryview) -> None:
        with self._lock:
            if file.location.name not in self._writers:
                self._writers[file.location.name] = self._open_atomic(file)
        self._writers[file.location.name].write_at(data, offset)

    def _open_atomic(self, file: File) -> AtomicWriter:
        return file.location.open_atomic(file.size)

    def finish(
        self, index: bytes, workers: DaemonThreadPool, writes: Iterable[Task[None]] = ()
    ) -> None:
        last, doing = self.files[-1], f"writing to {self.folder}"
        for write in writes:
            workers.result(write, doing)
        workers.result(workers.submit(self.write, last, last.size, index), doing)
        self.files[-1] = last._replace(size=last.size + len(index))
        workers.map(lambda writer: writer.publish(), self._writers.values(), doing)
        self._writers.clear()

    def discard(self) -> None:
        while self._writers:
            self._writers.popitem()[1].discard()

    def withdraw(self) -> None:
        # The coordinator removes the attempt too, but cannot see a disk that is not shared.
        with contextlib.suppress(CheckpointError):
            for file in self.files:
                file.location.remove()
            self.folder.remove_folder()


class ObjectSink(Sink):
    """Each chunk is an object, or one for each section that it has a part of.

    Uploads then run side by side, can be retried whole, have no limit on their total size, and
    leave nothing to abort.
    """

    def _file_starts(self, region: range, section_offsets: Sequence[int]) -> Sequence[int]:
        return sorted({*region, *section_offsets})

    def write(self, file: File, offset: int, data: memoryview) -> None:
        file.location.write_nonatomic(data)

    def finish(
        self, index: bytes, workers: DaemonThreadPool, writes: Iterable[Task[None]] = ()
    ) -> None:
        last = workers.submit(self.add(len(index)).location.write_nonatomic, index)
        try:
            for write in (*writes, last):
                workers.result(write, f"writing to {self.folder}")
        finally:
            workers.drain([last])

    def discard(self) -> None:
        """No upload stays open, so there is nothing to drop."""

    def withdraw(self) -> None:
        """The coordinator sees every object, and removes them all."""


def sink_for(folder: StoragePath, rank: int, suffix: str = "") -> Sink:
    return (FileSink if folder.is_on_disk else ObjectSink)(folder, rank, suffix)
