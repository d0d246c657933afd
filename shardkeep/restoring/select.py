"""The first rounds of a restore, in which the ranks settle on a checkpoint, and its opening."""

from __future__ import annotations

import posixpath
from collections.abc import Sequence
from typing import Any, NamedTuple

from shardkeep.common import records
from shardkeep.common.schema import Step
from shardkeep.coordinator.comm.channel import Channel
from shardkeep.coordinator.session import Job
from shardkeep.errors import UsageError, some
from shardkeep.restoring import shared_reads
from shardkeep.restoring.shared_reads import SharedReader
from shardkeep.restoring.sources import CheckpointSource
from shardkeep.shard_io import catalog
from shardkeep.shard_io.catalog import Attempt, JobId, other_tools
from shardkeep.shard_io.catalog.selector import CheckpointSelector
from shardkeep.shard_io.storage.base import StoragePath


class Asking(NamedTuple):
    """Every rank's first message, and its message after each checkpoint that has failed."""

    step: Step
    failure: str | None
    missed_a_file: bool
    held: Any
    """What the rank's node has, with a fast tier."""


class Offer(NamedTuple):
    """The checkpoint that the coordinator has chosen."""

    name: str
    """Of its directory in the source; empty if the source is that directory."""
    record: bytes
    damage: Sequence[str]
    """What was wrong with the newer ones."""
    is_pinned: bool
    shares_reads: bool
    on_nodes: Any = None
    """Which nodes have it, with a fast tier."""


class Finder:
    """Finds checkpoints in one place. `job` is the one that resumes, and so goes on from there."""

    def __init__(self, channel: Channel, place: StoragePath, step: Step, job: Job | None) -> None:
        self.notices: Sequence[str] = ()
        """The warnings that go with the last answer."""
        self._channel, self._place, self._step, self._job = channel, place, step, job
        self._selector = CheckpointSelector(place, step, falls_back=True)

    def ask(self, failure: str | None, *, missed_a_file: bool) -> Offer | None:
        """The next checkpoint to try, after the `failure` of the last. None if there is none."""

        def decide(messages: Sequence[Any]) -> tuple[Offer | None, list[str]]:
            askings = [Asking(*message) for message in messages]
            if any(it.step != self._step for it in askings):
                raise UsageError("Every rank must ask for the same step. Nothing was changed.")
            try:
                return self._choose(askings)
            finally:  # The job may go on after a resume that has failed.
                if self._job:
                    for url in self._selector.damage:
                        self._job.lead.standing.found(posixpath.basename(url), damaged=True)

        offer, self.notices = self._channel.agree(
            "restore", lambda: Asking(self._step, failure, missed_a_file, self._held()), decide
        )
        return offer and Offer(*offer)

    def _held(self) -> Any:
        return None

    def _choose(self, askings: Sequence[Asking]) -> tuple[Offer | None, list[str]]:
        self._reject(askings)
        offer, standing = self._from_root(), self._job and self._job.lead.standing
        if not standing or standing.has_claimed or self._step is not None:
            return offer, []
        advice = "To resume them, pass the `local` that it had, before this job saves."
        floor = catalog.parse_attempt(offer.name) if offer else None
        return offer, self._of_lost_steps(catalog.claims(self._place), floor, advice)

    def _reject(self, askings: Sequence[Asking]) -> None:
        if failure := askings[0].failure:
            missed = any(it.missed_a_file for it in askings)
            self._selector.reject(failure, missing_elsewhere=missed)

    def _from_root(self) -> Offer | None:
        if (choice := self._selector.choose()) is None:
            return None
        folder, commit = choice
        return Offer(
            "" if folder.url == self._place.url else folder.name,
            records.encode_commit(commit),
            list(self._selector.damage.values()),
            self._selector.is_pinned,
            shared_reads.pays(self._channel, self._place, catalog.describe(folder, commit).nbytes),
        )

    def _of_lost_steps(
        self, jobs: Sequence[JobId], floor: Attempt | None, advice: str
    ) -> list[str]:
        """The warning for the root's last jobs, of which this one can see no whole fast commit.

        Those before the job of `floor`, the root's newest checkpoint, have been dealt with.
        """
        recent = [job for job in jobs if floor is None or job >= floor.job]
        claim = catalog.last_to_use_nodes(self._place, recent)
        if claim is None:
            return []
        return [
            f"Steps may be lost: another job in {self._place} (process {claim.pid} on "
            f"{claim.host}) has saved to its nodes and has not closed, and none of those saves is "
            f"whole on this job's nodes. That is no loss if it still runs. {advice}"
        ]

    def of_other_tools(self) -> list[str]:
        """The warning for a root with no commit, if training seems to have saved there before."""
        if not (found := other_tools.checkpoints_in(self._place)):
            return []
        return [
            f"{self._place} holds no Shardkeep checkpoint, so nothing was resumed, but it seems to "
            f"hold another tool's: {some(found)}. To start from one, pass its path to "
            "`shardkeep.restore`."
        ]

    def relay(self, offer: Offer) -> SharedReader | None:
        """What the ranks read through, if they read together. The caller closes it."""
        return SharedReader(self._channel, None) if offer.shares_reads else None

    def open(self, offer: Offer, through: SharedReader | None) -> CheckpointSource:
        folder = self._folder_of(offer)
        return CheckpointSource(folder, records.decode_commit(offer.record, folder.url), through)

    def _folder_of(self, offer: Offer) -> StoragePath:
        return self._place / offer.name if offer.name else self._place

    def newest_seen(self) -> Attempt | None:
        return self._selector.newest_seen

    def finish(self) -> None:
        """Tell the job whether its next save may abandon commits that it has not seen."""
        if self._job and self._job.coordinator:
            standing = self._job.lead.standing
            if self._step is None and self._place.url == standing.root.url:
                standing.expect_newest(self.newest_seen())
            else:
                standing.roll_back()

    def restored(self, offer: Offer, source: CheckpointSource, *, in_full: bool) -> None:
        """Every rank has applied all or part of the checkpoint."""
        if self._job and self._job.coordinator:
            commit = source.commit
            self._job.lead.resumed(source.folder.name, commit, commit.name, in_full=in_full)
