"""A node: one `local` directory, and the files that it holds for one root.

    <local>/<user>/node                  a random token that identifies the node
    <local>/<user>/<digest>/root         the root's URL without credentials, for `shardkeep ls`
    <local>/<user>/<digest>/<attempt>/   the shards of the node's ranks and its partner's, the
                                         manifest and the commit record
    <local>/<user>/<digest>/spare/       old shard files, which the next save overwrites, as that
                                         is faster than writing new ones

`<user>` is the user's numeric id, and only that user may enter the directory. `<digest>` is that of
the root's address, which two roots may share, and of which one root may have several. What tells
whose an attempt is, is its job's claim: that has a random name, and is stored in the root.
"""

from __future__ import annotations

import contextlib
import errno
import os
import pathlib
import secrets
import shutil
import time
from collections.abc import Collection, Sequence

import xxhash

from shardkeep.errors import StorageError, UsageError
from shardkeep.shard_io import catalog
from shardkeep.shard_io.catalog import Attempt, JobId
from shardkeep.shard_io.catalog.marks import NO_ROOM
from shardkeep.shard_io.storage.base import AtomicWriter, StoragePath
from shardkeep.shard_io.storage.local import (
    LocalPath,
    close_descriptor,
    make_folders,
    open_descriptor,
)
from shardkeep.shard_io.storage.paths import PathLike, locate
from shardkeep.shard_io.write.arrangement import File
from shardkeep.shard_io.write.sinks import FileSink

TOKEN, ROOT_NOTE, SPARE = catalog.NODE_TOKEN, "root", "spare"
SAVES_HELD = 3
"""The last fast commit, the save in progress, and one under a flush or the last healthy one."""
_TRIES_TO_LOCK = 20


def _resolved(location: StoragePath) -> str:
    """`realpath`, under the deadline, since it hangs on a mount whose server is down."""
    return location.call("resolve", lambda: os.path.realpath(location.path))


def address_of(root: StoragePath) -> str:
    return _resolved(root) if root.is_on_disk else f"{root.service}/{root.path}"


class Node:
    """Making one touches no file. Several ranks, and several jobs, may use a node at once."""

    def __init__(self, local: PathLike, root: StoragePath) -> None:
        if "://" in str(local) and not str(local).startswith("file://"):
            raise UsageError(
                f"`local` is a directory on each node's own disk or tmpfs, not a URL like {local}."
            )
        if not hasattr(os, "getuid"):
            raise UsageError("`local` needs Linux or macOS. Leave it out.")
        self.local = locate(local, deadline=root.deadline)
        address = address_of(root)
        if root.is_on_disk and pathlib.Path(_resolved(self.local)).is_relative_to(address):
            raise UsageError(
                f"`local` ({self.local}) lies in the root, which all nodes share. Choose a "
                "directory on each node's own disk or tmpfs."
            )
        self._user = self.local / str(os.getuid())
        self.folder = self._user / xxhash.xxh3_64_hexdigest(os.fsencode(address))
        self._root_url = str(root)
        self._lock: int | None = None

    def token(self) -> str:
        """Show that the directory can be written, and give it a token if it has none."""
        token, draft = self._user / TOKEN, self._user / f".{TOKEN}.{secrets.token_hex(4)}.tmp"

        def link() -> None:
            with contextlib.suppress(FileExistsError):  # Another rank was first.
                os.link(draft.path, token.path)

        try:
            self._make_private()
            draft.write(secrets.token_hex(16).encode())
            token.call("write", link)
            draft.remove()
        except StorageError as error:
            # A node that is full can still serve a resume, and the first save makes room.
            if error.errno not in NO_ROOM or TOKEN not in self._user.list():
                raise StorageError(
                    error.errno or errno.EIO,
                    f"`local` cannot be used. {error.strerror or error} It must be a directory "
                    "that this user can write, with room for six times the node's share of the "
                    "state.",
                ) from error
        return token.read(64).hex()

    def _make_private(self) -> None:
        def make() -> None:
            make_folders(self.local.path, for_all_users=True)
            os.makedirs(self._user.path, 0o700, exist_ok=True)
            if (status := os.lstat(self._user.path)).st_uid != os.getuid():
                raise PermissionError(errno.EACCES, "it belongs to another user")
            if status.st_mode & 0o077:
                os.chmod(self._user.path, 0o700)

        self._user.call("create", make)

    def begin(self, attempt: Attempt) -> StoragePath:
        """Make an attempt's directory, and all above it: someone may have emptied `local`."""
        folder, note = self.folder / str(attempt), self.folder / ROOT_NOTE
        self._make_private()
        folder.call("create", lambda: os.makedirs(folder.path, exist_ok=True))
        if ROOT_NOTE not in self.folder.list():
            note.write(os.fsencode(self._root_url))
        return folder

    def occupy(self) -> None:
        """Show that a job uses what lies here, until it calls `vacate` or its process ends.

        Each call takes the lock anew, since the folder may not have been there, or been replaced.
        """
        for _ in range(_TRIES_TO_LOCK):
            if (new := locked(self.folder, is_shared=True)) is not None or not self.folder.list():
                self.vacate()
                self._lock = new
                return
            time.sleep(0.01)  # `is_occupied` takes the lock for an instant.

    def vacate(self) -> None:
        descriptor, self._lock = self._lock, None
        if descriptor is not None:
            unlock(descriptor)

    def has_other_occupant(self) -> bool:
        """On a file system without locks this is True, since nobody can be ruled out."""
        return self.is_locked_by_another() or (
            self._lock is not None and not is_occupied(self.folder)
        )

    def is_locked_by_another(self) -> bool:
        self.vacate()
        is_used = is_occupied(self.folder)
        self.occupy()
        return is_used

    def attempts(self) -> list[Attempt]:
        return catalog.attempts(self.folder)

    def jobs_after(self, job: JobId) -> set[JobId]:
        """The later jobs that have files here. They may be another root's."""
        return {it.job for it in self.attempts() if it.job > job}

    def other_folders(self) -> list[StoragePath]:
        """This user's folders for other addresses."""
        names = (name for name, entry in self._user.list().items() if entry.is_folder)
        return [self._user / name for name in sorted(names) if name != self.folder.name]

    def folder_of(self, attempt: Attempt) -> StoragePath:
        """An attempt's directory, under whichever address its job knew the root."""
        with contextlib.suppress(StorageError):
            for folder in (self.folder, *self.other_folders()):
                if str(attempt) in folder.list():
                    return folder / str(attempt)
        return self.folder / str(attempt)

    def spare_for(self, name: str) -> StoragePath:
        return self.folder / SPARE / name

    def retire(self, attempt: Attempt, *, but: Collection[str] = ()) -> None:
        """Remove an attempt's files, its record first. Its shards become spares."""
        folder = self.folder / str(attempt)

        def make_spares() -> None:
            for name in filter(lambda name: catalog.rank_of(name) is not None, names):
                with contextlib.suppress(FileNotFoundError):
                    os.makedirs((self.folder / SPARE).path, exist_ok=True)
                    os.replace((folder / name).path, self.spare_for(name).path)

        names = set(folder.list()).difference(but)
        if catalog.COMMIT in names:
            (folder / catalog.COMMIT).remove(durable=True)
        folder.call("remove", make_spares)
        if but:
            folder.remove_files(filter(catalog.is_ours, names))
        else:
            self.remove(attempt)

    def remove(self, attempt: Attempt) -> None:
        remove_attempt(self.folder / str(attempt))

    def remove_spares(self) -> None:
        _clear(self.folder / SPARE)

    def leave(self) -> None:
        remove_unless_needed(self.folder)

    def free_bytes(self) -> int:
        return self.local.call("look up", lambda: shutil.disk_usage(self.local.path).free)


