"""Google Cloud Storage's JSON interface, through gcsfs."""

from __future__ import annotations

import errno
import json
import re
from datetime import datetime
from typing import Any
from urllib.parse import quote

from shardkeep.shard_io.storage.base import AtomicWriter, Bytes, FileInfo, StoragePath
from shardkeep.shard_io.storage.buckets import FOLDER, Body, BucketPath, MultipartWriter, Page
from shardkeep.shard_io.storage.remote import status_of

_OBJECT = "b/{}/o/{}"
_BYTES = "application/octet-stream"
_BOUNDARY = "shardkeep-batch"


class GcsPath(BucketPath):
    _batch_size = 100

    def ask(self, method: str, address: str, *names: str, **options: Any) -> Any:
        """The reply's headers and content. `names` are escaped, and fill the address's gaps."""
        return self.run(lambda: self.fs._call(method, address, *names, **options))

    def _address(self, service: str, *more: str) -> str:
        path = "/".join(quote(part, safe="") for part in ("b", self.bucket, "o", *more))
        return f"{self.fs._location}/{service}/storage/v1/{path}"

    def _page(self, token: str | None, most: int | None) -> Page:
        where = {"prefix": self.prefix or None, "delimiter": "/"}
        reply = self.ask("GET", "b/{}/o", self.bucket, **where, pageToken=token, maxResults=most)
        page = json.loads(reply[1])
        entries = dict.fromkeys(page.get("prefixes", ()), FOLDER)
        entries |= {file["name"]: _entry(file) for file in page.get("items", ())}
        return entries, page.get("nextPageToken")

    def _head(self) -> FileInfo:
        return _entry(json.loads(self.ask("GET", _OBJECT, self.bucket, self.key)[1]))

    def _get(self, offset: int, size: int) -> bytes:
        span = {"Range": f"bytes={offset}-{offset + size - 1}"}
        return self.ask("GET", self._address("download", self.key), alt="media", headers=span)[1]

    def _upload(self, data: memoryview) -> None:
        if not data:  # Emulators fail on a plain upload that has no body.
            self.ask("PUT", self.begin_upload(), headers={"Content-Range": "bytes */0"})
            return
        headers = {"Content-Type": _BYTES, "Content-Length": str(len(data))}
        with Body(data) as body:
            where = {"uploadType": "media", "name": self.key}
            self.ask("POST", self._address("upload"), **where, headers=headers, data=body)

    def begin_upload(self) -> str:
        """The address to which an upload's parts go."""
        about = {"name": self.key, "contentType": _BYTES}
        headers, _ = self.ask("POST", self._address("upload"), uploadType="resumable", json=about)
        return headers["Location"]

    def _open_atomic(self, size: int) -> AtomicWriter:
        return _GcsWriter(self, size)

    def _duplicate(self, to: StoragePath) -> None:
        assert isinstance(to, GcsPath)
        address = f"{_OBJECT}/rewriteTo/{_OBJECT}"
        names = self.bucket, self.key, to.bucket, to.key
        state: dict[str, Any] = {}
        while not state.get("done"):
            token = state.get("rewriteToken")
            state = json.loads(self.ask("POST", address, *names, json={}, rewriteToken=token)[1])

    def _remove(self, durable: bool) -> None:
        self.ask("DELETE", _OBJECT, self.bucket, self.key)

    def _send_batch(self, keys: list[str]) -> list[str]:
        requests = "".join(
            f"--{_BOUNDARY}\r\nContent-Type: application/http\r\n\r\n"
            f"DELETE /storage/v1/b/{self.bucket}/o/{quote(key, safe='')} HTTP/1.1\r\n\r\n\r\n"
            for key in keys
        )
        _, reply = self.ask(
            "POST",
            f"{self.fs._location}/batch/storage/v1",
            headers={"Content-Type": f"multipart/mixed; boundary={_BOUNDARY}"},
            data=f"{requests}--{_BOUNDARY}--\r\n",
        )
        statuses = [int(status) for status in re.findall(rb"HTTP/[\d.]+ (\d{3})", reply)]
        if len(statuses) != len(keys):
            return keys
        replies = zip(keys, statuses, strict=True)
        return [key for key, status in replies if status >= 300 and status != 404]


class _GcsWriter(MultipartWriter):
    _location: GcsPath

    def __init__(self, location: GcsPath, size: int) -> None:
        super().__init__(location, size)
        self._address = ""

    def _send(self, part: memoryview, number: int, last: bool) -> None:
        self._address = self._address or self._location.begin_upload()
        end = self._sent + len(part)
        total = str(end) if last else "*"
        try:
            kept = self._put(part, f"{self._sent}-{end - 1}/{total}", end)
        except Exception as error:
            # If the reply to an earlier try was lost, the store may refuse the same bytes again.
            if status_of(error) != 400 or (kept := self._put(b"", "*/*", end)) <= self._sent:
                raise
        if kept < end:  # The store may keep only the beginning of what it is sent.
            rest = part[kept - self._sent :]
            if kept < self._sent or self._put(rest, f"{kept}-{end - 1}/{total}", end) < end:
                raise OSError(errno.EIO, "the store kept only some of the bytes")

    def _put(self, data: Bytes, span: str, end: int) -> int:
        """How many bytes of the file the store has afterwards."""
        # A `Body` will not do: the reply is a redirect, which aiohttp refuses after a stream.
        sent = {"Content-Type": _BYTES, "Content-Range": f"bytes {span}"}
        headers, content = self._location.ask("PUT", self._address, headers=sent, data=data)
        if "Range" in headers:
            return int(headers["Range"].rpartition("-")[2]) + 1
        return end if content else 0  # A complete upload is answered with the object's record.

    def _complete(self) -> None:
        """The last part has completed the upload."""

    def _abort(self) -> None:
        if self._address:
            self._location.ask("DELETE", self._address)


def _entry(file: dict[str, Any]) -> FileInfo:
    time = file.get("updated", "").replace("Z", "+00:00")
    modified = datetime.fromisoformat(time).timestamp() if time else None
    return FileInfo(int(file["size"]), False, modified)
