"""Writes each `checkpoint-N` folder behind training, from the checkpoint that has committed."""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import itertools
import secrets
import shutil
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

from shardkeep.checkpointer import Checkpointer
from shardkeep.common.background import warn_or_log
from shardkeep.common.schema import DIVERGED, Checkpoint
from shardkeep.common.threads import SerialExecutor
from shardkeep.errors import CheckpointError
from shardkeep.launch._core import checkpoint_folders, collective, model_folder, runs, weights
from shardkeep.launch._core.checkpoint_folders import CheckpointFolders
from shardkeep.launch.huggingface.trainer.folder_draft import FolderDraft
from shardkeep.offline.export_ranks import ExportRanks

_OUTAGE_SECONDS = 5.0


class FolderWriter:
    """Writes the folders one by one, in its own thread. Every rank must submit the same saves."""

    def __init__(self, checkpointer: Checkpointer, output_dir: str, *, prunes: bool) -> None:
        self._checkpointer, self._output_dir, self._prunes = checkpointer, output_dir, prunes
        self._channel = runs.subchannel(checkpointer, "folders")
        self._ranks = ExportRanks(self._channel)
        self._root = runs.locate_for(checkpointer, None).with_deadline(self._channel.deadline)
        self._folders = CheckpointFolders(output_dir, self._root)
        self._executor = SerialExecutor("folder")
        self._numbers = itertools.count()
        self._token, self._is_shared = runs.agree(checkpointer, "folders", None, self._begin)

    def _begin(self, _: object) -> tuple[str, bool]:
        """On rank 0: return the job's token, and whether the ranks share the writing.

        They do if `output_dir` is the root, since only then must all of them see it.
        """
        self._folders.reconcile()
        return secrets.token_hex(4), self._folders.is_root

    def new_path(self) -> Path:
        return checkpoint_folders.unfinished_path(
            self._output_dir, self._token, next(self._numbers)
        )

    def submit(
        self,
        save: Future[Checkpoint],
        draft: FolderDraft,
        on_saved: Callable[[str], None] | None = None,
        *,
        is_new: bool = True,
    ) -> Future[str | None]:
        """Queue a save's folder. The result is its path, or None if the save failed or diverged.

        Otherwise `on_saved` gets that path, or the checkpoint's if the folder has failed.
        """
        folder: Future[str | None] = Future()
        self._executor.submit(functools.partial(self._run, save, draft, on_saved, is_new, folder))
        return folder

    def _run(
        self,
        save: Future[Checkpoint],
        draft: FolderDraft,
        on_saved: Callable[[str], None] | None,
        is_new: bool,
        folder: Future[str | None],
    ) -> None:
        checkpoint = None if save.exception() else save.result()
        if checkpoint and DIVERGED in checkpoint.marks:
            checkpoint = None
        path, failure = None, None
        self._channel.deadline.reset()
        try:
            with self._channel.call():
                path = self._write(checkpoint, draft) if checkpoint else None
        except Exception as error:
            failure = error
        try:
            if checkpoint and on_saved:
                on_saved(path or checkpoint.path)
            if failure and checkpoint and self._ranks.rank == 0:
                warn_or_log(
                    f"Step {checkpoint.step} is saved in {checkpoint.path}, but its folder "
                    f"`checkpoint-{checkpoint.step}` could not be written: {failure}"
                )
        finally:
            if failure:
                folder.set_exception(failure)
            else:
                folder.set_result(path)
            if self._ranks.rank == 0:
                self._clean_up(draft, has_committed=is_new and checkpoint is not None)

    def _write(self, checkpoint: Checkpoint, draft: FolderDraft) -> str | None:
        """Collective: fill the folder, and then rename it."""
        ranks, location = self._ranks, self._root / checkpoint.path.rpartition("/")[2]
        if self._is_shared:
            _fill(ranks, location, draft)
        with ranks.all_or_none("publish"):
            if ranks.rank == 0:
                if not self._is_shared:
                    _fill(ExportRanks.alone(ranks.deadline), location, draft)
                self._folders.publish(draft.path, runs.attempt_of(location))
        find = checkpoint_folders.folder_of
        path: str | None = ranks.agree("folder", None, lambda _: find(location, self._output_dir))
        return path

    def _clean_up(self, draft: FolderDraft, *, has_committed: bool) -> None:
        if not checkpoint_folders.marker_of(draft.path):  # Or else it may have the user's files.
            shutil.rmtree(draft.path, ignore_errors=True)
        if has_committed:
            self._folders.remove_unfinished(self._token)
            runs.wait_for_retention(self._checkpointer)
            self.remove_pruned()

    def remove_pruned(self) -> None:
        """On rank 0, in the writer's thread or while that is idle."""
        try:
            if self._prunes:
                self._folders.remove_pruned()
        except (CheckpointError, OSError) as error:
            warn_or_log(f"Could not remove an old folder, and will try again later: {error}")

    def wait(self) -> None:
        """Wait for all queued folders. This ends, since the thread's own waits have a deadline."""
        while not self._executor.wait(self._channel.deadline.interval):
            runs.note_waiting(self._checkpointer)

    def wait_unless_stalled(self, folder: Future[str | None]) -> None:
        """Wait for one folder, but no longer once a call to the storage stands still."""
        deadline = self._channel.deadline
        while not folder.done() and deadline.stall_seconds() < _OUTAGE_SECONDS:
            concurrent.futures.wait([folder], deadline.interval)
            runs.note_waiting(self._checkpointer)

    def close(self) -> None:
        self.wait()
        self._executor.close()


def _fill(ranks: ExportRanks, checkpoint: runs.StoragePath, draft: FolderDraft) -> None:
    with weights.ordinary_tensors(), contextlib.ExitStack() as stack:
        with ranks.all_or_none("plan"), collective.in_progress(ranks.deadline):
            request = model_folder.request_for(ranks, draft.path, "model", overwrite=True)
            source = weights.open_commit(checkpoint)
            stack.callback(source.close)
            contents = draft.contents(source, is_rank_0=ranks.rank == 0)
        model_folder.write(request, source, contents)
