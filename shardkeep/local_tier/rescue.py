"""Flushes a fast commit that an earlier job has left on the nodes, before its files are removed.

The flush is made by a *recovery job*, which has one save, and whose id sorts just after that of the
earlier job. So the checkpoint lands where that job would have put it, below all that later jobs
write, and no later job is superseded. It deletes nothing.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import itertools
from collections.abc import Collection, Sequence
from typing import NamedTuple

from shardkeep.common import records
from shardkeep.common.background import warn_or_log
from shardkeep.common.schema import Commit
from shardkeep.common.timings import PhaseTimer
from shardkeep.coordinator.comm import shared_warnings
from shardkeep.coordinator.comm.messages import Round
from shardkeep.coordinator.coordinator import Coordinator
from shardkeep.coordinator.retention_policy import RetentionPolicy
from shardkeep.coordinator.session import Session
from shardkeep.errors import CorruptCheckpointError, StorageError, SupersededError, log, warn
from shardkeep.local_tier import inventory
from shardkeep.local_tier.flush import SaveOnNodes, flush
from shardkeep.local_tier.inventory import AttemptOnNode, FastCommit, FastCommits
from shardkeep.local_tier.node import Node
from shardkeep.local_tier.topology import Topology
from shardkeep.restoring.select import OnNodes
from shardkeep.shard_io import catalog
from shardkeep.shard_io.catalog import Attempt, JobId, ListedAttempt, ancestry, marks


class _Report(NamedTuple):
    on_node: Sequence[AttemptOnNode]
    is_alone: bool
    """Whether no other job uses the node."""


class Survey(NamedTuple):
    """What the nodes hold that the root lacks."""

    claims: Sequence[JobId]
    lacking: Sequence[Attempt]
    """Other jobs' healthy fast commits, which no usable checkpoint in the root continues."""
    to_flush: Attempt | None
    """The newest of those that is whole."""
    on_nodes: OnNodes | None
    is_alone: bool
    """Whether no other job uses the nodes, or may have saved to the root since `to_flush`."""


_SURVEY = Round[_Report, Survey]("survey")
_MANIFEST = Round[bytes | None, bool]("manifest")


