"""Looks for NaNs in a stored checkpoint that was not scanned when it was saved."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Collection

from shardkeep.common import boxes
from shardkeep.common.lazy import tensor_bytes, torch
from shardkeep.common.schema import Commit, ReadItem, path_of, ranks_in
from shardkeep.coordinator.watchlist import Watchlist, fails
from shardkeep.errors import CorruptCheckpointError
from shardkeep.shard_io.read.shard_reader import ShardReader
from shardkeep.shard_io.storage.base import StoragePath


def has_finite(folder: StoragePath, commit: Commit, paths: Collection[str]) -> bool:
    """Whether one of these tensors is finite there, and so is not non-finite by design.

    The smallest are read first, so a run that has diverged costs one small read.
    """
    with (
        contextlib.suppress(CorruptCheckpointError),
        contextlib.closing(ShardReader(folder, commit)) as reader,
    ):
        entries = reader.manifest.entries
        checks = Watchlist(entries).checks
        named = (index for index in checks if path_of(entries, index) in paths)
        for index in sorted(named, key=lambda it: math.prod(entries[it].detail)):
            entry = entries[index]
            tensor = torch.zeros(
                entry.detail, dtype=tensor_bytes.dtype_of(entry.type), device="cpu"
            )
            handle = index, next(ranks_in(entry.holders))
            reader.fill([ReadItem(handle, boxes.whole(entry.detail), tensor)], ())
            if not fails(checks[index], tensor):
                return True
    return False
