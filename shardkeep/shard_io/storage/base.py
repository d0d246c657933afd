"""What Shardkeep needs from storage, with a deadline, retries and clear errors on every call."""

from __future__ import annotations

import contextlib
import copy
import errno
import itertools
import math
import os
import posixpath
import random
import re
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import NamedTuple, TypeVar

from shardkeep.common.deadline import Deadline
from shardkeep.common.threads import (
    DaemonThreadPool,
    bounded,
    note_retry,
    raise_if_abandoned,
)
from shardkeep.errors import (
    CheckpointError,
    StorageError,
    UsageError,
    describe_error,
    log,
    redacted,
    safe_cause,
)
from shardkeep.shard_io.storage.open_files import OpenFiles

T = TypeVar("T")
Bytes = bytes | bytearray | memoryview

TEMP_NAME = re.compile(r"\.(.+)\.[0-9a-f]{8}\.tmp")
EXPORT_TEMP_SUFFIX = ".shardkeep.tmp"
"""An export's temporary file lies among the user's files, so its name must say whose it is."""
COPYING_WRITES = 8
"""How many writes at a time go through a client that `copies_data`."""
_LONGEST_PAUSE = 3.0
_DELETERS = 16
_ADVICE = {
    errno.ENOSPC: " Free some space, or keep fewer checkpoints.",
    errno.EDQUOT: " Raise the quota, or keep fewer checkpoints.",
    errno.EACCES: " Check the permissions or credentials.",
    errno.EPERM: " Check the permissions or credentials.",
    errno.EROFS: " Choose a path that can be written.",
}


class FileInfo(NamedTuple):
    """What a listing says about one name."""

    size: int
    is_folder: bool
    modified: float | None


class AtomicWriter(ABC):
    """A file that is being written, and has its name only once `publish` returns.

    As a context manager it publishes on success and discards on any exception.
    """

    part_size = 0
    """If not 0, a write begins at a multiple of this, and ends at one or at the file's end."""
    writes_at_once = 1
    """How many threads should write side by side. With 1, the writes must come in order."""

    @abstractmethod
    def write_at(self, data: Bytes, offset: int) -> None:
        """Write all of `data`."""

    @abstractmethod
    def publish(self) -> None:
        """Make the file durable, then visible, in place of any older one."""

    @abstractmethod
    def discard(self) -> None:
        """Drop what was written. Never raises."""

    def __enter__(self) -> AtomicWriter:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        try:
            if kind is None:
                self.publish()
        except BaseException:
            self.discard()
            raise
        if kind is not None:
            self.discard()


