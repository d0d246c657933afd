"""Protects a checkpoint from retention: for good with a pin, or for a while with a lease."""

from __future__ import annotations

import atexit
import contextlib
import os
import queue
import sys
import threading
import time
from collections.abc import Iterable

from shardkeep.common import threads
from shardkeep.common.background import warn_or_log
from shardkeep.common.schema import Commit
from shardkeep.errors import CheckpointError, CheckpointNotFoundError, StorageError, some
from shardkeep.shard_io import catalog
from shardkeep.shard_io.catalog import marks
from shardkeep.shard_io.storage.base import FileInfo, StoragePath

DECIDED_WITHIN = 10.0
"""How long a job that has announced a deletion is given to carry it out or to take it back."""
_RENEWALS_IN_A_LEASE = 10
_taken: set[Lease] = set()


class UndecidedError(CheckpointError):
    """A process has announced that it deletes the checkpoint, and may yet do so."""


def undecided(folder: StoragePath, names: Iterable[str]) -> UndecidedError:
    return UndecidedError(
        f"A process had begun to delete {folder}, and has stopped half-way. If it is only "
        "suspended, it may still go on. If it has ended, `shardkeep rm` finishes the deletion, and "
        f"deleting {some(marks.deletion_markers(names))} from that directory takes it back."
    )


def await_thinning(folder: StoragePath) -> dict[str, FileInfo]:
    """List a checkpoint, once those who were about to thin it have done so or cannot any more."""
    names, now = folder.list(), folder.deadline.clock.now
    markers, give_up = marks.thinning_markers(names), now() + DECIDED_WITHIN
    while markers := [it for it in markers if it in names]:
        if now() > give_up:
            folder.remove_files(markers)
            return folder.list()
        threads.note_progress(folder.deadline)
        time.sleep(0.05)
        names = folder.list()
    return names


def protect(folder: StoragePath, commit: Commit, name: str, content: bytes) -> Commit:
    """Write a pin or a lease. Once this has returned, retention respects it.

    Returns the record, which is no longer `commit` if the checkpoint has just been thinned.
    The file is not removed on an error while the checkpoint exists, since another call may rely
    on the same pin. So a pin is not written while a deletion is already announced.
    """
    if name == marks.PIN and marks.has_deletion_marker(folder.list()):
        _await_deletion(folder, commit, name)
    try:
        if name == marks.PIN:
            (folder / name).write(content)
        else:  # A lease that a late request brings back runs out, as a killed reader's does.
            (folder / name).write_nonatomic(content)
    except StorageError:
        if catalog.read_commit(folder).committed:
            raise
    return _await_deletion(folder, commit, name)


def _await_deletion(folder: StoragePath, commit: Commit, name: str) -> Commit:
    """Return the record once no deletion is announced. If one is carried out, withdraw `name`."""
    now = folder.deadline.clock.now
    give_up = now() + DECIDED_WITHIN
    while True:
        names = await_thinning(folder)
        if not (listed := catalog.read_commit(folder)).committed:
            marks.withdraw(folder, name)
            raise CheckpointNotFoundError(
                f"{folder} was pruned by retention just now, so it is too late to keep it."
            )
        if not marks.has_deletion_marker(names):
            catalog.check_files(folder, listed.commit or commit, names)
            return listed.commit or commit
        if now() > give_up:
            raise undecided(folder, names)
        time.sleep(0.05)


class Lease:
    """A lease on one checkpoint, which a thread renews from `take` until `release`."""

    def __init__(self, folder: StoragePath, commit: Commit) -> None:
        self._folder, self.commit = folder, commit
        self._name = marks.new_lease_name()
        self._pid = os.getpid()
        self._is_written = False
        self._stops: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._renew, name="shardkeep-lease", daemon=True)

    def take(self) -> None:
        self._is_written = True
        _taken.add(self)
        self.commit = protect(self._folder, self.commit, self._name, marks.new_lease_content())
        threads.start(self._thread)

    def release(self) -> None:
        """Never raises: a lease that cannot be removed runs out. Safe to call again."""
        # A thread that is started while the interpreter is torn down never runs.
        if os.getpid() != self._pid or sys.is_finalizing():
            return
        self._stops.put(None)
        if self._thread.is_alive():
            self._thread.join()
        if self._is_written:
            marks.withdraw(self._folder, self._name)
            self._is_written = False
        _taken.discard(self)

    def _renew(self) -> None:
        while True:
            with contextlib.suppress(queue.Empty):
                return self._stops.get(timeout=marks.LEASE_SECONDS / _RENEWALS_IN_A_LEASE)
            try:
                protect(self._folder, self.commit, self._name, marks.new_lease_content())
            except CheckpointNotFoundError:
                return warn_or_log(f"{self._folder} was deleted while it was in use.")
            except CheckpointError as error:
                warn_or_log(
                    f"The lease on {self._folder} was not renewed, and may run out: {error}"
                )


@atexit.register
def _release_all() -> None:
    """A follower that its program never closes is collected too late to release its lease."""
    for lease in list(_taken):
        lease.release()
