"""Flushes a fast commit that an earlier job has left on the nodes, before its files are removed.

The flush is made by a *stand-in*: a job of one save, which ranks just above the job that it stands
in for. So the checkpoint lands where that job would have put it, below all that later jobs write,
and no later job is superseded. It deletes nothing.
"""

from __future__ import annotations

import contextlib
import errno
from collections.abc import Sequence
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
from shardkeep.local_tier.inventory import AttemptOnNode, FastCommits
from shardkeep.local_tier.node import Node
from shardkeep.local_tier.topology import Topology
from shardkeep.restoring.select import OnNodes
from shardkeep.shard_io import catalog
from shardkeep.shard_io.catalog import Attempt, JobId, ListedAttempt, marks


class _Report(NamedTuple):
    on_node: Sequence[AttemptOnNode]
    is_alone: bool
    """Whether no other job uses the node."""


class Survey(NamedTuple):
    """What the nodes hold that the root lacks."""

    claims: Sequence[JobId]
    lacking: Sequence[Attempt]
    """Other jobs' healthy fast commits that are newer than the root's usable checkpoints."""
    best: Attempt | None
    """The one of those that a resume would take."""
    on_nodes: OnNodes | None
    is_alone: bool
    """Whether no other job uses the nodes, or may be saving to the root since `best` was made."""


_SURVEY = Round[_Report, Survey]("survey")
_MANIFEST = Round[bytes | None, bool]("manifest")


class Rescuer:
    """Every method is collective."""

    def __init__(self, session: Session, node: Node, topology: Topology) -> None:
        self._session, self._node, self._topology = session, node, topology
        self._records: dict[str, bytes] = {}

    def before_first_save(self, resumed: Attempt | None) -> None:
        """For a job that has claimed the root, and has not resumed the newest checkpoint."""
        survey = self._survey()
        passed_over = survey.best or max(survey.lacking, default=None)
        if passed_over is None or passed_over == resumed:
            return
        what = "flushes it before its own first save"
        if not survey.best:
            what = "removes what they have of it, which is not enough to flush it"
        warning = (
            f"The nodes hold step {passed_over.step} of an earlier job, which the root lacks. This "
            f"job has not resumed it, and {what}. To go on from it, call `resume`, with no `step`, "
            "before the first save."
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

    def at_close(self, resumed: Attempt | None) -> Survey | None:
        """For a job that has saved nothing. It has `resumed` that commit, if the root lacked it.

        Returns what the root still lacks, or None if the files are another job's concern.
        """
        survey = self._survey()
        with contextlib.suppress(SupersededError):
            if survey.is_alone:
                self._flush(survey)
                left = filter(None, (*survey.lacking, resumed))
                lacking = [it for it in left if not survey.best or it > survey.best]
                return survey._replace(lacking=lacking)
        if resumed and survey.best:
            warn(
                f"Step {resumed.step} was resumed from the nodes, and is not flushed to the root, "
                "because another job still runs there, or has come since. If this job is the one "
                "that trains, let it save.",
                speaks=self._session.channel.rank == 0,
            )
        return None

    def _survey(self) -> Survey:
        channel, report = self._session.channel, _Report((), is_alone=True)
        with channel.round(_SURVEY) as surveying:
            if self._topology.is_leader(channel.rank):
                self._records, on_node = inventory.list_node(self._node)
                report = _Report(on_node, not self._node.has_other_occupant())
            if reports := surveying.gather(report):
                by_node = [reports[ranks[0]].on_node for ranks in self._topology.members]
                is_alone = all(it.is_alone for it in reports)
                surveying.broadcast(self._judge(inventory.combine(by_node), is_alone))
        return surveying.answer

    def _judge(self, found: FastCommits, is_alone: bool) -> Survey:
        """On rank 0."""
        root, coordinator = self._session.root, self._session.require_coordinator()
        own, claims = coordinator.claim.id, catalog.claims(root)
        found = {attempt: it for attempt, it in found.items() if own != attempt.job in claims}
        top = self._newest_usable(catalog.scan(root, enough=self._has_usable)) if found else None
        above = catalog.parse_attempt(top.location.name) if top else None
        newer = {attempt: it for attempt, it in found.items() if not above or attempt > above}
        newer = inventory.with_parent_in_root(root, newer, top)
        lacking = [attempt for attempt, it in newer.items() if self._is_healthy(it.header.diverged)]
        if (best := next((it for it in inventory.usable(newer) if it in lacking), None)) is None:
            return Survey(claims, lacking, None, None, is_alone)
        jobs_since = [job for job in claims if best.job < job != own]
        is_alone = is_alone and catalog.have_left_nodes(root, jobs_since)
        on_nodes = inventory.locate(root, best, found[best], top)
        return Survey(claims, lacking, best, on_nodes, is_alone)

    def _is_healthy(self, diverged: Sequence[str]) -> bool:
        return not (diverged and self._session.require_coordinator().divergence.is_on)

    def _newest_usable(self, found: list[ListedAttempt]) -> ListedAttempt | None:
        """Of the root's checkpoints: one that is healthy, and not known to be damaged."""
        lineage = self._session.require_coordinator().lineage
        for it in reversed(found):
            is_healthy = it.commit is not None and self._is_healthy(it.commit.diverged)
            is_damaged = lineage.is_damaged(it.location.name)
            if is_healthy and not is_damaged and not marks.has(it.location, marks.DAMAGED):
                return it
        return None

    def _has_usable(self, found: list[ListedAttempt]) -> bool:
        return self._newest_usable(found) is not None

    def _flush(self, survey: Survey) -> None:
        attempt, on_nodes = survey.best, survey.on_nodes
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
            stand_in, name = None, None
            with channel.all_or_none("stand in"):
                if channel.rank == 0:
                    stand_in = self._stand_in(attempt, survey.claims)
                    stack.callback(stand_in.retention.close)
                    stand_in.note_resume(commit.name, commit, on_nodes.parent)
                    if commit.named_resume:
                        stand_in.note_named_resume(commit.named_resume)
                    name = stand_in.claim.new_name(attempt.step)
            session = Session(root, channel, stand_in)
            result = flush(session, save, name, PhaseTimer("save"), prunes=False)
        if channel.rank == 0:
            log.info(
                "Flushed step %d of an earlier job to %s", attempt.step, result.checkpoint.path
            )

    def _stand_in(self, attempt: Attempt, claims: Sequence[JobId]) -> Coordinator:
        """On rank 0. It also ranks above earlier stand-ins, whose commits may be damaged."""
        root, own = self._session.root, self._session.require_coordinator().claim.id
        stand_in = Coordinator(
            root, RetentionPolicy(), one_shot=False, prepares_in_pause=True, check_finite=False
        )
        follows = max(job for job in claims if job.epoch == attempt.job.epoch and job != own)
        stand_in.claim.become_stand_in(follows, tolerated=claims)
        return stand_in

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
