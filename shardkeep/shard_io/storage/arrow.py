"""pyarrow's file systems, which Ray Train uses. Each object store among them has a quirk."""

from __future__ import annotations

import contextlib
import posixpath
import re
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

from shardkeep.common.deadline import Deadline
from shardkeep.shard_io.storage.azure import check_name
from shardkeep.shard_io.storage.base import Bytes, FileInfo, StoragePath
from shardkeep.shard_io.storage.remote import RemotePath, is_denial, seconds
from shardkeep.shard_io.storage.streams import StreamWriter

_ABSENT = re.compile(r"No such (file or )?directory|Cannot use file .* as a directory")
_LEAST_BATCH = 8


class ArrowPath(RemotePath):
    """A file system with folders and an atomic rename, such as HDFS."""

    def __init__(self, fs: Any, path: str, url: str, deadline: Deadline) -> None:
        super().__init__(path, url, deadline)
        self.fs = fs

    def _client_options(self) -> dict[str, Any]:
        """pyarrow shows them only in what it would pickle."""
        return next((it for it in self.fs.__reduce__()[1] if isinstance(it, dict)), {})

    def _list(self) -> dict[str, FileInfo]:
        try:
            return {info.base_name: _entry(info) for info in self._select(self.path)}
        except NotADirectoryError:
            return {}

    def _select(self, path: str, **options: bool) -> list[Any]:
        from pyarrow.fs import FileSelector

        return self.fs.get_file_info(FileSelector(path, **options))

    def _stat(self) -> FileInfo:
        info = self.fs.get_file_info(self.path)
        if info.type.name == "NotFound":
            raise FileNotFoundError(self.path)
        return _entry(info)

    def _read_into(self, buffer: memoryview, offset: int) -> int:
        with self.fs.open_input_file(self.path) as file:
            wanted = min(len(buffer), file.size() - offset)
            data = file.read_at(wanted, offset) if wanted > 0 else b""
        buffer[: len(data)] = data
        return len(data)

    def _upload(self, data: memoryview) -> None:
        self._open_atomic(len(data)).write_whole(data)

    def _open_atomic(self, size: int) -> StreamWriter:
        self._make_parent(self.path)
        path = self._temp_path()
        return StreamWriter(
            self, self._create(path), lambda: self._rename(path), lambda: self.fs.delete_file(path)
        )

    def _create(self, path: str) -> Any:
        return self.fs.open_output_stream(path, compression=None)

    def _rename(self, writer: str) -> None:
        self.fs.move(writer, self.path)

    def _make_parent(self, path: str) -> None:
        self.fs.create_dir(posixpath.dirname(path))

    def _duplicate(self, to: StoragePath) -> None:
        self._make_parent(to.path)
        self.fs.copy_file(self.path, to.path)

    def _remove(self, durable: bool) -> None:
        self.fs.delete_file(self.path)

    def remove_files(self, names: Iterable[str]) -> None:
        # Removing all that is in a folder is the only way in which pyarrow sends batches.
        names = set(names)
        if len(names) >= _LEAST_BATCH and self._may_go() and self.list().keys() <= names:
            with contextlib.suppress(FileNotFoundError):
                self.call("delete from", self._empty, idempotent=True)
        else:
            super().remove_files(names)

    def _empty(self) -> None:
        self.fs.delete_dir_contents(self.path, missing_dir_ok=True)

    def _may_go(self) -> bool:
        return True

    def _remove_folder(self) -> None:
        try:
            if self._may_go() and not self._list():
                self.fs.delete_dir(self.path)
        except OSError as error:
            if not _ABSENT.search(str(error)):
                raise


class _ArrowObjectPath(ArrowPath):
    """An object store, as pyarrow's S3 client shows it."""

    @property
    def bucket(self) -> str:
        return self.path.partition("/")[0]

    def _list(self) -> dict[str, FileInfo]:
        try:
            return super()._list()
        except OSError as error:
            if "NO_SUCH_BUCKET" in str(error):
                raise self._no_bucket(self.bucket) from error
            raise

    def _stat(self) -> FileInfo:
        try:
            return super()._stat()
        except OSError as error:
            if not is_denial(error):
                raise
        if not self._list():  # Credentials for `team/*` cannot ask about `team` itself.
            raise FileNotFoundError(self.path)
        return FileInfo(0, True, None)

    def _upload(self, data: memoryview) -> None:
        # Given all the data in one call, pyarrow completes no upload that lacks a part.
        with self._create(self.path) as stream:
            stream.write(data)

    def _make_parent(self, path: str) -> None:
        """Objects need no folder, and making one would create a mistyped bucket."""

    def _may_go(self) -> bool:
        return self.path != self.bucket  # pyarrow would delete the bucket itself.


