"""What S3, GCS and Azure have in common when fsspec's clients reach them.

The client supplies the credentials, the connections and the event loop, and the requests are made
here. Its own file methods take `#`, `?` or `[` in a name for syntax, cache listings, take a missing
bucket for an empty one, and copy an upload whole while they hold the GIL. Its own retries are off,
so that only `StoragePath.call` and `resending.py` send a request again.
"""

from __future__ import annotations

import contextlib
import threading
import time
from abc import abstractmethod
from collections.abc import Callable, Collection, Coroutine, Sequence
from typing import Any, TypeVar

from shardkeep.common.deadline import Deadline
from shardkeep.common.threads import note_progress
from shardkeep.errors import CheckpointError
from shardkeep.shard_io.storage.base import AtomicWriter, Bytes, FileInfo, StoragePath
from shardkeep.shard_io.storage.remote import RemotePath, is_about_credentials, is_denial, status_of
from shardkeep.shard_io.storage.resending import HedgedRequest, LatencyHistory, Meter

T = TypeVar("T")
Page = tuple[dict[str, FileInfo], str | None]
"""Some entries of a listing by their whole keys, and the token that asks for the next ones."""
Take = Callable[[bytes], None]
"""Is given the content of a reply, a piece at a time."""

FOLDER = FileInfo(0, True, None)
WRITES_AT_ONCE = 32
_LEAST_PART_MIB = 5
_RENEWAL_SECONDS = 1.0
"""How old a client must be to be replaced. All requests in flight fail together."""


class _Client:
    """What all the paths on one of the user's file systems share."""

    def __init__(self) -> None:
        self.fs: Any = None
        self.made_at = 0.0
        self.is_stale = False
        """Whether its credentials have failed."""
        self.has_worked = False
        self.history = LatencyHistory()
        self.lock = threading.Lock()


