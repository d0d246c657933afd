"""Deletes the checkpoints that the retention policy no longer keeps, and thins others.

"Retention and clean-up" in `docs/protocol.md` says why each deletion is safe.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection

from shardkeep.common.background import warn_or_log
from shardkeep.common.schema import Commit
from shardkeep.coordinator import full_disk, policy_change
from shardkeep.coordinator.checkpoint_tracker import CheckpointTracker
from shardkeep.coordinator.claim import WriterClaim
from shardkeep.coordinator.leftovers import Leftovers, is_storage_down
from shardkeep.coordinator.lineage import Lineage
from shardkeep.coordinator.retention_policy import CheckpointInfo, RetentionPolicy
from shardkeep.coordinator.thinner import Thinner
from shardkeep.errors import CheckpointError
from shardkeep.shard_io import catalog
from shardkeep.shard_io.catalog import Attempt
from shardkeep.shard_io.storage.base import StoragePath

Expiry = Callable[[list[CheckpointInfo]], list[int]]
"""Given checkpoints, oldest first, returns the positions of those due for deletion or thinning."""


class Pruner:
    """Start at `prune_after_commit`. One thread uses this at a time, and calls `bind` first.

    The `RetentionPolicy` says what is due, and the `CheckpointTracker` what is there.
    """

    def __init__(
        self, root: StoragePath, policy: RetentionPolicy, claim: WriterClaim, *, check_finite: bool
    ) -> None:
        self._root, self._policy, self._claim = root, policy, claim
        self._check_finite = check_finite
        self._lineage = Lineage(str(claim.id))
        self._tracker = CheckpointTracker(root, policy, claim, check_finite=check_finite)
        self._leftovers = Leftovers(claim.id)
        self._thinner = Thinner(policy.only, claim)
        self._save_bytes = 0
        """The size of the checkpoint that the job has last saved or resumed."""
        self._aborted: set[Attempt] = set()
        """The job's failed attempts, until a scan has dealt with them."""
        self._spared: set[Attempt] = set()
        """Named in the warning of a new policy. They outlast one commit, to give time for a pin."""
        self._deletion_markers: set[str] = set()
        """Those of the deletions that have failed half-way."""
        self._needs_scan = True
        self._is_policy_compared = False
        self._should_warn_of_metric = True
        self._runs_committed_to: set[str] = set()
        """The runs in which this job has committed, so that their last policy is this job's."""
        self._previous_job_policy = policy if claim.one_shot else None
        """The policy of the job that this one continues, which may have died before applying it.

        A one-shot save assumes that the previous one had the same policy.
        """

    def bind(self, root: StoragePath, lineage: Lineage) -> None:
        """`root` has the calling thread's deadline."""
        self._root = self._tracker.root = root
        self._lineage = self._tracker.lineage = lineage

    def replace_policy(self, policy: RetentionPolicy) -> None:
        """Apply a framework's variant of the job's policy. Its saves need not have a score."""
        self._policy = self._tracker.policy = policy
        self._should_warn_of_metric = False

    def note_resume(self, attempt: Attempt | None, commit: Commit) -> None:
        self._previous_job_policy = self._tracker.last_verified = None
        self._save_bytes = catalog.describe(self._root, commit).nbytes
        if attempt is None or attempt.job != self._claim.id:
            self._tracker.restart_from(attempt)
            self._needs_scan, self._is_policy_compared = True, False

    def note_abort(self, attempt: Attempt) -> None:
        """A failed attempt may have left files, or even a commit, for the next scan to find."""
        self._needs_scan = True
        self._aborted.add(attempt)

    def note_commit(self, attempt: Attempt, commit: Commit) -> None:
        self._save_bytes = catalog.describe(self._root, commit).nbytes
        self._tracker.track(attempt, commit)

    # After a commit.

    def prune_after_commit(self, newest: Attempt) -> None:
        """Remove failed attempts and apply the policy. Failures only warn."""
        self._previous_job_policy = None
        is_first = not self._runs_committed_to
        self._runs_committed_to.add(self._lineage.run)
        failure = None
        try:
            if is_first:
                self._thinner.check_keys(self._root, newest)
            self._needs_scan = self._needs_scan or self._tracker.needs_rescan()
            if self._needs_scan:
                failure = self._scan_and_remove_leftovers(newest, has_committed=True)
                self._needs_scan = failure is not None
            self.prune(self._policy.expired)
            self._thin_due()
            if not failure:
                if (verified := self._tracker.last_verified) and not self._claim.superseded:
                    self._leftovers.remove_overdue(self._root, verified)
                self._delete_unusable_if_full(after_enospc=False)
        except CheckpointError as error:
            failure = error
        self._spared = set()
        if failure:
            warn_or_log(
                f"Could not tidy {self._root}, and will try after the next commit: {failure}"
            )

    def _scan_and_remove_leftovers(
        self, newest: Attempt, *, has_committed: bool
    ) -> CheckpointError | None:
        """Returns the error of an attempt below `newest` that could not be read or removed."""
        uncommitted, failures = self._tracker.scan(newest, self._aborted)
        failures += self._leftovers.remove(self._root, uncommitted, is_below_commit=has_committed)
        if failures:
            return failures[0]
        self._aborted = {attempt for attempt in self._aborted if attempt >= newest}
        return None

    def prune(self, expiry: Expiry) -> None:
        """Delete the expired checkpoints, once those that take their places have proved usable."""
        if not expiry(infos := list(self._tracker.remembered().values())):
            return
        self._delete(*self._due_and_survivor(expiry))
        best = self._policy.best
        if (
            best
            and self._should_warn_of_metric
            and all(self._policy.score(it) is None for it in infos)
        ):
            self._should_warn_of_metric = False
            warn_or_log(
                f"`keep_best` has kept nothing: no save so far had a number for "
                f"{best[0]!r}. Pass it in `metrics=` on rank 0."
            )

    def _delete(self, expired: list[Attempt], survivor: StoragePath | None) -> None:
        for attempt in expired:
            if self._claim.superseded:
                return
            folder = self._root / str(attempt)
            try:
                if catalog.delete(
                    folder, committed=True, markers=self._deletion_markers, survivor=survivor
                ):
                    self._tracker.note_deleted(attempt)
            except CheckpointError as error:
                warn_or_log(
                    f"Could not delete {attempt}, and will try after the next commit: {error}"
                )
                if is_storage_down(self._root):
                    return

    def _thin_due(self) -> None:
        remembered, left_whole = self._tracker.remembered(), self._thinner.left_whole
        order = list(remembered)
        if all(order[i] in left_whole for i in self._policy.to_thin(list(remembered.values()))):
            return
        due, survivor = self._due_and_survivor(self._policy.to_thin, ignored=left_whole)
        for attempt in self._thinner.thin(self._root, due, survivor):
            self._tracker.note_thinned(attempt)

    def _due_and_survivor(
        self, expiry: Expiry, ignored: Collection[Attempt] = ()
    ) -> tuple[list[Attempt], StoragePath | None]:
        """Returns the checkpoints that are due, and the newest usable replacement: the survivor.

        The survivor is checked again at the last moment before each deletion, since `remove` or
        `thin` may be taking it away.
        """
        checkpoints = self._tracker.listed()
        while True:  # Each further pass follows a replacement that proved damaged or thinned.
            order, infos = list(checkpoints), list(checkpoints.values())
            positions = expiry(infos)
            replacements = {order[i]: infos[i] for i in self._policy.replacing(infos, positions)}
            survivor = max(
                (it for it, info in replacements.items() if info.is_usable), default=None
            )
            verified = self._tracker.verified(replacements, sampled=survivor)
            if verified == replacements:
                break
            checkpoints |= verified
        due = [it for i in positions if (it := order[i]) not in ignored and it not in self._spared]
        if survivor is None:  # Only diverged checkpoints are due.
            return due, None
        return due, self._root / str(survivor)

    # Before a save is written.

    @property
    def is_ready(self) -> bool:
        """Whether `prepare` has nothing to do."""
        return self._is_policy_compared and not self._may_need_room

    @property
    def _may_need_room(self) -> bool:
        return self._needs_scan and self._root.is_on_disk and not self._claim.is_continued

    def prepare(self, attempt: Attempt) -> list[str]:
        """After the job's claim is written, and before any file of `attempt`. Returns warnings."""
        warnings = []
        if not self._is_policy_compared and (previous := self._previous_jobs_commit()):
            if previous.rules and previous.name == self._lineage.parent:
                self._previous_job_policy = RetentionPolicy(*previous.rules)
            warnings = self._compare_policies(previous, attempt.step)
        self._is_policy_compared = True
        if self._may_need_room:
            self.make_room(attempt, after_enospc=False)
        return warnings

    def _previous_jobs_commit(self) -> Commit | None:
        """The newest commit of the resumed run, if its policy may differ from this job's."""
        run = self._lineage.run
        if self._policy.keep_all or not self._tracker.resumed or run in self._runs_committed_to:
            return None
        return policy_change.newest_of_run(self._root, run)

    def _compare_policies(self, previous: Commit, step: int) -> list[str]:
        """Warn of the checkpoints that the run's earlier policy kept, and this job's does not."""
        change = policy_change.compare(self._root, self._lineage, previous, self._policy, step)
        if change is None:
            return []
        if change.is_first_policy:
            warn_or_log(f"{change.description}.")
            return []
        self._spared.update(change.at_risk)
        return [
            f"{change.description} from its next save on. To keep them, use `shardkeep pin`, or "
            "stop this job and go back to the earlier rules."
        ]

    def make_room(self, attempt: Attempt, *, after_enospc: bool) -> None:
        """Remove what a killed job was about to remove, and on a full disk unusable checkpoints.

        `after_enospc` says that a save has just failed for lack of room. A failure here is left to
        the next commit.
        """
        with contextlib.suppress(CheckpointError):
            if self._claim.id not in self._claim.check(self._root):
                return
            self._scan_and_remove_leftovers(attempt, has_committed=False)
            newest = max(self._tracker.remembered(), default=None)
            if newest and self._previous_job_policy:
                if not self._claim.one_shot and str(newest) != self._lineage.parent:
                    return  # As after a save of unknown outcome, whose record may not last.
                self._finish_previous_retention(newest, self._previous_job_policy)
            self._delete_unusable_if_full(after_enospc=after_enospc)

    def _finish_previous_retention(self, newest: Attempt, previous: RetentionPolicy) -> None:
        # The killed job may not have synced the record that allows these deletions.
        (self._root / str(newest) / catalog.COMMIT).sync_parents()
        self.prune(functools.partial(self._policy.expired_under_both, previous))

    def _delete_unusable_if_full(self, *, after_enospc: bool) -> None:
        if self._policy.keep_all or self._claim.superseded:
            return
        if not (after_enospc or full_disk.lacks_room(self._root, self._save_bytes)):
            return
        checkpoints = self._tracker.listed()
        usable = max((it for it, info in checkpoints.items() if info.is_usable), default=None)
        if usable and (commit := self._tracker.verify_or_mark(usable)) and not commit.thinned:
            full_disk.delete_unusable(
                self._root, self._lineage, usable, self._save_bytes, check_finite=self._check_finite
            )
