"""Reads the records of a torch zip, with limits on its directory and on compressed records."""

from __future__ import annotations

import bz2
import lzma
import re
import zipfile
from typing import Any

from zlib_ng import zlib_ng

from shardkeep.errors import CorruptCheckpointError, UnsupportedStateError
from shardkeep.formats import json_text, limits
from shardkeep.formats.contents import ZipRecord
from shardkeep.formats.files import COPY_AGAIN, Extent, File, FilePart, parsing, require_disjoint
from shardkeep.formats.limits import Budget
from shardkeep.formats.slabs import Streamed
from shardkeep.formats.torch_file.zip_layout import LOCAL_HEADER, LOCAL_MAGIC, ZIP64_FROM
from shardkeep.shard_io.read.ranges import WINDOW_BYTES

METADATA_RECORD = "metadata.json"
SAVE_AGAIN = "Open it with torch.load and save it again."
_WRITTEN_BY_TORCH = re.compile(
    r"data\.pkl|byteorder|version|\.format_version|\.storage_alignment|\.data/.*|data/[0-9]+"
)
_END_RECORD_BYTES = 22
_MAX_COMMENT_BYTES = 0xFFFF


class Archive:
    """A torch zip that takes up `size` bytes of a file from `start`. Open it inside `parsing`."""

    def __init__(self, file: File, start: int, size: int, budget: Budget) -> None:
        self._file = file
        self._start = start
        self._size = size
        self._budget = budget
        self._part = _LimitedDirectory(file, start, size, budget)
        self._extents: dict[str, Extent] = {}
        if not self._has_end_record():
            raise CorruptCheckpointError(
                f"{file.location} is truncated: it begins as a torch file but lacks the zip "
                f"directory at the end, so its write or upload did not finish. {COPY_AGAIN}"
            )
        infos = [info for info in zipfile.ZipFile(self._part).infolist() if not info.is_dir()]
        require_disjoint(
            (info.header_offset, info.header_offset + LOCAL_HEADER.size + info.compress_size)
            for info in infos
        )
        self.folder = infos[0].filename.partition("/")[0] + "/"
        self.records = {info.filename.removeprefix(self.folder): info for info in infos}
        if "data.pkl" not in self.records:
            raise ValueError("it is a zip archive without data.pkl, or not a torch file")
        if "byteorder" in self.records and self.read("byteorder") != b"little":
            raise UnsupportedStateError(f"{file.location} is big-endian. {SAVE_AGAIN}")

    def _has_end_record(self) -> bool:
        """The record is usually the last bytes of the archive, but a comment may follow it."""
        for count in (_END_RECORD_BYTES, _END_RECORD_BYTES + _MAX_COMMENT_BYTES):
            tail = self._part.read_at(max(0, self._size - count), count)
            if b"PK\x05\x06" in tail[: 4 - _END_RECORD_BYTES]:
                return True
        return False

    def read(self, name: str) -> bytes:
        """A whole record, decompressed and checked."""
        info = self.records[name]
        data = self._part.read_at(self._data_offset(info), info.compress_size)
        if info.compress_type:
            self._budget.spend(limits.INFLATED, info.file_size)
            data = _decompress(data, info.compress_type, info.file_size)
        if (info.CRC or info.compress_type) and zlib_ng.crc32(data) != info.CRC:
            raise ValueError(f"the CRC is wrong for {name}")
        return data

    def read_json(self, name: str) -> Any:
        info = self.records[name]
        self._budget.check(limits.JSON_BYTES, info.file_size)
        return json_text.parse(self.read(name), self._budget, compressed=bool(info.compress_type))

    def clear_cache(self) -> None:
        self._part.clear_cache()

    def extent(self, name: str) -> Extent:
        """Where a record's data lies in the file. Finding that takes a read of its header."""
        if name not in self._extents:
            info = self.records[name]
            if info.compress_type != zipfile.ZIP_STORED:
                raise UnsupportedStateError(
                    f"{self._file.location} has been compressed, so it cannot be read in parts. "
                    + SAVE_AGAIN
                )
            with parsing(self._file.location):
                start = self._start + self._data_offset(info)
            # torch writes 0 where it was told not to compute a CRC.
            crc = info.CRC if info.CRC or not info.file_size else None
            with self._file.lock:
                if name not in self._extents:
                    self._extents[name] = self._file.extent(start, info.file_size, crc, name)
        return self._extents[name]

    def header(self, name: str) -> list[tuple[File, int, int]]:
        """The byte range that `extent` reads."""
        start = self._start + self.records[name].header_offset
        return [(self._file, start, start + LOCAL_HEADER.size)]

    def added_records(self) -> list[ZipRecord]:
        """The records that neither torch nor Shardkeep wrote."""
        return [
            self._raw_record(info)
            for name, info in self.records.items()
            if name != METADATA_RECORD and not _WRITTEN_BY_TORCH.fullmatch(name)
        ]

    def _raw_record(self, info: zipfile.ZipInfo) -> ZipRecord:
        size = info.compress_size
        with parsing(self._file.location):
            part = FilePart(self._file, self._start + self._data_offset(info), size)
        chunks = (part.read_at(at, WINDOW_BYTES) for at in range(0, size, WINDOW_BYTES))
        content = Streamed(size, chunks)
        return ZipRecord(info.filename, content, info.compress_type, info.CRC, info.file_size)

    def uses_zip64_early(self) -> bool:
        """Whether an archive below 4 GiB has ZIP64 offsets, which `zipfile` writes from 2 GiB."""
        return self._size <= ZIP64_FROM and any(
            info.header_offset >= 1 << 31 and info.extra.startswith(b"\x01\x00")
            for info in self.records.values()
        )

    def _data_offset(self, info: zipfile.ZipInfo) -> int:
        header = self._part.read_at(info.header_offset, LOCAL_HEADER.size)
        magic, *_, name_bytes, extra_bytes = LOCAL_HEADER.unpack(header)
        offset: int = info.header_offset + LOCAL_HEADER.size + name_bytes + extra_bytes
        sizes_agree = info.compress_type or info.file_size == info.compress_size
        if magic != LOCAL_MAGIC or not sizes_agree or offset + info.compress_size > self._size:
            raise ValueError(f"the header of {info.filename} is not as saved")
        return offset


class _LimitedDirectory(FilePart):
    """The file object for `zipfile`. It limits the one read that takes the whole directory."""

    def __init__(self, file: File, start: int, size: int, budget: Budget) -> None:
        super().__init__(file, start, size)
        self._budget = budget

    def read(self, size: int | None = -1, /) -> bytes:
        self._budget.check(limits.ZIP_DIRECTORY, min(size or 0, self._size))
        data = super().read(size)
        self._budget.check(limits.ZIP_RECORDS, data.count(b"PK\x01\x02"))
        return data


def _decompress(data: bytes, method: int, size: int) -> bytes:
    """At most `size` bytes. `zipfile` would decompress more than is declared, and then cut."""
    if method == zipfile.ZIP_DEFLATED:
        return zlib_ng.decompressobj(-15).decompress(data, size) if size else b""
    if method == zipfile.ZIP_BZIP2:
        return bz2.BZ2Decompressor().decompress(data, size)
    if method == zipfile.ZIP_LZMA:
        # A zip has four bytes before the five of the properties, and no length after them.
        decoder = lzma.LZMADecompressor(lzma.FORMAT_ALONE, 2 * limits.INFLATED.base)
        return decoder.decompress(data[4:9] + b"\xff" * 8 + data[9:], size)
    raise ValueError("a record is compressed in an unknown way")
