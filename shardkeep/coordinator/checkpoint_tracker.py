"""What a job knows of the checkpoints that its retention policy governs.

It deletes no checkpoint, but marks damage, and removes files that an interrupted thinning has left.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection

from shardkeep.common.background import warn_or_log
from shardkeep.common.schema import Commit
from shardkeep.coordinator.claim import WriterClaim
from shardkeep.coordinator.lineage import Lineage
from shardkeep.coordinator.retention_policy import CheckpointInfo, RetentionPolicy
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

Checkpoints = dict[Attempt, CheckpointInfo]
"""Oldest first."""

_RECENT_ATTEMPTS = 8


class CheckpointTracker:
    """The job's own commits are tracked as they come, and earlier jobs' are found by `scan`.

    A checkpoint stays tracked until it is gone, so a deletion that a pin, a lease or an error has
    delayed is decided anew after each commit. Other processes may remove, thin or mark a checkpoint
    at any time. So there are three views, each more current and more costly than the last:
    `remembered`, `listed` and `verified`.
    """

    def __init__(
        self, root: StoragePath, policy: RetentionPolicy, claim: WriterClaim, *, check_finite: bool
    ) -> None:
        self.root, self.policy, self.lineage = root, policy, Lineage(str(claim.id))
        self._claim, self._check_finite = claim, check_finite
        self.resumed: Attempt | None = None
        """The checkpoint of an earlier job that this job continues."""
        self.last_verified: Attempt | None = None
        """The last checkpoint of the lineage that this job has read, in full or a sample."""
        self._tracked: dict[Attempt, CheckpointInfo] = {}
        self._unread: set[Attempt] = set()
        """Earlier attempts whose names show that they stay, so their records were not read."""

    def track(self, attempt: Attempt, commit: Commit, *, is_damaged: bool = False) -> None:
        if not self.policy.keep_all:
            self._tracked[attempt] = CheckpointInfo(
                commit.step,
                commit.metrics,
                damaged=is_damaged,
                diverged=self._has_diverged(commit),
                thinned=bool(commit.thinned),
            )

    def restart_from(self, resumed: Attempt | None) -> None:
        """Forget the earlier jobs' checkpoints. The next scan tracks those up to `resumed`."""
        self.resumed = resumed
        self._tracked = {it: info for it, info in self._tracked.items() if it.job == self._claim.id}

    def note_deleted(self, attempt: Attempt) -> None:
        del self._tracked[attempt]

    def note_thinned(self, attempt: Attempt) -> None:
        self._tracked[attempt] = dataclasses.replace(self._tracked[attempt], thinned=True)

    def remembered(self) -> Checkpoints:
        """The tracked checkpoints as the job last knew them. This does not touch the storage."""
        abandoned = ancestry.within(self.lineage.abandoned_ranges, self._tracked)
        damaged = set(map(catalog.parse_attempt, self.lineage.damaged))
        return {
            attempt: CheckpointInfo(
                it.step,
                it.metrics,
                abandoned=attempt in abandoned,
                damaged=it.damaged or attempt in damaged,
                diverged=it.diverged,
                thinned=it.thinned,
            )
            for attempt, it in sorted(self._tracked.items())
        }

    def listed(self) -> Checkpoints:
        """Those of the remembered checkpoints that a listing of the root still shows.

        The job's last commit counts in any case, since a listing may be too old to show it.
        """
        present = {*catalog.attempts(self.root), catalog.parse_attempt(self.lineage.parent or "")}
        return {attempt: it for attempt, it in self.remembered().items() if attempt in present}

    def verified(self, checkpoints: Checkpoints, *, sampled: Attempt | None) -> Checkpoints:
        """These checkpoints, with the status that their records and marks give them now.

        One that has lost its record counts as damaged. Of `sampled`, a part is read back too.
        """
        others = [it for it in checkpoints if it != sampled]
        folders = (self.root / str(it) for it in others)
        commits = catalog.for_each(self.root, _unless_damaged, folders)
        found = dict(zip(others, commits, strict=True))
        if sampled:
            found[sampled] = self.verify_or_mark(sampled)
        for attempt, commit in found.items():
            if commit and commit.thinned:
                self.note_thinned(attempt)
        return {
            it: dataclasses.replace(info, damaged=not found[it], thinned=self._tracked[it].thinned)
            for it, info in checkpoints.items()
        }

    def verify_or_mark(self, attempt: Attempt) -> Commit | None:
        """Read a sample back, unless that has been done. On damage, mark it and return None."""
        folder = self.root / str(attempt)
        if attempt == self.last_verified:
            return _unless_damaged(folder)
        listed = catalog.read_commit(folder)
        if not listed.committed or marks.has(folder, marks.DAMAGED):
            return None
        seed = attempt.job.epoch + attempt.number
        try:
            read_back.check_sample(folder, listed.intact_commit(), seed)
        except CorruptCheckpointError as error:
            if listed.commit and catalog.read_commit(folder).commit != listed.commit:
                return self.verify_or_mark(attempt)  # It has just been thinned or removed.
            damage.mark(folder)
            self._tracked[attempt] = dataclasses.replace(self._tracked[attempt], damaged=True)
            warn_or_log(
                f"Step {attempt.step} does not read back as it was written, so it takes no older "
                f"checkpoint's place. Check the storage. {error}"
            )
            return None
        self.last_verified = attempt
        return listed.commit

    def scan(
        self, newest: Attempt, aborted: Collection[Attempt]
    ) -> tuple[list[Attempt], list[CheckpointError]]:
        """Track the commits below `newest`. Returns the attempts without a commit, and the errors.

        Of a large root it reads only the newest few, those that the policy may delete, and this
        job's `aborted` attempts.
        """
        older = [attempt for attempt in catalog.attempts(self.root) if attempt < newest]
        untracked = {it for it in older if it not in self._tracked}
        # Each job cleans up after its first commit, so leftovers lie near the top.
        recent = sorted(untracked)[-_RECENT_ATTEMPTS:]
        at_risk = self._may_have_expired([*older, newest])
        wanted = sorted(untracked & {*recent, *at_risk, *aborted})

        results = catalog.for_each(self.root, self._examine, [self.root / str(it) for it in wanted])
        self._unread = untracked.difference(wanted)
        uncommitted = [
            attempt
            for attempt, it in zip(wanted, results, strict=True)
            if isinstance(it, ListedAttempt) and not it.committed
        ]
        return uncommitted, [it for it in results if isinstance(it, CheckpointError)]

    def needs_rescan(self) -> bool:
        """Whether the job's commits have displaced an attempt that the last scan did not read."""
        return bool(
            self._unread and self._unread & self._may_have_expired([*self._unread, *self._tracked])
        )

    def _may_have_expired(self, attempts: Collection[Attempt]) -> set[Attempt]:
        """As far as their names tell."""
        order = sorted(filter(self._may_be_governed, attempts))
        return {order[i] for i in self.policy.may_be_expired([it.step for it in order])}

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
                    self.track(attempt, commit, is_damaged=marks.DAMAGED in names)
                    if commit.thinned and not folder.is_link():  # A kill may have left files.
                        thinned_commit.remove_unused(folder, commit, names)
        except CheckpointError as error:
            return error
        return listed

    def _may_be_governed(self, attempt: Attempt) -> bool:
        """Whether the policy may apply to an attempt, as far as its name tells."""
        is_resumed_or_older = self.resumed is not None and attempt <= self.resumed
        return self._claim.one_shot or attempt.job == self._claim.id or is_resumed_or_older

    def _is_governed(self, attempt: Attempt, commit: Commit) -> bool:
        """The policy applies to this job's commits, and to its run's up to the resumed one.

        It also applies to the diverged ones that the resume has passed over. Their names do not
        show that, so a scan finds them only among the recent attempts.
        """
        if self.policy.keep_all or commit.name != str(attempt):
            return False
        if self._claim.one_shot or attempt.job == self._claim.id:
            return commit.one_shot == self._claim.one_shot
        is_in_scope = self._may_be_governed(attempt) or self._has_diverged(commit)
        return is_in_scope and commit.run == self.lineage.run

    def _has_diverged(self, commit: Commit) -> bool:
        return self._check_finite and bool(commit.diverged)


def _unless_damaged(folder: StoragePath) -> Commit | None:
    """The record, unless it is gone or damaged, or anyone has marked the checkpoint as damaged."""
    commit = catalog.read_commit(folder).commit
    return commit if commit and not marks.has(folder, marks.DAMAGED) else None
