"""S3 and the stores that imitate it, through s3fs."""

from __future__ import annotations

import hashlib
from typing import Any

from shardkeep.shard_io.storage.base import AtomicWriter, FileInfo, StoragePath
from shardkeep.shard_io.storage.buckets import FOLDER, Body, BucketPath, MultipartWriter, Page
from shardkeep.shard_io.storage.remote import seconds


class S3Path(BucketPath):
    _batch_size = 1000

    @property
    def bucket(self) -> str:
        # The name of an access point has slashes in it.
        return self.fs.split_path(self.path)[0] if self.path.startswith("arn:") else super().bucket

    def ask(self, operation: str, **arguments: Any) -> Any:
        return self.run(lambda: self._ask(operation, **arguments))

    async def _ask(self, operation: str, **arguments: Any) -> Any:
        given = {name: value for name, value in arguments.items() if value is not None}
        return await self.fs._call_s3(operation, self.fs.req_kw, Bucket=self.bucket, **given)

    def _page(self, token: str | None, most: int | None) -> Page:
        where = {"Prefix": self.prefix, "Delimiter": "/"}
        page = self.ask("list_objects_v2", **where, ContinuationToken=token, MaxKeys=most)
        entries = {folder["Prefix"]: FOLDER for folder in page.get("CommonPrefixes", ())}
        for file in page.get("Contents", ()):
            entries[file["Key"]] = FileInfo(file["Size"], False, seconds(file.get("LastModified")))
        return entries, page["NextContinuationToken"] if page.get("IsTruncated") else None

    def _head(self) -> FileInfo:
        found = self.ask("head_object", Key=self.key)
        return FileInfo(found["ContentLength"], False, seconds(found.get("LastModified")))

    def _get(self, offset: int, size: int) -> bytes:
        async def get() -> bytes:
            span = f"bytes={offset}-{offset + size - 1}"
            body = (await self._ask("get_object", Key=self.key, Range=span))["Body"]
            try:
                return await body.read()
            finally:
                body.close()

        return self.run(get)

    def _upload(self, data: memoryview) -> None:
        with Body(data) as body:
            self.ask("put_object", Key=self.key, Body=body)

    def _open_atomic(self, size: int) -> AtomicWriter:
        return _S3Writer(self, size)

    def _duplicate(self, to: StoragePath) -> None:
        assert isinstance(to, S3Path)
        self.ask("copy_object", Key=to.key, CopySource={"Bucket": self.bucket, "Key": self.key})

    def _remove(self, durable: bool) -> None:
        self.ask("delete_object", Key=self.key)

    def _send_batch(self, keys: list[str]) -> list[str]:
        batch = {"Objects": [{"Key": key} for key in keys], "Quiet": True}
        return [it["Key"] for it in self.ask("delete_objects", Delete=batch).get("Errors", ())]


class _S3Writer(MultipartWriter):
    _location: S3Path

    def __init__(self, location: S3Path, size: int) -> None:
        super().__init__(location, size)
        self._upload: dict[str, str] = {}
        self._parts: dict[int, dict[str, str]] = {}
        self._proofs = ["ETag"]

    def _send(self, part: memoryview, number: int, last: bool) -> None:
        ask, key = self._location.ask, self._location.key
        if not self._upload:
            begun = ask("create_multipart_upload", Key=key)
            self._upload = {"Key": key, "UploadId": begun["UploadId"]}
            if algorithm := begun.get("ChecksumAlgorithm"):
                self._proofs.append(f"Checksum{algorithm}")
        with Body(part) as body:
            sent = ask("upload_part", **self._upload, PartNumber=number + 1, Body=body)
        self._parts[number + 1] = {name: sent[name] for name in self._proofs if name in sent}

    def _complete(self) -> None:
        parts = {"Parts": [{"PartNumber": number, **it} for number, it in self._parts.items()]}
        try:
            self._location.ask("complete_multipart_upload", **self._upload, MultipartUpload=parts)
        except FileNotFoundError:
            # The reply to an earlier try may have been lost. An object's tag is made of its parts'.
            tags = b"".join(bytes.fromhex(it["ETag"].strip('"')) for it in self._parts.values())
            whole = f"{hashlib.md5(tags, usedforsecurity=False).hexdigest()}-{len(self._parts)}"
            if (
                self._location.ask("head_object", Key=self._location.key)["ETag"].strip('"')
                != whole
            ):
                raise

    def _abort(self) -> None:
        if self._upload:
            self._location.ask("abort_multipart_upload", **self._upload)
