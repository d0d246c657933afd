"""The checkpoints that a job's retention counts, and what the job deletes, and when."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping

from shardkeep.common.background import warn_or_log
from shardkeep.common.schema import Commit
from shardkeep.coordinator.claim import Standing
from shardkeep.coordinator.retention import Kept, RetentionPolicy
from shardkeep.errors import CheckpointError, some
from shardkeep.shard_io import catalog
from shardkeep.shard_io.catalog import Attempt, ListedAttempt, lineages
from shardkeep.shard_io.storage.base import StoragePath

_RECENT = 8


class Ledger:
    """It reads the root at a job's first save, and from then on counts the job's own commits."""

    def __init__(self, standing: Standing) -> None:
        self._standing = standing
        self._root = standing.root
        self._rules = standing.rules
        self._resumed: Attempt | None = None
        self._newest: Attempt | None = None
        self._counted: dict[Attempt, Kept] = {}
        self._undeleted: set[Attempt] = set()
        self._notices: set[str] = set()
        """Those of the deletions that have failed half-way."""
        self._unread: set[Attempt] = set()
        """Earlier attempts that are left alone without a look at their records."""
        self._failed: set[Attempt] = set()
        self._untidy = True
        self._warned_of_metric = False
        self._rules_compared = False
        self._runs_saved: set[str] = set()
        """The runs in which this job has committed, so that its rules are their last."""
        self._spared: set[Attempt] = set()
        """What a warning has just named. It outlasts one commit, so that the user can act."""
        self._unfinished: RetentionPolicy | None = self._rules if standing.fixed else None
        """The rules that an earlier job was to apply after the commit that this job continues."""

    def on(self, root: StoragePath) -> Ledger:
        """Reach the root through this place from now on, which has the calling thread's watch."""
        self._root = root
        return self

    def adopt(self, rules: RetentionPolicy) -> None:
        """Apply a framework's variant of the job's rules. Its saves need not have a score."""
        self._rules, self._warned_of_metric = rules, True

    def prune(self, expired: Callable[[list[Kept]], list[int]]) -> None:
        """Delete the counted checkpoints at the positions that `expired` gives."""
        self._expire(expired)
        self._delete_expired()

    def resumed(self, name: str) -> None:
        """Of earlier jobs' checkpoints, count from now on those up to the one in that directory."""
        attempt, job = catalog.parse_attempt(name), self._standing.id
        self._unfinished = self._newest = None
        if self._undeleted:  # They had expired on the old line, and the new one may need them.
            self._undeleted, self._untidy = set(), True
        if attempt is None or attempt.job != job:
            self._resumed, self._untidy, self._rules_compared = attempt, True, False
            self._counted = {a: kept for a, kept in self._counted.items() if a.job == job}

    @property
    def is_ready(self) -> bool:
        """Whether `begin` has nothing to do."""
        return self._rules_compared and not self._may_need_room

    @property
    def _may_need_room(self) -> bool:
        return self._untidy and self._root.is_local and not self._standing.is_continued

    def begin(self, attempt: Attempt) -> None:
        """Before any file of an attempt is written, and after the job's claim is."""
        if not self._rules_compared:
            self._compare_rules(attempt.step)
            self._rules_compared = True
        if self._may_need_room:
            self.make_room(attempt)

    def aborted(self, attempt: Attempt) -> None:
        """A failed attempt may have left files, or a commit, for the next clean-up to find."""
        self._untidy = True
        self._failed.add(attempt)

    def count(self, attempt: Attempt, commit: Commit) -> None:
        if not self._rules.keep_all:
            self._counted[attempt] = Kept(commit.step, commit.metrics)

    def tidy(self, newest: Attempt) -> None:
        """After an acknowledged commit: clean up, and apply retention. Failures only warn."""
        self._unfinished, self._newest = None, newest
        self._runs_saved.add(self._standing.run)
        try:
            looks = self._untidy or (self._unread and self._is_due_to_read())
            failure = self._take_stock(newest, committed=True) if looks else None
            self._untidy = failure is not None
            self._expire(self._rules.expired)
        except CheckpointError as error:
            failure = error
        if failure:
            warn_or_log(
                f"Could not tidy {self._root}, and will try after the next commit: {failure}"
            )
        self._spared = set()
        self._delete_expired()

    def make_room(self, attempt: Attempt) -> None:
        """Remove what a killed job would have removed. `docs/protocol.md` says why that is safe."""
        with contextlib.suppress(CheckpointError):  # `tidy` tries again, and reports a failure.
            if self._standing.id not in self._standing.check_claims():
                return
            self._take_stock(attempt, committed=False)
            if (earlier := self._unfinished) and self._counted:
                newest = max(self._counted)
                if not self._standing.fixed and str(newest) != self._standing.parent:
                    return  # As after a save of unknown outcome, whose record may not last.
                # The killed job may not have synced the record that allows these deletions.
                (self._root / str(newest) / catalog.COMMIT).secure()
                self.prune(lambda kept: self._rules.overdue(earlier, kept))

    def _take_stock(self, newest: Attempt, *, committed: bool) -> CheckpointError | None:
        """Find the commits that retention counts, and remove attempts that never committed.

        `committed` says whether `newest` has. The result is the error of one that could not be
        read or removed. Of a large root it reads the newest few, and those that may be due to go.
        """
        root, known = self._root, dict[Attempt, ListedAttempt]()
        order = [*(attempt for attempt in catalog.attempts(root) if attempt < newest), newest]
        unread = [a for a in order[:-1] if a not in self._counted and a not in self._undeleted]
        mine = [attempt for attempt in order if self._may_count(attempt)]
        doubtful = {mine[i] for i in self._rules.worth_reading([it.step for it in mine])}
        failures: list[CheckpointError] = []

        def examine(folder: StoragePath) -> None:
            attempt = catalog.parse_attempt(folder.name)
            assert attempt is not None
            try:
                known[attempt] = listed = catalog.read_commit(folder)
                commit = listed.commit
                # A checkpoint that lacks a file is not counted, so it displaces no intact one.
                counts = commit and self._counts(attempt, commit)
                if commit and counts and not catalog.absent_files(folder, commit.shards):
                    self.count(attempt, commit)
            except CheckpointError as error:
                failures.append(error)

        # Each job clears up after its first commit, so what is left over lies near the top.
        wanted = {*unread[-_RECENT:], *(doubtful | self._failed).intersection(unread)}
        catalog.for_each(root, examine, [root / str(attempt) for attempt in sorted(wanted)])
        unfinished = sorted(attempt for attempt, it in known.items() if not it.committed)
        claimed = set(catalog.claims(root)) if unfinished else set()
        for attempt in (attempt for attempt in unfinished if attempt.job in claimed):
            folder = root / str(attempt)
            try:
                if committed or catalog.prevent_commit(folder):
                    catalog.delete(folder, committed=False, may_commit=committed)
            except CheckpointError as error:
                failures.append(error)
                if self._is_down():
                    break
        if not failures:
            self._failed = {attempt for attempt in self._failed if attempt >= newest}
        self._unread = set(unread) - wanted
        return next(iter(failures), None)

    def _is_down(self) -> bool:
        """After a failure: whether it came only at a deadline, as the next one would."""
        return self._root.deadline.longest_stall > self._root.deadline.timeout / 4

    def _may_count(self, attempt: Attempt) -> bool:
        """As far as its name tells."""
        is_resumed = self._resumed is not None and attempt <= self._resumed
        return self._standing.fixed or attempt.job == self._standing.id or is_resumed

    def _is_due_to_read(self) -> bool:
        """Whether a checkpoint that its name had kept may now go, as newer ones have followed."""
        order = sorted(it for it in (*self._unread, *self._counted) if self._may_count(it))
        doubtful = self._rules.worth_reading([attempt.step for attempt in order])
        return any(order[position] in self._unread for position in doubtful)

    def _counts(self, attempt: Attempt, commit: Commit) -> bool:
        if self._rules.keep_all or commit.name != str(attempt):
            return False
        if self._standing.fixed or attempt.job == self._standing.id:
            return commit.fixed == self._standing.fixed
        return (
            self._resumed is not None
            and commit.run == self._standing.run
            and attempt <= self._resumed
        )

    def _marked(self, checkpoints: Mapping[Attempt, Kept]) -> list[Kept]:
        """The checkpoints, each with what the job now knows about it."""
        abandoned = lineages.within(self._standing.abandoned_ranges, checkpoints)
        damaged = set(map(catalog.parse_attempt, self._standing.damaged))
        return [
            Kept(kept.step, kept.metrics, attempt in abandoned, attempt in damaged)
            for attempt, kept in checkpoints.items()
        ]

    def _expire(self, expired: Callable[[list[Kept]], list[int]]) -> None:
        order = sorted(self._counted)
        if not expired(self._marked({attempt: self._counted[attempt] for attempt in order})):
            return
        # A checkpoint that someone has removed or renamed must not take a kept one's place.
        standing = set(catalog.attempts(self._root))
        order = [attempt for attempt in order if attempt in standing or self._is_newest(attempt)]
        kept = self._marked({attempt: self._counted[attempt] for attempt in order})
        for attempt in {order[position] for position in expired(kept)} - self._spared:
            del self._counted[attempt]
            self._undeleted.add(attempt)
        unscored = self._rules.best and all(self._rules.score(k) is None for k in kept)
        if unscored and self._rules.best and not self._warned_of_metric:
            self._warned_of_metric = True
            warn_or_log(
                f"`keep_best` has kept nothing: no save so far had a number for "
                f"{self._rules.best[0]!r}. Pass it in `metrics=` on rank 0."
            )

    def _is_newest(self, attempt: Attempt) -> bool:
        """Whether this job has just committed it. A listing may be too old to show it."""
        return attempt == self._newest

    def _delete_expired(self) -> None:
        """One that is pinned or held stays due, and is looked at again after the next commit."""
        for attempt in sorted(self._undeleted):
            if self._standing.superseded:
                return
            try:
                if catalog.delete(self._root / str(attempt), committed=True, notices=self._notices):
                    self._undeleted.remove(attempt)
            except CheckpointError as error:
                warn_or_log(
                    f"Could not delete {attempt}, and will try after the next commit: {error}"
                )
                if self._is_down():
                    return

    def _compare_rules(self, step: int) -> None:
        """Warn of the checkpoints that the run's earlier rules kept, and this job's do not."""
        if self._rules.keep_all or self._resumed is None or self._standing.run in self._runs_saved:
            return
        attempts, run = catalog.attempts(self._root), self._standing.run
        records = (
            catalog.read_commit(self._root / str(attempt)).commit for attempt in attempts[::-1]
        )
        newest = next((commit for commit in records if commit and commit.run == run), None)
        if newest is None:
            return
        earlier = RetentionPolicy(*newest.rules) if newest.rules else None
        self._unfinished = earlier if newest.name == self._standing.parent else None
        if newest.rules == self._rules.recorded:
            return

        commits = {
            attempt: it.commit
            for attempt, it in zip(
                attempts, catalog.read_commits(self._root, attempts), strict=True
            )
            if it.commit and it.commit.run == run and it.commit.name == str(attempt)
        }
        kept = self._marked({a: Kept(it.step, it.metrics) for a, it in commits.items()})
        order = list(commits)
        endangered = [order[position] for position in self._rules.endangered(earlier, kept, step)]
        if not endangered:
            return
        names = {None, *map(str, attempts)}
        was_pruned = any(commit.parent not in names for commit in commits.values())
        loss = (
            f"{self._root} has kept step {some((it.step for it in endangered), 10)} under "
            f"{earlier or 'earlier rules'}. This job has {self._rules}, which may delete them"
        )
        if not earlier.keep_all if earlier else was_pruned:
            self._spared.update(endangered)
            self._standing.notices.append(
                f"{loss} from its next save on. To keep them, use `shardkeep pin`, or stop "
                "this job and go back to the earlier rules."
            )
        else:  # The run had no rule, so whoever now sets one means to delete them.
            warn_or_log(f"{loss}.")