def locked(location: StoragePath, *, is_shared: bool) -> int | None:
    """Open a file or folder for reading, with a lock. None if another lock is in the way."""

    def lock() -> int | None:
        import fcntl

        descriptor = open_descriptor(location.path, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, (fcntl.LOCK_SH if is_shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except BlockingIOError:
            close_descriptor(descriptor)
            return None
        except OSError:
            pass  # Some file systems have no locks.
        return descriptor

    with contextlib.suppress(FileNotFoundError):
        return location.call("read", lock, idempotent=True)
    return None


def unlock(descriptor: int) -> None:
    import fcntl

    with contextlib.suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # A new child may not have dropped its copy yet.
    close_descriptor(descriptor)


def is_occupied(folder: StoragePath) -> bool:
    """Whether a live job uses a root's folder on this node."""
    if (descriptor := locked(folder, is_shared=False)) is None:
        return bool(folder.list())
    unlock(descriptor)
    return False


class SpareSink(FileSink):
    """Writes a shard on a node, over the spare file of the same name."""

    def __init__(self, node: Node, folder: StoragePath, rank: int) -> None:
        super().__init__(folder, rank)
        self._node = node

    def _file_starts(self, region: range, section_offsets: Sequence[int]) -> Sequence[int]:
        """A node never thins, so one file holds all the sections. A flush cuts them apart."""
        return [region.start]

    def _open_atomic(self, file: File) -> AtomicWriter:
        assert isinstance(file.location, LocalPath)
        return file.location.open_atomic_over(self._node.spare_for(file.location.name), file.size)


def remove_attempt(folder: StoragePath) -> None:
    """The record goes first. What others have put there stays."""
    (folder / catalog.COMMIT).remove()
    _clear(folder)


def remove_unless_needed(folder: StoragePath) -> None:
    """Remove the spares in a root's folder, and the folder too unless it holds an attempt."""
    _clear(folder / SPARE)
    if set(folder.list()) <= {ROOT_NOTE}:
        with contextlib.suppress(StorageError):  # Another job has just begun here.
            folder.remove_folder([ROOT_NOTE])


def _clear(folder: StoragePath) -> None:
    names = folder.list()
    folder.remove_files(ours := [name for name in names if catalog.is_ours(name)])
    if len(ours) == len(names):
        try:
            folder.remove_folder()
        except StorageError as error:
            # A superseded job may just have written here. Its file is removed later.
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
