"""The checkpoints of one call of `Trainer.train`: its restore, its saves, and which is the best."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from shardkeep.checkpointer import Checkpointer
from shardkeep.common.schema import DIVERGED, Checkpoint
from shardkeep.errors import UsageError
from shardkeep.launch import _core
from shardkeep.launch._core import runs
from shardkeep.launch.huggingface.trainer.best import BEST, BestCheckpoint
from shardkeep.launch.huggingface.trainer.finding import (
    METADATA,
    CheckpointFinder,
    ResumePoint,
)
from shardkeep.launch.huggingface.trainer.folder_draft import FolderDraft
from shardkeep.launch.huggingface.trainer.folder_writer import FolderWriter


class RunCheckpoints:
    """Owns the Checkpointer of one `train()`. Every rank must make the same calls."""

    def __init__(self, args: Any, folder: str, options: Mapping[str, Any]) -> None:
        """`folder` is `output_dir`, or a trial's folder in that."""
        options, trial = dict(options), os.path.relpath(folder, args.output_dir)
        root = options.pop("root", None)
        if root is not None and trial != ".":
            root = f"{os.fspath(root).rstrip('/')}/{trial}"
        self._limit = args.save_total_limit if (args.save_total_limit or 0) > 0 else None
        if args.metric_for_best_model:
            options["keep_best"] = BEST, "max" if args.greater_is_better else "min", 1
            if not self._limit:  # Keep every step, since `keep_best` alone would delete the others.
                options["keep_every"] = options.get("keep_every") or 1
        root = folder if root is None else root
        self.checkpointer = Checkpointer(root, keep_last=self._limit, **options)
        runs.count_the_best(self.checkpointer)
        self.may_lose_saves = bool(options.get("max_failures"))
        self.lost_best = False
        """Whether the save of a best model has failed, under `max_failures`."""
        self.diverged_steps: set[int] = set()
        """Those of this call's saves."""
        self.output_dir = folder
        self.finder = CheckpointFinder(self.checkpointer, folder, options)
        self._best = BestCheckpoint(self.checkpointer, self.finder, bool(args.greater_is_better))
        self._root = runs.locate_for(self.checkpointer, None)
        self._last_save: Future[Checkpoint] | None = None
        self._last_folder: Future[str | None] | None = None
        prunes = bool(self._limit or (options.get("keep_every") or 1) > 1)
        try:
            self.folder_writer = FolderWriter(self.checkpointer, folder, prunes=prunes)
        except BaseException:
            self.checkpointer.close()
            raise

    def restore(
        self,
        path: str,
        needed: dict[str, Any],
        optional: dict[str, Any],
        *,
        step: int | None = None,
        continues: bool,
        check: Callable[[dict[str, Any]], None] | None = None,
    ) -> Checkpoint:
        """Restore all of `needed`, and those entries of `optional` that the checkpoint has.

        `check` is given the checkpoint's metadata, and may refuse it before anything is changed.
        """

        def entries(metadata: dict[str, Any]) -> list[str]:
            if METADATA not in metadata:
                raise UsageError(
                    f"ShardkeepTrainer did not write {path}, so it holds no state of a Trainer. "
                    "To start from its weights, pass it to `shardkeep.restore` before `train()`."
                )
            if check:
                check(metadata[METADATA])
            return [*needed, *(name for name in optional if name in metadata[METADATA]["entries"])]

        location, state = self.finder.locate(path), needed | optional
        return runs.restore(
            self.checkpointer, location, state, entries, step=step, continues=continues
        )

    def files_of(self, start: ResumePoint) -> dict[str, bytes]:
        """Read only the checkpoint's small files, ahead of the full restore."""
        files: dict[str, bytes] = {}
        read = self.restore(start.path, {"files": files}, {}, step=start.step, continues=False)
        return self.merge_files(files, read)

    def merge_files(self, files: dict[str, bytes], checkpoint: Checkpoint) -> dict[str, bytes]:
        """Return the files of all ranks, as a shared folder would have shown them."""
        if checkpoint.world_size != _core.world_size(self.checkpointer):
            return files  # The restore gave every rank all the files.

        def union(reports: list[dict[str, bytes]]) -> dict[str, bytes]:
            return {name: data for report in reversed(reports) for name, data in report.items()}

        return runs.agree(self.checkpointer, "files", files, union)

    def wait_for_earlier_folders(self) -> None:
        """Before a save, whose retention could delete the checkpoint that a folder is read from.

        Under `max_failures`, a storage that is down must not hold up training.
        """
        if not self.may_lose_saves:
            self.folder_writer.wait()
        elif self._last_save and self._last_save.done() and not self._last_save.exception():
            assert self._last_folder is not None
            self.folder_writer.wait_unless_stalled(self._last_folder)

    def save(
        self,
        step: int,
        state: dict[str, Any],
        draft: Callable[[Path], FolderDraft],
        *,
        metrics: dict[str, Any],
        metadata: dict[str, Any],
        on_best: Callable[[str], None] | None,
    ) -> None:
        """For a best model, pass `on_best`. It gets the folder if the save commits as healthy."""

        def on_done(future: Future[Checkpoint]) -> None:
            if future.exception():
                self.lost_best |= on_best is not None
            elif DIVERGED in future.result().marks:
                self.diverged_steps.add(step)

        future = self.checkpointer.save(step, state, metrics=metrics, metadata={METADATA: metadata})
        future.add_done_callback(on_done)
        self._last_save = future
        self._last_folder = self.folder_writer.submit(
            future, draft(self.folder_writer.new_path()), on_best
        )

    def last_folder(self) -> str | None:
        """Wait for the last save's folder. None if that save has diverged, or may fail and has."""
        self.folder_writer.wait()
        self.checkpointer.wait()
        if self._last_folder is None or (self.may_lose_saves and self._last_folder.exception()):
            return None
        return self._last_folder.result()

    def ensure_folder(self, path: str, draft: Callable[[Path], FolderDraft]) -> str:
        """Write the folder that a killed job or another machine has left out, and return it.

        A checkpoint of another root gets none, and its own path is returned.
        """

        def lacks_folder(_: object) -> bool:
            location = self.finder.locate(path)
            is_ours = (
                location.parent.url == self._root.url and runs.step_in_name(location) is not None
            )
            return is_ours and not self.finder.folder_of(path)

        if not runs.agree(self.checkpointer, "folder", None, lacks_folder):
            return path
        saved: Future[Checkpoint] = Future()
        saved.set_result(next(it for _, it in runs.listed(self.finder.locate(path)) if it))
        folder = self.folder_writer.submit(
            saved, draft(self.folder_writer.new_path()), is_new=False
        )
        self.folder_writer.wait()
        return (not folder.exception() and folder.result()) or path

    def best(
        self, recorded: str | None, step: int | None, newest: Checkpoint | None = None
    ) -> str | None:
        """Wait for the last save, and return `BestCheckpoint.choose` on every rank."""
        self.folder_writer.wait()
        self.checkpointer.wait()
        return runs.agree(
            self.checkpointer, "best", None, lambda _: self._best.choose(recorded, step, newest)
        )

    def step_and_score(self, path: str) -> tuple[int | None, float | None]:
        step, score = runs.agree(
            self.checkpointer, "score", None, lambda _: self._best.step_and_score(path)
        )
        return step, score

    def drop_all_but_best(self) -> None:
        def drop(_: object) -> None:
            runs.keep_only_the_best(self.checkpointer)
            self.folder_writer.remove_pruned()

        # After a divergence, the last healthy checkpoint would go.
        if self._limit == 1 and self._last_save and not self.diverged_steps:
            runs.agree(self.checkpointer, "trim", None, drop)

    def __enter__(self) -> RunCheckpoints:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            runs.note_leaving(self.checkpointer)
        try:
            self.folder_writer.close()
        finally:
            self.checkpointer.__exit__(kind, error, traceback)
