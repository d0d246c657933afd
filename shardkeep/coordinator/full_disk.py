"""On a disk with no room for the next save, deletes the checkpoints that no resume would take."""

from __future__ import annotations

import shutil

from shardkeep.common.background import warn_or_log
from shardkeep.common.schema import ABANDONED, DAMAGED, DIVERGED
from shardkeep.shard_io import catalog
from shardkeep.shard_io.catalog import Attempt, history
from shardkeep.shard_io.storage.base import StoragePath


def lacks_room(root: StoragePath, nbytes: int) -> bool:
    """A quota does not show here. It shows only when a save fails."""
    if not root.is_on_disk:
        return False
    return root.call("look up", lambda: shutil.disk_usage(root.path).free) < nbytes


def delete_unusable(
    root: StoragePath, usable: Attempt, run: str, nbytes: int, *, unusable: set[str]
) -> None:
    """Free `nbytes`, if the run has that much in checkpoints with one of the `unusable` marks.

    `usable` is a checkpoint of the job's lineage that has been read. An abandoned checkpoint is
    intact, so it goes last, and only if it is older than that one.
    """
    found = catalog.scan(root)
    marks = history.marks_by_name(root, found)
    expendable = []
    for listed in found:
        attempt, commit = catalog.parse_attempt(name := listed.location.name), listed.commit
        if not (attempt and commit and commit.run == run and commit.name == name):
            continue
        is_bad = bool(marks[name] & unusable & {DAMAGED, DIVERGED})
        if attempt != usable and (is_bad or (ABANDONED in marks[name] and attempt < usable)):
            expendable.append((not is_bad, attempt, catalog.describe(listed.location, commit)))
    for _, attempt, checkpoint in sorted(expendable):
        if nbytes > 0 and catalog.delete(root / str(attempt), committed=True):
            nbytes -= checkpoint.nbytes
            why = " and ".join(sorted(marks[str(attempt)]))
            warn_or_log(f"{root} has no room for a save, so {attempt}, which is {why}, is deleted.")
