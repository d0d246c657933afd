"""For a framework that saves over its own checkpoints, which may be files or DCP's directories."""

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
_LONGEST_NAME = 240


def remove_dcp(folder: PathLike, storage_options: Any = None) -> None:
    """Remove the files of a DCP checkpoint. Its record goes first, so the rest never opens."""
    place = locate(folder, storage_options)
    names = place.list()
    if data := [name for name in names if name.endswith(".distcp")]:
        for name in (*(name for name in _DCP_RECORDS if name in names), *data):
            (place / name).remove()


def remove_if_uncommitted(root: PathLike, storage_options: Any = None) -> None:
    """After a first save has failed, leave nothing under its name, if the storage allows."""
    place = locate(root, storage_options)
    with contextlib.suppress(CheckpointError, FileNotFoundError):
        if not catalog.candidates(place, None):
            catalog.delete_root(place)


def temp_path_for(path: str, storage_options: Any = None) -> str | None:
    """A hidden name beside a path on a disk, for a folder that is not yet whole."""
    folder, name = os.path.split(path.rstrip("/"))
    if not locate(path, storage_options).is_local or len(os.fsencode(name)) > _LONGEST_NAME:
        return None
    return os.path.join(folder, f".{name}.first")


def publish(draft: str, path: str) -> bool:
    """Give a folder its name, durably. False if the mount cannot, or the name has been taken."""
    source, place = locate(draft), locate(path)

    def rename() -> bool:
        try:
            os.rename(source.path, place.path)
        except OSError:
            return False
        return True

    if renamed := place.call("write", rename):
        place.secure()
    return renamed


def forget_listings(path: PathLike, storage_options: Any = None) -> None:
    """A framework asks fsspec what exists, whose cache does not hear of what Shardkeep changes."""
    if isinstance(fs := getattr(locate(path, storage_options), "fs", None), AbstractFileSystem):
        fs.invalidate_cache()


def export_over(source: str, path: str, filesystem: Any, storage_options: Any) -> None:
    """`export`, but a link at `path` is itself replaced. `filesystem` is the source's alone."""
    place = locate(path, storage_options)
    target = place.parent / f".{place.name}.new" if place.is_link() else place
    url = f"file://{target.path}" if target.is_local else target.url
    export(source, url, filesystem=filesystem, storage_options=storage_options)
    if target is not place:
        os.replace(target.path, place.path)


def remove_root(root: PathLike, filesystem: Any = None, storage_options: Any = None) -> None:
    catalog.delete_root(locate(root, storage_options, filesystem))
