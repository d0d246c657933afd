"""Selects the checkpoint to read, for a restore and for `load`, `export` and `verify` alike."""

from __future__ import annotations

from typing import NamedTuple

from shardkeep.common.schema import ABANDONED, BEST, DAMAGED, Checkpoint, Commit, Step
from shardkeep.common.threads import DaemonThreadPool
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
from shardkeep.shard_io.catalog import (
    ListedAttempt,
    ancestry,
    cautions,
    damage,
    history,
    marks,
    other_tools,
    trainer_folders,
)
from shardkeep.shard_io.storage.base import StoragePath

MAX_RESTARTS = 100
_MOST_NAMED = 16


class Choice(NamedTuple):
    folder: StoragePath
    commit: Commit


class _Claims(NamedTuple):
    jobs: list[catalog.JobId]
    may_use_nodes: list[catalog.JobId]


def _read_claims(root: StoragePath) -> _Claims:
    """It reads the last job's claim, which is usually the only one that matters."""
    jobs = catalog.claims(root)
    return _Claims(jobs, jobs if catalog.last_to_use_nodes(root, jobs[-1:]) else jobs[:-1])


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

    A checkpoint fails if it is damaged, or if it is deleted or thinned while it is being read. In
    the latter cases the search starts over. After damage it goes down the newest commit's lineage
    if `falls_back`, and otherwise ends in an error that names the older ones in that lineage. One
    that falls back also passes over diverged checkpoints, unless `check_finite` is False, and one
    that `resumes` passes over thinned checkpoints.
    """

    checkpoint: Checkpoint
    """The last choice, with its marks."""

    def __init__(
        self,
        source: StoragePath,
        step: Step,
        *,
        falls_back: bool,
        check_finite: bool = True,
        resumes: bool = False,
    ) -> None:
        self.damage: dict[str, str] = {}
        """What was wrong with each checkpoint that was passed over, by its URL."""
        self.fast_commit: ancestry.Descent | None = None
        """That of a fast commit above the root's newest. Only its lineage is then offered."""
        resolved = trainer_folders.resolve(source)
        self._source, self._step, self._is_stock_folder = resolved or source, step, not resolved
        self._falls_back, self._check_finite = falls_back, check_finite
        self._resumes = resumes
        self._scanned: list[ListedAttempt] = []
        """The root's newest attempts, committed or not, if no step was asked for."""
        self._found: list[ListedAttempt] = []
        self._chosen: ListedAttempt | None = None
        self._marks: dict[str, set[str]] = {}
        """Those that the search has come across, by name."""
        self._best: ListedAttempt | None = None
        self.has_left_lineage = False
        self._restarts = 0

    def choose(self) -> Choice | None:
        """A commit whose files are all there. None if the source holds no commit at all."""
        self._chosen = None
        while found := self.candidates():
            self._found = found
            if not (untried := self._next(found)):
                raise self._none_left()
            self._chosen = listed = untried[0]
            try:
                commit, names = listed.intact_commit(), listed.location.list()
                catalog.check_files(listed.location, commit, names)
            except CorruptCheckpointError as error:
                self.reject(str(error))
                continue
            own = marks.among(names) | self._marks.get(listed.location.name, set())
            if self._is_source(listed) and history.is_abandoned(listed):
                own.add(ABANDONED)
            self.checkpoint = catalog.describe(listed.location, commit, own)
            return Choice(listed.location, commit)
        return None

    def choose_and_warn(self) -> Choice | None:
        """`choose` for a call that has no ranks, and gives the warnings itself."""
        root = self._source
        with DaemonThreadPool("claims", 1, root.deadline) as beside:
            # On a store, reading the claims afterwards would take two more round trips.
            is_wanted = self._step is None and not root.is_on_disk
            reading = beside.submit(_read_claims, root) if is_wanted else None
            if not (choice := self.choose()):
                return None
            is_root = choice.folder.url != root.url
            claims = beside.result(reading, f"reading {root}") if reading and is_root else None
        for warning in (*self.warnings(), *self.warnings_of_claims(claims)):
            warn(warning)
        return choice

    def warnings(self) -> list[str]:
        """Why the last choice may not be the checkpoint that the user expects."""
        chosen = self._chosen
        newer = self._scanned[self._scanned.index(chosen) + 1 :] if chosen in self._scanned else []
        warnings = cautions.of_lost_records(newer if chosen else self._scanned)
        if chosen is None or chosen.commit is None:
            return warnings
        if ABANDONED in self.checkpoint.marks:
            warnings.append(cautions.of_abandoned(chosen.location))
        elif self.has_left_lineage:
            warnings.append(cautions.of_another_run(chosen.location))
        if chosen.commit.diverged and self._check_finite:
            warnings.append(cautions.of_diverged(chosen.location, chosen.commit))
        passed = [it.commit for it in newer if it.commit and self._passes_over(it)]
        if diverged := [it for it in passed if not it.thinned]:
            warnings.append(cautions.of_fallback(chosen.commit.step, diverged))
        if thinned := [it.step for it in passed if it.thinned]:
            warnings.append(cautions.of_thinned(chosen.commit.step, thinned))
        if doubtful := [
            n for n, it in self._marks.items() if it >= {DAMAGED} and ABANDONED not in it
        ]:
            warnings.append(
                f"The best in {self._source} was chosen without {some(doubtful)}, for damage."
            )
        return warnings

    def warnings_of_claims(self, claims: _Claims | None = None) -> list[str]:
        """Why the root's newest may not be the run's newest, for a reader without `local`."""
        if self._step is not None or (self._chosen and self._is_source(self._chosen)):
            return []
        advice = "Only `resume` with the `local` that it had reads them, until another job saves."
        root, newest = self._source, self.newest_seen
        jobs, may_use_nodes = claims or _Claims(jobs := catalog.claims(root), jobs)
        of_nodes = cautions.of_steps_on_nodes(root, may_use_nodes, newest, advice)
        return of_nodes + cautions.of_a_copy(root, jobs, newest)

    @property
    def newest_seen(self) -> catalog.Attempt | None:
        """The highest commit at the last choice, whether or not it was intact."""
        return catalog.parse_attempt(self._found[0].location.name) if self._found else None

    def candidates(self) -> list[ListedAttempt]:
        """Commits, newest first, with no more of the older ones than the next choice needs."""
        if self._is_stock_folder:
            return []
        if self._step == "best":
            self._best = self._best or self._find_best()
            return [self._best]
        if self._step is not None:
            return [self._find_step(self._step)]
        self._scanned = catalog.scan(self._source, enough=self._is_enough)
        return self._commits_in(self._scanned)

    def _commits_in(self, window: list[ListedAttempt]) -> list[ListedAttempt]:
        return [it for it in reversed(window) if it.committed and not self._is_left_behind(it)]

    def _is_left_behind(self, listed: ListedAttempt) -> bool:
        if self.fast_commit is None or (attempt := history.saved_as(listed)) is None:
            return False
        if listed.commit and listed.commit.run != self.fast_commit.run:
            return True
        return bool(ancestry.within(self.fast_commit.abandoned_ranges or (), [attempt]))

    def _is_enough(self, window: list[ListedAttempt]) -> bool:
        found = self._commits_in(window)
        if not (untried := self._next(found)) or untried[0] is found[0]:
            return bool(untried)
        # Format 1's records do not define their lineage unless the older ones are read too.
        commits = [listed.commit for listed in found if listed.commit]
        return bool(commits) and all(commit.abandoned_ranges is not None for commit in commits)

    def _next(self, found: list[ListedAttempt]) -> list[ListedAttempt]:
        """The commits that are left to try, in order."""
        if found and (self.damage or self._passes_over(found[0])):
            return self._untried(history.fallbacks(self._source, found))
        return found

    def _untried(self, found: list[ListedAttempt]) -> list[ListedAttempt]:
        return [it for it in found if not (it.location.url in self.damage or self._passes_over(it))]

    def _passes_over(self, listed: ListedAttempt) -> bool:
        if self._step is not None or self._is_source(listed) or not (commit := listed.commit):
            return False
        is_diverged = bool(commit.diverged) and self._falls_back and self._check_finite
        return is_diverged or (self._resumes and bool(commit.thinned))

    def _is_source(self, listed: ListedAttempt) -> bool:
        return listed.location.url == self._source.url

    def _find_step(self, step: int) -> ListedAttempt:
        """The newest commit of the step in the current lineage, or else the newest of all."""
        saves = catalog.saves_of(self._source, step)
        if self._is_source(saves[0]):
            return saves[0]
        lineage = history.current_lineage(self._source, saves)
        self._marks = {name: {ABANDONED} for name in lineage.abandoned}
        members = [it for it in saves if it.location.name in lineage.members]
        self.has_left_lineage = not members
        return (members or saves)[0]

    def _find_best(self) -> ListedAttempt:
        found = [listed for listed in catalog.scan(self._source) if listed.committed]
        if found and self._is_source(found[0]):
            raise UsageError(f'{self._source} is one checkpoint. For step="best", pass its root.')
        self._marks = history.marks_by_name(self._source, found)
        if best := [listed for listed in found if BEST in self._marks[listed.location.name]]:
            return best[0]
        rules = next((it.commit.rules for it in reversed(found) if it.commit), None)
        why = "its last job had no `keep_best` rule" if found else "no Checkpointer saved there"
        if rules and rules.keep_best:
            why = f"none of its checkpoints has a number for the metric {rules.keep_best[0]!r}"
        raise CheckpointNotFoundError(f"{self._source} has no best checkpoint: {why}.")

    def reject(self, failure: str, *, missing_elsewhere: bool = False) -> None:
        """Say why the last choice failed. `missing_elsewhere`: another rank missed a file."""
        chosen, self._chosen = self._chosen, None
        assert chosen is not None
        folder, commit = chosen.location, chosen.commit
        listed_here = missing_elsewhere and catalog.MANIFEST in folder.list()
        whole_here = listed_here and commit and not catalog.absent_files(folder, commit)
        now = catalog.read_commit(folder)
        if not now.committed or (now.commit and now.commit != commit):  # It has been thinned.
            return self._start_over()
        if whole_here:
            raise StorageError(
                f"{self._source} is not shared: rank 0 sees files there that other ranks do "
                f"not. {failure} Use a file system that all nodes mount, or an object store."
            )
        # The failure may be that of another source which was being read beside this one.
        if commit and str(folder) in failure:
            damage.mark(folder)
        if not self._falls_back:
            older = self._older(chosen) if self._step is None else self._other_saves_of_step()
            names = some(listed.location for listed in older)
            hint = f" Older checkpoints, newest first: {names}." if older else ""
            raise CorruptCheckpointError(f"{failure}{hint}")
        self.damage[folder.url] = failure

    def _older(self, chosen: ListedAttempt) -> list[ListedAttempt]:
        found = catalog.commits(self._source, lambda window: len(window) >= _MOST_NAMED)
        lineage = history.fallbacks(self._source, found)
        others = (listed for listed in lineage if listed.location.url != chosen.location.url)
        return [listed for listed in others if not (listed.commit and listed.commit.diverged)]

    def _other_saves_of_step(self) -> list[ListedAttempt]:
        """The other saves of the step that was asked for, newest first."""
        if not isinstance(step := self._step, int):
            return []
        failed = {listed.location.url for listed in self._found}
        return [it for it in catalog.saves_of(self._source, step) if it.location.url not in failed]

    def _none_left(self) -> CorruptCheckpointError:
        reasons = " ".join(list(self.damage.values())[:3])
        passed = [it.commit for it in self._found if it.commit and self._passes_over(it)]
        if passed and all(it.thinned for it in passed):
            return CorruptCheckpointError(
                f"No resumable checkpoint is left in the lineage of the newest in {self._source}. "
                f"{reasons} Step {some(it.step for it in passed)} has been thinned. To go on from "
                "what is left of one, pass its `step=`, and name the dropped entries in `skip=`."
            )
        if diverged := [it for it in passed if not it.thinned]:
            return CorruptCheckpointError(
                f"No healthy checkpoint is left in the lineage of the newest in {self._source}. "
                f"{reasons} Step {diverged[0].step} has diverged in {some(diverged[0].diverged)}. "
                "To take it all the same, pass its `step=`."
            )
        if others := [listed.location.name for listed in self._untried(self._found)]:
            return CorruptCheckpointError(
                f"No intact checkpoint is left in the lineage of the newest in {self._source}. "
                f"{reasons} These were abandoned, or are of another run: {some(others)}. To go on "
                "from one of them, pass its `step=`."
            )
        if saves := self._untried(self._other_saves_of_step()):
            return CorruptCheckpointError(
                f"The checkpoint of step {self._step} in {self._source} is not intact. "
                f"{reasons} That step was also saved in {some(it.location for it in saves)}. "
                "To read such a checkpoint, pass its path to `shardkeep.restore`."
            )
        return CorruptCheckpointError(
            f"No intact checkpoint{'' if self._step is None else ' of that step'} is left "
            f"in {self._source}. {reasons}"
        )

    def _start_over(self) -> None:
        self._restarts, self._best = self._restarts + 1, None
        if self._restarts >= MAX_RESTARTS:
            raise StorageError(
                f"A job that saves to {self._source} deleted {self._restarts} checkpoints in a row "
                "while they were being read. Stop that job, or have it keep more of them."
            )
