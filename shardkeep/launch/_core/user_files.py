"""Carries the files that a callback or a subclass has written into `checkpoint-N` over to ours.

Our folder is filled under another name, and takes that name last. Retention later deletes it with
all that it holds. So only files that have changed since the job opened are moved into it. Older
ones may be anybody's.
"""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path

from shardkeep.errors import log, some
from shardkeep.shard_io.catalog import Attempt, trainer_folders
from shardkeep.shard_io.storage.paths import locate

_DISPLACED = "_displaced"
_WEIGHTS = re.compile(r"(adapter_|pytorch_)?model(-.*-of-\d+)?\.(safetensors|bin)(\.index\.json)?")


def move_into(unfinished: Path, attempt: Attempt, folders: Sequence[Path]) -> None:
    """Move the job's files from `folders`. Those whose names we use go to `_displaced/`."""
    ours = set(os.listdir(unfinished))
    has_weights = any(map(_WEIGHTS.fullmatch, ours))
    for folder in folders:
        if folder.is_symlink() or not folder.is_dir():
            continue
        reserved = set(ours)
        if has_weights:  # Loaders could prefer other weights, under another name.
            reserved.update(filter(_WEIGHTS.fullmatch, os.listdir(folder)))
        if marker := trainer_folders.read_marker(locate(folder)):
            reserved.add(str(marker.attempt))
        conflicts = []
        for name in _changed_since(folder, attempt.job.opened):
            if name.parts[0] not in reserved:
                os.renames(folder / name, unfinished / name)
            elif not marker:  # With one, these are our own files, of an earlier save.
                os.renames(folder / name, unfinished / _DISPLACED / name)
                conflicts.append(name)
        if conflicts:
            message = "%s has its own %s, so yours are in %s/ there. Give them other names."
            log.warning(message, folder, some(conflicts), _DISPLACED)


def _changed_since(folder: Path, time: float) -> list[Path]:
    """The relative paths of such files, links and empty directories."""
    found = []
    for path in sorted(folder.rglob("*")):
        status = path.lstat()
        is_leaf = path.is_symlink() or not path.is_dir() or not os.listdir(path)
        # A copy or a move may keep the original's `st_mtime`.
        if is_leaf and max(status.st_mtime, status.st_ctime) >= time:
            found.append(path.relative_to(folder))
    return found