class _ArrowGcsPath(_ArrowObjectPath):
    def __init__(self, fs: Any, path: str, url: str, deadline: Deadline) -> None:
        # By default this client retries for 15 minutes, with pauses of up to five. A call would
        # miss the store's return, and would go on long after it has been given up on.
        rebuild, (options,) = fs.__reduce__()
        super().__init__(
            rebuild(options | {"retry_time_limit": timedelta(0, 1)}), path, url, deadline
        )
        self._patient = fs

    def _list(self) -> dict[str, FileInfo]:
        # A plain listing leaves out every folder that has no marker object.
        try:
            found = self._select(self.path, recursive=True)
        except FileNotFoundError as error:
            raise self._no_bucket(self.bucket) from error
        except OSError as error:
            if not _ABSENT.search(str(error)):
                raise
            return {}
        entries = {}
        for info in found:
            name, below, _ = info.path[len(self.path) + 1 :].partition("/")
            entries[name] = FileInfo(0, True, None) if below else _entry(info)
        return entries

    def _read_into(self, buffer: memoryview, offset: int) -> int:
        if offset:
            return super()._read_into(buffer, offset)
        # A file that can seek holds the GIL during its first request, and a stream does not.
        with self.fs.open_input_stream(self.path, compression=None) as stream:
            return stream.readinto(buffer) if buffer else 0

    def _create(self, path: str) -> Any:
        # Only the client can retry a part of an upload.
        fs = self.fs if path == self.path else self._patient
        return fs.open_output_stream(path, compression=None)


class _ArrowAzurePath(_ArrowObjectPath):
    """Opening a blob makes it appear, empty. So it is written under another name, and copied.

    A reader could then see an empty record only if Azure deferred that copy.
    """

    def __init__(self, fs: Any, path: str, url: str, deadline: Deadline) -> None:
        check_name(path, url)
        super().__init__(fs, path, url, deadline)

    def _list(self) -> dict[str, FileInfo]:
        with contextlib.suppress(FileNotFoundError):
            return super()._list()
        try:
            container = self.fs.get_file_info(self.bucket)
        except OSError as error:
            if self._is_transient(error, 1, True):
                raise
            return {}  # A token for a container cannot ask about the container itself.
        if container.type.name == "NotFound":
            raise self._no_bucket(self.bucket)
        return {}

    def _stat(self) -> FileInfo:
        try:
            return super()._stat()
        except FileNotFoundError:
            if not self._list():  # pyarrow overlooks the folder `run` if there is a `run-2`.
                raise
            return FileInfo(0, True, None)

    def write_nonatomic(self, data: Bytes) -> None:
        self.call("write", lambda: _ArrowObjectPath._upload(self, memoryview(data)))

    def _upload(self, data: memoryview) -> None:
        ArrowPath._upload(self, data)

    def _rename(self, writer: str) -> None:
        self.fs.copy_file(writer, self.path)
        with contextlib.suppress(FileNotFoundError):
            self.fs.delete_file(writer)


_OBJECT_STORES = {"s3": _ArrowObjectPath, "gcs": _ArrowGcsPath, "abfs": _ArrowAzurePath}


def arrow_place(fs: Any, path: str, url: str, deadline: Deadline) -> ArrowPath:
    if kind := _OBJECT_STORES.get(fs.type_name):
        return kind(fs, re.sub(r"^\w+://", "", path).strip("/"), url, deadline)
    return ArrowPath(fs, re.sub(r"^\w+://[^/]*", "", path).rstrip("/"), url, deadline)


def _entry(info: Any) -> FileInfo:
    return FileInfo(info.size or 0, info.type.name == "Directory", seconds(info.mtime))
