"""Flushes the fast commits that earlier jobs have left on the nodes, before they are removed.

Each flush is made by a *recovery job*, which has one save, and whose id sorts just after that of
the earlier job. So the checkpoint lands where that job would have put it, below all that later jobs
write, and no later job is superseded. It deletes nothing. `lacking.py` picks the commits.
"""

from __future__ import annotations

import contextlib
import dataclasses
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
from shardkeep.local_tier.inventory import AttemptOnNode
from shardkeep.local_tier.lacking import Lacking
from shardkeep.local_tier.node import Node
from shardkeep.local_tier.topology import Topology
from shardkeep.restoring.select import OnNodes
from shardkeep.shard_io import catalog
from shardkeep.shard_io.catalog import Attempt, JobId


class _Report(NamedTuple):
    on_node: Sequence[AttemptOnNode]
    is_alone: bool
    """Whether no other job uses the node."""


class Survey(NamedTuple):
    """The oldest fast commit that the root lacks, and that would be lost with its files."""

    attempt: Attempt
    on_nodes: OnNodes | None
    """None if the nodes have only a part of it."""
    is_continued: bool
    """Whether this job has resumed it, or a commit that continues it."""
    claims: Sequence[JobId]
    is_alone: bool
    """Whether no other job uses the nodes, or may have saved to the root since that commit."""


_SURVEY = Round[_Report, Survey | None]("survey")
_MANIFEST = Round[bytes | None, bool]("manifest")
_LEFT_TO_ANOTHER = (
    "because another job still runs there, or has come since. If this job is the one that trains, "
    "let it save."
)


class Rescuer:
    """Every method is collective."""

    def __init__(self, session: Session, node: Node, topology: Topology) -> None:
        self._session, self._node, self._topology = session, node, topology
        self._records: dict[str, bytes] = {}

    def before_first_save(
        self, resumed: Attempt | None, unusable: Collection[Attempt]
    ) -> list[Attempt]:
        """For a job that has claimed the root. It must prepare that again if this returns any.

        Rank 0 passes the commits that its resume has found `unusable`.
        """
        done: list[Attempt] = []
        while survey := self._survey(resumed, {*unusable, *done}, saves=True):
            done.append(survey.attempt)
            step = survey.attempt.step
            if not survey.is_continued:
                self._warn_of_passing_over(survey)
            try:
                name = self._flush(survey)
            except CorruptCheckpointError as error:
                warn_or_log(f"Step {step} is damaged on the nodes, and is lost. {error}")
                continue
            except StorageError as error:
                raise StorageError(
                    error.errno or errno.EIO,
                    f"Nothing was saved, because step {step} of an earlier job must be flushed "
                    f"first. `shardkeep clean` on each node gives that step up. "
                    f"{error.strerror or error}",
                ) from error
            if name and (coordinator := self._session.coordinator):
                coordinator.note_recovery(str(name), is_continued=survey.is_continued)
        return done

    def _warn_of_passing_over(self, survey: Survey) -> None:
        what = "flushes it before its own first save"
        if not survey.on_nodes:
            what = "removes what they have of it, which is not enough to flush it"
        warning = (
            f"The nodes hold step {survey.attempt.step} of an earlier job, which the root lacks. "
            f"This job has not resumed it, and {what}. To go on from it, resume it before saving."
        )
        shared_warnings.announce_or_stop(self._session.channel, [warning])

    def at_close(self, resumed: Attempt | None, unusable: Collection[Attempt]) -> list[Attempt]:
        """For a job that has saved nothing. It has `resumed` that commit, if the root lacked it.

        Returns the commits that it has flushed. Nobody has asked for that, so a failure only warns.
        """
        channel, problem = self._session.channel, None
        flushed: list[Attempt] = []
        try:
            with channel.call():
                while survey := self._survey(resumed, {*unusable, *flushed}, saves=False):
                    if not survey.is_alone:
                        problem = _LEFT_TO_ANOTHER if resumed else None
                        break
                    self._flush(survey, is_newest=True)
                    flushed.append(survey.attempt)
        except SupersededError:
            problem = _LEFT_TO_ANOTHER if resumed else None
        except (StorageError, CorruptCheckpointError) as error:
            problem = f"and it stays there. {error}"
        if problem:
            what = f"Step {resumed.step} was resumed from" if resumed else "A step may be only on"
            warn(
                f"{what} the nodes, and is not flushed to the root, {problem}",
                speaks=channel.rank == 0,
            )
        return flushed

    def _survey(
        self, resumed: Attempt | None, ignored: Collection[Attempt], *, saves: bool
    ) -> Survey | None:
        channel, report = self._session.channel, _Report((), is_alone=True)
        with channel.round(_SURVEY) as surveying:
            if self._topology.is_leader(channel.rank):
                self._records, on_node = inventory.list_node(self._node)
                report = _Report(on_node, not self._node.has_other_occupant())
            if reports := surveying.gather(report):
                by_node = [reports[ranks[0]].on_node for ranks in self._topology.members]
                found = inventory.combine(by_node)
                coordinator = self._session.require_coordinator()
                lacking = Lacking(self._session.root, coordinator, found, ignored, saves=saves)
                is_alone = all(it.is_alone for it in reports)
                surveying.broadcast(self._judge(lacking, resumed, is_alone))
        return surveying.answer

    def _judge(self, lacking: Lacking, resumed: Attempt | None, is_alone: bool) -> Survey | None:
        """On rank 0."""
        if (attempt := lacking.oldest(resumed)) is None:
            return None
        root, own = self._session.root, self._session.require_coordinator().claim.id
        commit = lacking.commits[attempt]
        jobs_since = [job for job in lacking.claims if job > attempt.job and job != own]
        return Survey(
            attempt=attempt,
            on_nodes=inventory.locate(root, attempt, commit, lacking.top)
            if commit.is_whole
            else None,
            is_continued=resumed is not None and lacking.continues(resumed, attempt),
            claims=lacking.claims,
            is_alone=is_alone and catalog.have_left_nodes(root, jobs_since),
        )

    def _flush(self, survey: Survey, *, is_newest: bool = False) -> Attempt | None:
        """Returns its name in the root, on rank 0.

        An adapter's `on_commit` is called only if `is_newest`. Otherwise a save follows it.
        """
        attempt, on_nodes = survey.attempt, survey.on_nodes
        if not on_nodes:
            return None
        root, channel, topology = self._session.root, self._session.channel, self._topology
        folder = self._node.folder_of(attempt)
        record = self._records.get(str(attempt))
        commit = records.decode_commit(
            inventory.fetch_record(channel, topology, on_nodes, record), folder.url
        )
        manifest = self._fetch_manifest(attempt, commit, on_nodes)
        save = SaveOnNodes.adopt(commit, manifest, folder, on_nodes, topology, channel.rank)
        proposal = save.proposal and dataclasses.replace(save.proposal, recovered_from=commit.name)
        save = dataclasses.replace(save, proposal=proposal)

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
        return name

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
