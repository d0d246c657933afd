"""A live state as a `Source`."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import datetime, timezone
from typing import Any

from shardkeep.common import boxes, devices
from shardkeep.common.schema import (
    TENSOR,
    BulkRead,
    Checkpoint,
    Encoded,
    Manifest,
    ProgressCallback,
    ReadItem,
    Source,
    path_of,
)
from shardkeep.errors import UsageError
from shardkeep.formats import handles
from shardkeep.state.capture import capture
from shardkeep.state.snapshot import describe, snapshot_of


class MemorySource(Source):
    """An unsharded live state, which `export` also takes. The handle of a tensor is the tensor."""

    format = "memory"

    def __init__(self, state: Any) -> None:
        if not isinstance(state, dict):
            raise UsageError(
                "Expected a path, or a state such as `model.state_dict()`, not "
                f"{type(state).__name__}."
            )
        snapshot = snapshot_of(capture(state, 1))
        entries = describe(snapshot.structure).entries
        self._values = snapshot.encoded
        self._tensors: dict[int, Any] = {}
        for index, (_, _, kind, number, _, _) in enumerate(snapshot.structure.rows):
            if kind != TENSOR:
                continue
            shard = snapshot.table.local_shard(number)
            if 0 not in shard.shape and shard.boxes != (boxes.whole(shard.shape),):
                raise UsageError(
                    f"{path_of(entries, index)} is sharded, and this process has only part of it. "
                    "Save a checkpoint on every rank, and export that."
                )
            self._tensors[index] = shard.views[0] if shard.views else None
        for index, first in snapshot.structure.ties:
            entries[index] = entries[index]._replace(tie=first)
        # Other threads will read the tensors, and they do not share the caller's device stream.
        devices.synchronize({it.device for it in snapshot.structure.distinct_metadata})
        self.manifest = Manifest(1, entries)
        self.checkpoint = Checkpoint(
            step=0,
            path="The state",
            metrics={},
            metadata={},
            world_size=1,
            nbytes=0,
            created=datetime.now(timezone.utc),
        )

    def values(self, leaves: Sequence[tuple[int, int]]) -> Sequence[bytes | Encoded]:
        return [self._values[entry] for entry, _ in leaves]

    def handle(self, entry: int, rank: int) -> Any:
        return self._tensors[entry]

    def fill(self, reads: Sequence[ReadItem], bulk: Sequence[BulkRead] = ()) -> None:
        handles.read_from_memory([*reads, *handles.unbatched(self, bulk)])

    def verify(self, progress: ProgressCallback | None) -> bool:
        return False

    def close(self) -> None:
        """Nothing is open."""
