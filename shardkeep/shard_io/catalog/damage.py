"""The mark with which whoever finds damage in a checkpoint tells all others.

Neither function raises: a reader may have no right to write, and its own outcome matters more.
"""

from __future__ import annotations

import contextlib

from shardkeep.errors import CheckpointError
from shardkeep.shard_io import catalog
from shardkeep.shard_io.catalog import marks
from shardkeep.shard_io.storage.base import StoragePath


def mark(folder: StoragePath) -> None:
    with contextlib.suppress(CheckpointError):
        if catalog.read_commit(folder).committed and not catalog.is_on_node(folder):
            (folder / marks.DAMAGED).write(b"")
            if not catalog.read_commit(folder).committed:  # Retention has deleted it meanwhile.
                marks.withdraw(folder, marks.DAMAGED)


def clear(folder: StoragePath) -> None:
    """The checkpoint has been read in full, so it has been repaired if it has the mark."""
    with contextlib.suppress(CheckpointError):
        if marks.has(folder, marks.DAMAGED):
            (folder / marks.DAMAGED).remove()
