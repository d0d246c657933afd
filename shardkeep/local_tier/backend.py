"""The `Backend` of a Checkpointer with `local`: commit on the nodes, and flush to the root."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from shardkeep.common.deadline import TIMEOUT_WHEN_LEAVING, Deadline
from shardkeep.common.schema import Step
from shardkeep.coordinator.comm import shared_warnings
from shardkeep.coordinator.comm.messages import Round
from shardkeep.coordinator.commit_record import SaveResult
from shardkeep.coordinator.session import Session
from shardkeep.errors import CheckpointError, CheckpointWarning, UsageError, log, some, warn
from shardkeep.local_tier.commit import FastCommitter
from shardkeep.local_tier.flush import SaveOnNodes
from shardkeep.local_tier.flush_scheduler import FlushScheduler
from shardkeep.local_tier.kept_saves import KeptSaves
from shardkeep.local_tier.node import Node
from shardkeep.local_tier.node_leader import NodeLeader
from shardkeep.local_tier.select import NodeCandidates
from shardkeep.local_tier.topology import discover_topology
from shardkeep.restoring.select import Candidates
from shardkeep.saving.backend import FlushPlan
from shardkeep.saving.failure_policy import FailurePolicy
from shardkeep.saving.pending import running_future
from shardkeep.saving.prepare import PreparedSave
from shardkeep.saving.stage import Stager
from shardkeep.shard_io import catalog
from shardkeep.shard_io.catalog import Attempt, JobId
from shardkeep.shard_io.storage.base import StoragePath
from shardkeep.shard_io.write.chunk_queue import ChunkQueue


class _RankStatus(NamedTuple):
    is_durable: bool
    has_flush_ended: bool


class _JobStatus(NamedTuple):
    is_durable: bool
    has_flush_ended: bool
    is_backing_off: bool
    is_claim_missing: bool
    warnings: Sequence[str]


class _Adoption(NamedTuple):
    """What rank 0 finds out about another job's fast commit that this job has resumed."""

    is_in_root: bool
    is_unclaimed: bool


_PLAN_FLUSH = Round[_RankStatus, _JobStatus]("save to the nodes")
_ADOPT = Round[bool, _Adoption]("adopt")


