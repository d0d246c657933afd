"""The `Backend` of a Checkpointer with `local`: commit on the nodes, and flush to the root.

A save calls `plan_flush` in its pause, and `persist` in its thread. That makes the fast commit
(`commit.py`), has `flush_scheduler.py` start a flush (`flush.py`) if one was planned, and has each
node's leader (`node_leader.py`) remove the save before. A resume chooses in `select.py`. A fast
commit that an earlier job has left, and that this job does not continue, goes to `rescue.py`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from shardkeep.common.deadline import TIMEOUT_WHEN_LEAVING, Deadline
from shardkeep.common.schema import Step
from shardkeep.coordinator.comm import shared_warnings
from shardkeep.coordinator.comm.messages import Round
from shardkeep.coordinator.commit_record import SaveResult
from shardkeep.coordinator.session import Session
from shardkeep.errors import CheckpointError, CheckpointWarning, UsageError, log, some
from shardkeep.local_tier.commit import FastCommitter
from shardkeep.local_tier.flush_scheduler import FlushScheduler
from shardkeep.local_tier.kept_saves import KeptSaves
from shardkeep.local_tier.node import Node
from shardkeep.local_tier.node_leader import NodeLeader
from shardkeep.local_tier.rescue import Rescuer
from shardkeep.local_tier.select import NodeCandidates, Resumed
from shardkeep.local_tier.topology import discover_topology
from shardkeep.restoring.select import Candidates
from shardkeep.saving.backend import FlushPlan
from shardkeep.saving.failure_policy import FailurePolicy
from shardkeep.saving.pending import running_future
from shardkeep.saving.prepare import PreparedSave
from shardkeep.saving.stage import Stager
from shardkeep.shard_io import catalog
from shardkeep.shard_io.catalog import JobId
from shardkeep.shard_io.storage.base import StoragePath
from shardkeep.shard_io.write.chunk_queue import ChunkQueue


class _RankStatus(NamedTuple):
    is_durable: bool
    has_flush_ended: bool


class _JobStatus(NamedTuple):
    is_durable: bool
    has_flush_ended: bool
    is_backing_off: bool
    is_parent_missing: bool
    warnings: Sequence[str]


_PLAN_FLUSH = Round[_RankStatus, _JobStatus]("save to the nodes")
_HANDED_OVER = Round[None, bool]("handed over")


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
        flush_channel = channel.open_subchannel("flush", root.deadline)
        self._flush_session = Session(root, flush_channel, session.coordinator)
        policy = FailurePolicy(max_failures, channel, root.deadline, "is saved only on the nodes")
        self._flushes = FlushScheduler(self._flush_session, policy)
        self._rescuer = Rescuer(self._flush_session, node, self._topology)
        self._kept = KeptSaves(session.coordinator.policy) if session.coordinator else None
        self._own_job: JobId | None = None
        """This job's id. Every rank knows it once the job has saved."""
        self._has_read_nodes = False
        """Whether a resume has used files on the nodes, which a close may flush."""
        self._has_diverged = False
        """Whether the last save has diverged."""
        self._failure_at_close: Exception | None = None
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
        # After a divergence the nodes keep the last healthy save too, so the flush must end first.
        if durable or status.has_flush_ended or self._has_diverged:
            flushes.wait_and_report()
        if durable:
            return FlushPlan(is_flushed=True, future=running_future())
        is_possible = status.has_flush_ended and not status.is_backing_off
        return FlushPlan(is_possible and (flushes.is_owed or status.is_parent_missing))

    def _combine(
        self, statuses: Sequence[_RankStatus], step: int, metrics: dict[str, Any]
    ) -> _JobStatus:
        is_durable, watcher = statuses[0].is_durable, self._commits.watcher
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
            is_parent_missing=watcher.is_parent_missing,
            warnings=watcher.take_warnings(),
        )

    def persist(self, save: PreparedSave, flush: FlushPlan, chunks: ChunkQueue) -> SaveResult:
        """Make the fast commit, and start its flush if it has one."""
        future = flush.future if flush.is_flushed else None
        try:
            if self._has_diverged:
                self._remove_obsolete()  # The files of the flush that `plan_flush` has waited for.
            checkpoint, on_nodes = self._commits.commit(save, chunks, must_flush=bool(future))
        except BaseException as error:
            if future:
                future.set_exception(error)
            raise
        self._own_job, self._has_diverged = save.attempt.job, on_nodes.is_diverged
        if future and self._kept and save.proposal and not on_nodes.is_diverged:
            self._kept.note_durable(save.proposal.metrics, future)
        self._flushes.note_newest(on_nodes, rescued=self._commits.rescued)
        if flush.is_flushed:
            self._flushes.start(save.timer, future)
        if self._commits.last != save.attempt:
            return SaveResult(checkpoint, self._remove_obsolete, "without a second copy")
        return SaveResult(checkpoint, self._remove_obsolete, "on the nodes")

    def _remove_obsolete(self) -> None:
        if self._node_leader and self._own_job:
            kept = [it for it in (self._commits.last, self._commits.last_healthy) if it]
            self._node_leader.remove_obsolete(
                self._own_job, kept=kept, unflushed=self._flushes.needed
            )

    def begin_resume(self, step: Step) -> Candidates:
        """First flush the job's newest save, since the resume may leave it behind."""
        if self._has_unflushed_save:
            self._flushes.flush_for_resume(must_succeed=step is not None)
            if self._session.coordinator:
                self._session.coordinator.retention.wait()
        if self._node_leader:
            self._node_leader.occupy()
        expected = self._commits.last if self._flushes.unflushed else None
        return NodeCandidates(
            self._session,
            step,
            self._node,
            self._topology,
            expected=expected,
            on_restored=self._note_resume,
        )

    @property
    def _has_unflushed_save(self) -> bool:
        """Of its own, as opposed to an earlier job's that it has resumed."""
        return any(it.attempt.job == self._own_job for it in self._flushes.unflushed)

    def _note_resume(self, resumed: Resumed) -> None:
        self._has_read_nodes |= resumed.is_on_nodes
        self._has_diverged = False
        self._commits.note_resume(resumed)
        self._flushes.note_resume(resumed.unflushed)
        if self._kept:
            self._kept.note_resume()

    def join(self) -> None:
        self._flushes.queue.join()

    def wait_and_report(self) -> None:
        self._flushes.wait_and_report()

    def is_background_thread(self) -> bool:
        return self._flushes.queue.is_background_thread()

    def flush_for_close(self) -> None:
        """If the job is exiting on an error, a rank may be dead. No round waits long for it."""
        channel, flushes = self._session.channel, self._flushes
        try:
            flushes.wait_for_close()
        except CheckpointError as error:
            self._failure_at_close = error
        try:
            if not channel.broken:
                self._flush_what_is_left()
        except (CheckpointError, CheckpointWarning) as error:
            flushes.give_up()
            self._has_read_nodes = False
            if channel.is_leaving:  # The error that ends the job is the one to raise.
                log.warning("The flush at close has failed: %s", error)
            else:
                self._failure_at_close = self._failure_at_close or error

    def _flush_what_is_left(self) -> None:
        flushes = self._flushes
        if self._own_job and flushes.is_due_at_close:
            if self._is_handed_over(self._own_job):
                flushes.note_resume(None)
            else:
                flushes.flush_for_close()
        elif self._has_read_nodes and not (self._own_job or self._commits.may_have_committed):
            resumed = self._commits.last if flushes.unflushed else None
            flushed = self._rescuer.at_close(resumed, self._commits.unusable)
            self._has_read_nodes = False
            flushes.note_resume(None)
            if flushed and self._node_leader and not self._session.channel.is_leaving:
                self._node_leader.remove_flushed(flushed)

    def _is_handed_over(self, job: JobId) -> bool:
        """Whether a later job has resumed this job's newest save, and so is the one to flush it."""
        root, channel = self._flush_session.root, self._flush_session.channel
        with channel.call(), channel.round(_HANDED_OVER) as asking:
            if asking.gather(None):
                saves = (it.attempt for it in self._flushes.unflushed)
                asking.broadcast(any(catalog.has_been_resumed(root, it, since=job) for it in saves))
        return asking.answer

    def finish(self, *, expects_restart: bool) -> None:
        """If the root has the newest save, record that in the claim and empty the nodes."""
        session, flushes, commits = self._session, self._flushes, self._commits
        coordinator = session.coordinator
        if coordinator and (flushes.has_flushed_newest or not commits.may_have_committed):
            brief = Deadline(min(TIMEOUT_WHEN_LEAVING, session.root.deadline.timeout))
            try:
                coordinator.claim.record_nodes_released(session.root.with_deadline(brief))
            except CheckpointError as error:
                log.warning("Nothing is lost, but a later resume may fear so: %s", error)
        if flushes.has_flushed_newest and self._node_leader and not expects_restart:
            assert self._own_job is not None
            self._node_leader.remove_all(self._own_job)
        if flushes.unflushed and commits.last and coordinator:
            log.warning(
                "Step %d is on the nodes, and the root may lack it. A resume with the same `local` "
                "takes it%s.",
                commits.last.step,
                ", unless the later job has saved" if coordinator.claim.superseded else "",
            )
        failure, self._failure_at_close = self._failure_at_close, None
        if failure:
            raise failure

    def close(self) -> None:
        try:
            self._commits.close()
        finally:
            self._node.vacate()
