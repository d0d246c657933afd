"""What rank 0 has in addition: the job's claim, its lineage, the planner and retention."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterable
from typing import Any

from shardkeep.common import launcher
from shardkeep.common.schema import Commit, NamedResume
from shardkeep.common.threads import DaemonThreadPool, reusing_call_thread
from shardkeep.coordinator.claim import WriterClaim
from shardkeep.coordinator.divergence import DivergenceCheck
from shardkeep.coordinator.job_log_writer import JobLogWriter
from shardkeep.coordinator.lineage import Lineage
from shardkeep.coordinator.planner import Planner
from shardkeep.coordinator.retention import RetentionManager
from shardkeep.coordinator.retention_policy import RetentionPolicy
from shardkeep.coordinator.root_listing import RootListing
from shardkeep.errors import CheckpointError, SupersededError, UsageError
from shardkeep.shard_io import catalog
from shardkeep.shard_io.catalog import Attempt, damage
from shardkeep.shard_io.storage.base import StoragePath


class Coordinator:
    """The state and the decisions that only rank 0 has. Making one only reads the root.

    Methods take the root as an argument, because each calling thread has its own deadline.

    Args:
        root: With the deadline of the work that may have to wait for retention.
        policy: Which checkpoints the job keeps.
        one_shot: Whether the root is a path of `shardkeep.save`.
        prepares_in_pause: If True, a save prepares the root before it returns, so that
            `save` itself raises a refusal. If False, no pause waits for the storage.
        saves_at_once: Whether the first save follows with no training in between. On an object
            store the root is then not listed a second time.
        check_finite: If False, no checkpoint counts as diverged.
    """

    def __init__(
        self,
        root: StoragePath,
        policy: RetentionPolicy,
        *,
        one_shot: bool,
        prepares_in_pause: bool,
        saves_at_once: bool = False,
        check_finite: bool = True,
    ) -> None:
        with DaemonThreadPool("list", 1 if root.is_on_disk else 2, root.deadline) as workers:
            looks = [catalog.check_is_folder, RootListing.read]
            listing: RootListing = workers.map(lambda look: look(root), looks, f"reading {root}")[1]
        self._recent_listing = listing if saves_at_once and not root.is_on_disk else None
        self.policy = policy
        self.claim = WriterClaim(root, listing, one_shot=one_shot)
        self.launch = launcher.this_launch()
        self.planner = Planner()
        self.divergence = DivergenceCheck(is_on=check_finite)
        self.job_log = JobLogWriter(self.claim)
        self.retention = RetentionManager(
            root, policy, self.claim, self.job_log, check_finite=check_finite
        )
        self.lineage = Lineage(run=str(self.claim.id))
        """Any thread may read it. It is only ever replaced, by `_update_lineage`."""
        if one_shot:  # Each one-shot save replaces all earlier ones, so none is abandoned.
            self.lineage = Lineage(self.lineage.run, None, ((0, ()),), needs_branch_point=False)
        self.warnings: list[str] = []
        """What a save has found out about the root, for every rank to warn of."""
        self.has_read_back = self.claim.is_continued
        """Whether a commit of this job has been found in the way that a resume would find it."""
        self.on_commit: Callable[[StoragePath, Commit], None] | None = None
        """For an adapter: called with the root after each commit there, in the save's thread."""
        self._prepares_in_pause = prepares_in_pause
        self._is_root_checked = False
        self._lock = threading.Lock()
        self._opening_listing: RootListing | None = None
        """Lets the first pause refuse a wrong root without a request to the storage."""
        if not prepares_in_pause:
            with contextlib.suppress(CheckpointError):  # `prepare_root` reads it again, and raises.
                self._opening_listing = listing.with_records(root)

    def begin_attempt(self, root: StoragePath, step: int) -> Attempt:
        """In the pause: name a save's attempt."""
        if self._opening_listing and not self.claim.superseded:
            try:
                self._check_listing(root, self._opening_listing)
            except UsageError:  # The root may have been put right since the job opened.
                self._check_listing(root, RootListing.read(root).with_records(root))
            self._opening_listing = None
        attempt = self.claim.next_attempt(step)
        if self._prepares_in_pause and not self.retention.is_busy:
            self.prepare_root(root, attempt)
        return attempt

    def is_root_ready(self, root: StoragePath) -> bool:
        """Whether the ranks may write their shards without a call of `prepare_root` first."""
        lineage = self.lineage
        is_prepared = (
            self._is_root_checked
            and self.claim.is_current(lineage)
            and not lineage.needs_branch_point
            and not lineage.wants_newest
        )
        if self.retention.is_busy:  # On a disk, the shards need the room that it is making.
            return is_prepared and not root.is_on_disk
        return is_prepared and (self._prepares_in_pause or self.retention.is_ready)

    @reusing_call_thread()
    def prepare_root(self, root: StoragePath, attempt: Attempt, *, makes_room: bool = True) -> None:
        """Do all that must precede the first file of `attempt`.

        That is: check the root, record the lineage, write the claim, and make room. Clean-up
        removes only the attempts of jobs that have a claim, so the claim must precede the files.
        """
        attempts = None if self._is_root_checked else self._check_root(root)
        self._check_no_unseen_commit(root, attempts)  # The claim would stop the job that is ahead.
        if self.lineage.needs_branch_point:
            listed = catalog.attempts(root) if attempts is None else attempts
            branched = self.lineage.branched(root, attempt, listed)
            self._update_lineage(branch_points=branched.branch_points, needs_branch_point=False)
        self.claim.write(root, self.lineage, may_be_empty=True)
        # With the claim in place, no earlier job can commit any more.
        self._check_no_unseen_commit(root, None)
        self._update_lineage(wants_newest=False)
        if makes_room and (root.is_on_disk or not self.retention.is_busy):
            self.warnings += self.retention.prepare(root, self.lineage, attempt)
        self.claim.write(root, self.lineage)  # A full disk may have had no room for it until now.

    def note_commit(self, root: StoragePath, attempt: Attempt) -> None:
        self.has_read_back = True
        self.claim.note_commit(root, attempt)
        self._update_lineage(parent=str(attempt))

    def note_damage(self, name: str, *, is_damaged: bool = True) -> None:
        """Note what reading a checkpoint has shown."""
        others = self.lineage.damaged - {name}
        self._update_lineage(damaged=others | {name} if is_damaged else others)

    def note_named_resume(self, named: NamedResume) -> None:
        """The job begins by naming a checkpoint. Each of its commits records that."""
        self._update_lineage(named_resume=named)

    def note_resume(self, name: str, commit: Commit, parent: str | None) -> None:
        """Continue from the checkpoint in the directory `name`.

        `parent` is the newest of its lineage that the root has. That is the checkpoint itself,
        unless only the nodes have it.
        """
        attempt = catalog.parse_attempt(name)
        if attempt is None or attempt.job != self.claim.id:
            self._is_root_checked = False
        self.warnings = []
        self._update_lineage(run=commit.run, parent=parent, resumed=commit, needs_branch_point=True)
        self.retention.note_resume(attempt, commit)
        self.job_log.note_resume(commit, is_durable=parent == commit.name)

    def note_recovery(self, name: str, *, is_continued: bool) -> None:
        """A checkpoint has been added below this job's, for its lineage to take in or to skip."""
        if is_continued:
            self._update_lineage(parent=name, needs_branch_point=True)
        else:
            self._update_lineage(skipped=self.lineage.skipped | {name}, needs_branch_point=True)

    def note_newest_wanted(self, newest_seen: Attempt | None) -> None:
        """A resume asked for the newest checkpoint, so the next save must not abandon a newer."""
        # Once this job's claim is in place and checked, no earlier job can commit any more.
        is_open = self.lineage.wants_newest or not self.claim.exists
        self._update_lineage(wants_newest=is_open, newest_seen=newest_seen)

    def note_rollback(self) -> None:
        """A resume named an older checkpoint, so the next save may abandon newer ones."""
        self._update_lineage(wants_newest=False)

    def refuse_unseen_commits(self, root: StoragePath, commits: Iterable[Attempt]) -> None:
        """Raise if another job made one of these commits after this job's resume."""
        if unseen := self.lineage.unseen(commits, self.claim.id):
            resumed = self.lineage.resumed
            raise SupersededError(
                f"Another job has committed step {max(unseen).step} to {root} since this job "
                f"resumed {f'step {resumed.step}' if resumed else 'no checkpoint'}. Saving would "
                "abandon that progress, so nothing was saved. Stop this job if it is a duplicate. "
                "Otherwise resume again: from the newest checkpoint to go on, or from an older "
                "one that you name, as with `step=`, to roll back on purpose."
            )

    def _check_no_unseen_commit(self, root: StoragePath, attempts: list[Attempt] | None) -> None:
        if self.lineage.wants_newest:
            listed = catalog.attempts(root) if attempts is None else attempts
            unseen = self.lineage.unseen(listed, self.claim.id)
            found = zip(unseen, catalog.read_commits(root, unseen), strict=True)
            commits = (attempt for attempt, it in found if it.committed)
            # A recovery job's commit is no new progress: the resume has warned of it.
            self.refuse_unseen_commits(
                root, (it for it in commits if not catalog.is_recovery(root, it.job))
            )

    def _check_root(self, root: StoragePath) -> list[Attempt]:
        """Check the root as it is now. Returns its attempts."""
        recent, self._recent_listing = self._recent_listing, None
        listing = (recent or RootListing.read(root)).with_records(root)
        self._check_listing(root, listing)
        for name in listing.newest.damaged if listing.newest else ():
            if catalog.parse_attempt(name) and name != self.lineage.parent:
                damage.mark(root / name)
        if listing.newest and self.claim.one_shot:
            self._note_replaced(root, listing.newest)
        self.job_log.note_attempts(listing.attempts)
        self._is_root_checked = True
        return listing.attempts

    def _note_replaced(self, root: StoragePath, newest: Commit) -> None:
        """A one-shot save is compared with the last healthy checkpoint at its path."""
        older = (it.commit for it in catalog.commits(root)) if newest.diverged else ()
        baseline = next((it for it in older if it and not it.diverged), newest)
        self.divergence.set_stored_baseline(root / baseline.name, baseline)

    def _check_listing(self, root: StoragePath, listing: RootListing) -> None:
        listing.check_usable(root, self.claim.id, one_shot=self.claim.one_shot)
        lineage = self.lineage
        found_empty = lineage.wants_newest and not lineage.newest_seen
        has_resumed = lineage.parent or lineage.resumed or found_empty
        if listing.newest and not (self.claim.one_shot or has_resumed or self.warnings):
            self.warnings.append(
                f"{root} already holds step {listing.newest.step} of another run, and this job did "
                "not resume. It starts a new run, which later resumes will continue; the old run's "
                "checkpoints stay. Call `resume` first to continue the old run."
            )

    def _update_lineage(self, **changes: Any) -> None:
        with self._lock:
            self.lineage = dataclasses.replace(self.lineage, **changes)
