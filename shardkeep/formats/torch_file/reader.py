"""Reads what `torch.save` wrote: the zip format, and the legacy one from before torch 1.6."""

from __future__ import annotations

import contextlib
import functools
import io
import json
import struct
from collections.abc import Callable, Iterable
from typing import Any

from zlib_ng import zlib_ng

from shardkeep.common import boxes
from shardkeep.common.placeholders import StoredTensor
from shardkeep.common.schema import ITEM_SIZES
from shardkeep.errors import CorruptCheckpointError, UnsupportedStateError
from shardkeep.formats import limits
from shardkeep.formats.contents import Contents, ZipExtras
from shardkeep.formats.files import Extent, File, FilePart, Location, StoredBox, parsing
from shardkeep.formats.limits import Budget
from shardkeep.formats.torch_file.archive import METADATA_RECORD, SAVE_AGAIN, Archive
from shardkeep.formats.torch_file.zip_layout import LOCAL_MAGIC
from shardkeep.formats.unpickling import costs
from shardkeep.formats.unpickling.allow_list import Storage, View
from shardkeep.formats.unpickling.objects import Converter
from shardkeep.formats.unpickling.unpickler import Unpickler
from shardkeep.shard_io.read.ranges import WINDOW_BYTES

LEGACY_MAGIC = bytes.fromhex("8a0a6cfc9c46f9206aa85019")
_LEGACY_MAGIC_AS_TEXT = b"L119547037146038801333356L"
"""The same number in pickle's protocol 1."""


def recognizes(head: bytes) -> bool:
    """Whether these are the first bytes of a torch file, in either format."""
    is_legacy = head.startswith(b"\x80") and LEGACY_MAGIC in head
    return is_legacy or head.startswith((LOCAL_MAGIC, _LEGACY_MAGIC_AS_TEXT))


def read(file: File, head: bytes, budget: Budget) -> Contents:
    """`head` is the beginning of the file, which `recognizes` has accepted."""
    with parsing(file.location):
        is_zip = head.startswith(LOCAL_MAGIC)
        contents = _read_zip(file, budget) if is_zip else _read_legacy(file, budget)
        costs.charge_tree(contents.tree, budget)
    return contents


def read_embedded(extent: Extent, budget: Budget, *, is_located_now: bool = False) -> Any:
    """The data of a torch zip that lies inside another file, as each item of DCP does.

    The caller must pass it to `costs.charge_tree` before anything walks it. With `is_located_now`
    the data keeps the bytes that have been read, so that locating a tensor takes no request.
    """
    with parsing(extent.file.location):
        archive = Archive(extent.file, extent.start, extent.stop - extent.start, budget)
        tree, _ = _unpickle_zip(archive, budget)
    if not is_located_now:
        archive.clear_cache()
    return tree


def _read_zip(file: File, budget: Budget) -> Contents:
    archive = Archive(file, 0, file.size, budget)
    tree, simplified = _unpickle_zip(archive, budget)
    archive.clear_cache()
    warnings = []
    if archive.uses_zip64_early():
        warnings.append(
            f"{file.location} is intact, but marks offsets below 4 GiB as ZIP64, as Python's "
            "zipfile does, and torch 2.5 cannot open such a file. `shardkeep export` rewrites it "
            "in a form that old and new releases open."
        )
    return Contents(
        format="torch",
        tree=tree,
        metadata=_metadata(archive),
        other_extents=[
            functools.partial(archive.extent, name)
            for name, info in archive.records.items()
            if not info.compress_type
        ],
        verify_warnings=warnings,
        simplified=simplified,
        zip_extras=ZipExtras(archive.folder, archive.added_records),
    )


def _unpickle_zip(archive: Archive, budget: Budget) -> tuple[Any, list[str]]:
    """The archive's data, and the names of the objects that were simplified to get it."""
    data, info = archive.read("data.pkl"), archive.records["data.pkl"]
    if info.compress_type:
        budget.earn(instructions=info.compress_size)
    unpickler = Unpickler(io.BytesIO(data), len(data), budget, compressed=bool(info.compress_type))
    converter = Converter(_Storages(archive.extent, archive.header, budget), budget)
    tree = converter.convert(unpickler.load())
    for storage in unpickler.storages.values():
        if archive.records[_name(storage.key)].file_size < storage.nbytes:
            raise ValueError(f"data/{storage.key} is shorter than its tensor")
    return tree, [*converter.simplified, *unpickler.simplified]


