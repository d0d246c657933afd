"""Deletes the checkpoints that the retention policy no longer keeps, and thins others.

"Retention and clean-up" in `docs/protocol.md` says why each deletion is safe.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Sequence

from shardkeep.common.background import warn_or_log
from shardkeep.common.schema import Commit
from shardkeep.coordinator import full_disk, policy_change
from shardkeep.coordinator.claim import WriterClaim
from shardkeep.coordinator.leftovers import Leftovers, is_storage_down
from shardkeep.coordinator.lineage import Lineage
from shardkeep.coordinator.retention_policy import CheckpointInfo, RetentionPolicy
from shardkeep.coordinator.thinner import Thinner
from shardkeep.errors import CheckpointError, CorruptCheckpointError
from shardkeep.shard_io import catalog
from shardkeep.shard_io.catalog import (
    Attempt,
    ListedAttempt,
    ancestry,
    damage,
    marks,
    thinned_commit,
)
from shardkeep.shard_io.read import read_back
from shardkeep.shard_io.storage.base import StoragePath

Expiry = Callable[[list[CheckpointInfo]], list[int]]
"""Given checkpoints, oldest first, returns the positions of those due for deletion or thinning."""

_RECENT_ATTEMPTS = 8


class Pruner:
    """Tracks the checkpoints that the retention policy governs, and deletes the expired ones.

    It scans the root at a job's first save. An earlier attempt is then either tracked, or left
    unread until its name shows that it may have expired. The job's own commits are tracked as they
    come. A checkpoint stays tracked until it is gone, so a deletion that a pin, a lease or an error
    has delayed is decided anew after each commit. One thread uses this at a time, and calls `use`.
    """

    def __init__(
        self, root: StoragePath, policy: RetentionPolicy, claim: WriterClaim, *, check_finite: bool
    ) -> None:
        self._root, self._policy, self._claim = root, policy, claim
        self._check_finite = check_finite
        self._lineage = Lineage(str(claim.id))
        self._leftovers = Leftovers(claim.id)
        self._thinner = Thinner(policy.only, claim)
        self._resumed: Attempt | None = None
        self._last_verified: Attempt | None = None
        """The last checkpoint of the lineage that this job has read, in full or a sample."""
        self._save_bytes = 0
        """The size of the checkpoint that the job has last saved or resumed."""
        self._tracked: dict[Attempt, CheckpointInfo] = {}
        """The checkpoints that the policy applies to."""
        self._unread: set[Attempt] = set()
        """Earlier attempts whose names show that they stay, so their records were not read."""
        self._aborted: set[Attempt] = set()
        self._spared: set[Attempt] = set()
        """Named in the warning of a new policy. They outlast one commit, to give time for a pin."""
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

    def note_resume(self, attempt: Attempt | None, commit: Commit) -> None:
        """Of earlier jobs' checkpoints, track from now on those up to the resumed one."""
        job = self._claim.id
        self._unapplied_policy = self._last_verified = None
        self._save_bytes = catalog.describe(self._root, commit).nbytes
        if attempt is None or attempt.job != job:
            self._resumed, self._needs_scan, self._is_policy_compared = attempt, True, False
            self._tracked = {a: info for a, info in self._tracked.items() if a.job == job}

    def note_abort(self, attempt: Attempt) -> None:
        """A failed attempt may have left files, or even a commit, for the next scan to find."""
        self._needs_scan = True
        self._aborted.add(attempt)

    def note_commit(self, attempt: Attempt, commit: Commit) -> None:
        self._save_bytes = catalog.describe(self._root, commit).nbytes
        self._track(attempt, commit, is_damaged=False)

    def _track(self, attempt: Attempt, commit: Commit, *, is_damaged: bool) -> None:
        if not self._policy.keep_all:
            self._tracked[attempt] = CheckpointInfo(
                commit.step,
                commit.metrics,
                damaged=is_damaged,
                diverged=self._has_diverged(commit),
                thinned=bool(commit.thinned),
            )

    def _has_diverged(self, commit: Commit) -> bool:
        return self._check_finite and bool(commit.diverged)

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
        warnings = [] if self._is_policy_compared else self._compare_policies(attempt.step)
        self._is_policy_compared = True
        if self._may_need_room:
            self.make_room(attempt, is_full=False)
        return warnings

    def _compare_policies(self, step: int) -> list[str]:
        """Warn of the checkpoints that the run's earlier policy kept, and this job's does not."""
        root, lineage = self._root, self._lineage
        if self._policy.keep_all or self._resumed is None or lineage.run in self._runs_saved:
            return []
        if (newest := policy_change.newest_of_run(root, lineage.run)) is None:
            return []
        if newest.rules and newest.name == lineage.parent:
            self._unapplied_policy = RetentionPolicy(*newest.rules)
        if (change := policy_change.compare(root, lineage, newest, self._policy, step)) is None:
            return []
        if change.is_first_policy:
            warn_or_log(f"{change.description}.")
            return []
        self._spared.update(change.at_risk)
        return [
            f"{change.description} from its next save on. To keep them, use `shardkeep pin`, or "
            "stop this job and go back to the earlier rules."
        ]

    def make_room(self, attempt: Attempt, *, is_full: bool) -> None:
        """Remove what a killed job was about to remove. A failure is left to the next commit.

        `is_full` says that a save has just failed for lack of room.
        """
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
            self._delete_unusable_if_full(is_full=is_full)

    def _delete_unusable_if_full(self, *, is_full: bool) -> None:
        if self._policy.keep_all or self._claim.superseded:
            return
        if not (is_full or full_disk.lacks_room(self._root, self._save_bytes)):
            return
        checkpoints = self._present()
        usable = max((it for it, info in checkpoints.items() if info.is_usable), default=None)
        if usable and (commit := self._verify_or_mark(usable)) and not commit.thinned:
            full_disk.delete_unusable(
                self._root, self._lineage, usable, self._save_bytes, check_finite=self._check_finite
            )

    # After a commit.

    def prune_after_commit(self, newest: Attempt) -> None:
        """Remove failed attempts and apply the policy. Failures only warn."""
        self._unapplied_policy = None
        is_first = not self._runs_saved
        self._runs_saved.add(self._lineage.run)
        try:
            if is_first:
                self._thinner.check_keys(self._root, newest)
            failure = None
            if self._needs_scan or (self._unread and self._may_unread_have_expired()):
                failure = self._scan(newest, has_committed=True)
            self._needs_scan = failure is not None
            self.prune(self._policy.expired)
            self._thin_due()
            if self._last_verified and not (failure or self._claim.superseded):
                self._leftovers.remove_overdue(self._root, self._last_verified)
            if not failure:
                self._delete_unusable_if_full(is_full=False)
        except CheckpointError as error:
            failure = error
        self._spared = set()
        if failure:
            warn_or_log(
                f"Could not tidy {self._root}, and will try after the next commit: {failure}"
            )

    def prune(self, expiry: Expiry) -> None:
        """Delete the expired checkpoints, once those that take their places have proved usable."""
        if not expiry(infos := list(self._with_status().values())):
            return
        due, survivor = self._due_and_survivor(expiry)
        self._delete(due, survivor)
        best, has_warned = self._policy.best, self._has_warned_of_metric
        if best and not has_warned and all(self._policy.score(it) is None for it in infos):
            self._has_warned_of_metric = True
            warn_or_log(
                f"`keep_best` has kept nothing: no save so far had a number for "
                f"{best[0]!r}. Pass it in `metrics=` on rank 0."
            )

    def _thin_due(self) -> None:
        due, survivor = self._due_and_survivor(self._policy.to_thin, self._thinner.left_whole)
        for attempt in self._thinner.thin(self._root, due, survivor):
            self._note_thinned(attempt)

    def _due_and_survivor(
        self, expiry: Expiry, ignored: Collection[Attempt] = ()
    ) -> tuple[list[Attempt], StoragePath | None]:
        """The checkpoints that `expiry` names, once those that take their places are checked.

        The survivor is the newest usable one of the latter. It is checked again at the last moment
        before each deletion, since `remove` or `thin` may be taking it away.
        """
        tracked = self._with_status()
        order = list(tracked)
        if all(order[position] in ignored for position in expiry(list(tracked.values()))):
            return [], None
        checkpoints = self._present()
        # Check the checkpoints that take the expired ones' places. If one proves damaged or
        # thinned, apply the policy again.
        while True:
            order, infos = list(checkpoints), list(checkpoints.values())
            positions = expiry(infos)
            replacing = {order[i]: infos[i] for i in self._policy.replacing(infos, positions)}
            newest = max((it for it, info in replacing.items() if info.is_usable), default=None)
            if (checked := self._with_current_status(replacing, newest)) == replacing:
                break
            checkpoints |= checked
        due = [it for i in positions if (it := order[i]) not in ignored and it not in self._spared]
        if newest is None:  # Only diverged checkpoints are due.
            return due, None
        return due, self._root / str(newest)

    def _with_status(self) -> dict[Attempt, CheckpointInfo]:
        """The tracked checkpoints, oldest first, with all that the job knows of them."""
        abandoned = ancestry.within(self._lineage.abandoned_ranges, self._tracked)
        damaged = set(map(catalog.parse_attempt, self._lineage.damaged))
        return {
            attempt: CheckpointInfo(
                it.step,
                it.metrics,
                attempt in abandoned,
                it.damaged or attempt in damaged,
                it.diverged,
                it.thinned,
            )
            for attempt, it in sorted(self._tracked.items())
        }

    def _present(self) -> dict[Attempt, CheckpointInfo]:
        """`_with_status`, without those that someone has removed or renamed.

        The job's last commit counts in any case, since a listing may be too old to show it.
        """
        present = {*catalog.attempts(self._root), catalog.parse_attempt(self._lineage.parent or "")}
        return {attempt: it for attempt, it in self._with_status().items() if attempt in present}

    def _with_current_status(
        self, checkpoints: dict[Attempt, CheckpointInfo], newest: Attempt | None
    ) -> dict[Attempt, CheckpointInfo]:
        """As they are now. One that has lost its record, or has the mark, counts as damaged.

        The `newest` is also read back, because all the deletions rest on it.
        """
        older = [it for it in checkpoints if it != newest]
        folders = (self._root / str(it) for it in older)
        found = dict(zip(older, catalog.for_each(self._root, _unmarked, folders), strict=True))
        if newest:
            found[newest] = self._verify_or_mark(newest)
        for attempt, commit in found.items():
            if commit and commit.thinned:
                self._note_thinned(attempt)
        return {
            it: dataclasses.replace(info, damaged=not found[it], thinned=self._tracked[it].thinned)
            for it, info in checkpoints.items()
        }

    def _note_thinned(self, attempt: Attempt) -> None:
        self._tracked[attempt] = dataclasses.replace(self._tracked[attempt], thinned=True)

    def _verify_or_mark(self, attempt: Attempt) -> Commit | None:
        """Read a sample back, unless that has been done. On damage, mark it and return None."""
        folder = self._root / str(attempt)
        if attempt == self._last_verified:
            return _unmarked(folder)
        listed = catalog.read_commit(folder)
        if not listed.committed or marks.has(folder, marks.DAMAGED):
            return None
        try:
            read_back.check_sample(
                folder, listed.intact_commit(), attempt.job.epoch + attempt.number
            )
        except CorruptCheckpointError as error:
            if listed.commit and catalog.read_commit(folder).commit != listed.commit:
                return self._verify_or_mark(attempt)  # It has just been thinned or removed.
            damage.mark(folder)
            self._tracked[attempt] = dataclasses.replace(self._tracked[attempt], damaged=True)
            warn_or_log(
                f"Step {attempt.step} does not read back as it was written, so it takes no older "
                f"checkpoint's place. Check the storage. {error}"
            )
            return None
        self._last_verified = attempt
        return listed.commit

    def _delete(self, expired: Sequence[Attempt], survivor: StoragePath | None) -> None:
        for attempt in expired:
            if self._claim.superseded:
                return
            folder = self._root / str(attempt)
            try:
                if catalog.delete(
                    folder, committed=True, markers=self._deletion_markers, survivor=survivor
                ):
                    del self._tracked[attempt]
            except CheckpointError as error:
                warn_or_log(
                    f"Could not delete {attempt}, and will try after the next commit: {error}"
                )
                if is_storage_down(self._root):
                    return

    # Finding the earlier checkpoints.

    def _scan(self, newest: Attempt, *, has_committed: bool) -> CheckpointError | None:
        """Track the commits below `newest`, and remove the attempts there that never committed.

        Of a large root it reads only the newest few, and those that the policy may delete. Returns
        the error of an attempt that could not be read or removed.
        """
        older = [attempt for attempt in catalog.attempts(self._root) if attempt < newest]
        unread = [it for it in older if it not in self._tracked]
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
        failures += self._leftovers.remove(self._root, uncommitted, is_below_commit=has_committed)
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
            if (commit := listed.commit) and self._is_governed(attempt, commit):
                names = folder.list()
                # One that lacks a file may be a copy under way. It is neither counted nor deleted.
                if not catalog.absent_files(folder, commit, names):
                    self._track(attempt, commit, is_damaged=marks.DAMAGED in names)
                    if commit.thinned and not folder.is_link():  # A kill may have left files.
                        thinned_commit.remove_unused(folder, commit, names)
        except CheckpointError as error:
            return error
        return listed

    def _may_be_governed(self, attempt: Attempt) -> bool:
        """Whether the policy may apply to an attempt, as far as its name tells."""
        is_resumed_or_older = self._resumed is not None and attempt <= self._resumed
        return self._claim.one_shot or attempt.job == self._claim.id or is_resumed_or_older

    def _is_governed(self, attempt: Attempt, commit: Commit) -> bool:
        """The policy applies to this job's commits, and to its run's up to the resumed one.

        It also applies to the diverged ones that the resume has passed over.
        """
        if self._policy.keep_all or commit.name != str(attempt):
            return False
        if self._claim.one_shot or attempt.job == self._claim.id:
            return commit.one_shot == self._claim.one_shot
        is_in_scope = self._may_be_governed(attempt) or self._has_diverged(commit)
        return is_in_scope and commit.run == self._lineage.run

    def _may_unread_have_expired(self) -> bool:
        order = sorted(it for it in (*self._unread, *self._tracked) if self._may_be_governed(it))
        at_risk = self._policy.may_be_expired([attempt.step for attempt in order])
        return any(order[position] in self._unread for position in at_risk)


def _unmarked(folder: StoragePath) -> Commit | None:
    """The record, unless it is gone or damaged, or anyone has marked the checkpoint as damaged."""
    commit = catalog.read_commit(folder).commit
    return commit if commit and not marks.has(folder, marks.DAMAGED) else None
