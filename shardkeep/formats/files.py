"""The files of another tool's checkpoint: ranged reads, and the CRCs that cover them."""

from __future__ import annotations

import bisect
import contextlib
import ctypes
import io
import itertools
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from zlib_ng import zlib_ng

from shardkeep.common import boxes, tensor_bytes
from shardkeep.common.schema import Box, ProgressCallback, ReadItem, Shape
from shardkeep.common.threads import Task
from shardkeep.errors import CheckpointError, CorruptCheckpointError, safe_cause
from shardkeep.formats.header_prefetch import HeaderPrefetcher
from shardkeep.formats.limits import Budget
from shardkeep.shard_io.read import ranges
from shardkeep.shard_io.read.ranges import RangeReader, Span
from shardkeep.shard_io.storage.base import FileInfo, StoragePath
from shardkeep.shard_io.storage.open_files import OpenFiles

COPY_AGAIN = "If it is a copy, copy it again; otherwise use an older checkpoint."
_SPANS_PER_PROGRESS_REPORT = 256
_LEAST_READ_BYTES = 16 << 10
_LEAST_CACHED_BYTES = 256 << 10
"""Shorter spans are quicker to read together, and to copy."""
_LOCATED_AT_ONCE = 2048
_Window = ctypes.c_char * ranges.WINDOW_BYTES


@contextlib.contextmanager
def parsing(location: StoragePath) -> Iterator[None]:
    """Report any failure to parse a file as damage, except a lack of memory or of stack."""
    try:
        yield
    except (CheckpointError, MemoryError, RecursionError):
        raise
    except Exception as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error) or "malformed"
        raise CorruptCheckpointError(
            f"{location} is damaged: {reason[:500]}. {COPY_AGAIN}"
        ) from safe_cause(error)


class PartCrc(NamedTuple):
    offset: int
    """From the start of its extent."""
    size: int
    crc: int


@dataclass(eq=False)
class Extent:
    """A byte range of a file. Its CRC, if it has one, is checked once all of it has been read."""

    file: File
    start: int
    stop: int
    crc: int | None = None
    name: str = ""
    is_checked: bool = False
    damaged: bool = False
    _summed: tuple[int, int] = (0, 0)
    """How many bytes from the start have been read without a gap, and their CRC."""
    _ahead: dict[int, tuple[int, int]] = field(default_factory=dict)
    """By offset, the size and the CRC of each part that was read beyond a gap."""

    def update_crc(self, buffer: memoryview, offset: int) -> None:
        """Add bytes that were read at an offset of the file. Reads may come in any order."""
        start, stop = max(self.start, offset), min(self.stop, offset + len(buffer))
        # Neighbouring reads may overlap by one block, so the first and the last block each get a
        # CRC of their own, and the overlap is counted once.
        block = self.file.block_size
        inner = (start - start % block + block, stop - 1 - (stop - 1) % block)
        edges = sorted({start, stop, *(edge for edge in inner if start < edge < stop)})
        sums = {
            a - self.start: (b - a, zlib_ng.crc32(buffer[a - offset : b - offset]))
            for a, b in itertools.pairwise(edges)
        }
        with self.file.lock:
            for at, part in sums.items():  # A second read of some bytes may be cut in another way.
                self._ahead.setdefault(at, part)
            done, crc = self._summed
            while done in self._ahead:
                size, more = self._ahead.pop(done)
                done, crc = done + size, zlib_ng.crc32_combine(crc, more, size)
            self._summed = (done, crc)
            if done == self.stop - self.start:
                self.is_checked, self.damaged = True, crc != self.crc
                self.reset_crc()

    def reset_crc(self) -> None:
        self._summed, self._ahead = (0, 0), {}

    def parts(self) -> list[PartCrc]:
        """What has been read of an extent that is not yet checked."""
        found = {**self._ahead, 0: self._summed}
        return [PartCrc(offset, size, crc) for offset, (size, crc) in found.items() if size]

    def check_parts(self, parts: Sequence[PartCrc]) -> None:
        """Check the CRC from these parts, which may overlap, and read what lies between them."""
        done = crc = 0
        longest_first = sorted(parts, key=lambda part: (part.offset, -part.size))
        for offset, size, more in (*longest_first, PartCrc(self.stop - self.start, 0, 0)):
            while done < offset:
                gap = memoryview(bytearray(min(ranges.WINDOW_BYTES, offset - done)))
                self.file.read_into(gap, self.start + done)
                done, crc = done + len(gap), zlib_ng.crc32(gap, crc)
            if offset == done:
                done, crc = done + size, zlib_ng.crc32_combine(crc, more, size)
        self.is_checked, self.damaged = True, crc != self.crc


