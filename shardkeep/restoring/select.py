"""The first round of a restore, in which the coordinator selects a checkpoint for all ranks."""

from __future__ import annotations

import posixpath
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from shardkeep.common import records
from shardkeep.common.schema import Step
from shardkeep.coordinator.comm.channel import Channel
from shardkeep.coordinator.comm.messages import Round
from shardkeep.coordinator.coordinator import Coordinator
from shardkeep.errors import UsageError, some
from shardkeep.restoring import shared_reads
from shardkeep.restoring.shared_reads import SharedReader
from shardkeep.restoring.sources import CheckpointSource
from shardkeep.shard_io import catalog
from shardkeep.shard_io.catalog import Attempt, JobId, other_tools
from shardkeep.shard_io.catalog.selector import CheckpointSelector
from shardkeep.shard_io.storage.base import StoragePath


class OnNodes(NamedTuple):
    """Which nodes of the local tier have a checkpoint's files."""

    nodes_by_file: Sequence[Sequence[int]]
    """The nodes that have each shard, and last those that have the manifest."""
    record_holder: int | None
    """The node that supplies the commit record. None if the root has the checkpoint too."""
    parent: str | None
    """The newest checkpoint of its lineage in the root."""


class Candidate(NamedTuple):
    """A checkpoint that the ranks are to try."""

    name: str
    """Of its directory in the source. It is empty if the source is that directory."""
    record: bytes
    damage: Sequence[str]
    """What was wrong with the newer ones."""
    is_pinned: bool
    shares_reads: bool
    on_nodes: OnNodes | None = None


class Selected(NamedTuple):
    candidate: Candidate | None
    """None if there is no commit at all."""
    warnings: Sequence[str]


class Rejection(NamedTuple):
    """Why the last candidate could not be restored."""

    reason: str
    missed_a_file: bool
    """Whether this rank, which is not rank 0, could not find one of its files."""


class SelectRequest(NamedTuple):
    step: Step
    rejection: Rejection | None


class Candidates(Protocol):
    """The checkpoints that one restore can choose from: a root's, or those and the nodes'."""

    @property
    def path(self) -> StoragePath: ...

    @property
    def coordinator(self) -> Coordinator | None:
        """On rank 0 in a resume: that of the job which goes on from the checkpoint."""

    def select(self, rejection: Rejection | None) -> Selected:
        """Collective: the first candidate, or the next one after a rejection."""

    def shared_reader(self, candidate: Candidate) -> SharedReader | None:
        """What the ranks read through, if they read together. The caller closes it."""

    def folder(self, candidate: Candidate) -> StoragePath: ...

    def note_restored(
        self, candidate: Candidate, source: CheckpointSource, *, in_full: bool
    ) -> None:
        """Every rank has applied all or part of the candidate."""

    def note_empty(self) -> None:
        """There was nothing to restore, so the job starts afresh."""


_CHOOSE = Round[SelectRequest, Selected]("restore")


