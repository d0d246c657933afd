"""Azure's blob storage, through the SDK client that adlfs has set up."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import re
import secrets
import time
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from typing import Any, TypeVar

from shardkeep.common.deadline import Deadline
from shardkeep.common.threads import raise_if_abandoned
from shardkeep.errors import UsageError
from shardkeep.shard_io.storage.base import AtomicWriter, FileInfo, StoragePath
from shardkeep.shard_io.storage.buckets import FOLDER, BucketPath, MultipartWriter, Page, Take
from shardkeep.shard_io.storage.remote import seconds, status_of
from shardkeep.shard_io.storage.resending import Body, Meter, wait_for

T = TypeVar("T")

_ONCE = {"retry_total": 0}
"""The SDK's own retries begin with a pause of 15 s, and so would miss the store's return."""
_COPIED_BYTES = 1 << 20
"""Up to this size a blob goes up in one request, for which the SDK copies it."""
_ALTERED = re.compile(r"\\|\.(/|$)|[\x00-\x1f]")


def check_name(path: str, url: str) -> None:
    if _ALTERED.search(path):
        raise UsageError(
            f"Azure may store {url!r} under another name. Choose a path with no backslash, no "
            "control character, and no part that ends in a dot."
        )


class AzurePath(BucketPath):
    _batch_size = 256

    def __init__(self, fs: Any, path: str, url: str, deadline: Deadline) -> None:
        check_name(path, url)
        super().__init__(fs, path, url, deadline)

    def _adapted(self, fs: Any) -> Any:
        if (replaced := self._client.fs) is not None and replaced is not self.fs:
            _close_once_unused(replaced, self.fs.credential)
        return fs

    @contextlib.asynccontextmanager
    async def _container(self, fs: Any) -> AsyncIterator[Any]:
        try:
            async with fs.service_client.get_container_client(self.bucket) as container:
                yield container
        except Exception as error:
            if status_of(error) == 404:
                raise FileNotFoundError(errno.ENOENT, str(error).partition("\n")[0]) from error
            raise

    def ask(self, kind: str, request: Callable[[Any, Meter], Awaitable[T]], **options: Any) -> T:
        """Make a request of the container's client. The `options` are those of `run`."""

        async def send(fs: Any, meter: Meter) -> T:
            async with self._container(fs) as container:
                return await request(container, meter)

        return self.run(kind, send, **options)

    def ask_blob(
        self, method: str, *arguments: Any, changes: Collection[str] = (), **options: Any
    ) -> Any:
        def request(container: Any, _: Meter) -> Awaitable[Any]:
            blob = container.get_blob_client(self.key)
            return getattr(blob, method)(*arguments, **options, **_ONCE)

        size = sum(len(it) for it in arguments if isinstance(it, bytes))
        return self.ask(method, request, size=size, changes=changes)

    def _page(self, prefix: str, token: str | None, most: int | None) -> Page:
        async def request(container: Any, _: Meter) -> Page:
            blobs = container.walk_blobs(prefix, ["metadata"], results_per_page=most, **_ONCE)
            pages = blobs.by_page(token)
            entries = {blob.name: _entry(blob) async for blob in await anext(pages)}
            return entries, pages.continuation_token

        return self.ask("list", request)

    def _head(self) -> FileInfo:
        return _entry(self.ask_blob("get_blob_properties"))

    async def _get(self, fs: Any, offset: int, size: int, take: Take) -> None:
        async with self._container(fs) as container:
            download = await container.download_blob(self.key, offset, size, **_ONCE)
            async for piece in download.chunks():
                take(piece)

    def _put(self, data: memoryview, changes: Collection[str]) -> None:
        if len(data) <= _COPIED_BYTES:
            self.ask_blob("upload_blob", bytes(data), overwrite=True, changes=changes)
        else:
            self.ask_blob("commit_block_list", [self.stage(data)], changes=changes)

    def stage(self, data: memoryview) -> str:
        """Send a block, which stays out of sight until a list with its name is committed."""
        name = secrets.token_hex(16)

        def request(container: Any, meter: Meter) -> Awaitable[Any]:
            blob = container.get_blob_client(self.key)
            return blob.stage_block(name, aiter(Body(data, meter)), len(data), **_ONCE)

        wait_for([self.path], self.deadline)  # A late commit would discard this block.
        self.ask("put", request, size=len(data))
        return name

    def _open_atomic(self, size: int) -> AtomicWriter:
        return _AzureWriter(self, size)

    def _duplicate(self, to: StoragePath) -> None:
        assert isinstance(to, AzurePath)
        source = self._current_client().service_client.get_blob_client(self.bucket, self.key).url
        status = to.ask_blob("start_copy_from_url", source)["copy_status"]
        while status == "pending":
            time.sleep(self.deadline.interval)
            raise_if_abandoned()
            status = to.ask_blob("get_blob_properties").copy.status
        if status != "success":
            raise OSError(errno.EIO, f"the copy on the server ended as {status}")

    def _remove(self, durable: bool) -> None:
        self.ask_blob("delete_blob", changes=[self.path])

    def _send_batch(self, keys: list[str]) -> list[str]:
        async def request(container: Any, _: Meter) -> list[int]:
            options = {"raise_on_any_failure": False, "raw_request_hook": _plain_boundary}
            replies = await container.delete_blobs(*keys, **options, **_ONCE)
            return [reply.status_code async for reply in replies]

        replies = zip(keys, self.ask("batch", request, changes=self.paths_of(keys)), strict=True)
        return [key for key, status in replies if status not in (202, 404)]

    def _remove_folder(self) -> None:
        # An account with a hierarchical namespace has real folders, and deletes only empty ones.
        if self.key and self._head().is_folder and not self._list():
            self._remove(False)


class _AzureWriter(MultipartWriter):
    most_parts = 50_000
    _location: AzurePath

    def _send(self, part: memoryview, number: int) -> str:
        return self._location.call("write", lambda: self._location.stage(part))

    def _complete(self, parts: list[Any]) -> None:
        file = self._location
        file.call("write", lambda: file.ask_blob("commit_block_list", parts, changes=[file.path]))

    def _abort(self) -> None:
        """Azure drops blocks that were not committed after a week, and has no call for it."""


def _close_once_unused(fs: Any, users_credential: Any) -> None:
    """Replace adlfs's finalizers. They refer to `fs`, and so keep it until the process ends."""
    for reference in weakref.getweakrefs(fs):
        if isinstance(finalizer := reference.__callback__, weakref.finalize):
            finalizer.detach()
    for owned in (fs.service_client, fs.credential):
        if owned is not users_credential and hasattr(owned, "close"):
            weakref.finalize(fs, _close_on, fs.loop, owned)


def _close_on(loop: asyncio.AbstractEventLoop, owned: Any) -> None:
    """It does not wait, because the garbage collector may run in the loop's own thread."""
    asyncio.run_coroutine_threadsafe(owned.close(), loop)


def _plain_boundary(request: Any) -> None:
    """Take the equals signs out of a batch's boundary, because Azurite cannot parse them."""
    http = request.http_request
    kind, _, boundary = http.headers["Content-Type"].partition("boundary=")
    plain = boundary.replace("=", "b")
    http.headers["Content-Type"] = f"{kind}boundary={plain}"
    http.data = http.data.replace(boundary.encode(), plain.encode())


def _entry(blob: Any) -> FileInfo:
    marks = {name.lower(): value for name, value in (blob.get("metadata") or {}).items()}
    if blob.get("size") is None or "true" in (marks.get("hdi_isfolder"), marks.get("is_directory")):
        return FOLDER
    return FileInfo(blob.size, False, seconds(blob.last_modified))