class File:
    """One file, as a `ranges.Stream`. It updates the CRCs of the extents that it reads."""

    def __init__(self, location: StoragePath, info: FileInfo) -> None:
        self.location = location
        self.size = info.size
        self._info = info
        self.block_size = 1 << (12 if location.is_on_disk else 16)
        self.lock = threading.RLock()
        self.tries_cache = location.is_on_disk
        """Until the first miss. A miss starts a read by the kernel, which a direct read repeats."""
        self._checked: list[Extent] = []
        """The extents that have a CRC, in the file's order."""
        self._unsorted: list[Extent] = []
        """Those that are still to be inserted into `_checked`."""
        self.prefetcher = HeaderPrefetcher(self.size)

    def extent(self, start: int, size: int, crc: int | None = None, name: str = "") -> Extent:
        """Declare a byte range, which must lie inside the file."""
        if start + size > self.size:
            raise self.truncated(start + size)
        extent = Extent(self, start, start + size, crc, name)
        if size and crc is not None:
            with self.lock:
                self._unsorted.append(extent)
        return extent

    def truncated(self, needed: int) -> CorruptCheckpointError:
        return CorruptCheckpointError(
            f"{self.location} is truncated: it has {self.size:,} bytes of at least {needed:,}. "
            + COPY_AGAIN
        )

    def read_into(self, buffer: memoryview, offset: int) -> None:
        try:
            if self.location.read_into(buffer, offset) == len(buffer):
                return
        except FileNotFoundError:
            pass
        raise CorruptCheckpointError(f"{self.location} was cut short or removed while being read.")

    def check_unchanged(self) -> None:
        """Raise if the file was replaced. Reads from a store could then mix versions."""
        with contextlib.suppress(FileNotFoundError):
            if self.location.stat() == self._info:
                return
        raise CorruptCheckpointError(
            f"{self.location} changed while being read. Read it again when nothing writes to it."
        )

    def _sort_extents(self) -> None:
        """Sort for many new extents, and insert a few. Either method alone would be quadratic."""
        if 256 * len(self._unsorted) > len(self._checked):
            self._checked = sorted(self._checked + self._unsorted, key=lambda e: e.start)
        else:
            for extent in self._unsorted:
                bisect.insort(self._checked, extent, key=lambda e: e.start)
        self._unsorted = []

    def read_blocks(self, buffer: memoryview, offset: int) -> None:
        if not self._read_cached(buffer, offset):
            self.read_into(buffer, offset)
        self._update_crcs(buffer, offset)

    def _read_cached(self, buffer: memoryview, offset: int) -> bool:
        is_read = self.tries_cache and self.location.read_cached(buffer, offset)
        self.tries_cache &= is_read
        return is_read

    def fill_from_cache(self, span: Span) -> list[Span]:
        """Read from the page cache straight into the target, and return what is left to read.

        It takes only whole blocks, because the CRCs are combined from those.
        """
        start, stop, address = span
        assert isinstance(address, int)
        first, last = start + -start % self.block_size, stop - stop % self.block_size
        target = _view_of(address + first - start, last - first)
        if not self._read_cached(target, first):
            return [span]
        self._update_crcs(target, first)
        edges = (start, first, address), (last, stop, address + last - start)
        return [edge for edge in edges if edge[0] < edge[1]]

    def reset_crcs(self) -> None:
        with self.lock:
            for extent in self._checked:
                extent.reset_crc()

    def _update_crcs(self, buffer: memoryview, offset: int) -> None:
        with self.lock:
            self._sort_extents()
            first = bisect.bisect_right(self._checked, offset, key=lambda e: e.stop)
            last = bisect.bisect_left(self._checked, offset + len(buffer), key=lambda e: e.start)
            touched = self._checked[first:last]
        for extent in touched:
            extent.update_crc(buffer, offset)

    def check_blocks(self, buffer: memoryview, offset: int) -> None:
        """Do nothing: these formats have checksums only for whole extents, not for blocks."""


