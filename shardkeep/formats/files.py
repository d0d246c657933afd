"""Another tool's checkpoint, opened: a tree, and ranged reads of the tensors in its files."""

from __future__ import annotations

import bisect
import contextlib
import io
import itertools
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from zlib_ng import zlib_ng

from shardkeep.common import boxes, tensor_bytes
from shardkeep.common.placeholders import StoredTensor
from shardkeep.common.schema import Box, ReadItem, Shape
from shardkeep.errors import CheckpointError, CorruptCheckpointError, some, warn
from shardkeep.formats import trees
from shardkeep.formats.limits import Budget
from shardkeep.formats.slabs import ProgressCallback
from shardkeep.shard_io.read import ranges
from shardkeep.shard_io.read.ranges import RangeReader, Span
from shardkeep.shard_io.storage.base import FileInfo, StoragePath

COPY_AGAIN = "If it is a copy, copy it again; otherwise use an older checkpoint."


@contextlib.contextmanager
def parsing(place: StoragePath) -> Iterator[None]:
    """Report a failure to make sense of a file as damage, unless this process ran short."""
    try:
        yield
    except (CheckpointError, MemoryError, RecursionError):
        raise
    except Exception as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error) or "malformed"
        raise CorruptCheckpointError(f"{place} is damaged: {reason[:500]}. {COPY_AGAIN}") from error


@dataclass(eq=False)
class Extent:
    """A range of a file. Its CRC, if it has one, is checked once all of it has been read."""

    file: File
    start: int
    stop: int
    crc: int | None = None
    name: str = ""
    damaged: bool = False
    _summed: tuple[int, int] = (0, 0)
    """How many leading bytes have been seen, and their CRC."""
    _ahead: dict[int, tuple[int, int]] = field(default_factory=dict)

    def see(self, buffer: memoryview, offset: int) -> None:
        """Take account of bytes that were read, in whatever order."""
        start, stop = max(self.start, offset), min(self.stop, offset + len(buffer))
        # Neighbouring reads may share a block, so the first and the last are summed apart.
        block = self.file.block_size
        inner = (start - start % block + block, stop - 1 - (stop - 1) % block)
        edges = sorted({start, stop, *(edge for edge in inner if start < edge < stop)})
        sums = {
            a - self.start: (b - a, zlib_ng.crc32(buffer[a - offset : b - offset]))
            for a, b in itertools.pairwise(edges)
        }
        with self.file.lock:
            self._ahead.update(sums)
            done, crc = self._summed
            while done in self._ahead:
                size, more = self._ahead.pop(done)
                done, crc = done + size, zlib_ng.crc32_combine(crc, more, size)
            self._summed = (done, crc)
            if done == self.stop - self.start:
                self.damaged = crc != self.crc
                self.forget()

    def forget(self) -> None:
        self._summed, self._ahead = (0, 0), {}


class File:
    """A file as a `ranges.Stream`."""

    def __init__(self, place: StoragePath, entry: FileInfo) -> None:
        self.place = place
        self.size = entry.size
        self._entry = entry
        self.block_size = 1 << (12 if place.is_local else 16)
        self.lock = threading.RLock()
        self._checked: list[Extent] = []
        """The extents that have a CRC, in the file's order."""
        self._unsorted: list[Extent] = []

    def extent(self, start: int, size: int, crc: int | None = None, name: str = "") -> Extent:
        if start + size > self.size:
            raise self.truncated(start + size)
        extent = Extent(self, start, start + size, crc, name)
        if size and crc is not None:
            with self.lock:
                self._unsorted.append(extent)
        return extent

    def truncated(self, needed: int) -> CorruptCheckpointError:
        return CorruptCheckpointError(
            f"{self.place} is truncated: it has {self.size:,} bytes of at least {needed:,}. "
            + COPY_AGAIN
        )

    def read_into(self, buffer: memoryview, offset: int) -> None:
        try:
            if self.place.read_into(buffer, offset) == len(buffer):
                return
        except FileNotFoundError:
            pass
        raise CorruptCheckpointError(f"{self.place} was cut short or removed while being read.")

    def check_unchanged(self) -> None:
        """Each read opens the name afresh, and other tools save over their files."""
        with contextlib.suppress(FileNotFoundError):
            if self.place.stat() == self._entry:
                return
        raise CorruptCheckpointError(
            f"{self.place} changed while being read. Read it again when nothing is writing to it."
        )

    def _sort_extents(self) -> None:
        """Inserting many extents one by one, or sorting all for a few, would be quadratic."""
        if 256 * len(self._unsorted) > len(self._checked):
            self._checked = sorted(self._checked + self._unsorted, key=lambda e: e.start)
        else:
            for extent in self._unsorted:
                bisect.insort(self._checked, extent, key=lambda e: e.start)
        self._unsorted = []

    def read_blocks(self, buffer: memoryview, offset: int) -> None:
        self.read_into(buffer, offset)
        with self.lock:
            self._sort_extents()
            first = bisect.bisect_right(self._checked, offset, key=lambda e: e.stop)
            last = bisect.bisect_left(self._checked, offset + len(buffer), key=lambda e: e.start)
            touched = self._checked[first:last]
        for extent in touched:
            extent.see(buffer, offset)

    def check_blocks(self, buffer: memoryview, offset: int) -> None:
        """These formats have no sum for a block. An extent's CRC is judged once all is read."""


