"""A fast commit: write to the node, copy to its partner, and store the record on every node.

"A fast commit" in `docs/protocol.md` says why each step is safe.
"""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections.abc import Sequence
from typing import NamedTuple

from shardkeep.common.background import warn_or_log
from shardkeep.common.schema import Checkpoint, Shard
from shardkeep.common.timings import RankStats
from shardkeep.coordinator.comm.channel import OpenRound
from shardkeep.coordinator.comm.messages import Answer, Report, Round
from shardkeep.coordinator.commit_record import CommitSummary, build_record
from shardkeep.coordinator.divergence import Health, mask_of
from shardkeep.coordinator.session import Session
from shardkeep.errors import (
    CheckpointError,
    OutcomeUnknownError,
    RankLostError,
    StorageError,
    SupersededError,
    log,
)
from shardkeep.local_tier import inventory
from shardkeep.local_tier.flush import SaveOnNodes
from shardkeep.local_tier.node import Node, SpareSink
from shardkeep.local_tier.node_leader import NodeLeader
from shardkeep.local_tier.problems import Problem, explain
from shardkeep.local_tier.replicate import Replicator
from shardkeep.local_tier.rescue import Rescuer
from shardkeep.local_tier.root_watcher import RootWatcher
from shardkeep.local_tier.select import Resumed
from shardkeep.local_tier.topology import Topology
from shardkeep.saving.prepare import PreparedSave
from shardkeep.saving.stage import Stager
from shardkeep.saving.write import StagedShard
from shardkeep.shard_io import catalog
from shardkeep.shard_io.catalog import Attempt, JobId
from shardkeep.shard_io.catalog.marks import NO_ROOM
from shardkeep.shard_io.storage.base import StoragePath
from shardkeep.shard_io.write.chunk_queue import ChunkQueue
from shardkeep.shard_io.write.shard_writer import WrittenShard


class _WriteReport(NamedTuple):
    nbytes: int
    problem: Problem | None


class _Vote(NamedTuple):
    shard: Shard
    stats: RankStats
    non_finite: bytes
    problem: Problem | None


class _Decision(NamedTuple):
    summary: CommitSummary
    is_replicated: bool
    health: Health | None
    """Only the coordinator gets it, for the proposal of the save's flush."""
    record: bytes | None
    """Only node leaders get it, and only if every shard has its second copy."""


class _Stored(NamedTuple):
    later_jobs: Sequence[JobId] = ()
    """Those that have files on the node. They may be another root's."""
    problem: Problem | None = None


_COMMITS = Round[Sequence[Attempt], None]("commits")
_ARRIVE = Round[None, Sequence[JobId]]("arrive")
_SWEEP = Round[None, None]("sweep")
_MANIFEST = Round[None, bytes]("new manifest")
_WRITE = Round[_WriteReport, None]("write")
_REPLICATE = Round[_Vote, _Decision | None]("copy")
"""The answer is None if the ranks are to try again over new links."""
_RECORD = Round[_Stored, None]("record")


