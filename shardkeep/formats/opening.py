"""Opens another tool's checkpoint. `_read_folder` is where the kinds of folder are told apart."""

from __future__ import annotations

from shardkeep.errors import CorruptCheckpointError, UsageError, some
from shardkeep.formats import any_file, hub_layout
from shardkeep.formats.contents import Contents
from shardkeep.formats.dcp import reader as dcp_reader
from shardkeep.formats.files import FileSet
from shardkeep.formats.folders import by_rank, deepspeed, trainer
from shardkeep.formats.folders.folder import Folder
from shardkeep.formats.foreign_source import ForeignSource
from shardkeep.shard_io.read.ranges import RangeReader
from shardkeep.shard_io.storage.base import StoragePath


def open_foreign(location: StoragePath, ranges: RangeReader | None = None) -> ForeignSource | None:
    """Open another tool's checkpoint. None if nothing is there, or a folder with no checkpoint."""
    try:
        is_folder = location.stat().is_folder
    except FileNotFoundError:
        return None
    files = FileSet(location, ranges)
    try:
        if not is_folder:
            return ForeignSource(files, _read_lone_file(files, location))
        if contents := _read_folder(Folder(files, location)):
            return ForeignSource(files, contents)
    except BaseException:
        files.close()
        raise
    files.close()
    return None


def _read_folder(folder: Folder) -> Contents | None:
    """The first kind that fits wins. A Trainer's folder contains several of the later kinds."""
    trainer.require_not_ours(folder)
    if dcp_reader.METADATA in folder.names:
        return dcp_reader.read(folder.files, folder.location, folder.names)
    if trainer.recognizes(folder):
        return trainer.read(folder)
    if name := next((it for it in hub_layout.MODEL_FILES if it in folder.names), None):
        return any_file.read(folder.files, folder.location / name)
    if tag := deepspeed.tag_folder(folder):
        return deepspeed.read(tag)
    if any(name.endswith(".distcp") for name in folder.names):
        raise CorruptCheckpointError(
            f"{folder} holds DCP's data files but no {dcp_reader.METADATA}: the save did not "
            "finish, or a copy left out hidden files."
        )
    for suffix in (hub_layout.INDEX_SUFFIX, hub_layout.SUFFIX):
        found = [name for name in folder.names if name.endswith(suffix)]
        if len(found) == 1 and "-of-" not in found[0]:
            return any_file.read(folder.files, folder.location / found[0])
        if found:
            raise UsageError(f"{folder} holds {some(found)}, and no one index. Name one file.")
    return by_rank.read(folder) if by_rank.recognizes(folder) else None


def _read_lone_file(files: FileSet, location: StoragePath) -> Contents:
    contents = any_file.read(files, location)
    deepspeed.require_whole(contents.tree, location)
    by_rank.require_whole(contents, location)
    return contents