def require_apart(ranges: Iterable[tuple[int, int]]) -> None:
    """Raise if two ranges overlap, which would let the same bytes be read any number of times."""
    if any(stop > start for (_, stop), (start, _) in itertools.pairwise(sorted(ranges))):
        raise ValueError("its records overlap")


class FilePart(io.RawIOBase):
    """Content of a file, for parsers that take a file object. Small reads share one request."""

    def __init__(self, file: File, start: int, size: int) -> None:
        self._file, self._start, self._size = file, start, size
        self._position = 0
        self._held: list[tuple[int, memoryview]] = []

    def at(self, offset: int, count: int) -> bytes:
        """Up to `count` bytes from `offset`. Several threads may call this at once."""
        stop = min(self._size, offset + count)
        if not 0 <= offset < stop:
            return b""
        for start, data in self._held:
            if start <= offset and stop <= start + len(data):
                return bytes(data[offset - start : stop - start])
        least = 4 * self._file.block_size
        start = max(0, min(offset - offset % self._file.block_size, self._size - least))
        data = memoryview(bytearray(max(stop, min(self._size, start + least)) - start))
        self._file.read_into(data, self._start + start)
        self._held = [(start, data), *self._held[:1]]
        return bytes(data[offset - start : stop - start])

    def drop(self) -> None:
        self._held = []

    def read(self, size: int | None = -1, /) -> bytes:
        data = self.at(self._position, self._size if size is None or size < 0 else size)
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


class Located(NamedTuple):
    """Where a box's elements lie: the first at byte `skip` of the extent, the rest at `strides`."""

    extent: Extent
    skip: int
    strides: Shape


@dataclass(eq=False)
class StoredBox:
    """A stored box of a tensor. Finding it may take requests, so that waits until it is read."""

    box: Box
    dtype: str
    find: Callable[[], Located]
    found: Located | None = None