def _view_of(address: int, size: int) -> memoryview:
    """Host memory of up to a window's size. Each other size would be a new type for ctypes."""
    return memoryview(_Window.from_address(address)).cast("B")[:size]


def require_disjoint(spans: Iterable[tuple[int, int]]) -> None:
    """Raise if two ranges overlap, which would let the same bytes be read any number of times."""
    if any(stop > start for (_, stop), (start, _) in itertools.pairwise(sorted(spans))):
        raise ValueError("its records overlap")


class FilePart(io.RawIOBase):
    """A byte range as a file object, for parsers. A small cache lets reads share a request."""

    def __init__(self, file: File, start: int, size: int) -> None:
        self._file, self._start, self._size = file, start, size
        self._position = 0
        self._cached: list[tuple[int, memoryview]] = []

    def read_at(self, offset: int, count: int) -> bytes:
        """Up to `count` bytes from `offset`. Several threads may call this at once."""
        stop = min(self._size, offset + count)
        if not 0 <= offset < stop:
            return b""
        for start, data in self._cached:
            if start <= offset and stop <= start + len(data):
                return bytes(data[offset - start : stop - start])
        if fetched := self._file.prefetcher.get(self._start + offset, self._start + stop):
            return fetched
        least = max(_LEAST_READ_BYTES, self._file.block_size)
        start = max(0, min(offset - offset % self._file.block_size, self._size - least))
        data = memoryview(bytearray(max(stop, min(self._size, start + least)) - start))
        self._file.read_into(data, self._start + start)
        self._cached = [(start, data), *self._cached[:1]]
        return bytes(data[offset - start : stop - start])

    def clear_cache(self) -> None:
        self._cached = []

    def read(self, size: int | None = -1, /) -> bytes:
        data = self.read_at(self._position, self._size if size is None or size < 0 else size)
        self._position += len(data)
        return data

    def readinto(self, buffer: Any, /) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def seekable(self) -> bool:
        return True

    readable = seekable


def is_file_name(name: str) -> bool:
    """Whether a name from an index or from metadata stays inside the checkpoint's folder."""
    return name not in ("", ".", "..") and not set(name) & set("/\\\0")


class Location(NamedTuple):
    """Where a box's elements lie: the first at byte `skip` of the extent, the rest at `strides`."""

    extent: Extent
    skip: int
    strides: Shape


@dataclass(eq=False)
class StoredBox:
    """A stored box of a tensor. Locating it may take requests, so that waits until it is read."""

    box: Box
    dtype: str
    locate: Callable[[], Location]
    headers: Callable[[], Iterable[tuple[File, int, int]]] = tuple
    """The byte ranges that `locate` is likely to read."""
    location: Location | None = None
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def located(self) -> Location:
        with self._lock:
            self.location = self.location or self.locate()
        return self.location


def _header_requests(stored_boxes: Iterable[StoredBox]) -> list[tuple[File, list[int]]]:
    """The requests that fetch the boxes' headers, each with its file."""
    wanted: dict[File, list[tuple[int, int]]] = defaultdict(list)
    for stored in stored_boxes:
        for file, start, stop in stored.headers():
            wanted[file].append((start, stop))
    return [(file, it) for file, headers in wanted.items() for it in file.prefetcher.plan(headers)]


def _prefetch(planned: tuple[File, list[int]]) -> None:
    file, request = planned
    file.prefetcher.fetch(request, file.read_into)


