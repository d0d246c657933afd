"""The checkpoints that a job's retention counts, and what it deletes after a commit."""

from __future__ import annotations

from shardkeep.coordinator.retention import Kept, Rules
from shardkeep.coordinator.standing import Standing
from shardkeep.errors import CheckpointError, CheckpointWarning, log, warn
from shardkeep.schema import Commit
from shardkeep.shard_io import catalog
from shardkeep.shard_io.catalog import Attempt


class Ledger:
    """It reads the root once, and from then on keeps count of the job's own commits."""

    def __init__(self, standing: Standing, rules: Rules) -> None:
        self._standing = standing
        self._root = standing.root
        self._rules = rules
        self._resumed: Attempt | None = None
        self._counted: dict[Attempt, Kept] = {}
        self._undeleted: set[Attempt] = set()
        self._untidy = True
        self._warned_of_metric = False

    def resumed(self, name: str) -> None:
        """Of earlier jobs' checkpoints, count from now on those up to the one in that directory."""
        attempt, job = catalog.parse_attempt(name), self._standing.id
        if attempt is None or attempt.job != job:
            self._resumed, self._untidy = attempt, True
            self._counted = {a: kept for a, kept in self._counted.items() if a.job == job}

    def aborted(self) -> None:
        """A failed attempt may have left files, or a commit, for the next clean-up to find."""
        self._untidy = True

    def tidy(self, newest: Attempt) -> None:
        """After an acknowledged commit: clean up, and apply retention. Failures only warn."""
        try:
            if self._untidy:
                self._take_stock(newest)
                self._untidy = False
            self._expire()
        except CheckpointError as error:
            _warn(f"Could not tidy {self._root}, and will try after the next commit: {error}")
        for attempt in sorted(self._undeleted):
            try:
                catalog.delete(self._root / str(attempt), committed=True)
                self._undeleted.remove(attempt)
            except CheckpointError as error:
                _warn(f"Could not delete {attempt}, and will try after the next commit: {error}")

    def _take_stock(self, newest: Attempt) -> None:
        """Find the commits that retention counts, and remove attempts that never committed."""
        claimed = set(catalog.claims(self._root))
        below = [a for a in catalog.attempts(self._root) if a < newest and a not in self._counted]
        failure = None
        for attempt, listed in zip(below, catalog.look_at_all(self._root, below), strict=True):
            if listed.commit and self._counts(attempt, listed.commit):
                # A checkpoint that lacks a file is not counted, so it displaces no intact one.
                if not catalog.absent_files(listed.place, listed.commit.shards):
                    self.count(attempt, listed.commit)
            elif not listed.committed and attempt.job in claimed:
                try:
                    catalog.delete(listed.place, committed=False)
                except CheckpointError as error:
                    failure = error
        if failure:
            self._expire()
            raise failure

    def count(self, attempt: Attempt, commit: Commit) -> None:
        if not self._rules.keep_all:
            self._counted[attempt] = Kept(commit.step, commit.metrics)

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

    def _expire(self) -> None:
        order = sorted(self._counted)
        if not self._rules.expired([self._counted[attempt] for attempt in order]):
            return
        # A checkpoint that someone has removed or renamed must not take a kept one's place.
        standing = set(catalog.attempts(self._root))
        order = [attempt for attempt in order[:-1] if attempt in standing] + order[-1:]
        kept = [self._counted[attempt] for attempt in order]
        for position in self._rules.expired(kept):
            del self._counted[order[position]]
            self._undeleted.add(order[position])
        unscored = self._rules.best and all(self._rules.score(k) is None for k in kept)
        if unscored and self._rules.best and not self._warned_of_metric:
            self._warned_of_metric = True
            _warn(
                f"`keep_best` has kept nothing: no save so far had a number for "
                f"{self._rules.best[0]!r}. Pass it in `metrics=` on rank 0."
            )


def _warn(message: str) -> None:
    try:
        warn(message)
    except CheckpointWarning:  # A filter made it an error, and this thread has no caller.
        if not log.hasHandlers():
            log.warning("%s", message)
