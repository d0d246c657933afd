"""Tells an attempt that never committed from one whose commit record may be lost or hidden."""

from __future__ import annotations

from shardkeep.common import records
from shardkeep.errors import CorruptCheckpointError
from shardkeep.shard_io.catalog import marks
from shardkeep.shard_io.catalog.names import MANIFEST, rank_of, shard_name
from shardkeep.shard_io.storage.base import TEMP_NAME, StoragePath

GRACE_SECONDS = 3600.0
"""How long a job leaves such an attempt alone, after it has first seen and reported it."""


def may_have_committed(folder: StoragePath) -> bool:
    """Whether an attempt in which no record was found has all else that a checkpoint has.

    On a disk the record's temporary file is made before the manifest, and is there until the
    commit. So a save that is running, or was killed, is never taken for one.
    """
    names = folder.list()
    is_unfinished = any(TEMP_NAME.fullmatch(name) for name in names)
    if MANIFEST not in names or is_unfinished or marks.has_deletion_marker(names):
        return False
    file_counts: dict[int | None, int] = {}
    for rank in map(rank_of, names):
        file_counts[rank] = file_counts.get(rank, 0) + 1
    try:
        manifest = (folder / MANIFEST).read(records.MAX_RECORD_BYTES)
        ranks = range(records.world_size_in(manifest, folder.url))
        if not all(rank in file_counts for rank in ranks):
            return False
        # On a store each chunk is a file, and a rank is done once it has added its index.
        last_files = (folder / shard_name(rank, file_counts[rank] - 1) for rank in ranks)
        return folder.is_on_disk or all(records.begins_index(it.read(16)) for it in last_files)
    except (FileNotFoundError, CorruptCheckpointError):
        return False


def report(folder: StoragePath) -> str:
    return (
        f"{folder} has all its shards but no commit record. Its job may have stopped just before "
        "the commit, or be about to make it; or the record is lost, or hidden by a cached listing. "
        "If the record turns up, `step=` resumes it. Otherwise `shardkeep clean` removes it."
    )
