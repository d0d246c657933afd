"""Finds what a job may delete in its root, and deletes it.

That is the checkpoints which the retention policy no longer keeps, and attempts that never
committed. "Retention and clean-up" in `docs/protocol.md` says why each deletion is safe.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping

from shardkeep.common.background import warn_or_log
from shardkeep.common.schema import Commit
from shardkeep.coordinator.claim import WriterClaim
from shardkeep.coordinator.lineage import Lineage
from shardkeep.coordinator.retention_policy import CheckpointInfo, RetentionPolicy
from shardkeep.errors import CheckpointError, some
from shardkeep.shard_io import catalog
from shardkeep.shard_io.catalog import Attempt, ListedAttempt, ancestry
from shardkeep.shard_io.storage.base import StoragePath

Expiry = Callable[[list[CheckpointInfo]], list[int]]
"""From checkpoints, oldest first, to the positions of those that are to be deleted."""

_RECENT_ATTEMPTS = 8


class Pruner:
    """Tracks the checkpoints that the retention policy governs, and deletes the expired ones.

    It scans the root at a job's first save, and from then on adds the job's own commits. One thread
    uses it at a time, and first calls `use`.
    """

    def __init__(self, root: StoragePath, policy: RetentionPolicy, claim: WriterClaim) -> None:
        self._root, self._policy, self._claim = root, policy, claim
        self._lineage = Lineage(str(claim.id))
        self._resumed: Attempt | None = None
        self._just_committed: Attempt | None = None
        self._tracked: dict[Attempt, CheckpointInfo] = {}
        """The checkpoints that the policy applies to."""
        self._expired: set[Attempt] = set()
        """Those that are due for deletion. A pin, a lease or an error may have delayed it."""
        self._unread: set[Attempt] = set()
        """Earlier attempts whose names show that they stay, so their records were not read."""
        self._aborted: set[Attempt] = set()
        self._spared: set[Attempt] = set()
        """What a warning has just named. It outlasts one commit, so that the user can act."""
        self._deletion_markers: set[str] = set()
        """Those of the deletions that have failed half-way."""
        self._needs_scan = True
        self._is_policy_compared = False
        self._has_warned_of_metric = False
        self._runs_saved: set[str] = set()
        """The runs in which this job has committed, so that their last policy is this job's."""
        self._unapplied_policy = policy if claim.one_shot else None
        """What an earlier job was to apply after the commit that this job continues."""

    def use(self, root: StoragePath, lineage: Lineage) -> None:
        """`root` has the calling thread's deadline."""
        self._root, self._lineage = root, lineage

    def replace_policy(self, policy: RetentionPolicy) -> None:
        """Apply a framework's variant of the job's policy. Its saves need not have a score."""
        self._policy, self._has_warned_of_metric = policy, True

    def note_resume(self, attempt: Attempt | None) -> None:
        """Of earlier jobs' checkpoints, track from now on those up to the resumed one."""
        job = self._claim.id
        self._unapplied_policy = self._just_committed = None
        if self._expired:  # They had expired in the old lineage, and the new one may need them.
            self._expired, self._needs_scan = set(), True
        if attempt is None or attempt.job != job:
            self._resumed, self._needs_scan, self._is_policy_compared = attempt, True, False
            self._tracked = {a: info for a, info in self._tracked.items() if a.job == job}

    def note_abort(self, attempt: Attempt) -> None:
        """A failed attempt may have left files, or even a commit, for the next scan to find."""
        self._needs_scan = True
        self._aborted.add(attempt)

    def track(self, attempt: Attempt, commit: Commit) -> None:
        if not self._policy.keep_all:
            self._tracked[attempt] = CheckpointInfo(commit.step, commit.metrics)

    @property
    def is_ready(self) -> bool:
        """Whether `prepare` has nothing to do."""
        return self._is_policy_compared and not self._may_need_room

    @property
    def _may_need_room(self) -> bool:
        return self._needs_scan and self._root.is_on_disk and not self._claim.is_continued

    def prepare(self, attempt: Attempt) -> list[str]:
        """After the job's claim is written, and before any file of `attempt`. Returns warnings."""
        warnings = [] if self._is_policy_compared else self._compare_policies(attempt.step)
        self._is_policy_compared = True
        if self._may_need_room:
            self.make_room(attempt)
        return warnings

    def make_room(self, attempt: Attempt) -> None:
        """Remove what a killed job was about to remove. A failure is left to the next commit."""
        with contextlib.suppress(CheckpointError):
            if self._claim.id not in self._claim.check(self._root):
                return
            self._scan(attempt, has_committed=False)
            if (earlier := self._unapplied_policy) and self._tracked:
                newest = max(self._tracked)
                if not self._claim.one_shot and str(newest) != self._lineage.parent:
                    return  # As after a save of unknown outcome, whose record may not last.
                # The killed job may not have synced the record that allows these deletions.
                (self._root / str(newest) / catalog.COMMIT).sync_parents()
                self.prune(
                    lambda checkpoints: self._policy.expired_under_both(earlier, checkpoints)
                )

    def prune_after_commit(self, newest: Attempt) -> None:
        """Remove failed attempts and apply the policy. Failures only warn."""
        self._unapplied_policy, self._just_committed = None, newest
        self._runs_saved.add(self._lineage.run)
        failure = None
        try:
            if self._needs_scan or (self._unread and self._may_unread_have_expired()):
                failure = self._scan(newest, has_committed=True)
            self._needs_scan = failure is not None
            self._expire(self._policy.expired)
        except CheckpointError as error:
            failure = error
        if failure:
            warn_or_log(
                f"Could not tidy {self._root}, and will try after the next commit: {failure}"
            )
        self._spared = set()
        self._delete_expired()

    def prune(self, expiry: Expiry) -> None:
        self._expire(expiry)
        self._delete_expired()

    def _scan(self, newest: Attempt, *, has_committed: bool) -> CheckpointError | None:
        """Track the commits below `newest`, and remove the attempts there that never committed.

        Of a large root it reads only the newest few, and those that the policy may delete. Returns
        the error of an attempt that could not be read or removed.
        """
        older = [attempt for attempt in catalog.attempts(self._root) if attempt < newest]
        unread = [it for it in older if it not in self._tracked and it not in self._expired]
        governed = [attempt for attempt in (*older, newest) if self._may_be_governed(attempt)]
        at_risk = {governed[i] for i in self._policy.may_be_expired([a.step for a in governed])}
        # Each job cleans up after its first commit, so leftovers lie near the top.
        wanted = {*unread[-_RECENT_ATTEMPTS:], *(at_risk | self._aborted).intersection(unread)}

        order = sorted(wanted)
        folders = [self._root / str(attempt) for attempt in order]
        results = catalog.for_each(self._root, self._examine, folders)
        failures = [it for it in results if isinstance(it, CheckpointError)]
        uncommitted = [
            attempt
            for attempt, it in zip(order, results, strict=True)
            if isinstance(it, ListedAttempt) and not it.committed
        ]
        failures += self._remove_uncommitted(uncommitted, is_below_commit=has_committed)
        if not failures:
            self._aborted = {attempt for attempt in self._aborted if attempt >= newest}
        self._unread = set(unread) - wanted
        return next(iter(failures), None)

    def _examine(self, folder: StoragePath) -> ListedAttempt | CheckpointError:
        """Read an attempt's record, and track its checkpoint if the policy governs it."""
        attempt = catalog.parse_attempt(folder.name)
        assert attempt is not None
        try:
            listed = catalog.read_commit(folder)
            commit = listed.commit
            # A checkpoint that lacks a file is not tracked, so that it displaces no intact one.
            is_governed = commit and self._is_governed(attempt, commit)
            if commit and is_governed and not catalog.absent_files(folder, commit):
                self.track(attempt, commit)
        except CheckpointError as error:
            return error
        return listed

    def _remove_uncommitted(
        self, attempts: list[Attempt], *, is_below_commit: bool
    ) -> list[CheckpointError]:
        """An attempt whose job has no claim here stays: someone may be copying it in."""
        claimed = set(catalog.claims(self._root)) if attempts else set()
        failures = []
        for folder in (self._root / str(it) for it in attempts if it.job in claimed):
            try:
                if is_below_commit or catalog.prevent_commit(folder):
                    catalog.delete(folder, committed=False, may_commit=is_below_commit)
            except CheckpointError as error:
                failures.append(error)
                if self._is_storage_down():
                    break
        return failures

    def _is_storage_down(self) -> bool:
        """After a failure: whether it came from a timeout, so that the next call would wait too."""
        return self._root.deadline.longest_stall > self._root.deadline.timeout / 4

    def _may_be_governed(self, attempt: Attempt) -> bool:
        """Whether the policy may apply to an attempt, as far as its name tells."""
        is_resumed = self._resumed is not None and attempt <= self._resumed
        return self._claim.one_shot or attempt.job == self._claim.id or is_resumed

    def _is_governed(self, attempt: Attempt, commit: Commit) -> bool:
        """The policy applies to this job's commits, and to its run's up to the resumed one."""
        if self._policy.keep_all or commit.name != str(attempt):
            return False
        if self._claim.one_shot or attempt.job == self._claim.id:
            return commit.one_shot == self._claim.one_shot
        return self._may_be_governed(attempt) and commit.run == self._lineage.run

    def _may_unread_have_expired(self) -> bool:
        order = sorted(it for it in (*self._unread, *self._tracked) if self._may_be_governed(it))
        at_risk = self._policy.may_be_expired([attempt.step for attempt in order])
        return any(order[position] in self._unread for position in at_risk)

    def _with_status(self, checkpoints: Mapping[Attempt, CheckpointInfo]) -> list[CheckpointInfo]:
        """The checkpoints, each marked as abandoned or damaged if the job knows it to be."""
        abandoned = ancestry.within(self._lineage.abandoned_ranges, checkpoints)
        damaged = set(map(catalog.parse_attempt, self._lineage.damaged))
        return [
            CheckpointInfo(info.step, info.metrics, attempt in abandoned, attempt in damaged)
            for attempt, info in checkpoints.items()
        ]

    def _expire(self, expiry: Expiry) -> None:
        order = sorted(self._tracked)
        if not expiry(self._with_status({attempt: self._tracked[attempt] for attempt in order})):
            return
        # A checkpoint that someone has removed or renamed must not take the place of a kept one.
        # The one just committed counts in any case, since a listing may be too old to show it.
        present = {*catalog.attempts(self._root), self._just_committed}
        order = [attempt for attempt in order if attempt in present]
        checkpoints = self._with_status({attempt: self._tracked[attempt] for attempt in order})
        for attempt in {order[position] for position in expiry(checkpoints)} - self._spared:
            del self._tracked[attempt]
            self._expired.add(attempt)
        best, has_warned = self._policy.best, self._has_warned_of_metric
        if best and not has_warned and all(self._policy.score(it) is None for it in checkpoints):
            self._has_warned_of_metric = True
            warn_or_log(
                f"`keep_best` has kept nothing: no save so far had a number for "
                f"{best[0]!r}. Pass it in `metrics=` on rank 0."
            )

    def _delete_expired(self) -> None:
        """One with a pin or a lease stays due, and is tried again after the next commit."""
        for attempt in sorted(self._expired):
            if self._claim.superseded:
                return
            folder = self._root / str(attempt)
            try:
                if catalog.delete(folder, committed=True, markers=self._deletion_markers):
                    self._expired.remove(attempt)
            except CheckpointError as error:
                warn_or_log(
                    f"Could not delete {attempt}, and will try after the next commit: {error}"
                )
                if self._is_storage_down():
                    return

    def _compare_policies(self, step: int) -> list[str]:
        """Warn of the checkpoints that the run's earlier policy kept, and this job's does not."""
        root, run = self._root, self._lineage.run
        if self._policy.keep_all or self._resumed is None or run in self._runs_saved:
            return []
        attempts = catalog.attempts(root)
        records = (catalog.read_commit(root / str(it)).commit for it in reversed(attempts))
        newest = next((commit for commit in records if commit and commit.run == run), None)
        if newest is None:
            return []
        earlier = RetentionPolicy(*newest.rules) if newest.rules else None
        self._unapplied_policy = earlier if newest.name == self._lineage.parent else None
        if newest.rules == self._policy.recorded:
            return []

        commits = {
            attempt: it.commit
            for attempt, it in zip(attempts, catalog.read_commits(root, attempts), strict=True)
            if it.commit and it.commit.run == run and it.commit.name == str(attempt)
        }
        infos = {attempt: CheckpointInfo(it.step, it.metrics) for attempt, it in commits.items()}
        order = list(commits)
        positions = self._policy.newly_deletable(earlier, self._with_status(infos), step)
        if not (newly_deletable := [order[position] for position in positions]):
            return []
        loss = (
            f"{root} has kept step {some((it.step for it in newly_deletable), 10)} under "
            f"{earlier or 'earlier rules'}. This job has {self._policy}, which may delete them"
        )
        # Format 1 recorded no policy. There, a missing parent shows that the run had one.
        names = {None, *map(str, attempts)}
        was_pruned = any(commit.parent not in names for commit in commits.values())
        had_policy = not earlier.keep_all if earlier else was_pruned
        if not had_policy:  # Whoever sets the run's first policy means to delete checkpoints.
            warn_or_log(f"{loss}.")
            return []
        self._spared.update(newly_deletable)
        return [
            f"{loss} from its next save on. To keep them, use `shardkeep pin`, or stop "
            "this job and go back to the earlier rules."
        ]
