"""What a Checkpointer with `local` does in addition, call by call."""

from __future__ import annotations

import dataclasses
import functools
import socket
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from shardkeep.common import arguments
from shardkeep.common.deadline import TIMEOUT_WHEN_LEAVING, Deadline
from shardkeep.common.schema import Checkpoint, Step
from shardkeep.common.timings import PhaseTimer
from shardkeep.coordinator.comm import shared_warnings
from shardkeep.coordinator.comm.channel import Channel
from shardkeep.coordinator.committing import Landed
from shardkeep.coordinator.session import Job
from shardkeep.errors import CheckpointError, CheckpointWarning, UsageError, log, some, warn
from shardkeep.local_tier.claim_watcher import ClaimWatcher
from shardkeep.local_tier.commit import FastCommits
from shardkeep.local_tier.flush import StoredTensor
from shardkeep.local_tier.flushes import Flushes
from shardkeep.local_tier.node import Node, machine
from shardkeep.local_tier.select import TierFinder
from shardkeep.local_tier.topology import RankLocation, Topology, topology_of
from shardkeep.saving.failure_policy import Tolerance
from shardkeep.saving.pending import running_future
from shardkeep.saving.prepare import Agreed
from shardkeep.shard_io import catalog
from shardkeep.shard_io.catalog import Attempt, JobId
from shardkeep.shard_io.write.shard_writer import ChunkQueue


class Course(NamedTuple):
    """What becomes of one save after its fast commit."""

    is_flushed: bool
    future: Future[Checkpoint] | None
    """That of a durable save. It has failed already if the flush is skipped."""


def survey_cluster(channel: Channel, node: Node) -> Topology:
    """The round in which the ranks learn which of them share a node."""

    def seat() -> RankLocation:
        return RankLocation(node.token(), machine(), socket.gethostname(), node.local.url)

    def decide(seats: Sequence[Any]) -> tuple[Any, ...]:
        return dataclasses.astuple(topology_of([RankLocation(*it) for it in seats]))

    cluster = Topology(*channel.agree("nodes", seat, decide))
    alone = (
        f"This job has one node ({cluster.names[0]}), so a fast save has no second copy. It "
        "survives the loss of the job's processes, but not that of `local` or of the machine."
    )
    if len(cluster.partners) == 1:
        shared_warnings.announce_or_stop(channel, [alone])
    return cluster


