"""On a disk with no room for the next save, deletes the checkpoints that no resume would take."""

from __future__ import annotations

import contextlib
import shutil

from shardkeep.common.background import warn_or_log
from shardkeep.common.schema import ABANDONED, DAMAGED, DIVERGED, Commit
from shardkeep.coordinator.lineage import Lineage
from shardkeep.errors import CorruptCheckpointError
from shardkeep.shard_io import catalog
from shardkeep.shard_io.catalog import Attempt, ancestry, damage, history
from shardkeep.shard_io.read.shard_reader import ShardReader
from shardkeep.shard_io.storage.base import StoragePath


def lacks_room(root: StoragePath, nbytes: int) -> bool:
    """A quota does not show here. It shows only when a save fails."""
    if not root.is_on_disk:
        return False
    return root.call("look up", lambda: shutil.disk_usage(root.path).free) < nbytes


def delete_unusable(
    root: StoragePath, lineage: Lineage, usable: Attempt, nbytes: int, *, check_finite: bool
) -> None:
    """Free `nbytes`, if the job's run has that much in damaged, diverged or abandoned checkpoints.

    `usable` is a checkpoint of the lineage that has been read. An abandoned one is intact, so it
    goes last, and only if it is older than that one and the root has recorded its abandonment.
    """
    found = catalog.scan(root)
    marks = history.marks_by_name(root, found)
    left_behind = ancestry.within(lineage.abandoned_ranges, catalog.attempts(root))
    expendable = []
    for listed in found:
        attempt, commit = catalog.parse_attempt(name := listed.location.name), listed.commit
        if not (attempt and commit and commit.run == lineage.run and commit.name == name):
            continue
        is_diverged = check_finite and DIVERGED in marks[name]
        if is_diverged or (DAMAGED in marks[name] and _is_still_damaged(listed.location, commit)):
            expendable.append((False, attempt, commit, DIVERGED if is_diverged else DAMAGED))
        elif ABANDONED in marks[name] and attempt in left_behind and attempt < usable:
            expendable.append((True, attempt, commit, ABANDONED))
    for _, attempt, commit, why in sorted(expendable):
        if nbytes > 0 and catalog.delete(root / str(attempt), committed=True):
            nbytes -= catalog.describe(root, commit).nbytes
            warn_or_log(f"{root} has no room for a save, so {attempt}, which is {why}, is deleted.")


def _is_still_damaged(folder: StoragePath, commit: Commit) -> bool:
    """The mark may be that of a file which was absent only for a while."""
    try:
        with contextlib.closing(ShardReader(folder, commit)) as reader:
            reader.verify(None)
    except CorruptCheckpointError:
        return True
    damage.clear(folder)
    return False
