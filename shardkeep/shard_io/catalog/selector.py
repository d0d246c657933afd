"""Selects the checkpoint to read, for a restore and for `load`, `export` and `verify` alike."""

from __future__ import annotations

from typing import NamedTuple

from shardkeep.common.schema import Commit, Step
from shardkeep.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    StorageError,
    UsageError,
    some,
    warn,
)
from shardkeep.shard_io import catalog
from shardkeep.shard_io.catalog import ListedAttempt, history, marks, other_tools
from shardkeep.shard_io.storage.base import StoragePath

MAX_RESTARTS = 100
_MOST_NAMED = 16


class Choice(NamedTuple):
    folder: StoragePath
    commit: Commit


def none_of_ours(source: StoragePath, done: str) -> CheckpointError:
    """The error of a call that takes only Shardkeep's checkpoints, if the source has none."""
    try:
        is_file = not source.stat().is_folder
    except FileNotFoundError:
        is_file = False
    if is_file or (not catalog.claims(source) and other_tools.checkpoints_in(source)):
        return UsageError(
            f"{source} is no Shardkeep checkpoint, and only those can be {done}. "
            "`shardkeep.restore` and `shardkeep.export` read other tools'."
        )
    return catalog.nothing_at(source)


class CheckpointSelector:
    """Offers the newest commit, that of a step or the best, and another each time that one fails.

    A checkpoint fails if it is damaged, or if a live job deletes it while it is being read. After
    a deletion the search starts over. After damage it goes down the newest commit's lineage if
    `falls_back`, and otherwise ends in an error that names the older ones in that lineage.
    """

    def __init__(self, source: StoragePath, step: Step, *, falls_back: bool) -> None:
        self.damage: dict[str, str] = {}
        """What was wrong with each checkpoint that was passed over, by its URL."""
        self.is_pinned = False
        """Whether the last choice has a pin."""
        self._source = source
        self._step = step
        self._falls_back = falls_back
        self._found: list[ListedAttempt] = []
        self._chosen = ListedAttempt(source)
        self._best: ListedAttempt | None = None
        self._restarts = 0

    def choose(self) -> Choice | None:
        """A commit whose files are all there. None if the source holds no commit at all."""
        while found := self.candidates():
            self._found = found
            if not (untried := self._next(found)):
                raise self._none_left()
            self._chosen = listed = untried[0]
            try:
                commit, names = listed.intact_commit(), listed.location.list()
                catalog.check_files(listed.location, commit, names)
                self.is_pinned = marks.PIN in names
                return Choice(listed.location, commit)
            except CorruptCheckpointError as error:
                self.reject(str(error))
        return None

    @property
    def newest_seen(self) -> catalog.Attempt | None:
        """The highest commit at the last choice, whether or not it was intact."""
        return catalog.parse_attempt(self._found[0].location.name) if self._found else None

    def candidates(self) -> list[ListedAttempt]:
        """Commits, newest first, with no more of the older ones than the next choice needs."""
        if self._step == "best":
            self._best = self._best or self._find_best()
            return [self._best]
        return catalog.candidates(self._source, self._step, self._is_enough)

    def _is_enough(self, window: list[ListedAttempt]) -> bool:
        found = [listed for listed in reversed(window) if listed.committed]
        if not (untried := self._next(found)) or not self.damage:
            return bool(untried)
        # Format 1's records do not define their lineage unless the older ones are read too.
        commits = [listed.commit for listed in found if listed.commit]
        return bool(commits) and all(commit.abandoned_ranges is not None for commit in commits)

    def _next(self, found: list[ListedAttempt]) -> list[ListedAttempt]:
        return self._untried(history.fallbacks(self._source, found) if self.damage else found)

    def _find_best(self) -> ListedAttempt:
        found = [listed for listed in catalog.scan(self._source) if listed.committed]
        if found and found[0].location.url == self._source.url:
            raise UsageError(f'{self._source} is one checkpoint. For step="best", pass its root.')
        judged = history.judge(self._source, found)
        if judged.best is None:
            rules = next((it.commit.rules for it in reversed(found) if it.commit), None)
            why = "its last job had no `keep_best` rule" if found else "no Checkpointer saved there"
            *_, keep_best = rules or (None,)
            if keep_best:
                why = f"none of its checkpoints has a number for the metric {keep_best[0]!r}"
            raise CheckpointNotFoundError(f"{self._source} has no best checkpoint: {why}.")
        if doubtful := sorted(judged.damaged - judged.abandoned):
            warn(f"The best in {self._source} was chosen without {some(doubtful)}, for damage.")
        return next(listed for listed in found if listed.location.name == judged.best)

    def reject(self, failure: str, *, missing_elsewhere: bool = False) -> None:
        """Say why the last choice failed. `missing_elsewhere`: another rank missed a file."""
        folder, commit = self._chosen.location, self._chosen.commit
        listed_here = missing_elsewhere and catalog.MANIFEST in folder.list()
        whole_here = listed_here and commit and not catalog.absent_files(folder, commit)
        if not catalog.read_commit(folder).committed:
            self._start_over()
        elif whole_here:
            raise StorageError(
                f"{self._source} is not shared: rank 0 sees files there that other ranks do "
                f"not. {failure} Use a file system that all nodes mount, or an object store."
            )
        elif self._falls_back:
            self.damage[folder.url] = failure
        else:
            older = self._older() if self._step is None else self._earlier_saves_of_step()
            names = some(listed.location for listed in older)
            hint = f" Older checkpoints, newest first: {names}." if older else ""
            raise CorruptCheckpointError(f"{failure}{hint}")

    def _untried(self, found: list[ListedAttempt]) -> list[ListedAttempt]:
        return [listed for listed in found if listed.location.url not in self.damage]

    def _older(self) -> list[ListedAttempt]:
        found = catalog.candidates(self._source, None, lambda window: len(window) >= _MOST_NAMED)
        lineage = history.fallbacks(self._source, found)
        return [listed for listed in lineage if listed.location.url != self._chosen.location.url]

    def _earlier_saves_of_step(self) -> list[ListedAttempt]:
        """The earlier saves of the step that was asked for, newest first."""
        if not isinstance(step := self._step, int):
            return []
        found = catalog.scan(self._source, among=lambda attempt: attempt.step == step)[::-1]
        failed = {listed.location.url for listed in self._found}
        return [it for it in found if it.committed and it.location.url not in failed]

    def _none_left(self) -> CorruptCheckpointError:
        damage = " ".join(list(self.damage.values())[:3])
        if others := [listed.location.name for listed in self._untried(self._found)]:
            return CorruptCheckpointError(
                f"No intact checkpoint is left in the lineage of the newest in {self._source}. "
                f"{damage} These were abandoned, or are of another run: {some(others)}. To go on "
                "from one of them, pass its `step=`."
            )
        if earlier := self._untried(self._earlier_saves_of_step()):
            return CorruptCheckpointError(
                f"The newest checkpoint of step {self._step} in {self._source} is not intact. "
                f"{damage} That step was saved before, in {some(it.location for it in earlier)}. "
                "To read such a checkpoint, pass its path to `shardkeep.restore`."
            )
        return CorruptCheckpointError(
            f"No intact checkpoint{'' if self._step is None else ' of that step'} is left "
            f"in {self._source}. {damage}"
        )

    def _start_over(self) -> None:
        self._restarts, self._best = self._restarts + 1, None
        if self._restarts >= MAX_RESTARTS:
            raise StorageError(
                f"A job that saves to {self._source} deleted {self._restarts} checkpoints in a row "
                "while they were being read. Stop that job, or have it keep more of them."
            )
