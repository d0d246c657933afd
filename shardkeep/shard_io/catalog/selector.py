"""Selects the checkpoint to read, for a restore and for `load`, `export` and `verify` alike."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from shardkeep.common.schema import ABANDONED, DAMAGED, Checkpoint, Commit, Step
from shardkeep.common.threads import DaemonThreadPool
from shardkeep.errors import (
    CheckpointError,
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
    search,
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
    """`jobs`, less the last one if its claim shows that it has left nothing on its nodes."""


def _read_claims(root: StoragePath) -> _Claims:
    """List the claims and read the last, which is usually the only one that a warning needs."""
    jobs = catalog.claims(root)
    return _Claims(jobs, jobs if catalog.last_to_use_nodes(root, jobs[-1:]) else jobs[:-1])


def _names_file_in(folder: StoragePath, failure: str) -> bool:
    """Errors cross ranks as text, and one about stored bytes gives the path of their file."""
    return re.search(rf"(?<!\S){re.escape(str(folder))}/", failure) is not None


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
        self._found = search.Found()
        """The search behind the last choice."""
        self._best: search.Found | None = None
        """It is searched for once, so that damage does not silently make another the best."""
        self._chosen: ListedAttempt | None = None
        self._restarts = 0

    def choose(self) -> Choice | None:
        """A commit whose files are all there. None if the source holds no commit at all."""
        while True:
            self._found, self._chosen = self.search(), None
            if not self._found.commits:
                return None
            if not (remaining := self._candidates_in_order(self._found.commits)):
                raise self._none_left()
            listed = remaining[0]
            try:
                commit, names = listed.intact_commit(), listed.location.list()
                catalog.check_files(listed.location, commit, names)
            except CorruptCheckpointError as error:
                if not self._restart_if_gone(listed):
                    self._note_damage(listed, str(error))
                continue
            own = marks.among(names) | self._found.marks.get(listed.location.name, set())
            if self._is_source(listed) and history.is_abandoned(listed):
                own.add(ABANDONED)
            self._chosen, self.checkpoint = listed, catalog.describe(listed.location, commit, own)
            return Choice(listed.location, commit)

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

    def choose_directory_name(self) -> str | None:
        """Choose on one rank, and return a name that all can open. It also warns of marks."""
        if not (choice := self.choose_and_warn()):
            return None
        for warning in cautions.of_marks(choice.folder.url, self.checkpoint.marks):
            warn(warning)
        return choice.folder.name

    def warnings(self) -> list[str]:
        """Why the last choice may not be the checkpoint that the user expects."""
        chosen, scanned = self._chosen, self._found.scanned
        newer = scanned[scanned.index(chosen) + 1 :] if chosen in scanned else []
        warnings = cautions.of_lost_records(newer if chosen else scanned)
        if chosen is None or chosen.commit is None:
            return warnings
        if ABANDONED in self.checkpoint.marks:
            warnings.append(cautions.of_abandoned(chosen.location))
        elif self._found.is_outside_lineage:
            warnings.append(cautions.of_another_run(chosen.location))
        if chosen.commit.diverged and self._check_finite:
            warnings.append(cautions.of_diverged(chosen.location, chosen.commit))
        passed = [it.commit for it in newer if it.commit and self._should_skip(it)]
        if diverged := [it for it in passed if not it.thinned]:
            warnings.append(cautions.of_fallback(chosen.commit.step, diverged))
        if thinned := [it.step for it in passed if it.thinned]:
            warnings.append(cautions.of_thinned(chosen.commit.step, thinned))
        seen = self._found.marks
        damaged = [name for name in seen if DAMAGED in seen[name] and ABANDONED not in seen[name]]
        if damaged and self._step == "best":
            warnings.append(
                f"The best in {self._source} was chosen without {some(damaged)}, for damage."
            )
        return warnings

    def warnings_of_claims(self, claims: _Claims | None = None) -> list[str]:
        """Why the root's newest may not be the run's newest, for a reader without `local`."""
        if self._step is not None or (self._chosen and self._is_source(self._chosen)):
            return []
        advice = "Only `resume` with the `local` that it had reads them, until another job saves."
        root, newest = self._source, self.newest_seen
        jobs, may_use_nodes = claims or _read_claims(root)
        of_nodes = cautions.of_steps_on_nodes(root, may_use_nodes, newest, advice)
        return of_nodes + cautions.of_a_copy(root, jobs, newest)

    @property
    def newest_seen(self) -> catalog.Attempt | None:
        """The highest commit at the last choice, whether or not it was intact."""
        commits = self._found.commits
        return catalog.parse_attempt(commits[0].location.name) if commits else None

    def search(self) -> search.Found:
        """The commits to choose from, with no more of the older ones than the next choice needs."""
        if self._is_stock_folder:
            return search.Found()
        if self._step == "best":
            self._best = self._best or search.for_best(self._source)
            return self._best
        if self._step is not None:
            return search.for_step(self._source, self._step)
        scanned = catalog.scan(self._source, enough=self._has_scanned_enough)
        return search.Found(self._commits_in(scanned), scanned)

    def _commits_in(self, window: list[ListedAttempt]) -> list[ListedAttempt]:
        return [
            it for it in reversed(window) if it.committed and not self._is_outside_fast_lineage(it)
        ]

    def _is_outside_fast_lineage(self, listed: ListedAttempt) -> bool:
        if self.fast_commit is None or (attempt := history.original_attempt(listed)) is None:
            return False
        if listed.commit and listed.commit.run != self.fast_commit.run:
            return True
        return bool(ancestry.within(self.fast_commit.abandoned_ranges or (), [attempt]))

    def _has_scanned_enough(self, window: list[ListedAttempt]) -> bool:
        found = self._commits_in(window)
        if not (candidates := self._candidates_in_order(found)):
            return False
        if candidates[0] is found[0]:
            return True
        # Format 1's records do not define their lineage unless the older ones are read too.
        commits = [listed.commit for listed in found if listed.commit]
        return bool(commits) and all(commit.abandoned_ranges is not None for commit in commits)

    def _candidates_in_order(self, found: Sequence[ListedAttempt]) -> Sequence[ListedAttempt]:
        """Those that are left to try. Once the newest is out, only its lineage counts."""
        if found and (self.damage or self._should_skip(found[0])):
            return self._without_rejected(history.fallbacks(self._source, found))
        return found

    def _without_rejected(self, found: Sequence[ListedAttempt]) -> list[ListedAttempt]:
        return [it for it in found if not (it.location.url in self.damage or self._should_skip(it))]

    def _should_skip(self, listed: ListedAttempt) -> bool:
        if self._step is not None or self._is_source(listed) or not (commit := listed.commit):
            return False
        is_diverged = bool(commit.diverged) and self._falls_back and self._check_finite
        return is_diverged or (self._resumes and bool(commit.thinned))

    def _is_source(self, listed: ListedAttempt) -> bool:
        return listed.location.url == self._source.url

    def reject(self, failure: str, *, missing_elsewhere: bool = False) -> None:
        """Say why the last choice failed. `missing_elsewhere`: another rank missed a file.

        If the checkpoint has been deleted or thinned, the next choice starts over. Otherwise it is
        damaged, which raises unless the selector `falls_back`.
        """
        chosen, self._chosen = self._chosen, None
        assert chosen is not None
        folder = chosen.location
        # Look before reading the record, so that a deletion in between is not taken for damage.
        is_whole_only_here = (
            missing_elsewhere
            and catalog.MANIFEST in (names := folder.list())
            and not catalog.absent_files(folder, chosen.intact_commit(), names)
        )
        if self._restart_if_gone(chosen):
            return
        if is_whole_only_here:
            raise StorageError(
                f"{self._source} is not shared: rank 0 sees files there that other ranks do "
                f"not. {failure} Use a file system that all nodes mount, or an object store."
            )
        # The failure may be that of another source which was being read beside this one.
        self._note_damage(chosen, failure, is_certain=_names_file_in(folder, failure))

    def _restart_if_gone(self, listed: ListedAttempt) -> bool:
        """Whether the checkpoint has been deleted or thinned since the search."""
        now = catalog.read_commit(listed.location)
        if now.committed and now.commit in (None, listed.commit):
            return False
        self._restarts, self._best = self._restarts + 1, None
        if self._restarts >= MAX_RESTARTS:
            raise StorageError(
                f"A job that saves to {self._source} deleted {self._restarts} checkpoints in a row "
                "while they were being read. Stop that job, or have it keep more of them."
            )
        return True

    def _note_damage(self, listed: ListedAttempt, failure: str, *, is_certain: bool = True) -> None:
        if is_certain and listed.commit:
            damage.mark(listed.location)
        if self._falls_back:
            self.damage[listed.location.url] = failure
            return
        older = self._older(listed) if self._step is None else self._other_saves_of_step()
        hint = f" Older checkpoints, newest first: {some(it.location for it in older)}."
        raise CorruptCheckpointError(failure + hint if older and is_certain else failure)

    def _older(self, chosen: ListedAttempt) -> list[ListedAttempt]:
        found = catalog.commits(self._source, lambda window: len(window) >= _MOST_NAMED)
        lineage = history.fallbacks(self._source, found)
        others = (listed for listed in lineage if listed.location.url != chosen.location.url)
        return [listed for listed in others if not (listed.commit and listed.commit.diverged)]

    def _other_saves_of_step(self) -> list[ListedAttempt]:
        """The other saves of the step that was asked for, newest first."""
        if not isinstance(step := self._step, int):
            return []
        failed = {listed.location.url for listed in self._found.commits}
        return [it for it in catalog.saves_of(self._source, step) if it.location.url not in failed]

    def _none_left(self) -> CorruptCheckpointError:
        reasons = " ".join(list(self.damage.values())[:3])
        passed = [it.commit for it in self._found.commits if it.commit and self._should_skip(it)]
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
        if others := [
            listed.location.name for listed in self._without_rejected(self._found.commits)
        ]:
            return CorruptCheckpointError(
                f"No intact checkpoint is left in the lineage of the newest in {self._source}. "
                f"{reasons} These were abandoned, or are of another run: {some(others)}. To go on "
                "from one of them, pass its `step=`."
            )
        if saves := self._without_rejected(self._other_saves_of_step()):
            return CorruptCheckpointError(
                f"The checkpoint of step {self._step} in {self._source} is not intact. "
                f"{reasons} That step was also saved in {some(it.location for it in saves)}. "
                "To read such a checkpoint, pass its path to `shardkeep.restore`."
            )
        return CorruptCheckpointError(
            f"No intact checkpoint{'' if self._step is None else ' of that step'} is left "
            f"in {self._source}. {reasons}"
        )
