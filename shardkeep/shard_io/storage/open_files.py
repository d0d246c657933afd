"""The files that a reader keeps open between its reads. On NFS or Lustre each open is a request."""

from __future__ import annotations

import contextlib
import os
import threading

from shardkeep.common.deadline import Deadline
from shardkeep.common.threads import bounded
from shardkeep.errors import StorageError

_MOST_OPEN = min(4096, os.sysconf("SC_OPEN_MAX") // 8) if hasattr(os, "sysconf") else 64


class OpenFile:
    """Its descriptors are closed when its last user lets go, so a read that hangs keeps them."""

    def __init__(self) -> None:
        self.descriptors: dict[int, int | None] = {}
        """By the flags of `os.open`. None means that the file system refuses those."""
        self.lock = threading.Lock()


class OpenFiles:
    """Those that were used last."""

    def __init__(self, deadline: Deadline) -> None:
        self._deadline = deadline
        self._files: dict[tuple[int, str], OpenFile] = {}
        self._lock = threading.Lock()

    def find(self, path: str) -> OpenFile | None:
        return self._files.get((os.getpid(), path))

    def get(self, path: str) -> OpenFile:
        key = os.getpid(), path  # A forked child has none of the descriptors.
        with self._lock:
            file = self._files.pop(key) if key in self._files else OpenFile()
            self._files[key] = file
            is_full = len(self._files) > max(1, _MOST_OPEN)
            oldest = self._files.pop(next(iter(self._files))) if is_full else None
        del oldest
        return file

    def close(self) -> None:
        """Later reads open their files again."""
        with self._lock:
            files, self._files = self._files, {}
        if files:  # `close` can hang on a dead mount. That spoils nothing that was read.
            with contextlib.suppress(StorageError):
                bounded(files.clear, self._deadline, "closing files")