class Tier:
    """Fast saves go through `job`, and flushes through `behind`, which has its own channel."""

    def __init__(
        self, job: Job, behind: Job, node: Node, cluster: Topology, max_failures: int
    ) -> None:
        tolerance = None
        if max_failures:
            missed = "is saved only on the nodes"
            tolerance = Tolerance(max_failures, job.channel, behind.root.deadline, missed)
        self.flushes = Flushes(behind, tolerance)
        self._job, self._node, self._cluster = job, node, cluster
        self._lookout = ClaimWatcher(job.lead.standing) if job.coordinator else None
        self._commits = FastCommits(job, node, cluster, self._lookout)
        self._own: JobId | None = None
        """Known to every rank once the job has saved."""
        self._flushed_for: JobId | None = None
        """The earlier job whose last save this one has flushed."""
        if job.coordinator:
            job.lead.standing.uses_nodes = False
        if self._commits.keeper:
            self._commits.keeper.occupy()

    def course_of(self, step: int, durable: Any) -> Course:
        """The first round of a save, where all ranks hear alike how the last flush has ended."""
        channel, flushes = self._job.channel, self.flushes
        flight = flushes.lane.flight

        def report() -> tuple[bool, bool]:
            arguments.checked_step(step)
            return arguments.checked_flag("durable", durable), not flight or flight.ends_within(0)

        def decide(reports: Sequence[Any]) -> tuple[bool, bool, bool, list[str]]:
            assert self._lookout is not None
            if odd := [rank for rank, it in enumerate(reports) if it[0] != reports[0][0]]:
                raise UsageError(
                    f"Every rank must pass the same `durable`, but rank 0 passed {reports[0][0]} "
                    f"and rank {some(odd)} did not. Nothing was written."
                )
            has_ended, lookout = all(it[1] for it in reports), self._lookout
            return has_ended, flushes.is_resting, lookout.misses_claim, lookout.news()

        def rounds() -> list[bool]:
            *facts, news = channel.agree("save", report, decide)
            if news:
                shared_warnings.announce_or_stop(channel, news)
            return facts

        has_ended, is_resting, misses_claim = channel.run_call(rounds)
        if durable and not has_ended and (skipped := flushes.skipped(step)):
            return Course(False, skipped)
        if durable or has_ended:
            flushes.take_outcome()
        if durable:
            return Course(True, running_future())
        return Course(has_ended and not is_resting and (flushes.is_owed or misses_claim), None)

    def persist(
        self, course: Course, agreed: Agreed, chunk_queue: ChunkQueue, timer: PhaseTimer
    ) -> Landed:
        """The work of a save's flight. It ends with the fast commit, and sets the flush going."""
        asked = course.future if course.is_flushed else None
        try:
            outcome = self._commits.commit(agreed, chunk_queue, timer, is_durable=bool(asked))
        except BaseException as error:
            if asked:
                asked.set_exception(error)
            raise
        self._own = agreed.attempt.job
        self.flushes.saved(outcome.stored)
        if course.is_flushed:
            self.flushes.start(timer, asked)
        if not (keeper := self._commits.keeper):
            return Landed(outcome.checkpoint, None)
        kept = self._commits.last, self.flushes.needed
        return Landed(outcome.checkpoint, functools.partial(keeper.tidy, self._own, *kept))

    def finder(self, step: Step) -> TierFinder:
        """Begin a resume. What it may leave behind is flushed first."""

        def resumed(attempt: Attempt | None, adopted: StoredTensor | None) -> None:
            self._commits.resumed(attempt, is_newest=step is None)
            self.flushes.resumed(adopted)

        stored = self.flushes.unflushed
        if stored and (not stored.is_adopted or step is not None) and self._may_flush(stored):
            self.flushes.flush_for_resume(must=step is not None)
            if self._job.coordinator:
                self._job.coordinator.janitor.finish()
        if keeper := self._commits.keeper:
            keeper.occupy()
        expected = self._commits.last if self.flushes.unflushed else None
        return TierFinder(self._job, step, self._node, self._cluster, expected, resumed)

    def flush_last(self) -> None:
        """Unless the job leaves on an error, flush its newest save. `conclude` raises a failure."""
        channel, flushes = self._job.channel, self.flushes
        flushes.take_for_close()
        if channel.deadline.is_leaving or channel.broken or not flushes.is_due_at_close:
            return
        try:
            if flushes.unflushed and self._may_flush(flushes.unflushed):
                flushes.flush_for_close()
        except (CheckpointError, CheckpointWarning) as error:
            flushes.give_up(error)

    def _may_flush(self, stored: StoredTensor) -> bool:
        """Another job's save is flushed only while it is the newest, and nobody else has come.

        The flush claims the root and goes on top. It would stop a live job, or bury later steps.
        """
        job, keeper, attempt = self._job, self._commits.keeper, stored.attempt

        def decide(are_alone: Sequence[bool]) -> tuple[bool, bool]:
            standing, claims = job.lead.standing, catalog.claims(job.root)
            later = (it for it in catalog.scan(job.root, among=attempt.__le__) if it.committed)
            is_in_root = not all(standing.has_found_damaged(it.place.name) for it in later)
            since = [other for other in claims if attempt.job < other != standing.id]
            is_last = attempt.job in claims and claims[-1] <= standing.id
            is_free = all(are_alone) and is_last and catalog.have_left_nodes(job.root, since)
            return is_in_root, is_free

        def look() -> tuple[bool, bool]:
            return job.channel.agree(
                "adopt", lambda: not keeper or keeper.is_left_alone(attempt), decide
            )

        if attempt.job == self._own:
            return True
        is_in_root, is_free = job.channel.run_call(look)
        if is_free and not is_in_root:
            self._flushed_for = attempt.job
            return True
        self.flushes.saved(None)
        if not is_in_root:
            warn(
                f"Step {attempt.step} was resumed from the nodes, and is not flushed to the root, "
                "because another job still runs there, or has come since. If this job is the one "
                "that trains, let it save.",
                speaks=job.channel.rank == 0,
            )
        return False

    def conclude(self) -> None:
        """If the root has the newest save, say so in the claim, and on a clean close clear up."""
        job, keeper, flushes = self._job, self._commits.keeper, self.flushes
        is_leaving = job.channel.deadline.is_leaving
        if job.coordinator and (flushes.has_settled or not self._commits.has_recorded):
            brief = Deadline(min(TIMEOUT_WHEN_LEAVING, job.root.deadline.timeout))
            try:
                job.coordinator.standing.leave_nodes(job.root.with_deadline(brief))
            except CheckpointError as error:
                log.warning("Nothing is lost, but a later resume may fear so: %s", error)
        ours = self._own or self._flushed_for
        if flushes.has_settled and keeper and ours and not is_leaving:
            keeper.clear(ours)
        if flushes.unflushed and self._commits.last and job.coordinator:
            log.warning(
                "Step %d is on the nodes, and the root may lack it, because %s. A resume with the "
                "same `local` takes it%s.",
                self._commits.last.step,
                "an exception is being handled" if is_leaving else "its flush has failed",
                ", unless the later job has saved" if job.lead.standing.superseded else "",
            )
        flushes.raise_failure()

    def hurry(self) -> None:
        self.flushes.lane.job.channel.hurry()

    def release(self) -> None:
        """Safe to call again."""
        if self._lookout:
            self._lookout.close()
        self._commits.close()
        self._node.vacate()
        self.flushes.lane.job.channel.close()