class ForeignReader:
    """Reads the files of one checkpoint. A `StoredTensor`'s handle lists its boxes."""

    def __init__(self, place: StoragePath) -> None:
        self.place = place
        self.budget = Budget(place)
        self.format = ""
        self.tree: Any = None
        self.metadata: dict[str, Any] = {}
        self.modified = 0.0
        self.files: list[File] = []
        self.other_extents: list[Callable[[], Extent]] = []
        """What `verify` reads besides the tensors."""
        self.converted: list[str] = []
        """The classes of the objects in its pickle that were read as something plainer."""
        self.top = ""
        self.added: Callable[[], list[Any]] = list
        """A torch zip's top folder, and the records that someone has added to it."""
        self.remarks: list[str] = []
        """What `verify` warns of."""
        self.checksums = False
        """Whether `verify` found a checksum for all that it read."""
        self._ranges = RangeReader(place.deadline, local=place.is_local)
        self._finding = threading.Lock()

    @property
    def nbytes(self) -> int:
        return sum(file.size for file in self.files)

    def open(self, place: StoragePath) -> File:
        try:
            entry = place.stat()
        except FileNotFoundError:
            raise CorruptCheckpointError(f"{place} is missing. {COPY_AGAIN}") from None
        file = File(place, entry)
        self.files.append(file)
        self.budget.earn(nbytes=file.size)
        self.modified = max(self.modified, entry.modified or 0.0)
        return file

    def each(self, function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        """Run many small reads, in parallel where waiting for them is what takes the time."""
        size = 2048 if self.place.is_local else max(1, min(16, len(items) // 16))
        batches = [items[at : at + size] for at in range(0, len(items), size)]
        done = self._ranges.workers.map(
            lambda batch: [function(item) for item in batch], batches, f"reading {self.place}"
        )
        return [result for batch in done for result in batch]

    def _find(self, stored_boxes: Sequence[StoredBox]) -> list[Located]:
        with self._finding:
            new = list({stored: None for stored in stored_boxes if stored.found is None})
            for stored, found in zip(new, self.each(lambda p: p.find(), new), strict=True):
                stored.found = found
        return [stored.found for stored in stored_boxes if stored.found]

    def fill(self, reads: Sequence[ReadItem]) -> None:
        wanted = [
            (stored, common, target if common == box else target[boxes.slices(common, box)])
            for stored_boxes, box, target in reads
            for stored in stored_boxes
            if (common := boxes.intersect(stored.box, box)) is not None
        ]
        found = self._find([stored for stored, _, _ in wanted])
        spans: list[tuple[File, Iterable[Span]]] = []
        for (stored, common, target), (extent, skip, strides) in zip(wanted, found, strict=True):
            dtype = tensor_bytes.dtype_of(stored.dtype)
            steps = zip(common.offset, stored.box.offset, strides, strict=True)
            skip += sum((at - origin) * stride for at, origin, stride in steps) * dtype.itemsize
            spans.append(
                (extent.file, ranges.tensor_spans(extent.start + skip, dtype, strides, target))
            )
        self._ranges.read(spans, f"reading {self.place}")
        self._raise_for({extent for extent, _, _ in found})

    def _stored_boxes(self) -> list[tuple[trees.Path, StoredBox]]:
        tensors = ((path, s) for path, s in trees.leaves(self.tree) if isinstance(s, StoredTensor))
        return [(path, stored) for path, tensor in tensors for stored in tensor.handle]

    def _raise_for(self, extents: Collection[Extent]) -> None:
        self.each(File.check_unchanged, list({extent.file for extent in extents}))
        held: dict[Extent, list[str]] = {extent: [] for extent in extents if extent.damaged}
        if not held:
            return
        for path, stored in self._stored_boxes():
            if stored.found and stored.found.extent in held:
                held[stored.found.extent].append(trees.spelled(path))
        by_file: dict[File, list[str]] = {}
        for extent in sorted(held, key=lambda extent: (extent.file.place.url, extent.start)):
            by_file.setdefault(extent.file, []).extend(held[extent] or [extent.name])
        lines = [
            f"{file.place} is damaged: the CRC is wrong for {some(names, 20)}."
            for file, names in by_file.items()
        ]
        raise CorruptCheckpointError(
            "\n".join(lines)
            + f" torch.load would not notice, and return wrong values. {COPY_AGAIN}"
        )

    def verify(self, progress: ProgressCallback | None = None) -> None:
        """Read every tensor, and check every checksum that the format has."""
        found = [
            located.extent for located in self._find([stored for _, stored in self._stored_boxes()])
        ]
        extents = list(dict.fromkeys(found + self.each(lambda find: find(), self.other_extents)))
        for extent in extents:
            extent.forget()
        spans = [
            (e.file, span) for e in extents for span in ranges.byte_spans(e.start, e.stop, None)
        ]
        total, done = sum(extent.stop - extent.start for extent in extents), 0
        for at in range(0, len(spans), 64):
            batch = spans[at : at + 64]
            self._ranges.read([(file, [span]) for file, span in batch], f"reading {self.place}")
            done += sum(stop - start for _, (start, stop, _) in batch)
            if progress:
                progress(done, total)
        self._raise_for(extents)
        self.checksums = all(extent.crc is not None for extent in extents)
        for remark in self.remarks:
            warn(remark)

    def close(self) -> None:
        self._ranges.close()
