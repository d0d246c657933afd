"""Azure's blob storage, through the SDK client that adlfs has set up."""

from __future__ import annotations

import errno
import re
import secrets
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from shardkeep.common.deadline import Deadline
from shardkeep.common.threads import raise_if_abandoned
from shardkeep.errors import UsageError
from shardkeep.shard_io.storage.base import AtomicWriter, FileInfo, StoragePath
from shardkeep.shard_io.storage.buckets import FOLDER, BucketPath, MultipartWriter, Page
from shardkeep.shard_io.storage.remote import seconds, status_of

T = TypeVar("T")

_ONCE = {"retry_total": 0}
"""The SDK's own retries begin with a pause of 15 s, and so would miss the store's return."""
_BLOCK_BYTES = 4 << 20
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

    def ask(self, request: Callable[[Any], Awaitable[T]]) -> T:
        """Make a request of the container's client."""

        async def send() -> T:
            async with self.fs.service_client.get_container_client(self.bucket) as container:
                return await request(container)

        try:
            return self.run(send)
        except Exception as error:
            if status_of(error) == 404:
                raise FileNotFoundError(errno.ENOENT, str(error).partition("\n")[0]) from error
            raise

    def ask_blob(self, method: str, *arguments: Any, **options: Any) -> Any:
        def request(container: Any) -> Awaitable[Any]:
            blob = container.get_blob_client(self.key)
            return getattr(blob, method)(*arguments, **options, **_ONCE)

        return self.ask(request)

    def _page(self, token: str | None, most: int | None) -> Page:
        async def request(container: Any) -> Page:
            blobs = container.walk_blobs(self.prefix, ["metadata"], results_per_page=most, **_ONCE)
            pages = blobs.by_page(token)
            entries = {blob.name: _entry(blob) async for blob in await anext(pages)}
            return entries, pages.continuation_token

        return self.ask(request)

    def _head(self) -> FileInfo:
        return _entry(self.ask_blob("get_blob_properties"))

    def _get(self, offset: int, size: int) -> bytes:
        async def request(container: Any) -> bytes:
            download = await container.download_blob(self.key, offset, size, **_ONCE)
            return await download.readall()

        return self.ask(request)

    def _upload(self, data: memoryview) -> None:
        if len(data) <= _BLOCK_BYTES:
            self.ask_blob("upload_blob", bytes(data), overwrite=True)
            return
        starts = range(0, len(data), _BLOCK_BYTES)
        blocks = [self.stage(data[at : at + _BLOCK_BYTES]) for at in starts]
        self.ask_blob("commit_block_list", blocks)

    def stage(self, data: memoryview) -> str:
        """Send a block, which stays out of sight until a list with its name is committed."""
        name = secrets.token_hex(16)
        self.ask_blob("stage_block", name, bytes(data))
        return name

    def _open_atomic(self, size: int) -> AtomicWriter:
        return _AzureWriter(self, size)

    def _duplicate(self, to: StoragePath) -> None:
        assert isinstance(to, AzurePath)
        source = self.fs.service_client.get_blob_client(self.bucket, self.key).url
        status = to.ask_blob("start_copy_from_url", source)["copy_status"]
        while status == "pending":
            time.sleep(self.deadline.interval)
            raise_if_abandoned()
            status = to.ask_blob("get_blob_properties").copy.status
        if status != "success":
            raise OSError(errno.EIO, f"the copy on the server ended as {status}")

    def _remove(self, durable: bool) -> None:
        self.ask_blob("delete_blob")

    def _send_batch(self, keys: list[str]) -> list[str]:
        async def request(container: Any) -> list[int]:
            options = {"raise_on_any_failure": False, "raw_request_hook": _plain_boundary}
            replies = await container.delete_blobs(*keys, **options, **_ONCE)
            return [reply.status_code async for reply in replies]

        replies = zip(keys, self.ask(request), strict=True)
        return [key for key, status in replies if status not in (202, 404)]

    def _remove_folder(self) -> None:
        # An account with a hierarchical namespace has real folders, and deletes only empty ones.
        if self.key and self._head().is_folder and not self._list():
            self._remove(False)


class _AzureWriter(MultipartWriter):
    _location: AzurePath

    def __init__(self, location: AzurePath, size: int) -> None:
        super().__init__(location, size)
        self._blocks: list[str] = []

    def _send(self, part: memoryview, number: int, last: bool) -> None:
        self._blocks.append(self._location.stage(part))

    def _complete(self) -> None:
        self._location.ask_blob("commit_block_list", self._blocks)

    def _abort(self) -> None:
        """Azure drops blocks that were not committed after a week, and has no call for it."""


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
