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
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import secrets
import shutil
from pathlib import Path
from typing import NamedTuple

from shardkeep.errors import CheckpointError, log
from shardkeep.formats.folders.trainer import MARKER as MARKER
from shardkeep.shard_io import catalog
from shardkeep.shard_io.catalog import Attempt, marks
from shardkeep.shard_io.storage.base import StoragePath
from shardkeep.shard_io.storage.local import make_folders
from shardkeep.shard_io.storage.paths import locate

_NAME = re.compile(r"checkpoint-([0-9]+)")
# The Trainer's uploads to the Hub skip names that begin with an underscore.
_UNFINISHED = "_unfinished-checkpoint-"
_SET_ASIDE = "_old-"


class Marker(NamedTuple):
    """What a folder's `MARKER` says."""

    attempt: Attempt
    root: str | None
    """Where the checkpoint was saved, if that was not the folder's parent.

    It is only for messages: a folder may be a stranger's, and must not choose a host to contact.
    """


def step_of(path: str | Path) -> int | None:
    match = _NAME.fullmatch(Path(path).name)
    return int(match[1]) if match else None


def marker_of(folder: str | Path) -> Marker | None:
    """None if the folder is not one of ours."""
    try:
        fields = json.loads(Path(folder, MARKER).read_bytes())
        attempt, root = catalog.parse_attempt(fields["checkpoint"]), fields["root"]
    except (OSError, ValueError, LookupError, TypeError):
        return None
    return Marker(attempt, root and str(root)) if attempt else None


def is_link_to_attempt(path: Path) -> bool:
    """Release 0.2.0 stored such a link named `checkpoint-N`, instead of a folder."""
    return path.is_symlink() and catalog.parse_attempt(path.readlink().name) is not None


def places_of(folder: str | Path, root: StoragePath) -> list[str]:
    """Where a folder's checkpoint may be, the best first. Empty if the folder is not ours."""
    if (marker := marker_of(folder)) is None:
        return []
    real = Path(folder).resolve()
    return [f"{it.rstrip('/')}/{marker.attempt}" for it in (str(real.parent), str(real), root.url)]


def folder_of(checkpoint: StoragePath, output_dir: str) -> str | None:
    """The folder that stands for a checkpoint: in `output_dir`, beside it, or around it."""
    if (attempt := catalog.parse_attempt(checkpoint.name)) is None:
        return None
    name = f"checkpoint-{attempt.step}"
    folders = [os.path.join(output_dir, name)]
    if checkpoint.is_on_disk:
        folders += [os.path.join(checkpoint.parent.path, name), checkpoint.parent.path]
    return next((it for it in folders if (marker_of(it) or [None])[0] == attempt), None)


