"""A fast commit: write to the node, copy to its partner, and store the record on every node.

"A fast commit" in `docs/protocol.md` says why each step is safe.
"""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from shardkeep.common.background import warn_or_log
from shardkeep.common.schema import Checkpoint, Shard
from shardkeep.common.timings import RankStats
from shardkeep.coordinator.comm import peer_links, shared_warnings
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
from shardkeep.local_tier.claim_watcher import ClaimWatcher
from shardkeep.local_tier.flush import SaveOnNodes
from shardkeep.local_tier.node import Node, SpareSink
from shardkeep.local_tier.node_leader import NodeLeader
from shardkeep.local_tier.replicate import LinkError, Replicator
from shardkeep.local_tier.topology import Topology
from shardkeep.saving.prepare import PreparedSave
from shardkeep.saving.stage import Stager
from shardkeep.saving.write import StagedShard
from shardkeep.shard_io import catalog
from shardkeep.shard_io.catalog import Attempt, JobId, ListedAttempt
from shardkeep.shard_io.catalog.marks import NO_ROOM
from shardkeep.shard_io.storage.base import StoragePath
from shardkeep.shard_io.write.chunk_queue import ChunkQueue
from shardkeep.shard_io.write.shard_writer import WrittenShard


class _Problem(NamedTuple):
    """A failure that a rank reports as data, because rank 0 can explain it better."""

    text: str
    errno: int | None = None
    free_bytes: int = 0
    peer: int | None = None
    """The rank at the other end of a link that has failed."""


class _Arrival(NamedTuple):
    stale_jobs: Sequence[JobId]
    """Jobs that have files on the nodes, but no claim in the root."""
    warnings: Sequence[str]


class _WriteReport(NamedTuple):
    nbytes: int
    problem: _Problem | None


class _Vote(NamedTuple):
    shard: Shard
    stats: RankStats
    non_finite: bytes
    problem: _Problem | None


class _Decision(NamedTuple):
    summary: CommitSummary
    is_replicated: bool
    health: Health | None
    """Only the coordinator gets it, for the proposal of the save's flush."""
    record: bytes | None
    """Only node leaders get it, and only if every shard has its second copy."""


