"""The record that turns an attempt into a checkpoint, and the summary that the ranks get of it."""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timezone
from typing import Any, Literal, NamedTuple

from shardkeep.common import records, timings
from shardkeep.common.background import warn_or_log
from shardkeep.common.schema import DIVERGED, Checkpoint, Commit, Shard
from shardkeep.common.timings import PhaseTimer, RankStats
from shardkeep.coordinator.coordinator import Coordinator
from shardkeep.coordinator.divergence import Health
from shardkeep.coordinator.retention_policy import RetentionPolicy
from shardkeep.errors import CorruptCheckpointError, UsageError
from shardkeep.shard_io import catalog
from shardkeep.shard_io.catalog import Attempt
from shardkeep.shard_io.storage.base import StoragePath

_PHASES = ("pause", "wait", "walk", "copy", "write")
_LOCAL_TIER_PHASES = ("send", "flush")


@dataclass(frozen=True)
class Proposal:
    """What a save will commit. It is fixed in the pause, so that no later call can change it."""

    attempt: Attempt
    run: str
    parent: str | None
    manifest: bytes
    metrics: dict[str, Any]
    metadata: dict[str, Any]
    policy: RetentionPolicy | None = None
    """That of the job which made the save, if that is not the job which commits it."""
    health: Health | None = None
    """None until the ranks' votes have been judged. A flush or a copy knows it from the start."""
    must_flush: bool = False
    recovered_from: str | None = None
    thinned: tuple[str, ...] = ()
    """In the copy of a thinned checkpoint."""

    def judged(self, coordinator: Coordinator, masks: Sequence[bytes]) -> Proposal:
        """With its `health`, given what each rank's scan has found."""
        if self.health is not None:
            return self
        return replace(self, health=coordinator.divergence.judge(masks, self.manifest))


def build_record(
    coordinator: Coordinator, proposal: Proposal, shards: Sequence[Shard]
) -> tuple[Commit, bytes]:
    """The commit record, and its encoding, which is checked to decode again."""
    lineage, health = coordinator.lineage, proposal.health or Health()
    record = Commit(
        name=str(proposal.attempt),
        step=proposal.attempt.step,
        run=proposal.run,
        parent=proposal.parent,
        one_shot=coordinator.claim.one_shot,
        created=time.time(),
        metrics=proposal.metrics,
        metadata=proposal.metadata,
        manifest_size=len(proposal.manifest),
        manifest_checksum=records.checksum(proposal.manifest),
        shards=tuple(shards),
        abandoned_ranges=lineage.abandoned_ranges,
        rules=(proposal.policy or coordinator.policy).recorded,
        named_resume=lineage.named_resume,
        non_finite=health.non_finite,
        diverged=health.diverged,
        must_flush=proposal.must_flush,
        recovered_from=proposal.recovered_from,
        thinned=proposal.thinned,
    )
    encoded = records.encode_commit(record)
    try:
        records.decode_commit(encoded[: records.MAX_RECORD_BYTES], "The commit record")
    except CorruptCheckpointError as error:
        raise UsageError(
            f"The save is beyond the format's limits, and was not committed: its commit record and "
            f"each rank's index may take {records.MAX_RECORD_BYTES >> 20} MiB. Pass fewer "
            "`metrics`, or a larger `staging_bytes`."
        ) from error
    return record, encoded


class CommitSummary(NamedTuple):
    """What every rank hears of a commit. The record itself grows with the number of ranks."""

    step: int
    world_size: int
    created: float
    nbytes: int
    parent: str | None
    metrics: dict[str, Any]
    metadata_json: str
    slowest_rank: int
    is_diverged: bool
    warning: str | None

    @classmethod
    def of(
        cls,
        coordinator: Coordinator,
        folder: StoragePath,
        record: Commit,
        stats: Sequence[RankStats],
    ) -> CommitSummary:
        return cls(
            step=record.step,
            world_size=len(record.shards),
            created=record.created,
            nbytes=catalog.describe(folder, record).nbytes,
            parent=record.parent,
            metrics=record.metrics,
            metadata_json=json.dumps(record.metadata),
            slowest_rank=timings.slowest([it.seconds for it in stats]),
            is_diverged=bool(record.diverged),
            warning=coordinator.divergence.warning_for(record),
        )

    def announce(self, folder: StoragePath, timer: PhaseTimer, voted_at: float) -> Checkpoint:
        """On every rank, once the save has committed. It gives the `warning`."""
        if self.warning:
            warn_or_log(self.warning)
        seconds = {name: timer.seconds.get(name, 0.0) for name in _PHASES}
        seconds |= {it: timer.seconds[it] for it in _LOCAL_TIER_PHASES if it in timer.seconds}
        seconds |= {"commit": time.monotonic() - voted_at, "total": timer.elapsed()}
        return Checkpoint(
            step=self.step,
            path=folder.url,
            metrics=self.metrics,
            metadata=json.loads(self.metadata_json),
            world_size=self.world_size,
            nbytes=self.nbytes,
            created=datetime.fromtimestamp(self.created, timezone.utc),
            parent=self.parent,
            timings=seconds | {"slowest_rank": self.slowest_rank},
            marks=frozenset([DIVERGED] if self.is_diverged else ()),
        )


class SaveResult(NamedTuple):
    """The outcome of a save that has committed."""

    checkpoint: Checkpoint
    after_commit: Callable[[], None] | None
    """Starts retention, or empties the nodes of older saves. It runs after the future resolves."""
    safety: Literal["durable", "on the nodes", "without a second copy"] = "durable"
    """For the log. The last is a durable save that is not committed until it is flushed."""
