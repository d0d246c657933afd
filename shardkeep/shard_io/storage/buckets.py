"""What S3, GCS and Azure have in common when fsspec's clients reach them.

The client supplies the credentials, the connections and the event loop, and the requests are made
here. Its own file methods take `#`, `?` or `[` in a name for syntax, cache listings, take a missing
bucket for an empty one, and copy an upload whole while they hold the GIL.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import errno
import os
from abc import abstractmethod
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from typing import Any, TypeVar

from shardkeep.common.deadline import Deadline
from shardkeep.common.threads import note_progress, raise_if_abandoned
from shardkeep.errors import CheckpointError
from shardkeep.shard_io.storage.base import AtomicWriter, Bytes, FileInfo
from shardkeep.shard_io.storage.remote import PIECE_BYTES, RemotePath, status_of

T = TypeVar("T")
Page = tuple[dict[str, FileInfo], str | None]
"""Some entries of a listing by their whole keys, and the token that asks for the next ones."""

FOLDER = FileInfo(0, True, None)
_PART_UNIT = 8 << 20
_MOST_PARTS = 9000


class BucketPath(RemotePath):
    def __init__(self, fs: Any, path: str, url: str, deadline: Deadline) -> None:
        super().__init__(path, url, deadline)
        if fs.asynchronous:  # Its loop is the caller's, and may not be running.
            fs = type(fs)(*fs.storage_args, **fs.storage_options | {"asynchronous": False})
        self.fs = fs

    @property
    def bucket(self) -> str:
        return self.path.partition("/")[0]

    @property
    def key(self) -> str:
        return self.path[len(self.bucket) + 1 :]

    @property
    def prefix(self) -> str:
        return self.key and f"{self.key}/"

    def run(self, request: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Make a request on the client's loop. It is cancelled if this thread is given up on.

        So it does not keep one of the client's few connections, or go on with the client's retries.
        """
        loop = self.fs.loop
        future = asyncio.run_coroutine_threadsafe(request(), loop)
        try:
            while not concurrent.futures.wait([future], self.deadline.interval).done:
                raise_if_abandoned()
            return future.result()
        finally:
            future.cancel()
            del future  # Otherwise an error and this frame would form a cycle.

    def _list(self) -> dict[str, FileInfo]:
        entries, token = self._page_or_refusal(None, None)
        while token:
            note_progress(self.deadline)
            more, token = self._page_or_refusal(token, None)
            entries |= more
        start = len(self.prefix)
        return {name: it for key, it in entries.items() if (name := key[start:].rstrip("/"))}

    def _page_or_refusal(self, token: str | None, most: int | None) -> Page:
        try:
            return self._page(token, most)
        except FileNotFoundError as error:
            raise self._no_bucket(self.bucket) from error

    def _stat(self) -> FileInfo:
        with contextlib.suppress(FileNotFoundError):
            if self.key:
                return self._head()
        entries, token = self._page_or_refusal(None, 1)
        while token and not entries:
            entries, token = self._page_or_refusal(token, 1)
        if self.key and not entries:
            raise FileNotFoundError(self.path)
        return FOLDER

    def read(self, size: int, offset: int = 0) -> bytes:
        return self.call("read", lambda: self._read(size, offset), idempotent=True)

    def _read_into(self, buffer: memoryview, offset: int) -> int:
        data = self._read(len(buffer), offset)
        buffer[: len(data)] = data
        return len(data)

    def _read(self, size: int, offset: int) -> bytes:
        """One request is enough: a reply that was cut short is an error in every client."""
        if not self.key:
            raise FileNotFoundError(self.path)
        if not size:
            self._head()
            return b""
        try:
            data = self._get(offset, size)
        except Exception as error:
            if status_of(error) == 416:  # The range begins past the end.
                return b""
            raise
        if len(data) > size:
            raise ValueError("the storage ignores byte ranges")
        return data

    def _remove_batch(self, names: Sequence[str]) -> None:
        if len(names) > 1:
            keys = {self.prefix + name: name for name in names}
            left = self.call("delete from", lambda: self._delete_all(list(keys)))
            names = [keys[key] for key in left]
        super()._remove_batch(names)

    def _remove_folder(self) -> None:
        """A folder is only the common beginning of its objects' names."""

    @abstractmethod
    def _page(self, token: str | None, most: int | None) -> Page:
        """One page of this folder's listing. FileNotFoundError means that there is no bucket."""

    @abstractmethod
    def _head(self) -> FileInfo: ...

    @abstractmethod
    def _get(self, offset: int, size: int) -> bytes: ...

    def _delete_all(self, keys: list[str]) -> list[str]:
        try:
            return self._send_batch(keys)
        except Exception as error:
            if isinstance(error, CheckpointError) or self._is_transient(error, 1, False):
                raise
            return keys  # Some stores and tokens allow no batches.

    @abstractmethod
    def _send_batch(self, keys: list[str]) -> list[str]:
        """Delete the objects in one request, and return those that may still be there."""


class Body:
    """The bytes of an upload, for a client to read a piece at a time, and again if it retries."""

    def __init__(self, data: Bytes) -> None:
        self._data: memoryview | None = memoryview(data)
        self._size = len(data)
        self._at = 0

    def __len__(self) -> int:
        return self._size

    def __enter__(self) -> Body:
        return self

    def __exit__(self, *_: object) -> None:
        self._data = None  # The memory is reused, and a request that lingers must not send it.

    def tell(self) -> int:
        return self._at

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def read(self, size: int | None = -1) -> bytes:
        piece = self._piece(self._at, self._size if size is None or size < 0 else size)
        self._at += len(piece)
        return piece

    async def __aiter__(self) -> AsyncIterator[bytes]:
        # aiohttp reads a file in an executor, which refuses work once the main thread has ended.
        for at in range(0, self._size, PIECE_BYTES):
            yield self._piece(at, PIECE_BYTES)

    def _piece(self, at: int, size: int) -> bytes:
        if (data := self._data) is None:
            raise OSError(errno.ECANCELED, "the upload has ended")
        return bytes(data[at : at + size])


class MultipartWriter(AtomicWriter):
    """An upload in parts, each of which can be retried. The store shows nothing until the end."""

    def __init__(self, location: BucketPath, size: int) -> None:
        self._location = location
        self._part_size = _PART_UNIT * max(1, -(-size // (_PART_UNIT * _MOST_PARTS)))
        self._pending = bytearray()
        self._sent = 0

    def write_at(self, data: Bytes, offset: int) -> None:
        assert offset == self._sent + len(self._pending), "an upload is written in order"
        view = memoryview(data)
        while view:
            if len(self._pending) == self._part_size:
                self._send_pending(last=False)
            count = min(PIECE_BYTES, self._part_size - len(self._pending))
            self._pending += view[:count]
            view = view[count:]

    def publish(self) -> None:
        if self._sent:
            self._send_pending(last=True)
            self._location.call("write", self._complete)
        else:
            self._location.write(self._pending)

    def _send_pending(self, *, last: bool) -> None:
        part, number = memoryview(self._pending), self._sent // self._part_size
        self._location.call("write", lambda: self._send(part, number, last))
        self._sent += len(part)
        self._pending = bytearray()

    def discard(self) -> None:
        with contextlib.suppress(CheckpointError):
            self._location.call("discard", self._abort, retry=False, clears_up=True)

    @abstractmethod
    def _send(self, part: memoryview, number: int, last: bool) -> None: ...

    @abstractmethod
    def _complete(self) -> None: ...

    @abstractmethod
    def _abort(self) -> None: ...