class FastCommitter:
    """Every rank has one. Only the lowest rank of each node has a `node_leader`."""

    def __init__(
        self,
        session: Session,
        stager: Stager,
        node: Node,
        topology: Topology,
        node_leader: NodeLeader | None,
    ) -> None:
        self.last: Attempt | None = None
        """The job's last fast commit, or the checkpoint that it has resumed since."""
        self.last_healthy: Attempt | None = None
        """The job's last fast commit that has not diverged, or the checkpoint resumed since."""
        self.may_have_committed = False
        """Whether any node may have a commit record of this job."""
        self.unusable: set[Attempt] = set()
        """On rank 0: the fast commits that a resume has found to be damaged or diverged."""
        self.rescued: Sequence[Attempt] = ()
        """The commits of earlier jobs that were flushed before this job's save."""
        coordinator = session.coordinator
        self.watcher = RootWatcher(session.root, coordinator) if coordinator else None
        self._session, self._stager, self._node = session, stager, node
        self._topology, self._node_leader = topology, node_leader
        self._replicator = Replicator(session.channel, node, topology)
        self._has_claimed_nodes = False
        self._shard_sizes: Sequence[int] = ()
        self._manifest, self._manifest_checksum = b"", -1
        """The last save's. All ranks have its checksum, and node leaders its bytes."""

    def note_resume(self, resumed: Resumed) -> None:
        self.last = resumed.attempt
        self.last_healthy = None if resumed.attempt in resumed.unusable else resumed.attempt
        self.unusable.update(resumed.unusable)
        self._has_claimed_nodes = False

    def commit(
        self, save: PreparedSave, chunks: ChunkQueue, *, must_flush: bool
    ) -> tuple[Checkpoint, SaveOnNodes]:
        """Collective. A failure on any rank is raised on all.

        A durable save may do without its second copies. It then has no fast commit, and each shard
        lies only on its own node, for the flush to take.
        """
        attempt, folder = save.attempt, self._node.folder / str(save.attempt)
        recording = None
        try:
            if not self._has_claimed_nodes:
                self._claim_nodes(attempt)
            if save.manifest_checksum != self._manifest_checksum:
                self._share_manifest(save)
            written, stats = self._write(save, chunks)
            with save.timer.phase("send"):
                copies, decision = self._replicate(save, folder, written, stats, must_flush)
            voted_at = time.monotonic()
            if decision.is_replicated:
                recording, self.may_have_committed = self._round(_RECORD), True
                with recording:
                    if reports := recording.gather(self._store_record(attempt, decision.record)):
                        self._confirm(reports)
                self.last = attempt
                if not decision.summary.is_diverged:
                    self.last_healthy = attempt
        except CheckpointError as error:
            self._replicator.links.reset()
            if recording and not recording.was_answered:
                raise OutcomeUnknownError(
                    f"Step {attempt.step} may or may not have committed on the nodes: {error} "
                    "Nothing was deleted, and the next resume will tell."
                ) from error
            may_stand = recording and isinstance(error, RankLostError | SupersededError)
            if self._node_leader and not (may_stand or folder.deadline.has_expired):
                self._node_leader.remove_failed(attempt)
            raise
        own = {self._session.channel.rank: written.shard}
        checkpoint = decision.summary.announce(folder, save.timer, voted_at)
        proposal = save.proposal and dataclasses.replace(save.proposal, health=decision.health)
        is_diverged = decision.summary.is_diverged
        return checkpoint, SaveOnNodes(attempt, folder, proposal, own, copies, is_diverged)

    def _claim_nodes(self, attempt: Attempt) -> None:
        """At a job's first save, and its first after a resume: claim the root, then make room."""
        session, node_leader = self._session, self._node_leader
        with self._round(_COMMITS) as listing:
            intact = inventory.list_node(self._node)[0] if node_leader else {}
            if by_rank := listing.gather(list(filter(None, map(catalog.parse_attempt, intact)))):
                self._refuse_unseen_commits({it for commits in by_rank for it in commits})
                session.require_coordinator().claim.uses_nodes = True
        session.prepare_root(attempt)
        with self._round(_ARRIVE) as arriving:
            if node_leader:
                node_leader.arrive(attempt)
            if arriving.gather(None):
                arriving.broadcast(session.require_coordinator().claim.confirm(session.root))
        rescuer = Rescuer(session, self._node, self._topology)
        self.rescued = rescuer.before_first_save(self.last, self.unusable)
        if self.rescued:
            session.prepare_root(attempt)
        with self._round(_SWEEP):
            if node_leader:
                node_leader.claims = {*arriving.answer, attempt.job}
                node_leader.sweep(attempt, resumed=self.last)
        self._has_claimed_nodes = True

    def _refuse_unseen_commits(self, commits: set[Attempt]) -> None:
        root = self._session.root
        claims = catalog.claims(root) if commits else []
        self._session.require_coordinator().refuse_unseen_commits(
            root, (it for it in commits if it.job in claims)
        )

    def _share_manifest(self, save: PreparedSave) -> None:
        with self._round(_MANIFEST) as sharing:
            if ranks := range(len(sharing.gather(None))):
                assert save.proposal is not None
                manifest, is_leader = save.proposal.manifest, self._topology.is_leader
                sharing.scatter([manifest if is_leader(rank) else b"" for rank in ranks])
        self._manifest, self._manifest_checksum = sharing.answer, save.manifest_checksum

    def _write(self, save: PreparedSave, chunks: ChunkQueue) -> tuple[WrittenShard, RankStats]:
        """Each rank makes its shard durable on its node, and each node leader the manifest."""
        rank, problem = self._session.channel.rank, None
        with self._round(_WRITE) as writing:
            try:
                sink = SpareSink(self._node, self._node.begin(save.attempt), rank)
                shard = StagedShard(rank, sink, chunks, self._stager, save)
                with contextlib.closing(shard):
                    shard.start()
                    if self.watcher:  # The pause is over, so the poll takes nothing from it.
                        self.watcher.start_poll()
                    if self._node_leader:
                        self._node_leader.store_manifest(save.attempt, self._manifest)
                    stats = shard.finish().stats
            except StorageError as error:
                if error.errno not in NO_ROOM:
                    raise
                problem = Problem.of(error, self._node)
            finally:
                chunks.stop()
            if reports := writing.gather(_WriteReport(save.nbytes, problem)):
                self._shard_sizes = [report.nbytes for report in reports]
                self._raise_if_any([report.problem for report in reports])
        return shard.written, stats

    def _replicate(
        self,
        save: PreparedSave,
        folder: StoragePath,
        written: WrittenShard,
        stats: RankStats,
        must_flush: bool,
    ) -> tuple[dict[int, Shard], _Decision]:
        """Send each shard to the partner node, and vote. Returns the shards that this rank got."""
        copies: dict[int, Shard] = {}
        # A link waits for only a part of the timeout, and a disk at either end may pause for all
        # of it. So a fast save gets a second try.
        may_retry = not must_flush
        while True:
            with self._round(_REPLICATE) as voting:
                problem = None
                try:
                    copies |= self._replicator.run(folder, written)
                except CheckpointError as error:
                    problem = Problem.of(error, self._node)
                vote = _Vote(written.shard, stats, mask_of(written.non_finite), problem)
                if votes := voting.gather(vote):
                    if may_retry and self._is_worth_retrying(votes):
                        voting.broadcast(None)
                    else:
                        voting.scatter(self._decide(save, folder, votes, must_flush))
            if not (voting.answer and voting.answer.is_replicated):
                self._replicator.links.reset()
            if voting.answer:
                return copies, voting.answer
            may_retry = False

    def _is_worth_retrying(self, votes: Sequence[_Vote]) -> bool:
        problems = [vote.problem for vote in votes]
        error = self._explain(problems)
        if error is None or any(it.peer is None for it in problems if it):
            return False
        log.warning("%s Trying once more.", error.strerror or error)
        return True

    def _decide(
        self, save: PreparedSave, folder: StoragePath, votes: Sequence[_Vote], must_flush: bool
    ) -> list[_Decision]:
        """On rank 0: the answer for each rank."""
        session, step = self._session, save.attempt.step
        assert save.proposal is not None and self.watcher is not None
        error = self._explain([vote.problem for vote in votes])
        if error and not must_flush:
            raise error
        self.watcher.raise_if_superseded(afresh=error is not None)
        self.watcher.restore_claim()
        if error:
            warn_or_log(
                f"Step {step} has no second copy on the nodes, and is safe only "
                f"once the root has it. {error.strerror or error}"
            )
        stats = [vote.stats for vote in votes]
        session.stragglers.warn_of_new(step, stats, session.channel.name)
        coordinator = session.require_coordinator()
        proposal = save.proposal.judged(coordinator, [vote.non_finite for vote in votes])
        proposal = dataclasses.replace(proposal, must_flush=must_flush)
        if self.watcher.is_parent_missing:  # With that parent, no resume would take the commit.
            proposal = dataclasses.replace(proposal, parent=None)
        record, encoded = build_record(coordinator, proposal, [it.shard for it in votes])
        summary = CommitSummary.of(coordinator, folder, record, stats)
        plain = _Decision(summary, not error, None, None)
        decisions, with_record = [plain] * len(votes), plain._replace(record=encoded)
        for ranks in () if error else self._topology.members:
            decisions[ranks[0]] = with_record
        decisions[0] = decisions[0]._replace(health=proposal.health)
        return decisions

    def _store_record(self, attempt: Attempt, record: bytes | None) -> _Stored:
        try:
            if self._node_leader and record:
                return _Stored(self._node_leader.store_record(attempt, record))
        except StorageError as error:
            if error.errno not in NO_ROOM:
                raise
            return _Stored(problem=Problem.of(error, self._node))
        return _Stored()

    def _confirm(self, reports: Sequence[_Stored]) -> None:
        """On rank 0: raise unless every node has the record, and no later job has come."""
        assert self.watcher is not None
        self.watcher.raise_if_of_this_root({job for it in reports for job in it.later_jobs})
        self._raise_if_any([it.problem for it in reports])

    def _round(self, kind: Round[Report, Answer]) -> OpenRound[Report, Answer]:
        return self._session.channel.round(kind, on_error=self._blame_later_job)

    def _blame_later_job(self, error: CheckpointError) -> CheckpointError:
        """A later job's sweep of the nodes may be what made the round fail."""
        assert self.watcher is not None
        try:
            self.watcher.raise_if_superseded(afresh=True)
            with contextlib.suppress(StorageError):  # The root may be too slow for the poll.
                own = self._session.require_coordinator().claim.id
                self.watcher.raise_if_of_this_root(self._node.jobs_after(own))
        except SupersededError as superseded:
            return superseded
        return error

    def _raise_if_any(self, problems: Sequence[Problem | None]) -> None:
        if error := self._explain(problems):
            raise error

    def _explain(self, problems: Sequence[Problem | None]) -> StorageError | None:
        return explain(problems, self._session.channel, self._topology, self._shard_sizes)

    def close(self) -> None:
        if self.watcher:
            self.watcher.close()
        self._replicator.close()
