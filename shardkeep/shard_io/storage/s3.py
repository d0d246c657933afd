"""S3 and the stores that imitate it, through s3fs."""

from __future__ import annotations

import asyncio
import base64
import functools
import hashlib
from collections.abc import Collection
from typing import Any

from fsspec.asyn import sync
from zlib_ng import zlib_ng

from shardkeep.common.deadline import DEFAULT_TIMEOUT
from shardkeep.errors import StorageError
from shardkeep.shard_io.storage.base import AtomicWriter, FileInfo, StoragePath
from shardkeep.shard_io.storage.buckets import FOLDER, BucketPath, MultipartWriter, Page, Take
from shardkeep.shard_io.storage.remote import seconds, status_of, words_of
from shardkeep.shard_io.storage.resending import PIECE_BYTES, Body, Meter

_CONNECTIONS = 256
_NO_CHECKSUMS = (
    " If this store takes no checksums, put "
    '`"config_kwargs": {"request_checksum_calculation": "when_required"}` in `storage_options`, '
    "and no `ChecksumAlgorithm`."
)


def _ssl_context() -> Any:
    """Before 3.9, aiobotocore accepts a certificate that was issued for any other host."""
    from botocore.httpsession import create_urllib3_context

    context = create_urllib3_context()
    context.check_hostname = True
    return context


class S3Path(BucketPath):
    _batch_size = 1000

    @property
    def bucket(self) -> str:
        # The name of an access point has slashes in it.
        return self.fs.split_path(self.path)[0] if self.path.startswith("arn:") else super().bucket

    def shares_server(self, other: StoragePath) -> bool:
        has_own_key = "SSECustomerKey" in self.fs.s3_additional_kwargs
        return super().shares_server(other) and not has_own_key

    def _adapted(self, fs: Any) -> Any:
        """A copy with its own botocore client: the user's has ten connections, and retries."""
        own = object.__new__(type(fs))
        vars(own).update(vars(fs), _s3=None, _set_session_lock=asyncio.Lock(), retries=1)
        # s3fs's 15 s would end an upload that is still draining from the buffers of a slow link.
        wait = max(self.deadline.timeout, DEFAULT_TIMEOUT)
        own.config_kwargs = {
            "max_pool_connections": _CONNECTIONS,
            "read_timeout": wait,
        } | fs.config_kwargs
        own.config_kwargs["retries"] = {"total_max_attempts": 1}
        client = sync(fs.loop, own.set_session, timeout=self.deadline.timeout)
        client._endpoint.http_session._get_ssl_context = _ssl_context
        config = client.meta.config
        config.response_checksum_validation = "when_required"  # A range has no checksum.
        if client.meta.endpoint_url.startswith("https:"):
            # As by default. Given a checksum, botocore would otherwise also hash each upload.
            config.s3 = {"payload_signing_enabled": False} | (config.s3 or {})
        return own

    def ask(self, operation: str, changes: Collection[str] = (), **arguments: Any) -> Any:
        return self.run(
            operation, lambda fs, _: self._ask(fs, operation, **arguments), changes=changes
        )

    async def _ask(self, fs: Any, operation: str, **arguments: Any) -> Any:
        given = {name: value for name, value in arguments.items() if value is not None}
        return await fs._call_s3(operation, fs.req_kw, Bucket=self.bucket, **given)

    def send(
        self, operation: str, data: memoryview, changes: Collection[str] = (), **arguments: Any
    ) -> Any:
        """Upload with a checksum in a header. botocore's own needs `aws-chunked` encoding."""
        config = self._current_client()._s3.meta.config
        is_wanted = getattr(config, "request_checksum_calculation", "") != "when_required"
        if is_wanted and "ChecksumAlgorithm" not in self.fs.s3_additional_kwargs:
            crc = zlib_ng.crc32(data).to_bytes(4, "big")
            arguments["ChecksumCRC32"] = base64.b64encode(crc).decode()

        async def upload(fs: Any, meter: Meter) -> Any:
            return await self._ask(fs, operation, Key=self.key, Body=Body(data, meter), **arguments)

        return self.run("put", upload, size=len(data), changes=changes)

    def _failure(self, verb: str, error: Exception) -> StorageError:
        failure, words = super()._failure(verb, error), words_of(error).lower()
        names_checksums = status_of(error) == 400 and ("checksum" in words or "chunked" in words)
        if status_of(error) == 501 or names_checksums:
            return StorageError(f"Cannot {verb} {self}: {words_of(error)}.{_NO_CHECKSUMS}")
        return failure

    def _page(self, prefix: str, token: str | None, most: int | None) -> Page:
        where: dict[str, Any] = {"Prefix": prefix, "Delimiter": "/"}
        page = self.ask("list_objects_v2", **where, ContinuationToken=token, MaxKeys=most)
        entries = {folder["Prefix"]: FOLDER for folder in page.get("CommonPrefixes", ())}
        for file in page.get("Contents", ()):
            entries[file["Key"]] = FileInfo(file["Size"], False, seconds(file.get("LastModified")))
        return entries, page["NextContinuationToken"] if page.get("IsTruncated") else None

    def _head(self) -> FileInfo:
        found = self.ask("head_object", Key=self.key)
        return FileInfo(found["ContentLength"], False, seconds(found.get("LastModified")))

    async def _get(self, fs: Any, offset: int, size: int, take: Take) -> None:
        span = f"bytes={offset}-{offset + size - 1}"
        body = (await self._ask(fs, "get_object", Key=self.key, Range=span))["Body"]
        async with body:
            while piece := await body.read(PIECE_BYTES):
                take(piece)

    def _put(self, data: memoryview, changes: Collection[str]) -> None:
        self.send("put_object", data, changes)

    def _open_atomic(self, size: int) -> AtomicWriter:
        return _S3Writer(self, size)

    def _duplicate(self, to: StoragePath) -> None:
        assert isinstance(to, S3Path)
        to.ask("copy_object", Key=to.key, CopySource={"Bucket": self.bucket, "Key": self.key})

    def _remove(self, durable: bool) -> None:
        self.ask("delete_object", [self.path], Key=self.key)

    def _send_batch(self, keys: list[str]) -> list[str]:
        batch = {"Objects": [{"Key": key} for key in keys], "Quiet": True}
        reply = self.ask("delete_objects", self.paths_of(keys), Delete=batch)
        return [it["Key"] for it in reply.get("Errors", ())]


