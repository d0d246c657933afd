"""Finds what `resume_from_checkpoint` names: a checkpoint of ours, or a stock Trainer's folder."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from shardkeep.checkpointer import Checkpointer
from shardkeep.common.schema import DIVERGED, THINNED, Checkpoint
from shardkeep.errors import CorruptCheckpointError, UsageError
from shardkeep.launch._core import checkpoint_folders, runs
from shardkeep.launch._core.checkpoint_folders import marker_of, step_of
from shardkeep.launch.huggingface.trainer import stock_folders

METADATA = "trainer"
"""The key of a checkpoint's metadata under which the Trainer's own facts are."""
AUTO = "auto"
"""A value of `resume_from_checkpoint`: resume if there is any checkpoint, or else start anew."""


class ResumePoint(NamedTuple):
    """What a run resumes from."""

    path: str
    is_stock: bool
    """Whether it is a `checkpoint-N` folder that transformers' own Trainer wrote."""
    step: int | None = None
    batch_size: int | None = None
    frozen: Sequence[str] = ()
    """The names of the frozen weights that the checkpoint stores beside its adapters."""


class CheckpointFinder:
    """Only `find` is collective."""

    def __init__(
        self, checkpointer: Checkpointer, output_dir: str, options: Mapping[str, Any]
    ) -> None:
        self._checkpointer, self._output_dir = checkpointer, output_dir
        self._root = runs.locate_for(checkpointer, None)
        self._checks_finite = options.get("check_finite", True)
        self._storage_options = options.get("storage_options")

    def find(self, wanted: Any, *, continues: bool) -> ResumePoint | None:
        """Resolve `resume_from_checkpoint` on rank 0, for all ranks. None means a new run."""
        if wanted is None or wanted is False:
            return None
        wanted = wanted.path if isinstance(wanted, Checkpoint) else wanted
        if wanted is not True and not isinstance(wanted, str | os.PathLike):
            raise UsageError(
                f'`resume_from_checkpoint` is a bool, "auto" or a path, not {wanted!r}.'
            )
        named = None if wanted in (True, AUTO) else os.fspath(wanted)

        def find_on_rank_0(launches: list[Any]) -> tuple[ResumePoint | None, list[str]]:
            warnings: list[str] = []
            runs.note_resume_wanted(self._checkpointer)
            path = self.checkpoint_of(named) if named else None
            step = self._step_named_by(path) if path and continues else None
            if step is not None:
                warnings += runs.note_named_resume(self._checkpointer, step, launches)
            if warnings:
                return self._find(None, warnings), warnings
            is_new = wanted == AUTO and not (
                runs.listed(self._root) or stock_folders.find_all(self._output_dir)
            )
            return None if is_new else self._find(path, warnings), warnings

        start, warnings = runs.agree(self._checkpointer, "find", runs.this_launch(), find_on_rank_0)
        runs.announce(self._checkpointer, warnings)
        return ResumePoint(*start) if start else None

    def checkpoint_of(self, path: str) -> str:
        """The checkpoint that one of our `checkpoint-N` folders stands for, or else the path."""
        places = checkpoint_folders.places_of(path, self._root)
        return next((it for it in places if runs.listed(self.locate(it))), path)

    def folder_of(self, checkpoint: str) -> str | None:
        return checkpoint_folders.folder_of(self.locate(checkpoint), self._output_dir)

    def _step_named_by(self, path: str) -> int | None:
        """The step at which a path begins the run. None if it asks for this run's newest."""
        location = self.locate(path)
        if self._is_output_dir(path) or location.url == self._root.url:
            return None
        # The name comes first, because retention may have deleted the checkpoint by now.
        steps = [step_of(path), runs.step_in_name(location)]
        if steps == [None, None]:
            steps = [step for step, _ in runs.listed(location)]
            steps += [*map(step_of, stock_folders.find_all(path)), 0]
        return next(step for step in steps if step is not None)

    def _is_output_dir(self, path: str) -> bool:
        return os.path.realpath(path) == os.path.realpath(self._output_dir)

    def _find(self, path: str | None, warnings: list[str]) -> ResumePoint:
        """`path` is one checkpoint or folder, or holds several. None is this run's root."""
        if path and self._is_output_dir(path):
            path = None
        location = self.locate(path)
        folder = runs.local_path(location) if path else self._output_dir
        commits = [] if folder and checkpoint_folders.is_stale(folder) else runs.listed(location)
        if path and folder and not commits:
            if start := self._step_beside(path, Path(folder)):
                return start
            if _is_one_checkpoint(Path(folder)):
                return self._named_stock_folder(Path(folder))
        return self._newest_in(location, commits, folder, warnings)

    def _step_beside(self, path: str, folder: Path) -> ResumePoint | None:
        """For a `checkpoint-N` that holds no checkpoint of ours: step N of its parent, if any."""
        if (step := step_of(path)) is None:
            return None
        parent = os.path.dirname(os.path.abspath(path))
        root = self._root if self._is_output_dir(parent) else self.locate(parent)
        of_step = [it for at, it in runs.listed(root) if at == step]
        if not of_step or self._is_stock_newer(folder, of_step[0]):
            return None
        return _resume_point(root.url, step, of_step)

    def _named_stock_folder(self, folder: Path) -> ResumePoint:
        if problem := self._damage_in(folder):
            raise CorruptCheckpointError(
                f"{problem} Pass `resume_from_checkpoint=True` for the newest whole checkpoint."
            )
        return ResumePoint(str(folder), True)

    def _newest_in(
        self, root: runs.StoragePath, commits: runs.Listing, folder: str | None, warnings: list[str]
    ) -> ResumePoint:
        """The root's newest, unless a whole folder that is not among its commits is later."""
        others = stock_folders.find_all(folder) if folder else []
        others = [it for it in others if not _is_in(it, root)]
        whole = [(at, it) for at, it in commits if not (it and THINNED in it.marks)]
        healthy = [(at, it) for at, it in whole if not self.passes_over(it)]
        if healthy:
            step, newest = healthy[0]
            later = (it for it in others if (step_of(it) or 0) >= (step or 0))
            others = [it for it in later if self._is_stock_newer(it, newest)]
        start, problems = self._first_whole(others)
        if start is None and commits:
            start = _resume_point(root.url, None, [it for _, it in commits])
        if start is None:  # Callers of stock Trainer expect a ValueError, which this is.
            raise UsageError(
                " ".join([f"No valid checkpoint found in {root}.", *problems[:3]])
                + " Check the path, or leave out `resume_from_checkpoint` to begin a new run."
            )
        if problems:
            warnings.append(f"Fell back to {start.path}, past damage: {' '.join(problems[:3])}")
        if start.is_stock and commits and not healthy:
            why = "has diverged" if whole[:1] == commits[:1] else "has been thinned"
            warnings.append(f"Fell back to {start.path}, since step {commits[0][0]} {why}.")
        return start

    def _first_whole(self, folders: Sequence[Path]) -> tuple[ResumePoint | None, list[str]]:
        """The first folder that can be resumed, and what is wrong with those before it."""
        problems: list[str] = []
        for folder in folders:
            if (path := self.checkpoint_of(str(folder))) != str(folder):  # It is one of ours.
                found = [it for _, it in runs.listed(self.locate(path))]
                return _resume_point(path, None, found), problems
            if not (problem := self._damage_in(folder)):
                return ResumePoint(str(folder), True), problems
            problems.append(problem)
        return None, problems

    def passes_over(self, checkpoint: Checkpoint | None) -> bool:
        return bool(self._checks_finite and checkpoint and DIVERGED in checkpoint.marks)

    def locate(self, path: str | None) -> Any:
        return runs.locate_for(self._checkpointer, path, self._storage_options)

    def _damage_in(self, folder: Path) -> str | None:
        if marker := marker_of(folder):
            return (
                f"{folder} has only the files for inference. The state to resume was saved to "
                f"{marker.root or folder.parent}/{marker.attempt}: if that is still there, name it."
            )
        return stock_folders.damage_in(
            folder, lambda part: runs.damage_in(self._checkpointer, part)
        )

    @staticmethod
    def _is_stock_newer(folder: Path, ours: Checkpoint | None) -> bool:
        return ours is not None and stock_folders.written_at(folder) > ours.created.timestamp()


def is_stock(path: str) -> bool:
    return stock_folders.written_at(Path(path)) > 0 and not marker_of(path)


def _is_in(folder: Path, root: runs.StoragePath) -> bool:
    """Whether it is one of our folders, and its checkpoint is among the root's own."""
    marker = marker_of(folder)
    return bool(marker and runs.listed(root / str(marker.attempt)))


def _is_one_checkpoint(folder: Path) -> bool:
    """Tell a checkpoint from an `output_dir`, in which `save_state` leaves the same JSON file."""
    is_named = step_of(folder) is not None and folder.is_dir()
    return is_named or (is_stock(str(folder)) and not stock_folders.find_all(str(folder)))


def _resume_point(path: str, step: int | None, checkpoints: list[Checkpoint | None]) -> ResumePoint:
    """Take what must be known before the restore from the newest intact commit record."""
    newest = next(filter(None, checkpoints), None)
    metadata = newest.metadata.get(METADATA, {}) if newest else {}
    return ResumePoint(path, False, step, metadata.get("batch_size"), metadata.get("frozen", ()))
