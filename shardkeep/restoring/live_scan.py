"""Finds the non-finite tensors of a restored state, where the checkpoint's record cannot tell."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from shardkeep.common import signals, tensor_bytes
from shardkeep.common.schema import path_of
from shardkeep.coordinator.divergence import Watchlist
from shardkeep.state.capture import capture
from shardkeep.state.snapshot import describe, snapshot_of

_PIECE_BYTES = 4 << 20


def non_finite_paths(state: Any, world_size: int) -> list[str]:
    """Collective, since a `state_dict` may be. It looks only at this rank's shards."""
    snapshot = snapshot_of(capture(state, world_size, restoring=True))
    entries, paths = describe(snapshot.structure).entries, []
    for index, check in Watchlist(entries).checks.items():
        shard = snapshot.table.local_shard(snapshot.structure.rows[index][3])
        if any(check.fails(piece) for part in shard.parts(None) for piece in _pieces(part)):
            paths.append(path_of(entries, index))
    return paths


def _pieces(tensor: torch.Tensor) -> Iterator[NDArray[np.uint8]]:
    """Copies of a tensor's bytes in host memory, a few MiB at a time."""
    if tensor.numel() and not tensor.is_meta:
        for piece in tensor_bytes.as_bytes(tensor.detach()).split(_PIECE_BYTES):
            signals.deliver()
            yield np.frombuffer(tensor_bytes.to_bytes(piece), np.uint8)