class _S3Writer(MultipartWriter):
    most_parts = 10_000
    _location: S3Path

    def __init__(self, location: S3Path, size: int) -> None:
        super().__init__(location, size)
        self._id = ""
        self._proofs = ["ETag"]
        if self._whole is None:
            begun = location.ask("create_multipart_upload", Key=location.key)
            self._id = begun["UploadId"]
            if algorithm := begun.get("ChecksumAlgorithm"):
                self._proofs.append(f"Checksum{algorithm}")

    def _ask(self, operation: str, **arguments: Any) -> Any:
        location = self._location
        return location.ask(operation, Key=location.key, UploadId=self._id, **arguments)

    def _send(self, part: memoryview, number: int) -> dict[str, Any]:
        location, where = self._location, dict[str, Any](UploadId=self._id, PartNumber=number + 1)
        sent = location.call("write", lambda: location.send("upload_part", part, **where))
        return {"PartNumber": number + 1} | {it: sent[it] for it in self._proofs if it in sent}

    def _complete(self, parts: list[Any]) -> None:
        self._location.call("write", lambda: self._join(parts))

    def _join(self, parts: list[Any]) -> None:
        async def complete(fs: Any, _: Meter) -> None:
            ask = functools.partial(location._ask, fs, Key=location.key)
            try:
                listed = {"Parts": parts}
                await ask("complete_multipart_upload", UploadId=self._id, MultipartUpload=listed)
            except FileNotFoundError:  # Another copy or try of the request may have succeeded.
                if (await ask("head_object"))["ETag"].strip('"') != _tag(parts):
                    raise

        location, size = self._location, len(parts) * self.part_size
        while True:
            try:
                return location.run(
                    "complete",
                    complete,
                    size=size,
                    changes=[location.path],
                    tentative=(FileNotFoundError,),
                )
            except OSError as error:
                if "InvalidPart" not in words_of(error) or not self._update_tags(parts):
                    raise

    def _update_tags(self, parts: list[Any]) -> bool:
        """In an encrypted bucket, a late copy of a part gives the same bytes another tag."""
        before, page = [it["ETag"] for it in parts], dict[str, Any](IsTruncated=True)
        while page.get("IsTruncated"):
            page = self._ask("list_parts", PartNumberMarker=page.get("NextPartNumberMarker"))
            for stored in page.get("Parts", ()):
                parts[stored["PartNumber"] - 1]["ETag"] = stored["ETag"]
        return before != [it["ETag"] for it in parts]

    def _abort(self) -> None:
        if self._id:
            self._ask("abort_multipart_upload")


def _tag(parts: list[Any]) -> str:
    """The ETag of the object that is made of these parts."""
    tags = b"".join(bytes.fromhex(it["ETag"].strip('"')) for it in parts)
    return f"{hashlib.md5(tags, usedforsecurity=False).hexdigest()}-{len(parts)}"
