"""Finds the non-finite tensors of a restored state, where the checkpoint's record cannot tell."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from shardkeep.common import boxes, signals, tensor_bytes
from shardkeep.common.schema import Commit, ReadItem, path_of, ranks_in
from shardkeep.coordinator.watchlist import Watchlist
from shardkeep.errors import CorruptCheckpointError
from shardkeep.restoring.sources import CheckpointSource
from shardkeep.shard_io import catalog
from shardkeep.shard_io.catalog import history
from shardkeep.shard_io.storage.base import StoragePath
from shardkeep.state.capture import capture
from shardkeep.state.snapshot import describe, snapshot_of

_PIECE_BYTES = 4 << 20


def non_finite_paths(state: Any, world_size: int) -> list[str]:
    """Collective, since a `state_dict` may be. It looks only at this rank's shards."""
    snapshot = snapshot_of(capture(state, world_size, restoring=True))
    entries, failed = describe(snapshot.structure).entries, {}
    watchlist = Watchlist(entries)
    for index, check in watchlist.checks.items():
        number = snapshot.structure.rows[index][3]
        parts = snapshot.table.local_shard(number).parts(None)
        if any(check.fails(piece) for part in parts for piece in _pieces(part)):
            failed[index] = snapshot.table.addresses[number]
    return [path_of(entries, index) for index in sorted(watchlist.counting(failed))]


def finite_earlier(root: StoragePath, resumed: Commit, paths: Collection[str]) -> int | None:
    """The step of the lineage's oldest checkpoint, if one of these tensors is finite there.

    That tells a run which has diverged unscanned from tensors that are non-finite by design.
    """
    lineage = [it for it in history.fallbacks(root, catalog.commits(root)) if it.commit]
    oldest = lineage[-1].commit if lineage else None
    if oldest is None or oldest.run != resumed.run or oldest.step >= resumed.step:
        return None
    with (
        contextlib.suppress(CorruptCheckpointError),
        contextlib.closing(CheckpointSource(lineage[-1].location, oldest)) as source,
    ):
        entries = source.manifest.entries
        checks = Watchlist(entries).checks
        named = (it for it in checks if path_of(entries, it) in paths)
        for index in sorted(named, key=lambda it: math.prod(entries[it].detail)):
            entry = entries[index]
            stored = torch.zeros(
                entry.detail, dtype=tensor_bytes.dtype_of(entry.type), device="cpu"
            )
            handle = source.handle(index, next(ranks_in(entry.holders)))
            source.fill([ReadItem(handle, boxes.whole(entry.detail), stored)])
            if not any(map(checks[index].fails, _pieces(stored))):
                return oldest.step
    return None


def _pieces(tensor: torch.Tensor) -> Iterator[NDArray[np.uint8]]:
    """Copies of a tensor's bytes in host memory, a few MiB at a time."""
    if tensor.numel() and not tensor.is_meta:
        for piece in tensor_bytes.as_bytes(tensor.detach()).split(_PIECE_BYTES):
            signals.deliver()
            yield np.frombuffer(tensor_bytes.to_bytes(piece), np.uint8)
