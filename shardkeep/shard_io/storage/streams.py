"""An `AtomicWriter` for clients that publish a file when it is closed or garbage-collected."""

from __future__ import annotations

import contextlib
import errno
from collections.abc import Callable
from typing import Any

from shardkeep.common.threads import raise_if_abandoned
from shardkeep.errors import CheckpointError
from shardkeep.shard_io.storage.base import AtomicWriter, Bytes, StoragePath

_WRITE_BYTES = 8 << 20


class StreamWriter(AtomicWriter):
    """`stream` is open under a temporary name, which `rename` changes and `remove` removes.

    A stream's state after an error is unknown, so no call on it is tried again here.
    """

    def __init__(
        self,
        location: StoragePath,
        stream: Any,
        rename: Callable[[], None],
        remove: Callable[[], None],
    ) -> None:
        self._location = location
        self._stream = stream
        self._rename = rename
        self._remove = remove
        self._end = 0

    def write_at(self, data: Bytes, offset: int) -> None:
        assert offset == self._end, "an upload is written in order"
        self._location.call("write", lambda: self._append(data), retry=False)

    def publish(self) -> None:
        self._location.call("write", self._finish, retry=False)

    def discard(self) -> None:
        with contextlib.suppress(CheckpointError):
            self._location.call("discard", self._drop, retry=False, clears_up=True)

    def write_whole(self, data: Bytes) -> None:
        """Write and publish within one storage call, which can then be retried as a whole."""
        try:
            self._append(data)
            self._finish()
        except BaseException:
            self._drop()
            raise

    def _append(self, data: Bytes) -> None:
        view = memoryview(data)
        while view:  # One large write would be copied whole, several times over.
            part = view[: _WRITE_BYTES - self._end % _WRITE_BYTES]
            count = self._stream.write(part)
            count = len(part) if count is None else count
            if not count:
                raise OSError(errno.EIO, "the storage accepted no bytes")
            self._end += count
            view = view[count:]

    def _finish(self) -> None:
        self._stream.close()
        raise_if_abandoned()
        self._rename()

    def _drop(self) -> None:
        with contextlib.suppress(Exception):
            self._stream.close()
        with contextlib.suppress(Exception):
            self._remove()