class FileSet:
    """The open files of one checkpoint, the threads that read them, and their shared budget."""

    def __init__(self, location: StoragePath, reader: RangeReader | None = None) -> None:
        self.location = location
        self.budget = Budget(location)
        self.opened: list[File] = []
        self.modified = 0.0
        self._ranges = reader or RangeReader.of(location)
        self._open_files = OpenFiles(location.deadline)

    @property
    def nbytes(self) -> int:
        return sum(file.size for file in self.opened)

    def open(self, location: StoragePath) -> File:
        try:
            info = location.stat()
        except FileNotFoundError:
            raise CorruptCheckpointError(f"{location} is missing. {COPY_AGAIN}") from None
        file = File(location.with_open_files(self._open_files), info)
        self.opened.append(file)
        self.budget.earn(nbytes=file.size)
        self.modified = max(self.modified, info.modified or 0.0)
        return file

    def map(self, function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        """Call a function that makes small reads on each item; on remote storage, in parallel."""
        size = 2048 if self.location.is_on_disk else max(1, min(16, len(items) // 256))
        batches = [items[at : at + size] for at in range(0, len(items), size)]
        done = self._ranges.workers.map(
            lambda batch: [function(item) for item in batch], batches, f"reading {self.location}"
        )
        return [result for batch in done for result in batch]

    def locate(self, stored_boxes: Sequence[StoredBox]) -> list[Location]:
        """Several threads may call this at once."""
        new = list({stored: None for stored in stored_boxes if stored.location is None})
        for at in range(0, len(new), _LOCATED_AT_ONCE):
            batch = new[at : at + _LOCATED_AT_ONCE]
            requests = [] if self.location.is_on_disk else _header_requests(batch)
            try:
                self.map(_prefetch, requests)
                self.map(StoredBox.located, batch)
            finally:
                for file, request in requests:
                    file.prefetcher.discard(request)
        return [stored.location for stored in stored_boxes if stored.location]

    def read_boxes(self, reads: Sequence[ReadItem]) -> set[Extent]:
        """Carry out reads whose handles are lists of `StoredBox`. Returns the extents touched."""
        wanted = []
        for stored_boxes, box, target in reads:
            for stored in stored_boxes:
                if stored.box == box and 0 not in box.size:
                    wanted.append((stored, box, target))
                elif common := boxes.intersect(stored.box, box):
                    wanted.append((stored, common, target[boxes.slices(common, box)]))
        locations = self.locate([stored for stored, _, _ in wanted])
        spans: list[tuple[File, Iterable[Span]]] = []
        for (stored, box, target), (extent, skip, strides) in zip(wanted, locations, strict=True):
            dtype = tensor_bytes.dtype_of(stored.dtype)
            if box.offset != stored.box.offset:
                steps = zip(box.offset, stored.box.offset, strides, strict=True)
                skip += sum((at - origin) * stride for at, origin, stride in steps) * dtype.itemsize
            start = extent.start + skip
            spans.append((extent.file, ranges.tensor_spans(start, dtype, strides, target)))
        self._ranges.read(self._not_cached(spans), f"reading {self.location}")
        extents = {location.extent for location in locations}
        self._check_unchanged(extents)
        return extents

    def _not_cached(
        self, spans: list[tuple[File, Iterable[Span]]]
    ) -> list[tuple[File, list[Span]]]:
        """Fill the long spans from the page cache, which saves a copy, and return what is left."""
        workers = self._ranges.workers
        left: list[tuple[File, list[Span]]] = []
        tasks: list[tuple[File, Task[list[Span]]]] = []
        try:
            for file, some in spans:
                left.append((file, rest := []))
                for span in some:
                    start, stop, to = span
                    if file.tries_cache and type(to) is int and stop - start >= _LEAST_CACHED_BYTES:
                        tasks.append((file, workers.submit(file.fill_from_cache, span)))
                    else:
                        rest.append(span)
            doing = f"reading {self.location}"
            return left + [(file, workers.result(task, doing)) for file, task in tasks]
        finally:
            # They write to the targets, so none may outlive this call. None waits for the storage.
            for running in [task for _, task in tasks if not task.cancel()]:
                running.wait()

    def read_extents(self, extents: Sequence[Extent], progress: ProgressCallback | None) -> None:
        """Read the extents in full and discard the bytes, which checks their CRCs."""
        spans = []
        for extent in extents:
            extent.reset_crc()
            extent.file.tries_cache = False  # What the disk holds is to be checked.
            spans += [
                (extent.file, it) for it in ranges.byte_spans(extent.start, extent.stop, None)
            ]
        total, done = sum(extent.stop - extent.start for extent in extents), 0
        for at in range(0, len(spans), _SPANS_PER_PROGRESS_REPORT):
            batch = spans[at : at + _SPANS_PER_PROGRESS_REPORT]
            self._ranges.read([(file, [span]) for file, span in batch], f"reading {self.location}")
            done += sum(stop - start for _, (start, stop, _) in batch)
            if progress:
                progress(done, total)
        self._check_unchanged(extents)

    def _check_unchanged(self, extents: Iterable[Extent]) -> None:
        self.map(File.check_unchanged, list({extent.file for extent in extents}))

    def close(self) -> None:
        self._ranges.close()
        self._open_files.close()