class LocalTierBackend:
    """Fast commits use `session`. Flushes have a session of their own, on a subchannel.

    `root` has the flushes' deadline.
    """

    def __init__(
        self, session: Session, stager: Stager, node: Node, root: StoragePath, max_failures: int
    ) -> None:
        channel = session.channel
        self._session, self._node = session, node
        self._topology = discover_topology(channel, node)
        self._node_leader = NodeLeader.of_rank(channel.rank, node, self._topology)
        self._commits = FastCommitter(session, stager, node, self._topology, self._node_leader)
        flush_session = Session(
            root, channel.open_subchannel("flush", root.deadline), session.coordinator
        )
        policy = FailurePolicy(max_failures, channel, root.deadline, "is saved only on the nodes")
        self._flushes = FlushScheduler(flush_session, policy)
        self._kept = KeptSaves(session.coordinator.policy) if session.coordinator else None
        self._own_job: JobId | None = None
        """This job's id. Every rank knows it once the job has saved."""
        self._adopted_job: JobId | None = None
        """The earlier job whose last save this one has flushed."""
        if session.coordinator:
            session.coordinator.claim.uses_nodes = False
        if self._node_leader:
            self._node_leader.occupy()

    def plan_flush(self, step: int, durable: bool, metrics: dict[str, Any]) -> FlushPlan:
        """The first round of a save. All ranks hear in it how the last flush has ended."""
        channel, flushes = self._session.channel, self._flushes
        with channel.call():
            with channel.round(_PLAN_FLUSH) as planning:
                if statuses := planning.gather(_RankStatus(durable, flushes.has_ended())):
                    planning.broadcast(self._combine(statuses, step, metrics))
            status = planning.answer
            durable = status.is_durable
            if status.warnings:
                shared_warnings.announce_or_stop(channel, status.warnings)
        if durable and not status.has_flush_ended and (skipped := flushes.skip_if_down(step)):
            return FlushPlan(is_flushed=False, future=skipped)
        if durable or status.has_flush_ended:
            flushes.wait_and_report()
        if durable:
            return FlushPlan(is_flushed=True, future=running_future())
        is_possible = status.has_flush_ended and not status.is_backing_off
        return FlushPlan(is_possible and (flushes.is_owed or status.is_claim_missing))

    def _combine(
        self, statuses: Sequence[_RankStatus], step: int, metrics: dict[str, Any]
    ) -> _JobStatus:
        is_durable, watcher = statuses[0].is_durable, self._commits.claim_watcher
        if odd := [rank for rank, it in enumerate(statuses) if it.is_durable != is_durable]:
            raise UsageError(
                f"Every rank must pass the same `durable`, but rank 0 passed {is_durable} "
                f"and rank {some(odd)} did not. Nothing was written."
            )
        assert watcher is not None and self._kept is not None
        return _JobStatus(
            is_durable=is_durable or self._kept.includes(step, metrics),
            has_flush_ended=all(status.has_flush_ended for status in statuses),
            is_backing_off=self._flushes.is_backing_off,
            is_claim_missing=watcher.is_claim_missing,
            warnings=watcher.take_warnings(),
        )

    def persist(self, save: PreparedSave, flush: FlushPlan, chunks: ChunkQueue) -> SaveResult:
        """Make the fast commit, and start its flush if it has one."""
        future = flush.future if flush.is_flushed else None
        try:
            checkpoint, on_nodes = self._commits.commit(save, chunks, must_flush=bool(future))
        except BaseException as error:
            if future:
                future.set_exception(error)
            raise
        self._own_job = save.attempt.job
        if future and self._kept and save.proposal:
            self._kept.note_durable(save.proposal.metrics, future)
        self._flushes.note_newest(on_nodes)
        if flush.is_flushed:
            self._flushes.start(save.timer, future)
        after_commit = None
        if self._node_leader:
            after_commit = functools.partial(
                self._node_leader.remove_obsolete,
                self._own_job,
                committed=self._commits.last,
                unflushed=self._flushes.needed,
            )
        if self._commits.last != save.attempt:
            return SaveResult(checkpoint, after_commit, "without a second copy")
        return SaveResult(checkpoint, after_commit, "on the nodes")

    def begin_resume(self, step: Step) -> Candidates:
        """First flush the newest save, since the resume may leave it behind."""
        newest = self._flushes.unflushed
        if newest and (not newest.is_adopted or step is not None) and self._may_flush(newest):
            self._flushes.flush_for_resume(must_succeed=step is not None)
            if self._session.coordinator:
                self._session.coordinator.retention.wait()
        if self._node_leader:
            self._node_leader.occupy()
        return NodeCandidates(
            self._session,
            step,
            self._node,
            self._topology,
            expected=self._commits.last if self._flushes.unflushed else None,
            on_restored=functools.partial(self._note_resume, is_newest=step is None),
        )

    def _note_resume(
        self, attempt: Attempt | None, adopted: SaveOnNodes | None, *, is_newest: bool
    ) -> None:
        self._commits.note_resume(attempt, is_newest=is_newest)
        self._flushes.note_resume(adopted)
        if self._kept:
            self._kept.note_resume()

    def join(self) -> None:
        self._flushes.queue.join()

    def wait_and_report(self) -> None:
        self._flushes.wait_and_report()

    def is_background_thread(self) -> bool:
        return self._flushes.queue.is_background_thread()

    def flush_for_close(self) -> None:
        """A job that is exiting on an error does not flush, since a rank may be dead."""
        channel, flushes = self._session.channel, self._flushes
        flushes.wait_for_close()
        if channel.is_leaving or channel.broken or not flushes.is_due_at_close:
            return
        try:
            if flushes.unflushed and self._may_flush(flushes.unflushed):
                flushes.flush_for_close()
        except (CheckpointError, CheckpointWarning) as error:
            flushes.give_up(error)

    def _may_flush(self, save: SaveOnNodes) -> bool:
        """Another job's save is flushed only while it is the newest, and no other job has come.

        The flush claims the root and becomes its newest checkpoint. It would otherwise stop a live
        job, or bury later steps.
        """
        attempt, channel, leader = save.attempt, self._session.channel, self._node_leader
        if attempt.job == self._own_job:
            return True
        with channel.call(), channel.round(_ADOPT) as adopting:
            if are_alone := adopting.gather(not leader or leader.is_alone_with(attempt)):
                adopting.broadcast(self._judge_adoption(attempt, all(are_alone)))
        if adopting.answer.is_unclaimed and not adopting.answer.is_in_root:
            self._adopted_job = attempt.job
            return True
        self._flushes.note_newest(None)
        if not adopting.answer.is_in_root:
            warn(
                f"Step {attempt.step} was resumed from the nodes, and is not flushed to the root, "
                "because another job still runs there, or has come since. If this job is the one "
                "that trains, let it save.",
                speaks=channel.rank == 0,
            )
        return False

    def _judge_adoption(self, attempt: Attempt, is_alone_on_nodes: bool) -> _Adoption:
        root, coordinator = self._session.root, self._session.require_coordinator()
        own, claims = coordinator.claim.id, catalog.claims(root)
        later = (it for it in catalog.scan(root, among=attempt.__le__) if it.committed)
        is_in_root = not all(coordinator.lineage.is_damaged(it.location.name) for it in later)
        jobs_since = [other for other in claims if attempt.job < other != own]
        is_highest = attempt.job in claims and claims[-1] <= own
        is_unclaimed = (
            is_alone_on_nodes and is_highest and catalog.have_left_nodes(root, jobs_since)
        )
        return _Adoption(is_in_root, is_unclaimed)

    def finish(self, *, expects_restart: bool) -> None:
        """If the root has the newest save, record that in the claim and empty the nodes."""
        session, flushes, commits = self._session, self._flushes, self._commits
        coordinator, is_leaving = session.coordinator, session.channel.is_leaving
        if coordinator and (flushes.has_flushed_newest or not commits.may_have_committed):
            brief = Deadline(min(TIMEOUT_WHEN_LEAVING, session.root.deadline.timeout))
            try:
                coordinator.claim.record_nodes_released(session.root.with_deadline(brief))
            except CheckpointError as error:
                log.warning("Nothing is lost, but a later resume may fear so: %s", error)
        job = self._own_job or self._adopted_job
        if flushes.has_flushed_newest and self._node_leader and job and not expects_restart:
            self._node_leader.remove_all(job)
        if flushes.unflushed and commits.last and coordinator:
            log.warning(
                "Step %d is on the nodes, and the root may lack it, because %s. A resume with the "
                "same `local` takes it%s.",
                commits.last.step,
                "an exception is being handled" if is_leaving else "its flush has failed",
                ", unless the later job has saved" if coordinator.claim.superseded else "",
            )
        flushes.raise_failure_at_close()

    def close(self) -> None:
        try:
            self._commits.close()
        finally:
            self._node.vacate()
