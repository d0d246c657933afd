"""Finds the non-finite tensors of a live state, after the resume of an unscanned checkpoint."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from shardkeep.common.schema import Commit, path_of
from shardkeep.coordinator import stored_scan
from shardkeep.coordinator.watchlist import Watchlist, fails
from shardkeep.errors import some
from shardkeep.shard_io import catalog
from shardkeep.shard_io.catalog import history
from shardkeep.shard_io.storage.base import StoragePath
from shardkeep.state.capture import capture
from shardkeep.state.snapshot import describe, snapshot_of


def non_finite_paths(state: Any, world_size: int) -> list[str]:
    """Collective, since a `state_dict` may be. It looks only at this rank's shards."""
    snapshot = snapshot_of(capture(state, world_size, restoring=True))
    entries, failed = describe(snapshot.structure).entries, {}
    watchlist = Watchlist(entries)
    for index, check in watchlist.checks.items():
        number = snapshot.structure.rows[index][3]
        if any(fails(check, part) for part in snapshot.table.local_shard(number).parts(None)):
            failed[index] = snapshot.table.addresses[number]
    return [path_of(entries, index) for index in sorted(watchlist.trained_among(failed))]


def warnings_if_diverged(root: StoragePath, resumed: Commit, paths: Collection[str]) -> list[str]:
    """A warning if the lineage's oldest checkpoint has one of these non-finite tensors finite."""
    lineage = [it for it in history.fallbacks(root, catalog.commits(root)) if it.commit]
    oldest = lineage[-1].commit if lineage else None
    if oldest is None or oldest.run != resumed.run or oldest.step >= resumed.step:
        return []
    if not stored_scan.has_finite(lineage[-1].location, oldest, paths):
        return []
    return [
        f"Step {resumed.step} was saved without a check, and has diverged: {some(sorted(paths))} "
        f"turned NaN or infinite after step {oldest.step}. Resume an earlier one with `step=`. "
        "Until then no save takes an earlier one's place."
    ]