def _metadata(archive: Archive) -> dict[str, Any]:
    """Our own metadata record, and under its name any other JSON that was added to the zip."""
    metadata = archive.read_json(METADATA_RECORD) if METADATA_RECORD in archive.records else {}
    if not isinstance(metadata, dict):
        metadata = {"metadata": metadata}
    for name in archive.records:
        if name.endswith(".json") and name != METADATA_RECORD:
            with contextlib.suppress(json.JSONDecodeError, UnicodeError):
                metadata.setdefault(name, archive.read_json(name))
    return metadata


def _read_legacy(file: File, budget: Budget) -> Contents:
    """The file has five pickles, and then each storage after its length in eight bytes."""
    stream = io.BufferedReader(FilePart(file, 0, file.size))
    next_pickle = functools.partial(Unpickler, stream, file.size, budget)
    try:
        _magic, _protocol, system = (next_pickle().load() for _ in range(3))
        unpickler = next_pickle()
        unpickled = unpickler.load()
        keys = next_pickle().load()
    except (EOFError, struct.error, IndexError):
        if stream.peek(1):
            raise
        raise file.truncated(file.size + 1) from None
    if not all(type(key) is str for key in keys) or len(set(keys)) != len(keys):
        raise ValueError("its list of storages is not as saved")
    if not system["little_endian"] or not unpickler.storages.keys() >= set(keys):
        raise UnsupportedStateError(
            f"{file.location} is big-endian, or holds tensors of 4 bits or fewer. {SAVE_AGAIN}"
        )
    extents, offset = {}, stream.tell()
    for key in keys:
        extents[_name(key)] = extent = file.extent(offset + 8, unpickler.storages[key].nbytes)
        offset = extent.stop
    if set(keys) != unpickler.storages.keys():
        raise ValueError("it lacks the storage of a tensor")
    converter = Converter(_Storages(extents.__getitem__, lambda _: (), budget), budget)
    tree = converter.convert(unpickled)
    return Contents("legacy torch", tree, simplified=[*converter.simplified, *unpickler.simplified])


class _Storages:
    """Connects the tensors of one pickle to their storages in the file."""

    def __init__(
        self,
        extent_of: Callable[[str], Extent],
        header_of: Callable[[str], Iterable[tuple[File, int, int]]],
        budget: Budget,
    ) -> None:
        """Both functions take the name that a storage's record has in a zip."""
        self._extent_of, self._header_of = extent_of, header_of
        self._budget = budget
        self._tensors: dict[tuple[str, str], StoredTensor] = {}

    def tensor(self, view: View) -> StoredTensor:
        """Equal views give the same object, and so are tied."""
        # The numbers go in as text, because a file could choose tuples of ints with equal hashes.
        key = view.storage.key, f"{view.dtype} {view.offset} {view.shape} {view.strides}"
        if key not in self._tensors:
            if extra_reads := _extra_reads(view):
                self._budget.spend(limits.READS, extra_reads)
            locate = functools.partial(_locate, self._extent_of, view)
            header = functools.partial(self._header_of, _name(view.storage.key))
            box = StoredBox(boxes.whole(view.shape), view.dtype, locate, header)
            order = boxes.order_of(view.shape, view.strides)
            self._tensors[key] = StoredTensor(view.dtype, view.shape, [box], order)
        return self._tensors[key]

    def read(self, storage: Storage) -> bytes:
        extent = self._extent_of(_name(storage.key))
        data = FilePart(extent.file, extent.start, storage.nbytes).read()
        if extent.crc is not None and zlib_ng.crc32(data) != extent.crc:
            raise CorruptCheckpointError(f"{extent.file.location} is damaged in {extent.name}.")
        return data


def _name(key: str) -> str:
    return f"data/{key}"


def _locate(extent_of: Callable[[str], Extent], view: View) -> Location:
    return Location(
        extent_of(_name(view.storage.key)), view.offset * ITEM_SIZES[view.dtype], view.strides
    )


def _extra_reads(view: View) -> int:
    """Estimate how many reads beyond the first `ranges.tensor_spans` makes for a strided view."""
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
