"""Lays out an uncompressed zip archive that can be written front to back."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from zlib_ng import zlib_ng

from shardkeep.formats.contents import ZipRecord
from shardkeep.formats.slabs import AfterCrcs, Content, size_of

LOCAL_HEADER = struct.Struct("<4s5H3I2H")
LOCAL_MAGIC = b"PK\x03\x04"
ZIP64_FROM = 0xFFFFFFFF
"""Smaller values must not use ZIP64 fields: torch 2.5 then refuses files of 2 to 4 GiB."""

_CENTRAL_HEADER = struct.Struct("<4s6H3I5H2I")
_ALIGNMENT = 64
_ENDS_WITH_MARK, _CRC_FOLLOWS, _UTF8 = 2, 8, 0x800
_LZMA = 14
_FIRST_DAY = 0x21  # 1 January 1980, so that equal trees give equal files.
_PADDING_FIELD = 0x4246


class _Record(NamedTuple):
    name: bytes
    offset: int
    size: int
    crc: int | None
    """None if it is computed as the data is written. A data descriptor then follows the data."""
    method: int
    uncompressed_size: int

    @property
    def fields(self) -> tuple[int, ...]:
        """The fields that both headers have: version needed, flags, method, time and date."""
        version = 45 if max(self.offset, self.size, self.uncompressed_size) >= ZIP64_FROM else 20
        flags = _CRC_FOLLOWS * (self.crc is None) | _UTF8 * (not self.name.isascii())
        return version, flags | _ENDS_WITH_MARK * (self.method == _LZMA), self.method, 0, _FIRST_DAY


def _zip64_field(values: Sequence[int]) -> bytes:
    return struct.pack(f"<2H{len(values)}Q", 1, 8 * len(values), *values) if values else b""


def _local_header(record: _Record) -> bytes:
    name, offset, size, crc, _, uncompressed_size = record
    declared = (0, 0) if crc is None else (uncompressed_size, size)
    is_large = max(size, uncompressed_size) >= ZIP64_FROM
    extra = _zip64_field(declared if is_large else ())
    padding = -(offset + LOCAL_HEADER.size + len(name) + len(extra) + 4) % _ALIGNMENT
    extra += struct.pack("<2H", _PADDING_FIELD, padding) + bytes(padding)
    sizes = (*((ZIP64_FROM,) * 2 if is_large else declared[::-1]), len(name), len(extra))
    return LOCAL_HEADER.pack(LOCAL_MAGIC, *record.fields, crc or 0, *sizes) + name + extra


def _descriptor(size: int) -> AfterCrcs:
    layout = "<4sI2Q" if size >= ZIP64_FROM else "<4s3I"
    return AfterCrcs(
        struct.calcsize(layout),
        lambda crcs: struct.pack(layout, b"PK\x07\x08", crcs[-1], size, size),
    )


def _directory(records: Sequence[_Record], start: int, crcs: Iterable[int]) -> bytes:
    computed, out = iter(crcs), bytearray()
    for record in records:
        name, offset, size, crc, _, uncompressed_size = record
        extra = _zip64_field([n for n in (uncompressed_size, size, offset) if n >= ZIP64_FROM])
        uncompressed_size, size, offset = (
            min(n, ZIP64_FROM) for n in (uncompressed_size, size, offset)
        )
        out += _CENTRAL_HEADER.pack(
            b"PK\x01\x02", 45, *record.fields, next(computed) if crc is None else crc,
            size, uncompressed_size, len(name), len(extra), 0, 0, 0, 0, offset,
        )  # fmt: skip
        out += name + extra
    count, size = len(records), len(out)
    if count >= 0xFFFF or start + size >= ZIP64_FROM:
        out += struct.pack("<4sQ2H2I4Q", b"PK\x06\x06", 44, 45, 45, 0, 0, count, count, size, start)
        out += struct.pack("<4sIQI", b"PK\x06\x07", 0, start + size, 1)
    count, size, start = min(count, 0xFFFF), min(size, ZIP64_FROM), min(start, ZIP64_FROM)
    return bytes(out) + struct.pack("<4s4H2IH", b"PK\x05\x06", 0, 0, count, count, size, start, 0)


def parts(
    contents: Iterable[tuple[str, Content]], copied: Iterable[ZipRecord] = ()
) -> list[Content]:
    """The parts of an archive with each content under its name, followed by the `copied` records.

    Every record's data is aligned for `mmap`.
    """
    result: list[Content] = []
    records, offset = [], 0
    for name, content, method, known, uncompressed_size in (
        *((*it, 0, None, 0) for it in contents),
        *copied,
    ):
        size = size_of(content)
        crc = zlib_ng.crc32(content) if isinstance(content, bytes) else known if size else 0
        records.append(
            _Record(name.encode(), offset, size, crc, method, uncompressed_size if method else size)
        )
        new: list[Content] = [_local_header(records[-1]), content]
        if crc is None:
            new.append(_descriptor(size))
        result += new
        offset += sum(map(size_of, new))
    length = len(_directory(records, offset, [0] * len(records)))
    return [*result, AfterCrcs(length, lambda crcs: _directory(records, offset, crcs))]