_COMMITS = Round[Sequence[Attempt], None]("commits")
_ARRIVE = Round[Mapping[str, bool], _Arrival]("arrive")
_SWEEP = Round[None, None]("sweep")
_WRITE = Round[_WriteReport, None]("write")
_REPLICATE = Round[_Vote, _Decision | None]("copy")
"""The answer is None if the ranks are to try again over new links."""
_RECORD = Round[_Problem | None, None]("record")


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
        self.may_have_committed = False
        """Whether any node may have a commit record of this job."""
        self.claim_watcher = None
        if session.coordinator:
            self.claim_watcher = ClaimWatcher(session.root, session.coordinator.claim)
        self._session, self._stager, self._node = session, stager, node
        self._topology, self._node_leader = topology, node_leader
        self._replicator = Replicator(session.channel, node, topology)
        self._has_claimed_nodes = self._has_resumed_newest = False
        self._shard_sizes: Sequence[int] = ()

    def note_resume(self, attempt: Attempt | None, *, is_newest: bool) -> None:
        self.last, self._has_claimed_nodes, self._has_resumed_newest = attempt, False, is_newest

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
            written, stats = self._write(save, chunks)
            with save.timer.phase("send"):
                copies, decision = self._replicate(save, folder, written, stats, must_flush)
            voted_at = time.monotonic()
            if decision.is_replicated:
                recording, self.may_have_committed = self._round(_RECORD), True
                with recording:
                    if problems := recording.gather(self._store_record(attempt, decision.record)):
                        self._raise_if_any(problems)
                self.last = attempt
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
        return checkpoint, SaveOnNodes(attempt, folder, proposal, own, copies)

    def _claim_nodes(self, attempt: Attempt) -> None:
        """At a job's first save, and its first after a resume: claim the root, then make room."""
        session, node_leader = self._session, self._node_leader
        with self._round(_COMMITS) as listing:
            if by_rank := listing.gather(node_leader.commits() if node_leader else ()):
                self._refuse_unseen_commits({it for commits in by_rank for it in commits})
                session.require_coordinator().claim.uses_nodes = True
        session.prepare_root(attempt)
        with self._round(_ARRIVE) as arriving:
            if listings := arriving.gather(node_leader.arrive(attempt) if node_leader else {}):
                arriving.broadcast(self._judge_arrival(attempt, listings))
        if arriving.answer.warnings:
            shared_warnings.announce_or_stop(session.channel, arriving.answer.warnings)
        with self._round(_SWEEP):
            if node_leader:
                node_leader.sweep(attempt, arriving.answer.stale_jobs, resumed=self.last)
        self._has_claimed_nodes = True

    def _refuse_unseen_commits(self, commits: set[Attempt]) -> None:
        root = self._session.root
        claims = catalog.claims(root) if commits else []
        self._session.require_coordinator().refuse_unseen_commits(
            root, (it for it in commits if it.job in claims)
        )

    def _judge_arrival(self, attempt: Attempt, listings: Sequence[Mapping[str, bool]]) -> _Arrival:
        root, claim = self._session.root, self._session.require_coordinator().claim
        others = {
            (it, has_record)
            for listing in listings
            for name, has_record in listing.items()
            if (it := catalog.parse_attempt(name)) and it.job != attempt.job
        }
        claim.confirm(root)
        assert self.claim_watcher is not None
        self.claim_watcher.start()
        # The claims are listed after the nodes, so that no later job's files count as stale.
        stale = {it.job for it, _ in others}.difference(claim.check(root) if others else ())
        commits = [it for it, has_record in others if has_record and it.job not in stale]
        return _Arrival(list(stale), self._warn_if_not_resumed(max(commits, default=None)))

    def _warn_if_not_resumed(self, newest: Attempt | None) -> list[str]:
        """The warning for an earlier job's fast commit that this job has not looked at."""
        if newest is None or self._has_resumed_newest or (self.last and newest <= self.last):
            return []
        since = catalog.scan(self._session.root, among=newest.__le__, enough=self._has_intact)
        if self._has_intact(since):
            return []  # It was flushed, perhaps under a new name, or a later commit replaces it.
        return [
            f"The nodes hold step {newest.step} of an earlier job, which the root lacks. This job "
            "has not resumed it, and removes it with its first commit. To go on from it, call "
            "`resume`, with no `step`, before the first save."
        ]

    def _has_intact(self, found: list[ListedAttempt]) -> bool:
        lineage = self._session.require_coordinator().lineage
        return any(it.commit and not lineage.is_damaged(it.location.name) for it in found)

    def _write(self, save: PreparedSave, chunks: ChunkQueue) -> tuple[WrittenShard, RankStats]:
        """Each rank makes its shard durable on its node, and each node leader the manifest."""
        rank, problem = self._session.channel.rank, None
        with self._round(_WRITE) as writing:
            try:
                sink = SpareSink(self._node, self._node.begin(save.attempt), rank)
                shard = StagedShard(rank, sink, chunks, self._stager, save)
                with contextlib.closing(shard):
                    shard.start()
                    if self._node_leader:
                        self._node_leader.store_manifest(save.attempt, save.manifest)
                    stats = shard.finish().stats
            except StorageError as error:
                if error.errno not in NO_ROOM:
                    raise
                problem = self._describe(error)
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
                    problem = self._describe(error)
                if votes := voting.gather(
                    _Vote(written.shard, stats, mask_of(written.non_finite), problem)
                ):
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
        assert save.proposal is not None and self.claim_watcher is not None
        error = self._explain([vote.problem for vote in votes])
        if error and not must_flush:
            raise error
        self.claim_watcher.check(afresh=error is not None)
        if error:
            warn_or_log(
                f"Step {step} has no second copy on the nodes, and is safe only "
                f"once the root has it. {error.strerror or error}"
            )
        stats = [vote.stats for vote in votes]
        session.stragglers.warn_of_new(step, stats, session.channel.name)
        coordinator = session.require_coordinator()
        proposal = save.proposal.judged(coordinator, [vote.non_finite for vote in votes])
        record, encoded = build_record(coordinator, proposal, [it.shard for it in votes])
        summary = CommitSummary.of(coordinator, folder, record, stats)
        plain = _Decision(summary, not error, None, None)
        decisions, with_record = [plain] * len(votes), plain._replace(record=encoded)
        for ranks in () if error else self._topology.members:
            decisions[ranks[0]] = with_record
        decisions[0] = decisions[0]._replace(health=proposal.health)
        return decisions

    def _store_record(self, attempt: Attempt, record: bytes | None) -> _Problem | None:
        try:
            if self._node_leader and record:
                self._node_leader.store_record(attempt, record)
        except StorageError as error:
            if error.errno not in NO_ROOM:
                raise
            return self._describe(error)
        return None

    def _round(self, kind: Round[Report, Answer]) -> OpenRound[Report, Answer]:
        return self._session.channel.round(kind, on_error=self._blame_later_job)

    def _blame_later_job(self, error: CheckpointError) -> CheckpointError:
        """A later job's sweep of the nodes may be what made the round fail."""
        assert self.claim_watcher is not None
        try:
            self.claim_watcher.check(afresh=True)
        except SupersededError as superseded:
            return superseded
        return error

    def _describe(self, error: CheckpointError) -> _Problem:
        if isinstance(error, LinkError):
            return _Problem(error.why, peer=error.peer)
        number = getattr(error, "errno", None)
        text = getattr(error, "strerror", None) or str(error)
        return _Problem(text, number, self._node.free_bytes() if number in NO_ROOM else 0)

    def _raise_if_any(self, problems: Sequence[_Problem | None]) -> None:
        if error := self._explain(problems):
            raise error

    def _explain(self, problems: Sequence[_Problem | None]) -> StorageError | None:
        """The error for the most likely cause among the ranks' problems. Links fail in its wake."""
        reported = [(rank, problem) for rank, problem in enumerate(problems) if problem]
        if not reported:
            return None
        name, topology = self._session.channel.name, self._topology
        rank, cause = min(
            reported, key=lambda it: (it[1].peer is not None, it[1].text in peer_links.CONSEQUENCES)
        )
        if cause.peer is not None:
            ends = name(sorted((rank, cause.peer)))
            return StorageError(
                f"The link between {ends} failed: {cause.text}. {peer_links.ADVICE}"
            )
        if cause.errno not in NO_ROOM:
            text = f"On {name([rank])}, a copy between nodes failed: {cause.text}"
            return StorageError(cause.errno or errno.EIO, text)
        node = topology.node_of[rank]
        own = sum(self._shard_sizes[it] for it in topology.members[node])
        held = sum(self._shard_sizes[it] for it in topology.held_by(node))
        return StorageError(
            cause.errno,
            f"`local` ({topology.names[node]}) is full, with {cause.free_bytes:,} bytes free. This "
            f"job needs {2 * held + own:,} bytes there: for two saves of {held:,}, and {own:,} "
            "under a flush. No earlier save is lost. Free some room, see `shardkeep ls` for what "
            "dead jobs have left, or choose another directory.",
        )

    def close(self) -> None:
        if self.claim_watcher:
            self.claim_watcher.close()
        self._replicator.close()
