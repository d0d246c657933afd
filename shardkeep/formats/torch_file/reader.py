"""Opens what `torch.save` wrote: the zip format, and the legacy one from before torch 1.6."""

from __future__ import annotations

import bz2
import contextlib
import functools
import io
import json
import lzma
import re
import struct
import zipfile
from collections.abc import Callable
from typing import Any

from zlib_ng import zlib_ng

from shardkeep.common import boxes
from shardkeep.common.placeholders import StoredTensor
from shardkeep.common.schema import ITEM_SIZES
from shardkeep.errors import CorruptCheckpointError, UnsupportedStateError
from shardkeep.formats import json_text, limits
from shardkeep.formats.files import (
    COPY_AGAIN,
    Extent,
    File,
    FilePart,
    ForeignReader,
    Located,
    StoredBox,
    parsing,
    require_apart,
)
from shardkeep.formats.limits import Budget
from shardkeep.formats.slabs import Streamed
from shardkeep.formats.torch_file.writer import METADATA_RECORD
from shardkeep.formats.torch_file.zip_layout import LOCAL_HEADER, LOCAL_MAGIC, ZIP64_FROM, Added
from shardkeep.formats.unpickling.allow_list import Storage, View
from shardkeep.formats.unpickling.objects import Finisher
from shardkeep.formats.unpickling.unpickler import Unpickler
from shardkeep.shard_io.read.ranges import WINDOW_BYTES

LEGACY_MAGIC = bytes.fromhex("8a0a6cfc9c46f9206aa85019")
LEGACY_MAGIC_AS_TEXT = b"L119547037146038801333356L"
"""The same number in pickle's protocol 1."""
_TORCHS_RECORD = re.compile(
    r"data\.pkl|byteorder|version|\.format_version|\.storage_alignment|\.data/.*|data/[0-9]+"
)
_SAVE_AGAIN = "Open it with torch.load and save it again."


