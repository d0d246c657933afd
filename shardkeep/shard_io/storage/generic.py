"""Any fsspec file system that has no class of its own here: SFTP, HTTP, memory and the like."""

from __future__ import annotations

import errno
import io
import posixpath
import time
from typing import Any

from fsspec import AbstractFileSystem

from shardkeep.common.deadline import Deadline
from shardkeep.shard_io.storage.base import FileInfo, StoragePath
from shardkeep.shard_io.storage.remote import PIECE_BYTES, RemotePath, seconds
from shardkeep.shard_io.storage.streams import StreamWriter

_OBJECT_STORES = {"s3", "s3a", "gs", "gcs", "abfs", "abfss", "az", "memory"}
"""These have no folders, and `pipe_file` makes an object appear whole."""
_LEAST_BLOCK_BYTES = 8 << 20
_MOST_BLOCKS = 9000


class GenericPath(RemotePath):
    def __init__(self, fs: Any, path: str, url: str, deadline: Deadline) -> None:
        super().__init__(path, url, deadline)
        self.fs = fs
        self.has_folders = not protocols_of(fs) & _OBJECT_STORES

    def _list(self) -> dict[str, FileInfo]:
        self.fs.invalidate_cache()
        try:
            found = self.fs.ls(self.path, detail=True)
        except NotADirectoryError:
            return {}
        return {
            posixpath.basename(name): _entry(info)
            for info in found
            if (name := info["name"].strip("/")) != self.path.strip("/")
        }

    def _stat(self) -> FileInfo:
        self.fs.invalidate_cache()
        return _entry(self.fs.info(self.path))

    def _read_into(self, buffer: memoryview, offset: int) -> int:
        done, end = 0, offset + len(buffer)
        while done < len(buffer):  # Never an empty range: to some clients that means everything.
            try:
                data = self.fs.cat_file(self.path, start=offset + done, end=end)
            except FileNotFoundError:
                raise
            except Exception:
                if offset + done >= self._stat().size:
                    break  # Stores answer a range that begins past the end with an error.
                raise
            if len(data) > len(buffer) - done:
                raise ValueError("the storage ignores byte ranges")
            buffer[done : done + len(data)] = data
            done += len(data)
            if done < len(buffer) and offset + done >= self._stat().size:
                break
            if not data:
                raise OSError(errno.EIO, "the storage returned no bytes")
        return done

    def _upload(self, data: memoryview) -> None:
        if self.has_folders:
            self._open_atomic(len(data)).write_whole(data)
        else:
            self.fs.pipe_file(self.path, _copied(data))

    def _open_atomic(self, size: int) -> StreamWriter:
        self._make_parent(self.path)
        path, block = self._temp_path(), max(_LEAST_BLOCK_BYTES, -(-size // _MOST_BLOCKS))
        stream = self.fs.open(path, "wb", block_size=block)
        return StreamWriter(self, stream, lambda: self._rename(path), lambda: self.fs.rm_file(path))

    def _rename(self, writer: str) -> None:
        if self.has_folders and type(self.fs).mv is not AbstractFileSystem.mv:
            self.fs.mv(writer, self.path)
        else:  # The generic `mv` does the same, but takes the names for patterns.
            self.fs.cp_file(writer, self.path)
            self.fs.rm_file(writer)

    def _make_parent(self, path: str) -> None:
        if self.has_folders:  # On an object store this call would create a mistyped bucket.
            self.fs.makedirs(posixpath.dirname(path), exist_ok=True)

    def _duplicate(self, to: StoragePath) -> None:
        self._make_parent(to.path)
        self.fs.cp_file(self.path, to.path)

    def _remove(self, durable: bool) -> None:
        self.fs.rm_file(self.path)

    def _remove_folder(self) -> None:
        if self.has_folders and not self._list():
            self.fs.rmdir(self.path)


def protocols_of(fs: Any) -> set[str]:
    return {fs.protocol} if isinstance(fs.protocol, str) else set(fs.protocol)


def _copied(data: memoryview) -> bytes:
    """`bytes(data)`, which lets other threads run meanwhile."""
    copy = io.BytesIO()
    for at in range(0, len(data), PIECE_BYTES):
        if at:
            time.sleep(0)
        copy.write(data[at : at + PIECE_BYTES])
    return copy.getvalue()


def _entry(info: dict[str, Any]) -> FileInfo:
    keys = ("mtime", "LastModified", "last_modified", "created")
    modified = next((info[key] for key in keys if info.get(key) is not None), None)
    return FileInfo(info.get("size") or 0, info["type"] == "directory", seconds(modified))
