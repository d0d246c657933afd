"""Opens what `torch.save` wrote: the zip format, and the legacy one from before torch 1.6."""

from __future__ import annotations

import contextlib
import functools
import io
import json
import struct
import zipfile
from collections.abc import Callable
from typing import Any

from shardkeep import boxes
from shardkeep.errors import CorruptCheckpointError, UnsupportedStateError
from shardkeep.schema import ITEM_SIZES, Stored
from shardkeep.shard_io.formats import pickles
from shardkeep.shard_io.formats.foreign import (
    COPY_AGAIN,
    Extent,
    File,
    FilePart,
    ForeignReader,
    Located,
    StoredBox,
    parsing,
)
from shardkeep.shard_io.formats.pickles import Storage, View
from shardkeep.shard_io.formats.torch_file import METADATA_RECORD
from shardkeep.shard_io.formats.zip_layout import LOCAL_HEADER, LOCAL_MAGIC, ZIP64_FROM

LEGACY_MAGIC = bytes.fromhex("8a0a6cfc9c46f9206aa85019")
_SAVE_AGAIN = "Open it with torch.load and save it again."


def _tree(loaded: Any, extent_of: Callable[[Storage], Extent]) -> Any:
    def stored(view: View) -> Stored:
        def find() -> Located:
            skip = view.first * ITEM_SIZES[view.dtype]
            return Located(extent_of(view.storage), skip, view.strides)

        return Stored(
            view.dtype, view.shape, [StoredBox(boxes.whole(view.shape), view.dtype, find)]
        )

    return pickles.finished(loaded, functools.cache(stored))


class Archive:
    """A torch zip that takes up `size` bytes of a file from `start`."""

    def __init__(self, file: File, start: int, size: int) -> None:
        self._file, self._start, self._size = file, start, size
        self._part = FilePart(file, start, size)
        self._extents: dict[str, Extent] = {}
        with parsing(file.place):
            if not self._has_directory():
                raise CorruptCheckpointError(
                    f"{file.place} is truncated: it begins as a torch file but lacks the zip "
                    f"directory at the end, so its write or upload did not finish. {COPY_AGAIN}"
                )
            self._zip = zipfile.ZipFile(self._part)
            infos = [info for info in self._zip.infolist() if not info.is_dir()]
            top = infos[0].filename.partition("/")[0] + "/"
            self.records = {info.filename.removeprefix(top): info for info in infos}
            if "data.pkl" not in self.records:
                raise ValueError("it is a zip archive without data.pkl, or not a torch file")
            if "byteorder" in self.records and self.read("byteorder") != b"little":
                raise UnsupportedStateError(f"{file.place} is big-endian. {_SAVE_AGAIN}")
            unpickler = pickles.Unpickler(io.BytesIO(self.read("data.pkl")))
            self.tree = _tree(unpickler.load(), lambda storage: self.extent(f"data/{storage.key}"))
            for storage in unpickler.storages.values():
                if self.records[f"data/{storage.key}"].file_size < storage.nbytes:
                    raise ValueError(f"data/{storage.key} is shorter than its tensor")
        self._part.drop()

    def _has_directory(self) -> bool:
        ends = (self._part.at(max(0, self._size - n), n) for n in (22, 22 + 0xFFFF))
        return any(b"PK\x05\x06" in end[:-18] for end in ends)  # A comment may follow it.

    def read(self, name: str) -> bytes:
        info = self.records[name]
        if info.CRC or info.compress_type:
            return self._zip.read(info)
        return self._part.at(self._data_offset(info), info.file_size)

    def _data_offset(self, info: zipfile.ZipInfo) -> int:
        magic, *_, name, extra = LOCAL_HEADER.unpack(
            self._part.at(info.header_offset, LOCAL_HEADER.size)
        )
        offset: int = info.header_offset + LOCAL_HEADER.size + name + extra
        if magic != LOCAL_MAGIC or offset + info.compress_size > self._size:
            raise ValueError(f"the header of {info.filename} is not as saved")
        return offset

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
    archive = Archive(file, 0, file.size)
    if METADATA_RECORD in archive.records:
        with parsing(file.place):
            metadata = json.loads(archive.read(METADATA_RECORD))
        foreign.metadata = metadata if isinstance(metadata, dict) else {"metadata": metadata}
    for name in archive.records:  # People add such records with `zipfile`, under any name.
        if name.endswith(".json") and name != METADATA_RECORD:
            with parsing(file.place), contextlib.suppress(json.JSONDecodeError, UnicodeError):
                foreign.metadata.setdefault(name, json.loads(archive.read(name)))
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
        try:
            *_, system = (pickles.Unpickler(reader).load() for _ in range(3))
            unpickler = pickles.Unpickler(reader)
            loaded, keys = unpickler.load(), pickles.Unpickler(reader).load()
        except (EOFError, struct.error, IndexError):
            if reader.peek(1):
                raise
            raise file.truncated(file.size + 1) from None
        if not system["little_endian"] or not unpickler.storages.keys() >= set(keys):
            raise UnsupportedStateError(
                f"{file.place} is big-endian, or holds quantized tensors. {_SAVE_AGAIN}"
            )
        extents, offset = {}, reader.tell()
        for key in keys:
            extents[key] = file.extent(offset + 8, unpickler.storages[key].nbytes)
            offset = extents[key].stop
        extents = {key: extents[key] for key in unpickler.storages}
        return _tree(loaded, lambda storage: extents[storage.key])