def _extra_reads(view: View) -> int:
    """About how many more ranges than one the view takes, as `ranges.tensor_spans` cuts it."""
    item = ITEM_SIZES[view.dtype]
    if view.storage.nbytes <= WINDOW_BYTES or 0 in view.shape:
        return 0
    steps = sorted((stride * item, n) for stride, n in zip(view.strides, view.shape, strict=True))
    reach, reads = item, 1
    for step, n in steps:
        rows = max(1, (WINDOW_BYTES - reach) // step + 1) if step else n
        reads *= -(-n // rows)
        reach += (n - 1) * step
    return reads - 1


def _tree(
    loaded: Any, extent_of: Callable[[Storage], Extent], budget: Budget
) -> tuple[Any, list[str]]:
    """The tree, and the classes of the objects that it has as data."""
    made: dict[tuple[str, str], StoredTensor] = {}

    def content(view: View) -> bytes:
        extent = extent_of(view.storage)
        data = FilePart(extent.file, extent.start, view.storage.nbytes).read()
        if extent.crc is not None and zlib_ng.crc32(data) != extent.crc:
            raise CorruptCheckpointError(f"{extent.file.place} is damaged in {extent.name}.")
        return data

    def stored(view: View) -> StoredTensor:
        def find() -> Located:
            skip = view.first * ITEM_SIZES[view.dtype]
            return Located(extent_of(view.storage), skip, view.strides)

        # Equal views are tied. The numbers are spelled out so that a file cannot choose the hash.
        same = view.storage.key, f"{view.dtype} {view.first} {view.shape} {view.strides}"
        if same not in made:
            budget.spend(limits.READS, _extra_reads(view))
            box = StoredBox(boxes.whole(view.shape), view.dtype, find)
            order = boxes.order_of(view.shape, view.strides)
            made[same] = StoredTensor(view.dtype, view.shape, [box], order)
        return made[same]

    finisher = Finisher(stored, content, budget)
    return finisher.finish(loaded), list(finisher.converted)


class _Directory(FilePart):
    """An archive for `zipfile` to list. It takes the directory in one read, which is checked."""

    def __init__(self, file: File, start: int, size: int, budget: Budget) -> None:
        super().__init__(file, start, size)
        self._budget = budget

    def read(self, size: int | None = -1, /) -> bytes:
        self._budget.check(limits.ZIP_DIRECTORY, min(size or 0, self._size))
        data = super().read(size)
        self._budget.check(limits.ZIP_RECORDS, data.count(b"PK\x01\x02"))
        return data


def _inflated(data: bytes, method: int, size: int) -> bytes:
    """At most `size` bytes. `zipfile` would inflate more than a record declares, and then cut."""
    if method == zipfile.ZIP_DEFLATED:
        return zlib_ng.decompressobj(-15).decompress(data, size) if size else b""
    if method == zipfile.ZIP_BZIP2:
        return bz2.BZ2Decompressor().decompress(data, size)
    if method == zipfile.ZIP_LZMA:
        # A zip has four bytes before the five of the properties, and no length after them.
        decoder = lzma.LZMADecompressor(lzma.FORMAT_ALONE, 2 * limits.INFLATED.base)
        return decoder.decompress(data[4:9] + b"\xff" * 8 + data[9:], size)
    raise ValueError("a record is compressed in an unknown way")


class Archive:
    """A torch zip that takes up `size` bytes of a file from `start`."""

    def __init__(self, file: File, start: int, size: int, budget: Budget) -> None:
        self._file, self._start, self._size, self._budget = file, start, size, budget
        self._part = _Directory(file, start, size, budget)
        self._extents: dict[str, Extent] = {}
        with parsing(file.place):
            if not self._has_directory():
                raise CorruptCheckpointError(
                    f"{file.place} is truncated: it begins as a torch file but lacks the zip "
                    f"directory at the end, so its write or upload did not finish. {COPY_AGAIN}"
                )
            infos = [info for info in zipfile.ZipFile(self._part).infolist() if not info.is_dir()]
            require_apart(
                (info.header_offset, info.header_offset + LOCAL_HEADER.size + info.compress_size)
                for info in infos
            )
            self.top = top = infos[0].filename.partition("/")[0] + "/"
            self.records = {info.filename.removeprefix(top): info for info in infos}
            if "data.pkl" not in self.records:
                raise ValueError("it is a zip archive without data.pkl, or not a torch file")
            if "byteorder" in self.records and self.read("byteorder") != b"little":
                raise UnsupportedStateError(f"{file.place} is big-endian. {_SAVE_AGAIN}")
            data, inflated = self.read("data.pkl"), bool(self.records["data.pkl"].compress_type)
            if inflated:
                budget.earn(instructions=self.records["data.pkl"].compress_size)
            unpickler = Unpickler(io.BytesIO(data), len(data), budget, inflated=inflated)
            self.tree, self.converted = _tree(
                unpickler.load(), lambda storage: self.extent(f"data/{storage.key}"), budget
            )
            self.converted += unpickler.left_out
            for storage in unpickler.storages.values():
                if self.records[f"data/{storage.key}"].file_size < storage.nbytes:
                    raise ValueError(f"data/{storage.key} is shorter than its tensor")
        self._part.drop()

    def _has_directory(self) -> bool:
        ends = (self._part.at(max(0, self._size - n), n) for n in (22, 22 + 0xFFFF))
        return any(b"PK\x05\x06" in end[:-18] for end in ends)  # A comment may follow it.

    def read(self, name: str) -> bytes:
        info = self.records[name]
        data = self._part.at(self._data_offset(info), info.compress_size)
        if info.compress_type:
            self._budget.spend(limits.INFLATED, info.file_size)
            data = _inflated(data, info.compress_type, info.file_size)
        if (info.CRC or info.compress_type) and zlib_ng.crc32(data) != info.CRC:
            raise ValueError(f"the CRC is wrong for {name}")
        return data

    def read_json(self, name: str) -> Any:
        info = self.records[name]
        self._budget.check(limits.JSON_BYTES, info.file_size)
        return json_text.parse(self.read(name), self._budget, inflated=bool(info.compress_type))

    def _data_offset(self, info: zipfile.ZipInfo) -> int:
        magic, *_, name, extra = LOCAL_HEADER.unpack(
            self._part.at(info.header_offset, LOCAL_HEADER.size)
        )
        offset: int = info.header_offset + LOCAL_HEADER.size + name + extra
        sized = info.compress_type or info.file_size == info.compress_size
        if magic != LOCAL_MAGIC or not sized or offset + info.compress_size > self._size:
            raise ValueError(f"the header of {info.filename} is not as saved")
        return offset

    def added(self) -> list[Added]:
        """The records that torch did not write, to be copied as they are."""

        def record(name: str, info: zipfile.ZipInfo) -> Added:
            with parsing(self._file.place):
                part = FilePart(
                    self._file, self._start + self._data_offset(info), info.compress_size
                )
            chunks = (
                part.at(at, WINDOW_BYTES) for at in range(0, info.compress_size, WINDOW_BYTES)
            )
            content = Streamed(info.compress_size, chunks)
            return Added(info.filename, content, info.compress_type, info.CRC, info.file_size)

        names = (name for name in self.records if not _TORCHS_RECORD.fullmatch(name))
        return [record(name, self.records[name]) for name in names if name != METADATA_RECORD]

    def extent(self, name: str) -> Extent:
        if name not in self._extents:
            info = self.records[name]
            if info.compress_type != zipfile.ZIP_STORED:
                raise UnsupportedStateError(
                    f"{self._file.place} has been compressed, so it cannot be read in parts. "
                    + _SAVE_AGAIN
                )
            with parsing(self._file.place):
                start = self._start + self._data_offset(info)
            # torch writes 0 where it was told not to compute a CRC.
            crc = info.CRC if info.CRC or not info.file_size else None
            with self._file.lock:
                if name not in self._extents:
                    self._extents[name] = self._file.extent(start, info.file_size, crc, name)
        return self._extents[name]


def open_zip(foreign: ForeignReader, file: File) -> Any:
    archive = Archive(file, 0, file.size, foreign.budget)
    if METADATA_RECORD in archive.records:
        with parsing(file.place):
            metadata = archive.read_json(METADATA_RECORD)
        foreign.metadata = metadata if isinstance(metadata, dict) else {"metadata": metadata}
    for name in archive.records:  # People add such records with `zipfile`, under any name.
        if name.endswith(".json") and name != METADATA_RECORD:
            with parsing(file.place), contextlib.suppress(json.JSONDecodeError, UnicodeError):
                foreign.metadata.setdefault(name, archive.read_json(name))
    if foreign.files == [file]:
        foreign.top, foreign.added, foreign.converted = (
            archive.top,
            archive.added,
            archive.converted,
        )
    foreign.other_extents += [
        functools.partial(archive.extent, name)
        for name, info in archive.records.items()
        if not info.compress_type
    ]
    if file.size <= ZIP64_FROM and any(
        info.header_offset >= 1 << 31 and info.extra.startswith(b"\x01\x00")
        for info in archive.records.values()
    ):
        foreign.remarks.append(
            f"{file.place} is intact, but marks offsets below 4 GiB as ZIP64, as Python's zipfile "
            "does, and torch 2.5 cannot open such a file. `shardkeep export` rewrites it in a form "
            "that old and new releases open."
        )
    return archive.tree


def open_legacy(foreign: ForeignReader, file: File) -> Any:
    """Five pickles, then each storage after its length."""
    part = FilePart(file, 0, file.size)
    with parsing(file.place):
        reader = io.BufferedReader(part)
        next_pickle = functools.partial(Unpickler, reader, file.size, foreign.budget)
        try:
            *_, system = (next_pickle().load() for _ in range(3))
            unpickler = next_pickle()
            loaded, keys = unpickler.load(), next_pickle().load()
        except (EOFError, struct.error, IndexError):
            if reader.peek(1):
                raise
            raise file.truncated(file.size + 1) from None
        if not all(type(key) is str for key in keys) or len(set(keys)) != len(keys):
            raise ValueError("its list of storages is not as saved")
        if not system["little_endian"] or not unpickler.storages.keys() >= set(keys):
            raise UnsupportedStateError(
                f"{file.place} is big-endian, or holds tensors of 4 bits or fewer. {_SAVE_AGAIN}"
            )
        extents, offset = {}, reader.tell()
        for key in keys:
            extents[key] = file.extent(offset + 8, unpickler.storages[key].nbytes)
            offset = extents[key].stop
        extents = {key: extents[key] for key in unpickler.storages}
        tree, foreign.converted = _tree(loaded, lambda it: extents[it.key], foreign.budget)
        foreign.converted += unpickler.left_out
        return tree
