"""One rank's stored shard: its index, and its bytes block by block."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from shardkeep.common import records
from shardkeep.common.schema import Commit, Entry, Shard, path_of
from shardkeep.errors import CorruptCheckpointError, some
from shardkeep.shard_io import catalog
from shardkeep.shard_io.catalog import MissingFileError
from shardkeep.shard_io.storage.base import StoragePath

ANY = -1
"""The length of a plain value, which the manifest does not give."""
MANIFEST_FILE = -1

Origin = tuple[int, int]
"""Where a stream begins: the rank whose shard it is in, and the byte offset there."""


def _read_exactly(location: StoragePath, buffer: memoryview, offset: int) -> None:
    try:
        count = location.read_into(buffer, offset)
    except FileNotFoundError:
        raise MissingFileError(f"{location} is missing.") from None
    if count < len(buffer):
        raise CorruptCheckpointError(f"{location} is truncated. If it is a copy, copy it again.")


class Record:
    """The manifest or an index, read like a shard that has only one block."""

    def __init__(
        self, location: StoragePath, offset: int, size: int, checksum: int, origin: Origin
    ) -> None:
        self.size = self.block_size = size
        self.origin = origin
        self._location, self._offset, self._checksum = location, offset, checksum

    @classmethod
    def manifest(cls, folder: StoragePath, commit: Commit) -> Record:
        location = folder / catalog.MANIFEST
        return cls(location, 0, commit.manifest_size, commit.manifest_checksum, (MANIFEST_FILE, 0))

    @classmethod
    def index(cls, folder: StoragePath, shard: Shard, rank: int) -> Record:
        sizes, size, checksum = shard[:3]
        last = folder / catalog.shard_name(rank, shard.part(len(sizes) - 1))
        return cls(last, sizes[-1] - size, size, checksum, (rank, sum(sizes) - size))

    def read(self) -> bytes:
        try:
            data = self._location.read(self.size, self._offset)
        except FileNotFoundError:
            raise MissingFileError(f"{self._location} is missing.") from None
        if len(data) < self.size:
            raise CorruptCheckpointError(f"{self._location} is truncated.")
        self.check_blocks(memoryview(data), 0)
        return data

    def read_blocks(self, buffer: memoryview, offset: int) -> None:
        _read_exactly(self._location, buffer, self._offset)

    def check_blocks(self, buffer: memoryview, offset: int) -> None:
        if records.checksum(buffer) != self._checksum:
            what = "index" if self._location.name != catalog.MANIFEST else "content"
            raise CorruptCheckpointError(
                f"{self._location} is damaged: its {what} is not as saved."
            )


class ShardStream:
    """One rank's files as a stream. `data` is its index. `entries` name tensors in errors.

    The stream of a thinned checkpoint has only the blocks that are left, and all offsets count
    those. `new_index_of` then turns the entries of the index into those of the thinned manifest.
    """

    def __init__(
        self,
        folder: StoragePath,
        shard: Shard,
        rank: int,
        data: bytes,
        entries: Sequence[Entry] = (),
        new_index_of: NDArray[np.int64] | None = None,
    ) -> None:
        sizes, index_size = shard[:2]
        self.origin: Origin = rank, 0
        self._entries = entries
        self._location = lambda number: folder / catalog.shard_name(rank, shard.part(number))
        self._starts = [0, *itertools.accumulate(sizes)]
        self.size = self._starts[-1] - index_size
        self.last = self._location(len(sizes) - 1)
        self.saved_size = self.size + sum(stop - start for start, stop in shard.holes)
        index = records.decode_index(data, f"The index in {self.last}", self.saved_size)
        self.block_size, self.unsaved_buffers = index.block_size, index.unsaved_buffers
        self.section_offsets = index.section_offsets
        # Arrays, because an export has the indexes of a thousand ranks open at once.
        self._checksums = np.array(index.checksums, dtype=np.uint64)
        extents = np.array((index.entries, index.offsets, index.lengths), dtype=np.int64)
        self.is_stored = np.ones(len(self._checksums), bool)
        """For each block that was saved."""
        if shard.holes:
            extents = self._close_holes(shard.holes, extents)
        if new_index_of is not None:
            extents[0] = np.append(new_index_of, -1)[np.minimum(extents[0], len(new_index_of))]
            extents = extents[:, extents[0] >= 0]
        self._entry_indexes, self._offsets, self._lengths = extents[
            :, np.argsort(extents[0], kind="stable")
        ]

    def _close_holes(
        self, holes: Sequence[tuple[int, int]], extents: NDArray[np.int64]
    ) -> NDArray[np.int64]:
        """Forget the blocks in the holes. Returns the whole extents, where they now lie."""
        block, size = self.block_size, self.saved_size
        for start, stop in holes:
            if start % block or stop > size or (stop % block and stop < size):
                raise CorruptCheckpointError(f"The index in {self.last} does not fit the record.")
            self.is_stored[start // block : -(-stop // block)] = False
        gone_before = np.append(0, np.cumsum(~self.is_stored)) * block
        self._checksums = self._checksums[self.is_stored]
        self.section_offsets = [
            it - int(gone_before[it // block]) for it in self.section_offsets if it < size
        ]
        shifts = gone_before[extents[1] // block]
        is_whole = shifts == gone_before[-(-(extents[1] + extents[2]) // block)]
        extents[1] -= shifts
        return extents[:, is_whole]

    def _file_at(self, offset: int) -> int:
        return bisect.bisect_right(self._starts, offset) - 1

    def read_blocks(self, buffer: memoryview, offset: int) -> None:
        done = 0
        while done < len(buffer):
            number = self._file_at(offset + done)
            part = buffer[done : self._starts[number + 1] - offset]
            _read_exactly(self._location(number), part, offset + done - self._starts[number])
            done += len(part)

    def check_blocks(self, buffer: memoryview, offset: int) -> None:
        size = self.block_size
        expected = self._checksums[offset // size : -(-(offset + len(buffer)) // size)].tolist()
        for at, checksum in zip(range(0, len(buffer), size), expected, strict=True):
            if records.checksum(buffer[at : at + size]) != checksum:
                raise self._damage(offset + at)

    def _damage(self, start: int) -> CorruptCheckpointError:
        entries, number = self._entries, self._file_at(start)
        ends = self._offsets + self._lengths
        inside = self._entry_indexes[(self._offsets < start + self.block_size) & (start < ends)]
        names = [path_of(entries, entry) for entry in inside.tolist() if entry < len(entries)]
        holds = f" It holds {some(names, 20) or 'only padding'}." if entries else ""
        return CorruptCheckpointError(
            f"{self._location(number)} is damaged: the block at byte "
            f"{start - self._starts[number]} fails its checksum.{holds}"
        )

    def extents(
        self, entries: Sequence[int], lengths: int | Sequence[int]
    ) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The leaves' offsets and lengths. `lengths` is what the manifest implies, or `ANY`."""
        wanted, implied = np.array(entries, dtype=np.int64), np.array(lengths, dtype=np.int64)
        at = np.searchsorted(self._entry_indexes, wanted, side="right") - 1
        wrong = at < 0
        if not wrong.any():
            wrong = (self._entry_indexes[at] != wanted) | (implied != ANY) & (
                implied != self._lengths[at]
            )
        if wrong.any():
            raise CorruptCheckpointError(
                f"The index in {self.last} is damaged: it does not agree with the manifest on "
                f"{path_of(self._entries, entries[int(wrong.argmax())])}."
            )
        return self._offsets[at], self._lengths[at]