class BucketPath(RemotePath):
    copies_data = False

    def __init__(self, fs: Any, path: str, url: str, deadline: Deadline) -> None:
        super().__init__(path, url, deadline)
        if fs.asynchronous:  # Its loop is the caller's, and may not be running.
            fs = type(fs)(*fs.storage_args, **fs.storage_options | {"asynchronous": False})
        self.fs = fs
        self._client: _Client = vars(fs).setdefault("_shardkeep_client", _Client())

    @property
    def writes_at_once(self) -> int:
        return WRITES_AT_ONCE

    @property
    def bucket(self) -> str:
        return self.path.partition("/")[0]

    @property
    def key(self) -> str:
        return self.path[len(self.bucket) + 1 :]

    @property
    def prefix(self) -> str:
        return self.key and f"{self.key}/"

    def shares_server(self, other: StoragePath) -> bool:
        return isinstance(other, BucketPath) and (other.fs, other.bucket) == (self.fs, self.bucket)

    def run(
        self,
        kind: str,
        send: Callable[[Any, Meter], Coroutine[Any, Any, T]],
        *,
        size: int = 0,
        changes: Collection[str] = (),
        tentative: tuple[type[Exception], ...] = (),
    ) -> T:
        """Make a request of about `size` bytes. `send` takes the client, and runs on its loop.

        A `tentative` error is one that another copy of the request may have caused.
        """
        client, loop, fs = self._client, self.fs.loop, self._current_client()
        request = HedgedRequest(
            lambda meter: send(fs, meter),
            (kind, (size >> 18).bit_length()),
            changes,
            lambda error: isinstance(error, tentative) or self._is_transient(error, 1, False),
        )
        try:
            answer = request.run(loop, client.history, self.deadline)
        except Exception as error:
            client.is_stale |= fs is client.fs and is_about_credentials(error)
            raise
        client.has_worked = True
        return answer

    def _current_client(self) -> Any:
        """A new file system looks for credentials again, and so finds keys that were rotated."""
        client, fs = self._client, self.fs
        with client.lock:
            if client.fs is None:
                client.fs = self._adapted(fs)
            elif client.is_stale and time.monotonic() > client.made_at + _RENEWAL_SECONDS:
                client.made_at = time.monotonic()
                renewed = type(fs)(*fs.storage_args, **fs.storage_options, skip_instance_cache=True)
                client.fs, client.is_stale = self._adapted(renewed), False
            return client.fs

    def _adapted(self, fs: Any) -> Any:
        """The client for our requests. `fs` is the user's too, and must not change."""
        return fs

    def _may_get_credentials(self, tries: int) -> bool:
        # Credentials that have never worked get one more try, since fsspec keeps old clients.
        return self._client.has_worked or tries == 1

    def _list(self) -> dict[str, FileInfo]:
        entries, token = self._page_or_refusal(self.prefix, None, None)
        while token:
            note_progress(self.deadline)
            more, token = self._page_or_refusal(self.prefix, token, None)
            entries |= more
        start = len(self.prefix)
        return {name: it for key, it in entries.items() if (name := key[start:].rstrip("/"))}

    def _page_or_refusal(self, prefix: str, token: str | None, most: int | None) -> Page:
        try:
            return self._page(prefix, token, most)
        except FileNotFoundError as error:
            raise self._no_bucket(self.bucket) from error

    def _first(self, prefix: str) -> dict[str, FileInfo]:
        """The first entry that begins so, if there is one."""
        entries, token = self._page_or_refusal(prefix, None, 1)
        while token and not entries:
            entries, token = self._page_or_refusal(prefix, token, 1)
        return entries

    def _stat(self) -> FileInfo:
        was_refused = False
        try:
            if self.key:
                return self._head()
        except FileNotFoundError:
            pass
        except Exception as error:
            # The reply to a HEAD has no body that would say why. A listing's has.
            if not (was_refused := is_denial(error) or status_of(error) == 400):
                raise
        if self._first(self.prefix) or not self.key:
            return FOLDER
        if was_refused and self._is_listed():
            return self._head()
        raise FileNotFoundError(self.path)

    def _is_listed(self) -> bool | None:
        """None if the credentials do not allow the question, as for `team` under `team/*`."""
        try:
            return self.key in self._first(self.key)
        except Exception as error:
            if is_denial(error) and not is_about_credentials(error):
                return None
            raise

    def read(self, size: int, offset: int = 0) -> bytes:
        return self.call("read", lambda: b"".join(self._read(size, offset)[1]), idempotent=True)

    def _read_into(self, buffer: memoryview, offset: int) -> int:
        return self._read(len(buffer), offset, buffer)[0]

    def _read(
        self, size: int, offset: int, buffer: memoryview | None = None
    ) -> tuple[int, list[bytes]]:
        """The count of the bytes, and with no `buffer` to put them in, their pieces.

        One request is enough: a reply that was cut short is an error in every client.
        """

        async def receive(fs: Any, meter: Meter) -> tuple[int, list[bytes]]:
            def take(piece: bytes) -> None:
                with meter.lock:
                    meter.moved(len(piece))
                    if meter.nbytes > size:
                        raise ValueError("the storage ignores byte ranges")
                    if buffer is None:
                        kept.append(piece)
                    else:
                        buffer[meter.nbytes - len(piece) : meter.nbytes] = piece

            kept: list[bytes] = []
            await self._get(fs, offset, size, take)
            return meter.nbytes, kept

        if not self.key:
            raise FileNotFoundError(self.path)
        if not size:
            self._head()
            return 0, []
        try:
            return self.run("get", receive, size=0 if buffer is None else size)
        except Exception as error:
            if status_of(error) == 416:  # The range begins past the end.
                return 0, []
            # S3 may tell only those who can list the whole bucket that an object is absent.
            if is_denial(error) and not is_about_credentials(error) and self._is_listed() is False:
                raise FileNotFoundError(self.path) from None
            raise

    def _upload(self, data: memoryview) -> None:
        self._put(data, [self.path])

    def write_nonatomic(self, data: Bytes) -> None:
        self.call("write", lambda: self._put(memoryview(data), ()))

    def _remove_batch(self, names: Sequence[str]) -> None:
        if len(names) > 1:
            keys = {self.prefix + name: name for name in names}
            left = self.call("delete from", lambda: self._delete_all(list(keys)))
            names = [keys[key] for key in left]
        super()._remove_batch(names)

    def _remove_folder(self) -> None:
        """A folder is only the common beginning of its objects' names."""

    @abstractmethod
    def _page(self, prefix: str, token: str | None, most: int | None) -> Page:
        """One page of a listing. FileNotFoundError means that there is no bucket."""

    @abstractmethod
    def _head(self) -> FileInfo: ...

    @abstractmethod
    async def _get(self, fs: Any, offset: int, size: int, take: Take) -> None: ...

    @abstractmethod
    def _put(self, data: memoryview, changes: Collection[str]) -> None: ...

    def paths_of(self, keys: Sequence[str]) -> list[str]:
        return [f"{self.bucket}/{key}" for key in keys]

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


class MultipartWriter(AtomicWriter):
    """An upload in parts, which go up side by side. The store shows nothing until the end."""

    most_parts: int

    def __init__(self, location: BucketPath, size: int) -> None:
        self._location = location
        self.part_size = max(_LEAST_PART_MIB, -(-size // (self.most_parts << 20))) << 20
        self.writes_at_once = location.writes_at_once
        self._whole = b"" if size <= self.part_size else None
        """A file of one part, which `publish` sends in one request."""
        self._parts: dict[int, Any] = {}
        """By number, what the store needs to know of each part to join them."""

    def write_at(self, data: Bytes, offset: int) -> None:
        first, rest = divmod(offset, self.part_size)
        assert not rest, "a write begins where a part does"
        if self._whole is not None:
            self._whole = bytes(data)
            return
        for number, at in enumerate(range(0, len(data), self.part_size), first):
            self._parts[number] = self._send(memoryview(data)[at : at + self.part_size], number)

    def publish(self) -> None:
        if self._parts:
            self._complete([self._parts[number] for number in range(len(self._parts))])
        else:
            self._location.write(self._whole or b"")

    def discard(self) -> None:
        with contextlib.suppress(CheckpointError):
            self._location.call("discard", self._abort, retry=False, clears_up=True)

    @abstractmethod
    def _send(self, part: memoryview, number: int) -> Any: ...

    @abstractmethod
    def _complete(self, parts: list[Any]) -> None: ...

    @abstractmethod
    def _abort(self) -> None: ...
