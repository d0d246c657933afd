"""File operations for a framework that overwrites its checkpoints: files or DCP directories."""

from __future__ import annotations

import contextlib
import os
from typing import Any

from fsspec import AbstractFileSystem

from shardkeep.errors import CheckpointError
from shardkeep.offline.exporting import export
from shardkeep.shard_io import catalog
from shardkeep.shard_io.storage.paths import PathLike, locate

_DCP_RECORDS = (".metadata", "meta.pt")
_MAX_NAME_BYTES = 240


def remove_dcp(folder: PathLike, storage_options: Any = None) -> None:
    """Remove the files of a DCP checkpoint. The metadata goes first, so no remainder opens."""
    location = locate(folder, storage_options)
    names = location.list()
    if data := [name for name in names if name.endswith(".distcp")]:
        for name in (*(name for name in _DCP_RECORDS if name in names), *data):
            (location / name).remove()


def remove_if_uncommitted(root: PathLike, storage_options: Any = None) -> None:
    """Remove a root whose first save failed, as far as the storage allows."""
    location = locate(root, storage_options)
    with contextlib.suppress(CheckpointError, FileNotFoundError):
        if not catalog.commits(location):
            catalog.delete_root(location)


def temp_path_for(path: str, storage_options: Any = None) -> str | None:
    """Return a hidden sibling of `path` for an unfinished folder, or None if there can be none."""
    folder, name = os.path.split(path.rstrip("/"))
    if not locate(path, storage_options).is_on_disk or len(os.fsencode(name)) > _MAX_NAME_BYTES:
        return None
    return os.path.join(folder, f".{name}.first")


def publish(temp_path: str, path: str) -> bool:
    """Rename a folder durably. Return False if the mount cannot, or if `path` is taken."""
    source, location = locate(temp_path), locate(path)

    def rename() -> bool:
        try:
            os.rename(source.path, location.path)
        except OSError:
            return False
        return True

    if renamed := location.call("write", rename):
        location.sync_parents()
    return renamed


def forget_listings(path: PathLike, storage_options: Any = None) -> None:
    """Clear fsspec's listing cache, which the framework reads and Shardkeep's writes bypass."""
    if isinstance(fs := getattr(locate(path, storage_options), "fs", None), AbstractFileSystem):
        fs.invalidate_cache()


def export_over(source: str, path: str, filesystem: Any, storage_options: Any) -> None:
    """Like `export`, but replace a link at `path` itself. `filesystem` is only for `source`."""
    location = locate(path, storage_options)
    target = location.parent / f".{location.name}.new" if location.is_link() else location
    url = f"file://{target.path}" if target.is_on_disk else target.url
    export(source, url, overwrite=True, filesystem=filesystem, storage_options=storage_options)
    if target is not location:
        os.replace(target.path, location.path)


def remove_root(root: PathLike, filesystem: Any = None, storage_options: Any = None) -> None:
    catalog.delete_root(locate(root, storage_options, filesystem))