class StoragePath(ABC):
    """A path on some storage. Names are never patterns, and listings are never cached.

    Reading what is not there raises FileNotFoundError; every other failure is a StorageError. So
    is listing a folder in a bucket that does not exist.
    """

    is_on_disk: bool
    """True for any mounted file system."""
    copies_data = False
    """Whether the client keeps about two copies of all that is being transferred."""
    follows_link = True
    """Whether a write replaces what a symbolic link leads to, as `open` would, or the link."""
    temp_suffix = ".tmp"
    """Ends the name that a file has while it is being written."""
    open_files: OpenFiles | None = None
    _batch_size = 1
    """How many files one request can remove."""

    def __init__(self, path: str, url: str, deadline: Deadline) -> None:
        self.path = path
        self.url = url
        self.deadline = deadline

    def __str__(self) -> str:
        """The URL as it may be shown or stored. `url` itself may hold credentials."""
        return redacted(self.url)

    def __truediv__(self, name: str) -> StoragePath:
        return self._moved(posixpath.join(self.path, name), posixpath.join(self.url, name))

    @property
    def service(self) -> str:
        """Tells apart the services on which one path may exist. It holds no credential."""
        return ""

    @property
    def name(self) -> str:
        return os.path.basename(self.path)

    @property
    def parent(self) -> StoragePath:
        return self._moved(os.path.dirname(self.path), os.path.dirname(self.url))

    def with_deadline(self, deadline: Deadline) -> StoragePath:
        """The same path, for work whose progress and stalls count on another deadline."""
        other = copy.copy(self)
        other.deadline = deadline
        return other

    def with_open_files(self, files: OpenFiles) -> StoragePath:
        """The same path. Reads of it, or of a path below it, leave their files open in `files`."""
        other = copy.copy(self)
        other.open_files = files
        return other

    def _moved(self, path: str, url: str) -> StoragePath:
        other = copy.copy(self)
        other.path, other.url = path, url
        return other

    def _temp_path(self) -> str:
        return (self.parent / f".{self.name[:48]}.{secrets.token_hex(4)}{self.temp_suffix}").path

    def list(self) -> dict[str, FileInfo]:
        """The names in this folder; none if it does not exist or is a file."""
        try:
            return self.call("list", self._list, idempotent=True)
        except FileNotFoundError:
            return {}

    def stat(self) -> FileInfo:
        return self.call("look up", self._stat, idempotent=True)

    def read(self, size: int, offset: int = 0) -> bytes:
        """`size` bytes from `offset`, or fewer if the file ends first."""
        available = max(0, min(size, self.stat().size - offset)) if size > 1 << 20 else size
        buffer = memoryview(bytearray(available))
        return bytes(buffer[: self.read_into(buffer, offset)])

    def read_into(self, buffer: memoryview, offset: int) -> int:
        """Fill `buffer` from `offset`, and return the count: less only if the file ends first."""
        return self.call("read", lambda: self._read_into(buffer, offset), idempotent=True)

    def read_cached(self, buffer: memoryview, offset: int) -> bool:
        """Fill `buffer` if the page cache has all those bytes. This never waits for the storage."""
        return False

    def write(self, data: Bytes) -> None:
        """Make a file appear whole and durable, with any folders that it needs."""
        self.call("write", lambda: self._write(data))

    def write_nonatomic(self, data: Bytes) -> None:
        """`write`, for a file that matters only once something else refers to it.

        It may appear bit by bit, and a late request may bring it back after it has been removed.
        """
        self.write(data)

    def open_atomic(self, size: int) -> AtomicWriter:
        """Begin a file and its folders. `size` limits it on a store, and is a hint on a disk."""
        opened: list[AtomicWriter] = []
        try:
            self.call("create", lambda: opened.append(self._open_atomic(size)))
        except BaseException:  # Ctrl-C ends the wait, but the call may still have made the file.
            for writer in opened:
                writer.discard()
            raise
        return opened[0]

    def duplicate(self, to: StoragePath) -> None:
        """Give this file a second name, without moving its bytes where the storage can."""
        self.call("link or copy", lambda: self._duplicate(to))

    def shares_server(self, other: StoragePath) -> bool:
        """Whether `duplicate` can copy to that path, with no byte passing through here."""
        return False

    def remove(self, *, durable: bool = False) -> None:
        """Remove this file, if it is there."""
        with contextlib.suppress(FileNotFoundError):
            self.call("remove", lambda: self._remove(durable), idempotent=True)

    def remove_files(self, names: Iterable[str]) -> None:
        """Remove those of the named files below this folder that are there, in any order.

        It takes as few requests as the storage allows. After an error some of them may be left.
        If they are many, and all that the folder holds, a file that appears meanwhile may go too.
        """
        names, size = sorted(names), self._batch_size
        batches = [names[at : at + size] for at in range(0, len(names), size)]
        with DaemonThreadPool(
            "delete", 1 if self.is_on_disk else _DELETERS, self.deadline
        ) as workers:
            workers.map(self._remove_batch, batches, f"deleting from {self}")

    def _remove_batch(self, names: Sequence[str]) -> None:
        for name in names:
            (self / name).remove()

    def remove_folder(self, files: Collection[str] = ()) -> None:
        """Remove this folder, if it is there. It must hold no more than `files`, which go too.

        Some clients can only remove a folder with all that is in it. So this is not for a folder
        in which another process may be making a file that matters.
        """
        self.remove_files(files)
        with contextlib.suppress(FileNotFoundError):
            self.call("remove", self._remove_folder, idempotent=True)

    @property
    def writes_at_once(self) -> int:
        """How many writes at a time keep the storage busy. With 1, they should come in order."""
        return COPYING_WRITES

    def identity(self) -> Hashable:
        """A value that is equal for all the names of one file."""
        return self.url

    def is_link(self) -> bool:
        """Whether this is a symbolic link. `remove` then removes it, and not what it leads to."""
        return False

    def is_read_only(self) -> bool:
        """Whether this is a file that its mode protects from being written."""
        return False

    def require_regular_if_present(self) -> None:
        """For a name that the user gave, since a write would replace a pipe or a device."""
        if self.is_on_disk and os.path.exists(self.path) and not os.path.isfile(self.path):
            raise UsageError(f"{self} is not a regular file, and would be replaced. Name another.")

    def sync_parents(self) -> None:
        """Make this folder's name durable, and those above it, whoever made them."""
        return

    def call(
        self,
        verb: str,
        function: Callable[[], T],
        *,
        idempotent: bool = False,
        retry: bool = True,
        clears_up: bool = False,
    ) -> T:
        """Make one storage call.

        An `idempotent` one is a read or a removal. It raises a plain `FileNotFoundError` for an
        absent file, and is retried on a disk too.

        A transient error is retried for as long as the timeout. A thread that has been given
        up on makes no further call, except one that `clears_up`.
        """
        deadline, now = self.deadline, self.deadline.clock.now

        def attempts() -> T:
            first_failure = math.inf
            for tries in itertools.count(1):
                try:
                    if not clears_up:
                        raise_if_abandoned()
                    result = function()
                    if tries > 1:
                        note_retry(None)
                    return result
                except CheckpointError:
                    raise
                except Exception as error:
                    if idempotent and isinstance(error, FileNotFoundError):
                        if safe_cause(error):
                            raise
                        raise FileNotFoundError(str(self)) from None
                    if not (retry and self._is_transient(error, tries, idempotent)):
                        raise self._failure(verb, error) from safe_cause(error)
                    # The last try comes just before this thread's owner would call it a stall.
                    first_failure = min(first_failure, now())
                    left = first_failure + deadline.limit - deadline.interval / 2 - now()
                    if left <= 0:
                        deadline.has_expired = True  # Clearing up must not take as long again.
                        raise self._failure(verb, error) from safe_cause(error)
                    note_retry(error)
                    if tries == 3:
                        log.warning("Still trying to %s %s: %s", verb, self, describe_error(error))
                    time.sleep(min(left, _pause(tries, deadline.timeout)))
            raise AssertionError("unreachable")

        return bounded(attempts, deadline, f"trying to {verb} {self}")

    def _failure(self, verb: str, error: Exception) -> StorageError:
        number = getattr(error, "errno", None)
        if isinstance(number, int) and number in errno.errorcode:
            reason = f"{getattr(error, 'strerror', error)} ({errno.errorcode[number]})"
            return StorageError(number, f"Cannot {verb} {self}: {reason}.{_ADVICE.get(number, '')}")
        return StorageError(f"Cannot {verb} {self}: {type(error).__name__}: {error}")

    @abstractmethod
    def _is_transient(self, error: Exception, tries: int, idempotent: bool) -> bool:
        """Whether another try is both safe and worth making."""

    @abstractmethod
    def _list(self) -> dict[str, FileInfo]: ...

    @abstractmethod
    def _stat(self) -> FileInfo: ...

    @abstractmethod
    def _read_into(self, buffer: memoryview, offset: int) -> int: ...

    @abstractmethod
    def _write(self, data: Bytes) -> None: ...

    @abstractmethod
    def _open_atomic(self, size: int) -> AtomicWriter: ...

    @abstractmethod
    def _duplicate(self, to: StoragePath) -> None: ...

    @abstractmethod
    def _remove(self, durable: bool) -> None: ...

    @abstractmethod
    def _remove_folder(self) -> None: ...


def _pause(tries: int, timeout: float) -> float:
    """Seconds until the next try. They are random, so that ranks do not come back together."""
    longest = min(_LONGEST_PAUSE, timeout / 10, 0.05 * 2 ** min(tries, 8))
    return longest * random.SystemRandom().random()
