"""A framework's `checkpoint-N` folders, each of which stands for one checkpoint of a root.

Where the folders lie in the root itself, a folder also holds its checkpoint's files, and the root
has only links to them:

    checkpoint-8/model.safetensors, ...         what the framework's users open
    checkpoint-8/shardkeep.json                 names the checkpoint
    checkpoint-8/step-00000008-<job>-<n>/...    its manifest, shards and commit record
    step-00000008-<job>-<n>/...                 a link to each of those, and any pin or lease

So a copy of the folder is a whole checkpoint, and deleting the folder discards the checkpoint. A
file is hard-linked into the folder before a symbolic link replaces it, so it is never absent. With
a root elsewhere, or on a mount without links, the files stay in the root. Only rank 0 does this.

A folder whose name a later save needs is *set aside*: it is renamed, and its links follow it.
"""

from __future__ import annotations

import contextlib
import io
import json
import os
import re
import secrets
import shutil
import zipfile
from pathlib import Path

from shardkeep.errors import CheckpointError, log
from shardkeep.launch._core import user_files
from shardkeep.shard_io import catalog
from shardkeep.shard_io.catalog import Attempt, marks, trainer_folders
from shardkeep.shard_io.catalog.trainer_folders import MARKER as MARKER
from shardkeep.shard_io.catalog.trainer_folders import UNFINISHED, Marker
from shardkeep.shard_io.storage.base import StoragePath
from shardkeep.shard_io.storage.local import make_folders
from shardkeep.shard_io.storage.paths import locate

_NAME = re.compile(r"checkpoint-([0-9]+)")
_SET_ASIDE = "_old-"


def step_of(path: str | Path) -> int | None:
    match = _NAME.fullmatch(Path(path).name)
    return int(match[1]) if match else None


def marker_of(folder: str | Path) -> Marker | None:
    """None if the folder is not one of ours."""
    marker = trainer_folders.read_marker(locate(Path(folder).absolute()))
    return marker if marker and not marker.is_stale else None


def _attempt_of(folder: str | Path) -> Attempt | None:
    marker = marker_of(folder)
    return marker.attempt if marker else None


def _is_from_step(path: Path, first: int) -> bool:
    """Whether it is named `checkpoint-N`, for that step or a later one."""
    return (step := step_of(path)) is not None and step >= first


def is_stale(folder: str | Path) -> bool:
    """Whether it was one of ours, and stock Trainer has saved into it."""
    return trainer_folders.resolve(locate(Path(folder).absolute())) is None


def stamped(training_args: bytes, checkpoint: str) -> bytes:
    """Put the checkpoint's name into the zip's comment. See `trainer_folders.ARGUMENTS`."""
    file = io.BytesIO(training_args)
    with zipfile.ZipFile(file, "a") as archive:
        archive.comment = checkpoint.rpartition("/")[2].encode()
    return file.getvalue()


def is_link_to_attempt(path: Path) -> bool:
    """Release 0.2.0 stored such a link named `checkpoint-N`, instead of a folder."""
    return path.is_symlink() and catalog.parse_attempt(path.readlink().name) is not None


def places_of(folder: str | Path, root: StoragePath) -> list[str]:
    """Where a folder's checkpoint may be, the best first. Empty if the folder is not ours."""
    if "://" in str(folder) or (marker := marker_of(folder)) is None:
        return []
    real = Path(folder).resolve()
    # Under another name it is a backup, which may be there because the original is damaged.
    near = (real.parent, real) if step_of(real) == marker.attempt.step else (real, real.parent)
    return [f"{str(it).rstrip('/')}/{marker.attempt}" for it in (*near, root.url)]


def folder_of(checkpoint: StoragePath, output_dir: str) -> str | None:
    """The folder that stands for a checkpoint: in `output_dir`, beside it, or around it."""
    if (attempt := catalog.parse_attempt(checkpoint.name)) is None:
        return None
    name = f"checkpoint-{attempt.step}"
    folders = [os.path.join(output_dir, name)]
    if checkpoint.is_on_disk:
        folders += [os.path.join(checkpoint.parent.path, name), checkpoint.parent.path]
    return next((it for it in folders if _attempt_of(it) == attempt), None)