class RootCandidates:
    """The checkpoints at one path. Rank 0's `CheckpointSelector` picks among them.

    In a resume, rank 0 passes the `coordinator` of the job that goes on from the checkpoint.
    """

    def __init__(
        self,
        channel: Channel,
        path: StoragePath,
        step: Step,
        coordinator: Coordinator | None = None,
        *,
        is_named: bool = False,
    ) -> None:
        """`is_named` says that `path` is one checkpoint in the job's root, and not the root."""
        self.path, self.step = path, step
        self.selector = CheckpointSelector(path, step, falls_back=True)
        self._channel, self.coordinator = channel, coordinator
        self._root = path.parent if is_named else path
        self._is_named = is_named or step is not None
        self._newest_when_named: Attempt | None = None

    def select(self, rejection: Rejection | None) -> Selected:
        with self._channel.round(_CHOOSE) as choosing:
            if requests := choosing.gather(SelectRequest(self.step, rejection)):
                self.begin(requests)
                try:
                    self.reject(requests)
                    candidate = self.choose()
                finally:
                    self.record_damage()
                choosing.broadcast(Selected(candidate, self._warnings(candidate)))
        return choosing.answer

    def shared_reader(self, candidate: Candidate) -> SharedReader | None:
        return SharedReader(self._channel, None) if candidate.shares_reads else None

    def folder(self, candidate: Candidate) -> StoragePath:
        return self.path / candidate.name if candidate.name else self.path

    def note_restored(
        self, candidate: Candidate, source: CheckpointSource, *, in_full: bool
    ) -> None:
        if self.coordinator:
            if in_full:  # A checkpoint that was recorded as damaged may have been repaired.
                self.coordinator.note_damage(source.folder.name, is_damaged=False)
            self.coordinator.note_resume(source.folder.name, source.commit, source.commit.name)
        self.note_intent(catalog.parse_attempt(source.folder.name))

    def note_empty(self) -> None:
        self.note_intent(None)

    # The rest runs on rank 0. The local tier builds its own selection from these steps.

    def begin(self, requests: Sequence[SelectRequest]) -> None:
        if any(request.step != self.step for request in requests):
            raise UsageError("Every rank must ask for the same step. Nothing was changed.")
        if self.coordinator and self._is_named:  # The selector looks only at what was named.
            self._newest_when_named = catalog.newest_commit(self._root)

    def reject(self, requests: Sequence[SelectRequest]) -> None:
        if rejection := requests[0].rejection:
            missed = any(it.rejection and it.rejection.missed_a_file for it in requests)
            self.selector.reject(rejection.reason, missing_elsewhere=missed)

    def choose(self) -> Candidate | None:
        if (choice := self.selector.choose()) is None:
            return None
        folder, commit = choice
        nbytes = catalog.describe(folder, commit).nbytes
        return Candidate(
            name="" if folder.url == self.path.url else folder.name,
            record=records.encode_commit(commit),
            damage=list(self.selector.damage.values()),
            is_pinned=self.selector.is_pinned,
            shares_reads=shared_reads.is_worthwhile(self._channel, self.path, nbytes),
        )

    def record_damage(self) -> None:
        """Tell the job what the selector has found. It may go on after a resume that fails."""
        if self.coordinator:
            for url in self.selector.damage:
                self.coordinator.note_damage(posixpath.basename(url))

    def note_intent(self, resumed: Attempt | None, also_seen: Attempt | None = None) -> None:
        """Tell the job whether its next save may abandon newer commits.

        Only a rollback may: a resume that names a checkpoint, and passes over a newer one.
        """
        seen = (resumed, self.selector.newest_seen, self._newest_when_named, also_seen)
        newest = max(filter(None, seen), default=None)
        if self.coordinator and self._is_named and resumed != newest:
            self.coordinator.note_rollback()
        elif self.coordinator:
            self.coordinator.note_newest_wanted(newest)

    def _warnings(self, candidate: Candidate | None) -> list[str]:
        if not self.coordinator or self.coordinator.claim.exists or self.step is not None:
            return []
        newest = catalog.parse_attempt(candidate.name) if candidate else None
        advice = "To resume them, pass the `local` that it had, before this job saves."
        return warn_of_steps_on_nodes(self.path, catalog.claims(self.path), newest, advice)


def warn_of_steps_on_nodes(
    root: StoragePath, jobs: Sequence[JobId], newest: Attempt | None, advice: str
) -> list[str]:
    """The warning if one of `jobs` may have left steps on nodes that this job cannot reach.

    Jobs older than that of `newest`, the root's newest checkpoint, have already been dealt with.
    """
    recent = [job for job in jobs if newest is None or job >= newest.job]
    if (claim := catalog.last_to_use_nodes(root, recent)) is None:
        return []
    return [
        f"Steps may be lost: another job in {root} (process {claim.pid} on "
        f"{claim.host}) has saved to its nodes and has not closed, and none of those saves is "
        f"whole on this job's nodes. That is no loss if it still runs. {advice}"
    ]


def warn_of_other_tools(root: StoragePath) -> list[str]:
    """The warning for a root with no commit, if training seems to have saved there before."""
    if not (found := other_tools.checkpoints_in(root)):
        return []
    return [
        f"{root} holds no Shardkeep checkpoint, so nothing was resumed, but it seems to "
        f"hold another tool's: {some(found)}. To start from one, pass its path to "
        "`shardkeep.restore`."
    ]