def unfinished_path(output_dir: str, token: str, number: int) -> Path:
    """Where a job's folder is filled. `token` is the job's own, and the same on all its ranks."""
    return Path(output_dir, f"{_UNFINISHED}{token}-{number}")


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
        jobs = set(catalog.claims(self._root))
        for folder in sorted(self._directory.glob("*checkpoint-*")):
            marker = None if folder.is_symlink() else marker_of(folder)
            if not marker or marker.attempt.job not in jobs or folder.name.startswith(_UNFINISHED):
                continue
            is_named = step_of(folder) is not None
            if self.is_root and is_named:
                self._link_files(folder, marker.attempt)
            is_the_only_copy = (folder / str(marker.attempt)).exists() and not self._has(
                marker.attempt
            )
            if not is_the_only_copy and (is_named or folder.name.startswith(_SET_ASIDE)):
                self._tracked[marker.attempt] = folder
        for attempt in catalog.attempts(self._root) if self.is_root else ():
            if _is_dead_link(Path(self._root.path, str(attempt), catalog.COMMIT)):
                with contextlib.suppress(CheckpointError):
                    catalog.delete(self._root / str(attempt), committed=True)

    def publish(self, unfinished: Path, attempt: Attempt) -> None:
        """Give a filled folder its name, in one step. A later checkpoint's folder keeps its own."""
        folder = self._directory / f"checkpoint-{attempt.step}"
        if any(it > attempt and path == folder for it, path in self._tracked.items()):
            return
        marker = {"checkpoint": str(attempt), "root": None if self.is_root else str(self._root)}
        self._locate(unfinished / MARKER).write(json.dumps(marker).encode())
        if self.is_root:
            self._hard_link_into(unfinished, attempt)

        # After a rollback, `get_last_checkpoint` must not find a step that the run has left.
        for older, path in list(self._tracked.items()):
            if older < attempt and (step_of(path) or -1) >= attempt.step and path.exists():
                self._take_files_back(path, older)
                self._tracked[older] = _set_aside(path)
        for link in self._links_to_attempts():
            if (step_of(link) or 0) >= attempt.step:
                link.unlink()
        if folder.is_dir() and not any(folder.iterdir()):
            folder.rmdir()
        elif os.path.lexists(folder):
            _set_aside(folder)

        unfinished.rename(folder)
        self._locate(folder).sync_parents()
        self._tracked[attempt] = folder
        if self.is_root:
            self._link_files(folder, attempt)

    def remove_pruned(self) -> None:
        """Remove the folders whose checkpoints retention has deleted, with all that is in them."""
        for attempt, folder in list(self._tracked.items()):
            if self._has(attempt):
                continue
            if (marker_of(folder) or [None])[0] == attempt:
                inner = self._locate(folder / str(attempt))
                if inner.list() and not catalog.delete(inner, committed=True):
                    continue  # Someone has pinned it, or is reading it, by way of the folder.
                trash = unfinished_path(str(self._directory), secrets.token_hex(4), 0)
                shutil.rmtree(folder.rename(trash), ignore_errors=True)
            del self._tracked[attempt]
        for link in filter(_is_dead_link, self._links_to_attempts()):
            link.unlink()

    def remove_unfinished(self, token: str) -> None:
        """Remove what other jobs have left. Call this once this job has committed."""
        for folder in self._directory.glob(f"{_UNFINISHED}*"):
            if token not in folder.name:
                shutil.rmtree(folder, ignore_errors=True)

    def _has(self, attempt: Attempt) -> bool:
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

    def _link_files(self, folder: Path, attempt: Attempt) -> None:
        """Make each file of the attempt a link into the folder, unless it is a copy of its own."""
        home, is_committed = self._directory / str(attempt), self._has(attempt)
        files = _files_of(folder / str(attempt))
        commit = [it for it in files if it.name == catalog.COMMIT]
        data = [it for it in files if it.name != catalog.COMMIT]
        # Whenever the root has a commit record, it must have the data, also if the folder goes.
        files = commit + data if is_committed else data + commit
        with contextlib.suppress(OSError):  # The mount has no symbolic links, or is read-only.
            for file in files:
                name, target = home / file.name, Path("..", folder.name, str(attempt), file.name)
                if not name.exists() or (not name.is_symlink() and name.samefile(file)):
                    make_folders(str(home))
                    _temp_for(name).symlink_to(target)
                    _temp_for(name).replace(name)

    def _take_files_back(self, folder: Path, attempt: Attempt) -> None:
        """Undo `_link_files`, so that the checkpoint no longer depends on the folder's name."""
        home = self._directory / str(attempt)
        for file in _files_of(folder / str(attempt)):
            if (name := home / file.name).is_symlink():
                os.link(file, _temp_for(name))
                _temp_for(name).replace(name)
        self._locate(home / catalog.COMMIT).sync_parents()


def _files_of(checkpoint: Path) -> list[Path]:
    """Without its pins, leases and other marks."""
    files = (it for it in checkpoint.glob("[!.]*") if catalog.is_ours(it.name))
    return [it for it in files if not marks.is_mark(it.name)]


def _temp_for(file: Path) -> Path:
    """A name that is deleted with the attempt, if a kill leaves it there."""
    return file.with_name(f".{file.name}.{os.getpid():08x}.tmp")


def _is_dead_link(path: Path) -> bool:
    return path.is_symlink() and not path.exists()


def _set_aside(folder: Path) -> Path:
    aside = folder.rename(folder.with_name(f"{_SET_ASIDE}{folder.name}-{secrets.token_hex(4)}"))
    log.warning("%s is not of the run that is being saved, and is now %s.", folder, aside.name)
    return aside
