"""When the checkpoints in a framework's folder were saved, whether files or directories."""

from __future__ import annotations

import re

from shardkeep.shard_io import catalog
from shardkeep.shard_io.storage.base import StoragePath
from shardkeep.shard_io.storage.paths import locate


def saved_times(folder: str, pattern: str) -> dict[str, float | None]:
    """The storage's time for each name that matches, or None if it holds no checkpoint."""
    location = locate(folder)
    names = [name for name in location.list() if re.fullmatch(pattern, name)]
    return {name: _saved_time(location / name) for name in names}


def _saved_time(location: StoragePath) -> float | None:
    try:
        info = location.stat()
    except FileNotFoundError:  # A link that leads nowhere.
        return None
    if not info.is_folder:
        files = [info]
    elif commits := catalog.commits(location):
        files = [(commits[0].location / catalog.COMMIT).stat()]
    else:  # Another tool's directory has files at its top, and an unfinished one of ours has none.
        files = [it for it in location.list().values() if not it.is_folder]
    return max((it.modified or 0.0 for it in files), default=None)
