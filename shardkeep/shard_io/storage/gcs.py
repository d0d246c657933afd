"""Google Cloud Storage's JSON interface, through gcsfs."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import AsyncIterator, Collection
from datetime import datetime
from typing import Any, cast
from urllib.parse import quote

from shardkeep.common.threads import DaemonThreadPool
from shardkeep.errors import CheckpointError, log
from shardkeep.shard_io.storage.base import AtomicWriter, FileInfo, StoragePath
from shardkeep.shard_io.storage.buckets import FOLDER, BucketPath, MultipartWriter, Page, Take
from shardkeep.shard_io.storage.resending import Body, Meter

_MOST_SOURCES = 32
"""How many objects one request can join."""
_BYTES = "application/octet-stream"
_BOUNDARY = "shardkeep-batch"


class GcsPath(BucketPath):
    _batch_size = 100

    def ask(
        self, method: str, url: str, data: Any = None, changes: Collection[str] = (), **options: Any
    ) -> Any:
        """The reply's headers and content. Of the `options`, all but two go into the query."""

        async def send(fs: Any, meter: Meter) -> Any:
            body = Body(data, meter) if isinstance(data, memoryview) else data
            async with _reply(fs, method, url, body, **options) as reply:
                return reply.headers, await reply.read()

        kind = f"{method} {sorted(options)}"
        return self.run(kind, send, size=len(data or ""), changes=changes)

    def _address(self, *more: str, service: str = "") -> str:
        path = "/".join(quote(part, safe="") for part in ("b", self.bucket, "o", *more))
        return f"{self.fs._location}{service}/storage/v1/{path}"

    def _page(self, prefix: str, token: str | None, most: int | None) -> Page:
        where: dict[str, Any] = {"prefix": prefix or None, "delimiter": "/"}
        reply = self.ask("GET", self._address(), **where, pageToken=token, maxResults=most)
        page = json.loads(reply[1])
        entries = dict.fromkeys(page.get("prefixes", ()), FOLDER)
        entries |= {file["name"]: _entry(file) for file in page.get("items", ())}
        return entries, page.get("nextPageToken")

    def _head(self) -> FileInfo:
        return _entry(json.loads(self.ask("GET", self._address(self.key))[1]))

    async def _get(self, fs: Any, offset: int, size: int, take: Take) -> None:
        span = {"Range": f"bytes={offset}-{offset + size - 1}"}
        url = self._address(self.key, service="/download")
        async with _reply(fs, "GET", url, alt="media", headers=span) as reply:
            async for piece in reply.content.iter_any():
                take(piece)

    def _put(self, data: memoryview, changes: Collection[str]) -> None:
        url = self._address(service="/upload")
        if data:
            headers = {"Content-Type": _BYTES, "Content-Length": str(len(data))}
            self.ask("POST", url, data, changes, uploadType="media", name=self.key, headers=headers)
        else:  # Emulators fail on a plain upload that has no body.
            about = {"name": self.key, "contentType": _BYTES}
            url = self.ask("POST", url, uploadType="resumable", json=about)[0]["Location"]
            self.ask("PUT", url, None, changes, headers={"Content-Range": "bytes */0"})

    def compose(self, parts: list[GcsPath], changes: Collection[str] = ()) -> None:
        """Make this object out of others."""
        sources = [{"name": part.key} for part in parts]
        about = {"sourceObjects": sources, "destination": {"contentType": _BYTES}}
        url = self._address(self.key, "compose")
        self.call("write", lambda: self.ask("POST", url, None, changes, json=about))

    def _open_atomic(self, size: int) -> AtomicWriter:
        return _GcsWriter(self, size)

    def _duplicate(self, to: StoragePath) -> None:
        assert isinstance(to, GcsPath)
        url = self._address(self.key, "rewriteTo", "b", to.bucket, "o", to.key)
        state: dict[str, Any] = {}
        while not state.get("done"):
            token = state.get("rewriteToken")
            state = json.loads(self.ask("POST", url, json={}, rewriteToken=token)[1])

    def _remove(self, durable: bool) -> None:
        self.ask("DELETE", self._address(self.key), changes=[self.path])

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
            changes=self.paths_of(keys),
        )
        statuses = [int(status) for status in re.findall(rb"HTTP/[\d.]+ (\d{3})", reply)]
        if len(statuses) != len(keys):
            return keys
        replies = zip(keys, statuses, strict=True)
        return [key for key, status in replies if status >= 300 and status != 404]


class HttpError(Exception):
    def __init__(self, status: int, text: str) -> None:
        super().__init__(f"HTTP status {status}: {' '.join(text.split())[:500]}")


@contextlib.asynccontextmanager
async def _reply(
    fs: Any,
    method: str,
    url: str,
    data: Any = None,
    *,
    headers: dict[str, str] | None = None,
    json: Any = None,
    **query: Any,
) -> AsyncIterator[Any]:
    """gcsfs's own request, without its retries, and with the content still to be read."""
    session = await fs._set_session()
    options = {"params": fs._get_params(query), "headers": fs._get_headers(headers), "json": json}
    async with session.request(
        method, url, data=data, timeout=fs.requests_timeout, **options
    ) as reply:
        if reply.status == 404:
            raise FileNotFoundError(url)
        if reply.status >= 400:
            raise HttpError(reply.status, await reply.text(errors="replace"))
        yield reply


class _GcsWriter(MultipartWriter):
    """Each part is a temporary object, because the parts of one upload can only go in order."""

    most_parts = 1 << 20
    _location: GcsPath

    def __init__(self, location: GcsPath, size: int) -> None:
        super().__init__(location, size)
        self._temporary: list[GcsPath] = []

    def _new_object(self, label: str) -> GcsPath:
        folder = self._location.parent
        name = (folder / f"{label}-{self._location.name}")._temp_path().rpartition("/")[2]
        self._temporary.append(new := cast(GcsPath, folder / name))
        return new

    def _send(self, part: memoryview, number: int) -> GcsPath:
        (new := self._new_object(str(number))).write_nonatomic(part)
        return new

    def _complete(self, parts: list[Any]) -> None:
        location = self._location
        with DaemonThreadPool("compose", self.writes_at_once, location.deadline) as workers:
            while len(parts) > _MOST_SOURCES:
                starts = range(0, len(parts), _MOST_SOURCES)
                groups = {self._new_object(str(at)): parts[at:][:_MOST_SOURCES] for at in starts}
                workers.map(lambda it: it[0].compose(it[1]), groups.items(), f"writing {location}")
                parts = list(groups)
        location.compose(parts, [location.path])
        try:
            self._abort()
        except CheckpointError as error:
            log.warning("%s is complete, but its temporary parts are left: %s", location, error)

    def _abort(self) -> None:
        self._location.parent.remove_files(it.name for it in self._temporary)


def _entry(file: dict[str, Any]) -> FileInfo:
    time = file.get("updated", "").replace("Z", "+00:00")
    modified = datetime.fromisoformat(time).timestamp() if time else None
    return FileInfo(int(file["size"]), False, modified)
