"""A flush: a save's files go from the nodes to the root, and commit there as any save does."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from shardkeep.common.background import warn_or_log
from shardkeep.common.schema import Commit, Shard
from shardkeep.common.timings import PhaseTimer, RankStats
from shardkeep.coordinator.comm.messages import Round
from shardkeep.coordinator.commit import TwoPhaseCommit, WriteResult
from shardkeep.coordinator.commit_record import Proposal, SaveResult
from shardkeep.coordinator.divergence import Health
from shardkeep.coordinator.retention_policy import RetentionPolicy
from shardkeep.coordinator.session import Session
from shardkeep.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    StorageError,
)
from shardkeep.local_tier.topology import Topology
from shardkeep.restoring.select import OnNodes
from shardkeep.shard_io import catalog
from shardkeep.shard_io.catalog import Attempt, damage
from shardkeep.shard_io.read import read_back
from shardkeep.shard_io.storage.base import StoragePath
from shardkeep.shard_io.transfer import Transfer


@dataclass(frozen=True)
class SaveOnNodes:
    """One rank's view of a save that lies on the nodes."""

    attempt: Attempt
    folder: StoragePath
    """On this rank's node."""
    proposal: Proposal | None
    """Only the coordinator has one."""
    primary: Mapping[int, Shard]
    """The shards that this rank uploads, by the rank that saved each."""
    backup: Mapping[int, Shard]
    """The second copies that it uploads if the first are damaged."""
    is_diverged: bool

    @classmethod
    def adopt(
        cls,
        commit: Commit,
        manifest: bytes,
        folder: StoragePath,
        on_nodes: OnNodes,
        topology: Topology,
        rank: int,
    ) -> SaveOnNodes:
        """Share out the flush of a fast commit that was found on the nodes, among this job's ranks.

        Only rank 0 needs the `manifest`.
        """
        attempt = catalog.parse_attempt(commit.name)
        assert attempt is not None
        proposal = Proposal(
            attempt=attempt,
            run=commit.run,
            parent=on_nodes.parent,
            manifest=manifest,
            metrics=commit.metrics,
            metadata=commit.metadata,
            policy=RetentionPolicy(*commit.rules or ()),
            health=Health.of(commit),
        )
        copies: tuple[dict[int, Shard], ...] = ({}, {})  # The first and the second of each shard.
        for file, nodes in enumerate(on_nodes.nodes_by_file[:-1]):
            for copy, shards in enumerate(copies[: len(nodes)]):
                members = topology.members[nodes[(file + copy) % len(nodes)]]
                if members[file // len(nodes) % len(members)] == rank:
                    shards[file] = commit.shards[file]
        is_diverged = bool(commit.diverged)
        return cls(attempt, folder, None if rank else proposal, copies[0], copies[1], is_diverged)


class _UploadReport(NamedTuple):
    unreadable: Sequence[int]
    backups: Sequence[int]


_BEGIN = Round[None, Attempt]("flush")
_UPLOADED = Round[_UploadReport, Sequence[int]]("uploaded")
"""The answer names the shards that are to be uploaded from their second copy."""


def flush(
    session: Session, save: SaveOnNodes, name: Attempt | None, timer: PhaseTimer, *, prunes: bool
) -> SaveResult:
    """Collective. Rank 0 passes the `name` that the save is to have in the root."""
    channel, root = session.channel, session.root
    with channel.round(_BEGIN) as beginning:
        if beginning.gather(None):
            assert name is not None
            coordinator = session.require_coordinator()
            coordinator.claim.check(root)
            coordinator.prepare_root(root, name, makes_room=not coordinator.claim.is_recovery)
            beginning.broadcast(name)
    attempt = beginning.answer
    proposal = save.proposal and dataclasses.replace(
        save.proposal, attempt=attempt, parent=session.require_coordinator().lineage.parent
    )

    upload = _Upload(save, root / str(attempt), timer)
    with channel.round(_UPLOADED) as uploading:
        if reports := uploading.gather(_UploadReport(upload.upload_primary(), list(save.backup))):
            unreadable = {rank for report in reports for rank in report.unreadable}
            backups = {rank for report in reports for rank in report.backups}
            uploading.broadcast(sorted(unreadable & backups))
    upload.from_backup = set(uploading.answer)
    commit = TwoPhaseCommit(session, attempt, proposal, timer)
    result = commit.run(upload, prunes=prunes)
    with channel.all_or_none("read back"):
        if session.coordinator:
            _read_back(root / str(attempt), attempt, result)
    return result


def _read_back(folder: StoragePath, attempt: Attempt, result: SaveResult) -> None:
    """The nodes' copies will be removed for this one, so a sample of it is checked first."""
    try:
        read_back.check_sample(folder, catalog.read_commit(folder).intact_commit(), attempt.number)
    except (CorruptCheckpointError, CheckpointNotFoundError) as error:
        damage.mark(folder)
        if result.after_commit:
            result.after_commit()  # So that retention knows of it.
        raise StorageError(
            f"Step {attempt.step} does not read back from the root as it was written, so the nodes "
            f"keep it. Check the storage. {error}"
        ) from error


class _Upload:
    """The commit's `Participant` for a flush."""

    def __init__(self, save: SaveOnNodes, target: StoragePath, timer: PhaseTimer) -> None:
        self.from_backup: set[int] = set()
        """The shards, of any rank, whose second copy replaces a damaged first."""
        self._save, self._target, self._timer = save, target, timer
        self._source = save.folder.with_deadline(target.deadline)
        self._transfers: list[Transfer] = []
        self._uploaded: dict[int, Shard] = {}
        self._errors: dict[int, CheckpointError] = {}
        self._stats = RankStats(0, 0.0, 0.0, 0.0)

    def upload_primary(self) -> list[int]:
        """Returns the shards whose copy here cannot be read. Errors are raised by `start`."""
        unreadable = []
        for rank, shard in self._save.primary.items():
            try:
                self._upload(rank, shard)
            except CheckpointError as error:
                self._errors[rank] = error
                if not self._transfers[-1].source_has_failed:
                    break
                unreadable.append(rank)
                self._target.deadline.reset()  # A read that hung says nothing about the root.
        nbytes = sum(sum(shard.file_sizes) for shard in self._uploaded.values())
        self._stats = RankStats(nbytes, 0.0, 0.0, self._timer.seconds.get("flush", 0.0))
        return unreadable

    def start(self) -> None:
        if lost := [rank for rank in self._errors if rank not in self.from_backup]:
            raise self._errors.pop(lost[-1])
        while self._errors:
            warn_or_log(
                "A copy in `local` is bad, and the flush takes the partner's. Check that node's "
                f"disk and memory. {self._errors.popitem()[1]}"
            )
        for rank in self._save.backup.keys() & self.from_backup:
            self._upload(rank, self._save.backup[rank])

    def finish(self) -> WriteResult:
        return WriteResult(self._uploaded, self._stats)

    def close(self) -> None:
        """Each transfer has already stopped its own threads."""

    def withdraw(self) -> None:
        for transfer in self._transfers:
            transfer.withdraw()

    def _upload(self, rank: int, shard: Shard) -> None:
        self._transfers.append(Transfer(self._source, {rank: shard}, self._target))
        with self._timer.phase("flush"):
            self._uploaded |= self._transfers[-1].run()