class Rescuer:
    """Every method is collective."""

    def __init__(self, session: Session, node: Node, topology: Topology) -> None:
        self._session, self._node, self._topology = session, node, topology
        self._records: dict[str, bytes] = {}

    def before_first_save(self, resumed: Attempt | None, damaged: Collection[Attempt]) -> bool:
        """For a job that has claimed the root. Returns whether it must prepare the root again.

        Rank 0 passes the commits that its resume has found `damaged`.
        """
        survey = self._survey(damaged)
        passed_over = survey.to_flush or max(survey.lacking, default=None)
        if passed_over is None or passed_over == resumed:
            return False
        what = "flushes it before its own first save"
        if not survey.to_flush:
            what = "removes what they have of it, which is not enough to flush it"
        warning = (
            f"The nodes hold step {passed_over.step} of an earlier job, which the root lacks. This "
            f"job has not resumed it, and {what}. To go on from it, resume it before saving."
        )
        shared_warnings.announce_or_stop(self._session.channel, [warning])
        try:
            self._flush(survey)
        except CorruptCheckpointError as error:
            warn_or_log(f"Step {passed_over.step} is damaged on the nodes, and is lost. {error}")
        except StorageError as error:
            raise StorageError(
                error.errno or errno.EIO,
                f"Nothing was saved, because step {passed_over.step} of an earlier job must be "
                f"flushed first. `shardkeep clean` on each node gives that step up. "
                f"{error.strerror or error}",
            ) from error
        if coordinator := self._session.coordinator:
            coordinator.branch_again()
        return True

    def at_close(self, resumed: Attempt | None, damaged: Collection[Attempt]) -> Survey | None:
        """For a job that has saved nothing. It has `resumed` that commit, if the root lacked it.

        Returns what the root still lacks, or None if the files are another job's concern.
        """
        survey = self._survey(damaged)
        with contextlib.suppress(SupersededError):
            if survey.is_alone:
                self._flush(survey, is_newest=True)
                left = filter(None, (*survey.lacking, resumed))
                lacking = [it for it in left if not survey.to_flush or it > survey.to_flush]
                return survey._replace(lacking=lacking)
        if resumed and survey.to_flush:
            warn(
                f"Step {resumed.step} was resumed from the nodes, and is not flushed to the root, "
                "because another job still runs there, or has come since. If this job is the one "
                "that trains, let it save.",
                speaks=self._session.channel.rank == 0,
            )
        return None

    def _survey(self, damaged: Collection[Attempt]) -> Survey:
        channel, report = self._session.channel, _Report((), is_alone=True)
        with channel.round(_SURVEY) as surveying:
            if self._topology.is_leader(channel.rank):
                self._records, on_node = inventory.list_node(self._node)
                report = _Report(on_node, not self._node.has_other_occupant())
            if reports := surveying.gather(report):
                by_node = [reports[ranks[0]].on_node for ranks in self._topology.members]
                found = inventory.combine(by_node)
                intact = {attempt: it for attempt, it in found.items() if attempt not in damaged}
                surveying.broadcast(self._judge(intact, all(it.is_alone for it in reports)))
        return surveying.answer

    def _judge(self, found: FastCommits, is_alone: bool) -> Survey:
        """On rank 0."""
        root, coordinator = self._session.root, self._session.require_coordinator()
        own, claims = coordinator.claim.id, catalog.claims(root)
        found = {
            attempt: it
            for attempt, it in found.items()
            if attempt.job != own and attempt.job in claims
        }
        top = next(iter(catalog.commits(root, catalog.has_commit)), None) if found else None
        found = inventory.with_parent_in_root(root, found, top)
        whole = inventory.whole_in_lineage(found)
        above = catalog.parse_attempt(top.location.name) if top else None
        # Parts of a commit are worth a warning only while no later job has moved on.
        of_use = (it for it in found if it in whole or above is None or it > above)
        lacking = [it for it in of_use if self._is_lacking(it, found[it])]
        if (to_flush := next((it for it in lacking if it in whole), None)) is None:
            return Survey(claims, lacking, None, None, is_alone)
        jobs_since = [job for job in claims if job > to_flush.job and job != own]
        is_alone = is_alone and catalog.have_left_nodes(root, jobs_since)
        on_nodes = inventory.locate(root, to_flush, found[to_flush], top)
        return Survey(claims, lacking, to_flush, on_nodes, is_alone)

    def _is_lacking(self, attempt: Attempt, commit: FastCommit) -> bool:
        """Whether it is healthy, and the root has neither it nor a usable one that continues it."""
        coordinator = self._session.require_coordinator()

        def has_diverged(names: Sequence[str]) -> bool:
            return bool(names) and coordinator.divergence.is_on

        def replaces(listed: ListedAttempt) -> bool:
            record, folder = listed.commit, listed.location
            if record is None or record.run != commit.header.run or has_diverged(record.diverged):
                return False
            is_damaged = coordinator.lineage.is_damaged(folder.name)
            has_abandoned = ancestry.within(record.abandoned_ranges or (), [attempt])
            return not (has_abandoned or is_damaged or marks.has(folder, marks.DAMAGED))

        if has_diverged(commit.header.diverged):
            return False
        later = catalog.scan(
            self._session.root, among=attempt.__le__, enough=lambda it: any(map(replaces, it))
        )
        return not any(map(replaces, later))

    def _flush(self, survey: Survey, *, is_newest: bool = False) -> None:
        """An adapter's `on_commit` is called only if `is_newest`. Otherwise a save abandons it."""
        attempt, on_nodes = survey.to_flush, survey.on_nodes
        if not (attempt and on_nodes):
            return
        root, channel, topology = self._session.root, self._session.channel, self._topology
        folder = self._node.folder_of(attempt)
        record = self._records.get(str(attempt))
        commit = records.decode_commit(
            inventory.fetch_record(channel, topology, on_nodes, record), folder.url
        )
        manifest = self._fetch_manifest(attempt, commit, on_nodes)
        save = SaveOnNodes.adopt(commit, manifest, folder, on_nodes, topology, channel.rank)

        with contextlib.ExitStack() as stack:
            recovery, name = None, None
            with channel.all_or_none("recover"):
                if channel.rank == 0:
                    recovery = self._recovery(attempt, survey.claims)
                    stack.callback(recovery.retention.close)
                    if is_newest:
                        recovery.on_commit = self._session.require_coordinator().on_commit
                    recovery.note_resume(commit.name, commit, on_nodes.parent)
                    if commit.named_resume:
                        recovery.note_named_resume(commit.named_resume)
                    name = recovery.claim.new_name(attempt.step)
            session = Session(root, channel, recovery)
            result = flush(session, save, name, PhaseTimer("save"), prunes=False)
            if result.after_commit:
                result.after_commit()
        if channel.rank == 0:
            log.info(
                "Flushed step %d of an earlier job to %s", attempt.step, result.checkpoint.path
            )

    def _recovery(self, attempt: Attempt, claims: Sequence[JobId]) -> Coordinator:
        """On rank 0. It also sorts after earlier recovery jobs, whose commits may be damaged."""
        root = self._session.root
        recovery = Coordinator(
            root, RetentionPolicy(), one_shot=False, prepares_in_pause=True, check_finite=False
        )
        later = (job for job in claims if job > attempt.job)
        recoveries = itertools.takewhile(functools.partial(catalog.is_recovery, root), later)
        follows = max(recoveries, default=attempt.job)
        recovery.claim.become_recovery(follows, tolerated=claims)
        return recovery

    def _fetch_manifest(self, attempt: Attempt, commit: Commit, on_nodes: OnNodes) -> bytes:
        """Rank 0 gets the manifest, from the first node that has it intact."""
        channel = self._session.channel
        for node in on_nodes.nodes_by_file[-1]:
            with channel.round(_MANIFEST) as fetching:
                is_asked = channel.rank == self._topology.members[node][0]
                found = fetching.gather(self._read_manifest(attempt, commit) if is_asked else None)
                fetching.broadcast(any(found))
            if fetching.answer:
                return next(filter(None, found), b"")
        raise CorruptCheckpointError(f"No node has an intact manifest of {attempt}.")

    def _read_manifest(self, attempt: Attempt, commit: Commit) -> bytes | None:
        with contextlib.suppress(StorageError, FileNotFoundError):
            data = (self._node.folder_of(attempt) / catalog.MANIFEST).read(commit.manifest_size)
            if records.checksum(data) == commit.manifest_checksum:
                return data
        return None