def unfinished_path(output_dir: str, token: str, number: int) -> Path:
    """Where a job's folder is filled. `token` is the job's own, and the same on all its ranks."""
    return Path(output_dir, f"{UNFINISHED}{token}-{number}")


class CheckpointFolders:
    """Publishes the folders in one directory, and removes them with their checkpoints."""

    def __init__(self, directory: str, root: StoragePath) -> None:
        self._directory, self._root = Path(directory).absolute(), root
        self.is_root = root.is_on_disk and os.path.realpath(root.path) == os.path.realpath(
            directory
        )
        self._tracked: dict[Attempt, Path] = {}
        """The folders of this root's checkpoints. No other is ever removed."""

    def reconcile(self) -> None:
        """Before a job resumes: make the root show just the checkpoints that the folders hold."""
        self._track_folders()
        if self.is_root:
            self._unlink_lost_checkpoints()

    def _track_folders(self) -> None:
        """Find the folders of this root's checkpoints, and give the root any link that it lacks."""
        jobs = set(catalog.claims(self._root))
        # Folders in a directory that no job has claimed were copied there, to be resumed.
        is_copied_run = self.is_root and not jobs and self._steps_rise_with_attempts()
        for folder, attempt in self._folders_of_ours().items():
            if not (is_copied_run or attempt.job in jobs or self._root_has_commit(attempt)):
                continue
            if self.is_root:
                is_set_aside = step_of(folder) is None
                self._link_files(folder, attempt, dead_links_only=is_set_aside)
            # A folder whose checkpoint is nowhere any more is tracked so that it gets removed.
            if self._root_has_commit(attempt) or not (folder / str(attempt)).exists():
                self._tracked[attempt] = folder

    def _unlink_lost_checkpoints(self) -> None:
        """Remove the root's links into folders that were deleted, or that the run has left."""
        # If the folders that replaced one are deleted, the run must not go back to that one.
        has_later_commit = False
        for attempt in sorted(catalog.attempts(self._root), reverse=True):
            commit = Path(self._root.path, str(attempt), catalog.COMMIT)
            is_set_aside = commit.is_symlink() and f"../{_SET_ASIDE}" in os.readlink(commit)
            if _is_dead_link(commit) or (is_set_aside and not has_later_commit):
                with contextlib.suppress(CheckpointError):
                    # Deleting a folder discards its checkpoint, even a pinned one.
                    marks.withdraw(self._root / str(attempt), marks.PIN)
                    catalog.delete(self._root / str(attempt), committed=True)  # Only the links.
                self._tracked.pop(attempt, None)
            elif commit.exists():
                has_later_commit = True

    def _folders_of_ours(self) -> dict[Path, Attempt]:
        """Those that have the name which we gave them. Any other is a copy of the user's."""
        found = {}
        for folder in sorted(self._directory.glob("*checkpoint-*")):
            if not folder.is_symlink() and (marker := marker_of(folder)):
                name = f"checkpoint-{marker.attempt.step}"
                if re.fullmatch(f"{name}|{_SET_ASIDE}{name}-[0-9a-f]{{8}}", folder.name):
                    found[folder] = marker.attempt
        return found

    def _steps_rise_with_attempts(self) -> bool:
        """If they do not, the folders are of several runs, or of both sides of a rollback."""
        attempts = [it for folder, it in self._folders_of_ours().items() if step_of(folder)]
        return sorted(attempts) == sorted(attempts, key=lambda it: it.step)

    def publish(self, unfinished: Path, attempt: Attempt) -> None:
        """Give a filled folder its name, in one step. A later checkpoint's folder keeps its own."""
        folder = self._directory / f"checkpoint-{attempt.step}"
        if any(it > attempt and path == folder for it, path in self._tracked.items()):
            return
        marker = {"checkpoint": str(attempt), "root": None if self.is_root else str(self._root)}
        self._locate(unfinished / MARKER).write(json.dumps(marker).encode())
        if self.is_root:
            self._hard_link_into(unfinished, attempt)
        # A job that was killed here has left the user's files in its own unfinished folder.
        others = (it for it in self._directory.glob(f"{UNFINISHED}*") if it != unfinished)
        interrupted = [it for it in others if _attempt_of(it) == attempt]
        user_files.move_into(unfinished, attempt, [folder, *interrupted])

        # After a rollback, `get_last_checkpoint` must not find a step that the run has left.
        for older, path in list(self._tracked.items()):
            if older < attempt and _is_from_step(path, attempt.step) and path.exists():
                self._tracked[older] = self._set_aside(path)
        for link in self._links_to_attempts():
            if _is_from_step(link, attempt.step):
                link.unlink()
        with contextlib.suppress(OSError):
            folder.rmdir()
        if os.path.lexists(folder):
            self._set_aside(folder)

        unfinished.rename(folder)
        self._locate(folder).sync_parents()
        self._tracked[attempt] = folder
        if self.is_root:
            self._link_files(folder, attempt)

    def remove_pruned(self) -> None:
        """Remove the folders whose checkpoints retention has deleted."""
        for attempt, folder in list(self._tracked.items()):
            if self._root_has_commit(attempt):
                continue
            if _attempt_of(folder) == attempt:
                if marks.has(self._locate(folder / str(attempt)), marks.PIN):
                    continue
                trainer_folders.discard(self._locate(folder), str(attempt))
            del self._tracked[attempt]
        for link in filter(_is_dead_link, self._links_to_attempts()):
            link.unlink()

    def remove_unfinished(self, token: str) -> None:
        """Remove what other jobs have left. Call this once this job has committed."""
        for folder in self._directory.glob(f"{UNFINISHED}*"):
            if token not in folder.name:
                shutil.rmtree(folder, ignore_errors=True)

    def _root_has_commit(self, attempt: Attempt) -> bool:
        return marks.has(self._root / str(attempt), catalog.COMMIT)

    def _locate(self, path: Path) -> StoragePath:
        return locate(path, deadline=self._root.deadline)

    def _links_to_attempts(self) -> list[Path]:
        return [it for it in self._directory.glob("checkpoint-*") if is_link_to_attempt(it)]

    def _hard_link_into(self, folder: Path, attempt: Attempt) -> None:
        inner = folder / str(attempt)
        make_folders(str(inner))
        try:
            for file in _files_of(self._directory / str(attempt)):
                os.link(file.resolve(), inner / file.name)
        except OSError as error:
            log.info("The files of step %d stay in the root: %s", attempt.step, error)
            shutil.rmtree(inner)
        else:
            self._locate(inner / catalog.COMMIT).sync_parents()

    def _link_files(self, folder: Path, attempt: Attempt, *, dead_links_only: bool = False) -> None:
        """Make each file of the attempt a link into the folder, unless it is a copy of its own."""
        home, is_committed = self._directory / str(attempt), self._root_has_commit(attempt)
        files = _files_of(folder / str(attempt))
        commit = [it for it in files if it.name == catalog.COMMIT]
        data = [it for it in files if it.name != catalog.COMMIT]
        # Whenever the root has a commit record, it must have the data, also if the folder goes.
        files = commit + data if is_committed else data + commit
        with contextlib.suppress(OSError):  # The mount has no symbolic links, or is read-only.
            for file in files:
                name, target = home / file.name, Path("..", folder.name, str(attempt), file.name)
                is_hard_link = name.exists() and not name.is_symlink() and name.samefile(file)
                is_replaceable = is_hard_link or not name.exists()
                if _is_dead_link(name) or (is_replaceable and not dead_links_only):
                    make_folders(str(home))
                    temp = _temp_for(name)
                    temp.symlink_to(target)
                    temp.replace(name)

    def _set_aside(self, folder: Path) -> Path:
        aside = folder.rename(folder.with_name(f"{_SET_ASIDE}{folder.name}-{secrets.token_hex(4)}"))
        log.warning("%s is not of the run that is being saved, and is now %s.", folder, aside.name)
        for attempt in filter(
            None, (catalog.parse_attempt(it.name) for it in aside.glob("step-*"))
        ):
            self._link_files(aside, attempt, dead_links_only=True)
        return aside


def _files_of(checkpoint: Path) -> list[Path]:
    """Without its pins, leases and other marks."""
    files = (it for it in checkpoint.glob("[!.]*") if catalog.is_ours(it.name))
    return [it for it in files if not marks.is_mark(it.name)]


def _temp_for(file: Path) -> Path:
    """A name that is deleted with the attempt, if a kill leaves it there."""
    return file.with_name(f".{file.name}.{secrets.token_hex(4)}.tmp")


def _is_dead_link(path: Path) -> bool:
    return path.is_symlink() and not path.exists()
